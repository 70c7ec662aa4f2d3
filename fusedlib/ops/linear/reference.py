"""A linear layer with the norm before it, and the activation and residual add after it."""

import torch
from torch import Tensor

from fusedlib.reference.activation import Glu
from fusedlib.reference.norm import rms_norm
from fusedlib.reference.weights import Norm, Weight


def linear(
    x: Tensor,
    weight: Weight,
    *,
    norm: Norm | None = None,
    gated: bool = False,
    activation: str = "silu",
    scale: float = 1.0,
    gate: Tensor | None = None,
    residual: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    constant: bool = False,
    precision: torch.dtype = torch.float32,
) -> Tensor:
    """residual + scale * act(rms_norm(x) @ weight.T + bias), rounded once. x is not quantised."""
    h = x.to(precision)
    if norm is not None:
        h = rms_norm(h, *norm, precision=precision)
    y = h @ weight.dequantize(precision).T
    if weight.bias is not None:
        y = y + weight.bias.to(precision)
    if gated:
        y = Glu(activation).apply(y)
    if gate is not None:
        y = y * gate.to(precision).sigmoid()
    y = y * scale if residual is None else residual.to(precision) + y * scale
    return y.to(out_dtype or x.dtype).contiguous()
