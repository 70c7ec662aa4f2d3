"""A linear layer on unquantised activations, with what comes before and after it in a model."""

from typing import Any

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
from fusedlib.ops.dispatch import implementation, register
from fusedlib.ops.weights import as_weight, check_weight, checked_norm, norm_fields
from fusedlib.reference.weights import Norm, Weight


def linear(
    x: Tensor,
    weight: Weight,
    *,
    norm: Norm | None = None,
    gated: bool = False,
    scale: float = 1.0,
    residual: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    constant: bool = False,
    backend: str = "auto",
) -> Tensor:
    """residual + scale * act(rms_norm(x) @ weight.T + bias), for x [..., K] and weight [N, K].

    gated: the weight's rows are gate, then up, and act is silu(gate) * up, [..., N / 2].
    residual: shaped like the result. It is not changed.
    constant: a promise that no kernel of this step writes the weight, its scales or the norm's
        weight. The kernel then loads them while the one before it is still running.

    A few tokens take one launch, and x is not quantised. Many tokens with an FP8 weight are
    quantised first, as in a W8A8 server.
    """
    values, scales, scaling, bias = as_weight("weight", weight)
    norm_weight, eps = norm_fields(norm)
    return _linear_op(
        x, values, scales, bias, norm_weight, residual, scaling, eps, gated, scale, out_dtype,
        constant, backend,
    )  # fmt: skip


def _linear(
    x: Tensor,
    values: Tensor,
    scales: Tensor | None,
    bias: Tensor | None,
    norm_weight: Tensor | None,
    residual: Tensor | None,
    scaling: str | None,
    eps: float,
    gated: bool,
    scale: float,
    out_dtype: torch.dtype | None,
    constant: bool,
    backend: str,
) -> Tensor:
    check_rows("x", x)
    weight = Weight(values, scales, scaling, bias)  # type: ignore[arg-type]
    check_weight("weight", weight, x, {"N": None, "K": x.shape[-1]})
    rows, gated, leading = values.shape[0], flag("gated", gated), x.shape[:-1]
    if gated and rows % 2:
        raise InputError(f"weight must be gate then up, so of even height; got {rows} rows")
    width, out_dtype = rows // 2 if gated else rows, x.dtype if out_dtype is None else out_dtype
    check_choice("out_dtype", out_dtype, FLOATS)
    if residual is not None:
        check_rows("residual", residual, FLOATS, x.device, (*leading, width))
        residual = as_tokens(residual, 1)

    def shapes(x: Tensor, *_: Any, **__: Any) -> Tensor:
        return x.new_empty(x.shape[0], width, dtype=out_dtype)

    y = implementation("linear", backend, x.device, shapes)(
        as_tokens(x, 1), weight, norm=checked_norm(norm_weight, eps, x), gated=gated,
        scale=number("scale", scale), residual=residual, out_dtype=out_dtype,
        constant=flag("constant", constant),
    )  # fmt: skip
    return with_leading(y, leading)


_linear_op = register("linear", _linear)
