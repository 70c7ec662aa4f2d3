"""Checking a `Weight` or a `Norm`."""

import torch
from torch import Tensor

from fusedlib.arguments import FLOATS, check_choice, check_rows, check_tensor, flag, number
from fusedlib.errors import InputError
from fusedlib.reference.formats import FP8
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
    check_rows(f"{name}.values", values, (*plain, *FP8), x.device)
    if values.dim() != len(sizes) or not all(
        got > 0 and want in (None, got)
        for got, want in zip(values.shape, sizes.values(), strict=True)
    ):
        wanted = ", ".join(key if size is None else str(size) for key, size in sizes.items())
        raise InputError(f"{name}.values must be [{wanted}], not empty; got {list(values.shape)}")
    if values.dtype in FP8:
        check_choice(f"{name}.scaling", scaling, SCALINGS, " for FP8 values")
        assert scaling is not None
        shape = scales_shape(values.shape, scaling)
        check_tensor(f"{name}.scales", scales, (torch.float32,), x.device, shape)
    elif scales is not None or scaling is not None:
        raise InputError(f"{name}: scales and scaling apply to FP8 values only; got {values.dtype}")
    if bias is not None:
        check_rows(f"{name}.bias", bias, FLOATS, x.device, values.shape[:-1])
