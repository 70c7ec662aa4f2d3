"""W8A8 on the GEMM that streams its weights."""

import torch
from torch import Tensor

from fusedlib.kernels.gemm import gemm
from fusedlib.reference.weights import Weight


def fp8_linear(
    values: Tensor,
    scales: Tensor,
    weight: Tensor,
    weight_scales: Tensor,
    *,
    bias: Tensor | None,
    out_dtype: torch.dtype,
    gated: bool = False,
) -> Tensor:
    by_channel = weight_scales.shape == (len(weight), 1)
    scaled = Weight(weight, weight_scales, "channel" if by_channel else "block", bias)
    return gemm(values, scales, scaled, activation="silu" if gated else None, out_dtype=out_dtype)
