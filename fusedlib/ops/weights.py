"""Checking a `Weight` or a `Norm`, and passing it through a torch op as plain arguments."""

from typing import Any

import torch
from torch import Tensor

from fusedlib.arguments import FLOATS, check_choice, check_rows, check_tensor, number
from fusedlib.errors import InputError
from fusedlib.reference.formats import FP8
from fusedlib.reference.weights import SCALINGS, Norm, Weight, scales_shape


def as_weight(name: str, weight: Any) -> Weight:
    if not isinstance(weight, Weight):
        raise InputError(f"{name} must be a fusedlib.Weight; got {type(weight).__name__}")
    return weight


def norm_fields(norm: Any) -> tuple[Tensor | None, float]:
    if norm is None:
        return None, 0.0
    if not isinstance(norm, Norm) or norm.weight is None:
        raise InputError(f"norm must be a fusedlib.Norm with a weight; got {type(norm).__name__}")
    return norm


def checked_norm(weight: Tensor | None, eps: float, x: Tensor) -> Norm | None:
    if weight is None:
        return None
    check_rows("norm.weight", weight, FLOATS, x.device, x.shape[-1:])
    return Norm(weight, number("norm.eps", eps, 0))


def check_weight(name: str, weight: Weight, x: Tensor, sizes: dict[str, int | None]) -> None:
    """Check a weight that multiplies x. `sizes` names its dimensions; None allows any size."""
    values, scales, scaling, bias = weight
    check_rows(f"{name}.values", values, (x.dtype, *FP8), x.device)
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
        check_rows(f"{name}.bias", bias, FLOATS, x.device, values.shape[-2:-1])
