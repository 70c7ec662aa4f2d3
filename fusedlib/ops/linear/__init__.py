"""A linear layer on unquantised activations, with what comes before and after it in a model."""

import torch
from torch import Tensor

from fusedlib.arguments import (
    FLOATS,
    as_tokens,
    check_choice,
    check_rows,
    flag,
    number,
    with_leading,
)
from fusedlib.errors import InputError
from fusedlib.ops.declare import op
from fusedlib.ops.dispatch import SHAPES, implementation
from fusedlib.ops.weights import check_weight, checked_norm
from fusedlib.reference.weights import Norm, Weight


@op()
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
    backend: str = "auto",
) -> Tensor:
    """residual + scale * act(rms_norm(x) @ weight.T + bias), for x [..., K] and weight [N, K].

    gated: the weight's rows are gate, then up, and act is activation(gate) * up, [..., N / 2].
    activation: "silu" (SwiGLU) or "gelu_tanh" (GeGLU).
    gate: float32 logits [..., 1]. Each token's `scale` is multiplied by the sigmoid of its own.
    residual: shaped like the result. It is not changed.
    constant: a promise that no kernel of this step writes the weight, its scales or the norm's
        weight. The kernel then loads them while the one before it is still running.

    A few tokens take one launch, and x is not quantised. Many tokens with an FP8 weight are
    quantised first, as in a W8A8 server.
    """
    check_rows("x", x)
    check_weight("weight", weight, x, {"N": None, "K": x.shape[-1]})
    rows, gated, leading = weight.values.shape[0], flag("gated", gated), x.shape[:-1]
    if gated and rows % 2:
        raise InputError(f"weight must be gate then up, so of even height; got {rows} rows")
    check_choice("activation", activation, ("silu", "gelu_tanh"))
    if activation != "silu" and not gated:
        raise InputError(f"activation {activation!r} applies to a gated weight; pass gated=True")
    if gate is not None:
        check_rows("gate", gate, (torch.float32,), x.device, (*leading, 1))
        gate = as_tokens(gate, 1)
    width, out_dtype = rows // 2 if gated else rows, x.dtype if out_dtype is None else out_dtype
    check_choice("out_dtype", out_dtype, FLOATS)
    if residual is not None:
        check_rows("residual", residual, FLOATS, x.device, (*leading, width))
        residual = as_tokens(residual, 1)
    if backend == SHAPES:
        return x.new_empty(*leading, width, dtype=out_dtype)
    y = implementation("linear", backend, x.device)(
        as_tokens(x, 1), weight, norm=checked_norm(norm, x), gated=gated, activation=activation,
        scale=number("scale", scale), gate=gate, residual=residual, out_dtype=out_dtype,
        constant=flag("constant", constant),
    )  # fmt: skip
    return with_leading(y, leading)
