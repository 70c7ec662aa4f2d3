"""Checking a `Weight` or a `Norm`."""

import torch
from torch import Tensor

from fusedlib.arguments import FLOATS, check_choice, check_rows, check_tensor, flag, number
from fusedlib.errors import InputError
from fusedlib.reference.formats import FP8, MX_BLOCK
from fusedlib.reference.mxfp4 import HOPPER, HOPPER_TILE, LAYOUTS
from fusedlib.reference.weights import SCALINGS, Norm, Weight, scales_shape


def checked_norm(norm: Norm | None, x: Tensor) -> Norm | None:
    if norm is None:
        return None
    check_rows("norm.weight", norm.weight, FLOATS, x.device, x.shape[-1:])
    return Norm(norm.weight, number("norm.eps", norm.eps, 0), flag("norm.gemma", norm.gemma))


def check_weight(name: str, weight: Weight, x: Tensor, sizes: dict[str, int | None]) -> None:
    """Check a weight that multiplies x. `sizes` names its dimensions; None allows any size."""
    values, scales, scaling, bias = weight
    wide = "experts" not in sizes and x.dtype != torch.float32  # as some models keep their router
    plain = (x.dtype, torch.float32) if wide else (x.dtype,)
    packed = scaling in LAYOUTS
    if packed and "experts" not in sizes:
        raise InputError(f"{name}.scaling: only experts can be MXFP4; got {scaling!r}")
    check_rows(f"{name}.values", values, (torch.uint8,) if packed else (*plain, *FP8), x.device)
    shape = weight.shape if values.dim() > 1 else values.shape
    if values.dim() != len(sizes) or not all(
        got > 0 and want in (None, got) for got, want in zip(shape, sizes.values(), strict=True)
    ):
        wanted = ", ".join(key if size is None else str(size) for key, size in sizes.items())
        verb = "stand for" if packed else "be"
        raise InputError(f"{name}.values must {verb} [{wanted}], not empty; got {list(shape)}")
    if packed:
        _check_mxfp4(name, weight)
    elif values.dtype in FP8:
        check_choice(f"{name}.scaling", scaling, SCALINGS, " for FP8 values")
        assert scaling is not None
        check_tensor(
            f"{name}.scales", scales, (torch.float32,), x.device, scales_shape(shape, scaling)
        )
    elif scales is not None or scaling is not None:
        raise InputError(f"{name}: scales and scaling apply to FP8 values only; got {values.dtype}")
    if bias is not None:
        check_rows(f"{name}.bias", bias, FLOATS, x.device, shape[:-1])


def _check_mxfp4(name: str, weight: Weight) -> None:
    (values, scales, layout, _), (_, rows, depth) = weight, weight.shape
    if layout == HOPPER and (rows % HOPPER_TILE or values.shape[2] % (2 * HOPPER_TILE)):
        raise InputError(
            f"{name}.values: N and K must be multiples of {HOPPER_TILE} for {layout!r}; "
            f"got {[rows, depth]}"
        )
    if depth % MX_BLOCK:
        raise InputError(
            f"{name}.values: K must be a multiple of {MX_BLOCK} for MXFP4; got {depth}"
        )
    assert layout is not None
    shape = scales_shape(weight.shape, layout)
    check_rows(f"{name}.scales", scales, (torch.uint8,), values.device, shape)
    for field, words in (("values", values), ("scales", scales if layout == HOPPER else None)):
        if words is not None and any(n % 4 for n in (words.storage_offset(), *words.stride()[:2])):
            raise InputError(f"{name}.{field}: each row must start on a multiple of 4 bytes")
