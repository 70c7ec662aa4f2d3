"""The routed experts of an MoE layer."""

import torch
from torch import Tensor

from fusedlib.ops.linear.reference import linear
from fusedlib.reference.activation import Glu
from fusedlib.reference.weights import Norm, Weight


def experts(
    x: Tensor,
    gate_up: Weight,
    down: Weight,
    weights: Tensor,
    ids: Tensor,
    *,
    norm: Norm | None = None,
    activation: str = "silu",
    limit: float | None = None,
    interleaved: bool = False,
    scale: float = 1.0,
    residual: Tensor | None = None,
    constant: bool = False,
    precision: torch.dtype = torch.float32,
) -> Tensor:
    """residual + scale * the weighted sum of each token's gated experts.

    The activation between the two GEMMs is rounded to x's dtype, and the result once more.
    An id that names no expert adds nothing, whatever its weight.
    """
    outputs = x.new_zeros(*ids.shape, x.shape[1], dtype=precision)
    for index in ids[(ids >= 0) & (ids < len(down.values))].unique().tolist():
        token, choice = torch.where(ids == index)
        y = linear(
            x[token], gate_up.expert(index), norm=norm, out_dtype=precision, precision=precision
        )
        inner = Glu(activation, limit, interleaved).apply(y).to(x.dtype)
        y = linear(inner, down.expert(index), out_dtype=precision, precision=precision)
        outputs[token, choice] = y * weights[token, choice, None]
    y = outputs.sum(1) * scale
    return (y if residual is None else residual.to(precision) + y).to(x.dtype).contiguous()
