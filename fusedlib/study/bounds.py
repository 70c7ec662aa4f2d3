"""Bounds checks in Triton's interpreter, where a stray access crashes only by chance."""

from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder

from fusedlib.errors import OutOfBounds

_buffers: list[tuple[int, int]] = []
"""The addresses of the running kernel's tensors; empty where they cannot be known."""


def check_bounds() -> None:
    builder, prepare = InterpreterBuilder, GridExecutor._init_args_hst
    to_pointer = builder.create_int_to_ptr

    def noting(self: Any, *given: Any) -> Any:
        arguments = prepare(self, *given)
        leaves = tree_leaves(arguments)  # a descriptor or a reinterpreted tensor has a `base`
        tensors = [x for leaf in leaves if isinstance(x := getattr(leaf, "base", leaf), Tensor)]
        storages = [x.untyped_storage() for x in tensors]
        _buffers[:] = [(s.data_ptr(), s.data_ptr() + s.nbytes()) for s in storages]
        return arguments

    def trusting(self: Any, *args: Any) -> Any:
        _buffers.clear()  # a table of pointers leads to tensors that are no arguments
        return to_pointer(self, *args)

    GridExecutor._init_args_hst, builder.create_int_to_ptr = noting, trusting
    builder.create_masked_load = _guarded(builder.create_masked_load, "tl.load", 0)
    builder.create_masked_store = _guarded(builder.create_masked_store, "tl.store", 1)


def _guarded(original: Callable[..., Any], name: str, mask_at: int) -> Callable[..., Any]:
    def access(self: Any, pointers: Any, *args: Any, **options: Any) -> Any:
        addresses = pointers.data[args[mask_at].data.astype(bool)]
        if _buffers and addresses.size:
            low, high = addresses.min(), addresses.max()
            if not any(start <= low and high < end for start, end in _buffers):
                inside = np.any([(a <= addresses) & (addresses < b) for a, b in _buffers], 0)
                if stray := int((~inside).sum()):
                    raise OutOfBounds(f"{name} reaches {stray} elements outside every tensor")
        return original(self, pointers, *args, **options)

    return access
