"""Linear layers, unquantised or with FP8 weights and activations."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from fusedlib.engine import unfused
from fusedlib.ops.fp8_linear import library as gemm
from fusedlib.ops.fp8_linear.library import EMULATED
from fusedlib.peers.calls import Matmul
from fusedlib.reference.formats import BLOCK, Format, Quantized
from fusedlib.reference.quant import dynamic_scale, quantize

FORMATS = {
    "fp8_per_token": Format("fp8_per_token"),
    "fp8_per_group": Format("fp8_per_group", BLOCK, scale_layout="column"),
}
"""Per-token activations meet per-channel weights; grouped ones meet square blocks."""


class Fp8Weight(NamedTuple):
    """Codes [out, in], with scales [out, 1] or one for each square block."""

    codes: Tensor
    scales: Tensor

    def dequantize(self, blockwise: bool) -> Tensor:
        rows, columns = self.codes.shape
        scales = self.scales
        if blockwise:
            scales = scales.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)
        return self.codes.float() * scales[:rows, :columns]


def quantize_weight(weight: Tensor, format: Format) -> Fp8Weight:
    if not format.group:
        return Fp8Weight(*quantize(weight, format)[:2])
    rows, columns = weight.shape
    padded = functional.pad(weight.float(), (0, -columns % BLOCK, 0, -rows % BLOCK))
    blocks = padded.unflatten(1, (-1, BLOCK)).unflatten(0, (-1, BLOCK))
    scales = dynamic_scale(blocks.abs().amax((1, 3), keepdim=True), format)
    codes = (blocks / scales).clamp(-format.qmax, format.qmax).view_as(padded)[:rows, :columns]
    return Fp8Weight(codes.contiguous().to(format.dtype), scales[:, 0, :, 0])


def fp8_gemm(device: torch.device, format: Format, rows: int, columns: int) -> str:
    """The fastest GEMM for a weight of this shape on this device."""
    return gemm.fastest(device, bool(format.group), rows, columns, torch.bfloat16)


class Linear:
    """y = x W' + bias. `format` is the quantised input that it takes; None for a plain one."""

    format: Format | None = None

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self.weight, self.bias = weight, bias

    def __call__(self, x: Tensor | Quantized) -> Tensor:
        """x is [tokens, ...], or already in this layer's format."""
        assert isinstance(x, Tensor)
        return functional.linear(x.flatten(1), self.weight, self.bias)


class Fp8Linear(Linear):
    """Multiplies FP8 codes, scales the sums in float32, and rounds once.

    A device with no FP8 GEMM does that on weights widened once to float32. Its sums keep a few more
    bits than a tensor core's.
    """

    format: Format

    def __init__(
        self, weight: Fp8Weight, bias: Tensor | None, format: Format, dtype: torch.dtype
    ) -> None:
        self.format, self.dtype = format, dtype
        self.stored = Fp8Weight(weight.codes, weight.scales.contiguous())
        self.gemm = gemm.fastest(
            weight.codes.device, bool(format.group), *weight.codes.shape, dtype
        )
        if self.gemm == EMULATED:
            widened: Any = weight.dequantize(bool(format.group))
            # oneDNN's float32 GEMM is twice as fast as the default one on AMD's CPUs.
            one_dnn = widened.is_cpu and torch.backends.mkldnn.is_available()
            super().__init__(widened.to_mkldnn() if one_dnn else widened, bias)
        else:
            super().__init__(weight.codes, bias)

    def __call__(self, x: Tensor | Quantized) -> Tensor:
        if isinstance(x, Tensor):
            x = unfused.quant(x, format=self.format)
        if self.gemm != EMULATED:
            call = Matmul(x.values, x.scales, *self.stored, self.bias, self.dtype)
            return gemm.GEMMS[self.gemm](call.packed())
        values: Any = x.dequantize()
        values = values.to_mkldnn() if self.weight.is_mkldnn else values
        y = functional.linear(values, self.weight).to_dense()
        return (y if self.bias is None else y + self.bias).to(self.dtype)
