"""A linear layer on FP8 activations and weights."""

import torch
from torch import Tensor

from fusedlib.reference.activation import silu_mul
from fusedlib.reference.formats import BLOCK


def fp8_linear(
    values: Tensor,
    scales: Tensor,
    weight: Tensor,
    weight_scales: Tensor,
    *,
    bias: Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    gated: bool = False,
    precision: torch.dtype = torch.float32,
) -> Tensor:
    """values [tokens, K] times weight [N, K] transposed, both dequantised, rounded once.

    weight_scales is [N, 1], or [N / 128, K / 128] for blocks. scales is [tokens, 1],
    [tokens, K / 128] or [tokens, K / 64]. Each size is rounded up.
    If `gated`, the weight's rows are gate | up, and the result is silu(gate) * up.
    """
    rows, columns = weight.shape
    if weight_scales.shape != (rows, 1):
        weight_scales = weight_scales.repeat_interleave(BLOCK, 0)[:rows]
    if scales.dim() == 2 and scales.shape[1] > 1:
        group = BLOCK if scales.shape[1] == -(-columns // BLOCK) else BLOCK // 2
        scales = scales.repeat_interleave(group, 1)[:, :columns]
    if weight_scales.shape[1] > 1:
        weight_scales = weight_scales.repeat_interleave(BLOCK, 1)[:, :columns]
    y = (values.to(precision) * scales) @ (weight.to(precision) * weight_scales).T
    y = (y if bias is None else y + bias).to(out_dtype)
    return silu_mul(y, precision) if gated else y
