"""Argument checks that the ops share. Each error names the argument."""

import math
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from fusedlib.errors import InputError

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
INDICES = (torch.int64, torch.int32)


def check_tensor(
    name: str,
    value: Any,
    dtypes: Sequence[torch.dtype],
    device: torch.device | None = None,
    shape: Sequence[int] | None = None,
) -> None:
    if not isinstance(value, Tensor):
        raise InputError(f"{name} must be a tensor; got {type(value).__name__}")
    if hasattr(value, "__tensor_flatten__"):  # a wrapper such as DTensor, whose address is null
        raise InputError(f"{name} has type {type(value).__name__}; pass the tensor that it wraps")
    if value.dtype not in dtypes:
        raise InputError(f"{name} must have dtype {_either(dtypes)}; got {value.dtype}")
    if device is not None and value.device != device:
        raise InputError(f"{name} is on {value.device}, but the activations are on {device}")
    if shape is not None and value.shape != shape:
        raise InputError(f"{name} must have shape {list(shape)}; got {list(value.shape)}")


def check_rows(
    name: str,
    value: Any,
    dtypes: Sequence[torch.dtype] = FLOATS,
    device: torch.device | None = None,
    shape: Sequence[int] | None = None,
) -> None:
    """A tensor whose last dimension is read as a run of adjacent elements."""
    check_tensor(name, value, dtypes, device, shape)
    sizes = value.shape
    if not sizes or sizes[-1] == 0:
        raise InputError(f"{name} must have a last dimension of at least 1; got {list(sizes)}")
    if value.stride(-1) != 1 and sizes[-1] > 1 and value.numel():
        raise InputError(
            f"{name} must have stride 1 in its last dimension; got strides {value.stride()}. "
            f"Pass {name}.contiguous()"
        )


def check_scalar_tensor(name: str, value: Any, device: torch.device) -> None:
    check_tensor(name, value, (torch.float32,), device)
    if value.numel() != 1:
        raise InputError(f"{name} must hold one element; got shape {list(value.shape)}")


def check_positive(**scales: Tensor | None) -> None:
    """This reads the values, so it is for tensors on the CPU."""
    for name, scale in scales.items():
        if scale is not None and len(wrong := scale[~(scale.isfinite() & (scale > 0))]):
            raise InputError(f"{name} must be positive and finite; got {wrong[0]}")


def check_choice(name: str, value: Any, choices: Sequence[Any], context: str = "") -> None:
    if value not in choices:
        raise InputError(f"{name} must be {_either(choices)}{context}; got {value!r}")


def count(name: str, value: Any, low: int) -> int:
    if not (type(value) is int or isinstance(value, Integral | torch.SymInt)) or value < low:
        raise InputError(f"{name} must be an integer of at least {low}; got {value!r}")
    return int(value)


def flag(name: str, value: Any) -> bool:
    """None is off, as in a model's config."""
    if isinstance(value, Tensor) or value not in (False, True, None):
        raise InputError(f"{name} must be True or False; got {value!r}")
    return bool(value)


def number(name: str, value: Any, low: float = -math.inf) -> float:
    if not ((type(value) is float or isinstance(value, Real)) and math.isfinite(value)):
        raise InputError(f"{name} must be a finite number; got {value!r}")
    if value < low:
        raise InputError(f"{name} must be at least {low}; got {value!r}")
    return float(value)


def as_tokens(x: Tensor, trailing: int) -> Tensor:
    """Merge the leading dimensions into one. It copies only if no one stride describes them."""
    if x.dim() == trailing + 1:
        return x
    split = x.dim() - trailing
    return x.reshape(math.prod(x.shape[:split]), *x.shape[split:])


def as_writable_tokens(name: str, x: Tensor, trailing: int) -> Tensor:
    """`as_tokens` for an in-place op, which needs a view whose rows do not overlap."""
    if x.dim() != trailing + 1:
        split = x.dim() - trailing
        try:
            x = x.view(math.prod(x.shape[:split]), *x.shape[split:])
        except (RuntimeError, ValueError):
            raise InputError(
                f"{name} cannot be changed in place: no single stride describes its leading "
                f"dimensions (shape {list(x.shape)}, strides {x.stride()})"
            ) from None
    extent = x.shape[-1]
    for stride, size in sorted(zip(x.stride()[:-1], x.shape, strict=False), key=lambda s: s[0]):
        if stride < extent and size > 1 and x.numel():
            raise InputError(f"{name} cannot be changed in place: its rows overlap in memory")
        extent += stride * (size - 1)
    return x


def with_leading(rows: Tensor, leading: Sequence[int]) -> Tensor:
    """The inverse of `as_tokens`, for an output."""
    return rows if len(leading) == 1 else rows.view(*leading, *rows.shape[1:])


def _either(choices: Sequence[Any]) -> str:
    names = [repr(choice) for choice in choices]
    return " or ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
