"""A linear layer by a library's GEMM: unquantised, or with FP8 weights and activations."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fusedlib.ops.fp8_linear.library import EMULATED, GEMMS, fastest
from fusedlib.peers.calls import Matmul
from fusedlib.reference.formats import Quantized
from fusedlib.reference.weights import Weight


class Linear:
    """y = x W' + bias. `format` is the quantised input that it takes; None for a plain one.

    A device with no FP8 GEMM multiplies weights that were widened once to float32. Its sums keep a
    few more bits than a tensor core's.
    """

    def __init__(self, weight: Weight, dtype: torch.dtype) -> None:
        self.weight, self.format, self.dtype = weight, weight.activations, dtype
        values, blockwise = weight.values, weight.scaling == "block"
        self.gemm = weight.scaling and fastest(values.device, blockwise, *values.shape, dtype)
        if self.gemm == EMULATED:
            widened: Any = weight.dequantize()
            # oneDNN's float32 GEMM is twice as fast as the default one on AMD's CPUs.
            one_dnn = widened.is_cpu and torch.backends.mkldnn.is_available()
            self._widened = widened.to_mkldnn() if one_dnn else widened

    def __call__(self, x: Tensor | Quantized) -> Tensor:
        """x is [tokens, ...], in this layer's format."""
        values, scales, _, bias = self.weight
        if isinstance(x, Tensor):
            return functional.linear(x.flatten(1), values, bias)
        if self.gemm in GEMMS and scales is not None:
            call = Matmul(x.values, x.scales, values, scales, bias, self.dtype)
            return GEMMS[self.gemm](call.packed())
        h: Any = x.dequantize()
        y = functional.linear(h.to_mkldnn() if self._widened.is_mkldnn else h, self._widened)
        return (y.to_dense() if bias is None else y.to_dense() + bias).to(self.dtype)
