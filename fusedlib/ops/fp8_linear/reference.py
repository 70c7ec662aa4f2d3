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

    Either scales is [tokens, 1] and weight_scales [N, 1], or each has an entry for every 128
    columns: scales is [tokens, K / 128], and weight_scales [N / 128, K / 128], rounded up.
    If `gated`, the weight's rows are gate | up, and the result is silu(gate) * up.
    """
    rows, columns = weight.shape
    if weight_scales.shape != (rows, 1):
        weight_scales = weight_scales.repeat_interleave(BLOCK, 0)[:rows]
    if weight_scales.shape[1] > 1:
        scales, weight_scales = (
            s.repeat_interleave(BLOCK, 1)[:, :columns] for s in (scales, weight_scales)
        )
    y = (values.to(precision) * scales) @ (weight.to(precision) * weight_scales).T
    y = (y if bias is None else y + bias).to(out_dtype)
    return silu_mul(y, precision) if gated else y
