"""Whether a tensor that an op changes shares memory with another of its arguments.

The answer is exact: slices of packed QKV, or of one cache, interleave but share nothing.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from fusedlib.errors import InputError

Finder = Callable[[Sequence[Any]], tuple[int, int] | None]
"""Takes each tensor's address. Returns the places of a written one and one that overlaps it."""


class _Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """In bytes."""
    itemsize: int

    @classmethod
    def of(cls, x: Tensor) -> "_Layout":
        return cls(tuple(x.shape), tuple(step * x.itemsize for step in x.stride()), x.itemsize)

    @property
    def span(self) -> int:
        steps = zip(self.shape, self.strides, strict=True)
        return sum((size - 1) * stride for size, stride in steps) + self.itemsize


def check_apart(written: Mapping[str, Tensor | None], **read: Tensor | None) -> None:
    names, tensors = [*written, *read], [*written.values(), *read.values()]
    find = overlap_finder(tensors, range(len(written)))
    if pair := find([None if x is None else x.data_ptr() for x in tensors]):
        changed, other = (names[i] for i in pair)
        raise InputError(f"{other} shares memory with {changed}, which is changed in place")


def overlap_finder(tensors: Sequence[Tensor | None], written: Sequence[int]) -> Finder:
    """A finder for any tensors that have these ones' shapes, strides and dtypes."""
    layouts = {i: _Layout.of(x) for i, x in enumerate(tensors) if x is not None and x.numel()}
    spans = {i: layout.span for i, layout in layouts.items()}
    pairs = [
        (i, j, -spans[j], spans[i])
        for i in layouts
        for j in layouts
        if i in written and (j > i or j not in written)
    ]

    def find(addresses: Sequence[Any]) -> tuple[int, int] | None:
        for i, j, low, high in pairs:
            gap = addresses[j] - addresses[i]
            if low < gap < high and _share(layouts[i], layouts[j], gap):
                return i, j
        return None

    return find


@lru_cache(4096)
def _share(first: _Layout, second: _Layout, gap: int) -> bool:
    """Whether two tensors have a byte in common, if the second starts `gap` bytes later."""

    def array(layout: _Layout, address: int) -> np.ndarray:  # it has no memory, so is never read
        fields = {"shape": layout.shape, "strides": layout.strides, "data": (address, True)}
        interface = fields | {"typestr": f"|V{layout.itemsize}", "version": 3}
        return np.asarray(SimpleNamespace(__array_interface__=interface))

    start = second.span  # keeps both addresses above zero
    return np.shares_memory(array(first, start), array(second, start + gap))
