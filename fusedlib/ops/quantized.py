"""What the quantising ops share: their format options, and passing a result through torch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fusedlib.arguments import check_choice, check_scalar_tensor, count, flag, with_leading
from fusedlib.errors import InputError
from fusedlib.ops.declare import Given
from fusedlib.reference.formats import FP8, MX_BLOCK, QUANTS, Format, Quantized
from fusedlib.reference.quant import default_fp8

MAX_WIDTH = 2**18
_LAYOUTS = {"fp8_per_group": ("row", "column", "column_aligned"), "mxfp4": ("row", "shuffled")}


def as_format(
    quant: str, group_size: int, scale_layout: str, ue8m0: bool, fp8_dtype: torch.dtype
) -> Format:
    """A format in plain Python types. Plans are cached by it, and 64.0 would stand for 64."""
    group_size = count("group_size", group_size, 1)
    return Format(quant, group_size, scale_layout, flag("ue8m0", ue8m0), fp8_dtype)


def check_format(
    name: str, x: Tensor, format: Format, scale: Tensor | None, scale_ub: Tensor | None = None
) -> None:
    """Check that `format` and its scales can quantise x, which is the argument `name`."""
    quant, width = format.quant, x.shape[-1]
    check_choice("quant", quant, QUANTS)
    check_choice("fp8_dtype", format.fp8_dtype, FP8)
    if quant == "fp8_per_group":
        check_choice("group_size", format.group_size, (64, 128))
    elif format.ue8m0:
        raise InputError(f"ue8m0 applies to quant='fp8_per_group' only; got quant={quant!r}")
    elif format.group_size != 128 and format.group_size != format.group:
        raise InputError(f"group_size applies to quant='fp8_per_group' only; got quant={quant!r}")
    if format.scale_layout != "row":
        layouts = _LAYOUTS.get(quant, ("row",))
        check_choice("scale_layout", format.scale_layout, layouts, f" for quant={quant!r}")
    check_width(name, x)
    if quant == "mxfp4" and width % MX_BLOCK:
        raise InputError(f"{name} must be a multiple of {MX_BLOCK} wide for mxfp4; got {width}")
    if quant == "fp8_static":
        check_scalar_tensor("scale", scale, x.device)
    elif scale is not None:
        raise InputError(f"scale applies to quant='fp8_static' only; got quant={quant!r}")
    if scale_ub is not None:
        if quant != "fp8_per_token":
            raise InputError(f"scale_ub applies to quant='fp8_per_token' only; got quant={quant!r}")
        check_scalar_tensor("scale_ub", scale_ub, x.device)


def check_width(name: str, x: Tensor) -> None:
    if x.shape[-1] > MAX_WIDTH:
        raise InputError(f"{name} is {x.shape[-1]} wide; the limit is {MAX_WIDTH}")


def with_leading_quantized(out: Quantized, leading: Sequence[int]) -> Quantized:
    """`with_leading` for each tensor that has a row a token."""
    by_token = out.format.quant != "fp8_static" and out.format.scale_layout != "shuffled"
    names = ["values", "residual", "normed", *["scales"] * by_token]
    rows = {name: getattr(out, name) for name in names}
    shaped: Given = {name: with_leading(x, leading) for name, x in rows.items() if x is not None}
    return out._replace(**shaped)


def quantized_result(made: list[Tensor], given: Given) -> Quantized:
    """A `Quantized` from the new tensors of a call with these arguments."""
    static, summed = given["scale"] is not None, given.get("residual") is not None
    options = given["quant"], given["group_size"], given["scale_layout"], given["ue8m0"]
    return Quantized(
        made[0],
        given["scale"] if static else made[1],
        made[2 - static] if summed else None,
        made[2 - static + summed] if given["keep_normed"] else None,
        Format(*options, given["fp8_dtype"] or default_fp8(made[0])),
    )
