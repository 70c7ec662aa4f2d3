"""RMSNorm, alone or followed by quantisation."""

import torch
from torch import Tensor

from fusedlib.arguments import FLOATS, as_tokens, check_rows, flag, number, with_leading
from fusedlib.ops.declare import op
from fusedlib.ops.dispatch import SHAPES, implementation
from fusedlib.ops.quantized import (
    as_format,
    check_format,
    check_width,
    quantized_result,
    with_leading_quantized,
)
from fusedlib.reference.formats import Quantized, empty_quantized
from fusedlib.reference.quant import default_fp8


@op(result=quantized_result)
def rms_norm_quant(
    x: Tensor,
    weight: Tensor,
    *,
    eps: float,
    residual: Tensor | None = None,
    scale: Tensor | None = None,
    scale_ub: Tensor | None = None,
    gemma: bool = False,
    keep_normed: bool = False,
    quant: str = "fp8_per_token",
    group_size: int = 128,
    scale_layout: str = "row",
    ue8m0: bool = False,
    fp8_dtype: torch.dtype | None = None,
    backend: str = "auto",
) -> Quantized:
    """Add the residual to x [..., width], RMS-normalise the sum, and quantise it.

    quant: "fp8_static" (needs `scale`), "fp8_per_token", "fp8_per_group", "int8_per_token"
        or "mxfp4".
    scale_ub: a float32 tensor that bounds the largest magnitude of a per-token FP8 row.
    gemma: multiply by 1 + weight.
    keep_normed: also return the unquantised output, as `normed`.
    group_size: 64 or 128. The last group of a row may be short.
    scale_layout: "row"; for FP8 groups "column" or "column_aligned"; for MXFP4 "shuffled".
    ue8m0: round FP8 group scales up to powers of two.
    fp8_dtype: by default the device's own, which is e4m3fnuz on gfx942 and e4m3fn elsewhere.
    """
    rows, residual = _checked(x, weight, residual)
    format = as_format(quant, group_size, scale_layout, ue8m0, fp8_dtype or default_fp8(x))
    keep_normed = flag("keep_normed", keep_normed)
    check_format("x", x, format, scale, scale_ub)
    if backend == SHAPES:
        out = empty_quantized(rows, format, scale, residual is not None, keep_normed)
    else:
        out = implementation("rms_norm_quant", backend, x.device)(
            rows, weight, eps=number("eps", eps, 0), residual=residual, scale=scale,
            scale_ub=scale_ub, gemma=flag("gemma", gemma), keep_normed=keep_normed,
            **format._asdict(),
        )  # fmt: skip
    return with_leading_quantized(out, x.shape[:-1])


@op(result=lambda made, given: made[0] if given["residual"] is None else (made[0], made[1]))
def rms_norm(
    x: Tensor,
    weight: Tensor,
    *,
    eps: float,
    residual: Tensor | None = None,
    gemma: bool = False,
    backend: str = "auto",
) -> Tensor | tuple[Tensor, Tensor]:
    """`rms_norm_quant` with no quantisation. With a residual, it returns the norm and the sum."""
    rows, residual = _checked(x, weight, residual)
    if backend == SHAPES:
        normed, summed = rows.new_empty(rows.shape), rows.new_empty(rows.shape)
    else:
        normed, summed = implementation("rms_norm", backend, x.device)(
            rows, weight, eps=number("eps", eps, 0), residual=residual, gemma=flag("gemma", gemma)
        )
    normed = with_leading(normed, x.shape[:-1])
    return normed if residual is None else (normed, with_leading(summed, x.shape[:-1]))


def _checked(x: Tensor, weight: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """x and the residual, each with a row a token."""
    check_rows("x", x)
    check_width("x", x)
    check_rows("weight", weight, FLOATS, x.device, x.shape[-1:])
    if residual is not None:
        check_rows("residual", residual, (x.dtype,), x.device, x.shape)
    return as_tokens(x, 1), None if residual is None else as_tokens(residual, 1)
