"""SwiGLU's activation followed by quantisation."""

from typing import Any

import torch
from torch import Tensor

from fusedlib.arguments import as_tokens, check_choice, check_rows, flag
from fusedlib.errors import InputError
from fusedlib.ops.declare import op
from fusedlib.ops.dispatch import SHAPES, implementation
from fusedlib.ops.quantized import as_format, check_format, quantized_result, with_leading_quantized
from fusedlib.reference.formats import Quantized, empty_quantized
from fusedlib.reference.quant import default_fp8

_QUANTS = ("fp8_static", "fp8_per_token", "fp8_per_group")


@op(result=quantized_result)
def silu_mul_quant(
    x: Tensor,
    *,
    scale: Tensor | None = None,
    scale_ub: Tensor | None = None,
    gated: bool = True,
    keep_normed: bool = False,
    quant: str = "fp8_per_token",
    group_size: int = 128,
    scale_layout: str = "row",
    ue8m0: bool = False,
    fp8_dtype: torch.dtype | None = None,
    backend: str = "auto",
) -> Quantized:
    """Quantise silu(gate) * up to FP8, where x [..., 2 * width] is gate, then up.

    gated: if False, quantise x itself.
    keep_normed: also return what was quantised, as `normed`.
    The other options are those of `rms_norm_quant`.
    """
    check_rows("x", x)
    gated = flag("gated", gated)
    if gated and x.shape[-1] % 2:
        raise InputError(f"x must be gate then up, so of even width; got {list(x.shape)}")
    width = x.shape[-1] // 2 if gated else x.shape[-1]
    check_choice("quant", quant, _QUANTS)
    format = as_format(quant, group_size, scale_layout, ue8m0, fp8_dtype or default_fp8(x))
    keep_normed = flag("keep_normed", keep_normed)
    check_format("each half of x" if gated else "x", x[..., :width], format, scale, scale_ub)
    rows = as_tokens(x, 1)
    if backend == SHAPES:
        out = empty_quantized(rows[:, :width], format, scale, False, keep_normed)
    else:
        out = implementation("silu_mul_quant", backend, x.device)(
            rows, scale=scale, scale_ub=scale_ub, gated=gated, keep_normed=keep_normed,
            **format._asdict(),
        )  # fmt: skip
    return with_leading_quantized(out, x.shape[:-1])


def quantize(x: Tensor, *, quant: str = "fp8_per_token", **options: Any) -> Quantized:
    """Quantise x [..., width] to FP8, with the kernel and the options of `silu_mul_quant`."""
    return silu_mul_quant(x, quant=quant, gated=False, **options)
