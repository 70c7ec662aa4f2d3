"""RMSNorm followed by quantisation."""

from typing import Any

import torch
from torch import Tensor

from fusedlib.arguments import FLOATS, as_tokens, check_rows, flag, number
from fusedlib.ops.dispatch import implementation, register
from fusedlib.ops.quantized import as_format, check_format, pack, unpack
from fusedlib.reference.formats import Format, Quantized, empty_quantized
from fusedlib.reference.quant import default_fp8


def rms_norm_quant(
    x: Tensor,
    weight: Tensor,
    *,
    eps: float,
    residual: Tensor | None = None,
    quant: str = "fp8_per_token",
    scale: Tensor | None = None,
    scale_ub: Tensor | None = None,
    gemma: bool = False,
    keep_normed: bool = False,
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
    format = Format(quant, group_size, scale_layout, ue8m0, fp8_dtype or default_fp8(x))
    out = _rms_norm_quant_op(
        x, weight, residual, scale, scale_ub, eps, gemma, keep_normed, *format, backend
    )
    return unpack(out, format, scale, residual is not None, keep_normed)


def _rms_norm_quant(
    x: Tensor,
    weight: Tensor,
    residual: Tensor | None,
    scale: Tensor | None,
    scale_ub: Tensor | None,
    eps: float,
    gemma: bool,
    keep_normed: bool,
    quant: str,
    group_size: int,
    scale_layout: str,
    ue8m0: bool,
    fp8_dtype: torch.dtype,
    backend: str,
) -> list[Tensor]:
    check_rows("x", x)
    device, shape = x.device, x.shape
    check_rows("weight", weight, FLOATS, device, (shape[-1],))
    if residual is not None:
        check_rows("residual", residual, (x.dtype,), device, shape)
        residual = as_tokens(residual, 1)
    format = as_format(quant, group_size, scale_layout, ue8m0, fp8_dtype)
    keep_normed = flag("keep_normed", keep_normed)
    check_format("x", x, format, scale, scale_ub)

    def shapes(x: Tensor, *_: Any, **__: Any) -> Quantized:
        return empty_quantized(x, format, scale, residual is not None, keep_normed)

    out = implementation("rms_norm_quant", backend, device, shapes)(
        as_tokens(x, 1), weight, eps=number("eps", eps, 0), residual=residual, scale=scale,
        scale_ub=scale_ub, gemma=flag("gemma", gemma), keep_normed=keep_normed, **format._asdict(),
    )  # fmt: skip
    return pack(out, shape[:-1])


_rms_norm_quant_op = register("rms_norm_quant", _rms_norm_quant)
