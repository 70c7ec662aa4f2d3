"""Triton kernels and their launchers. A launcher has its op's signature and checks nothing.

Every kernel takes one compile-time constant, its plan `P`, which a launch rule makes.
"""

import os
import sys
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache
from importlib.util import find_spec
from typing import Any, NamedTuple


def interpret_without_gpu() -> None:
    """Let Triton kernels run on CPU tensors where there is no GPU.

    Triton reads the setting once, so this has no effect after `triton` has been imported.
    """
    import torch

    if "triton" not in sys.modules and not torch.cuda.is_available():
        os.environ.setdefault("TRITON_INTERPRET", "1")
    if os.environ.get("TRITON_INTERPRET") == "1" and find_spec("triton"):
        _keep_masks_boolean()


@cache
def _keep_masks_boolean() -> None:
    """Triton 3.9's interpreter turns a scalar comparison into a mask of integers."""
    from triton.language import int1
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    splat = InterpreterBuilder.create_splat

    def keeping(builder: Any, kind: Any, scalar: Any) -> Any:
        boolean = scalar.data.dtype == bool
        return splat(builder, kind, TensorHandle(scalar.data, int1) if boolean else scalar)

    InterpreterBuilder.create_splat = keeping


class Launch(NamedTuple):
    """One launch of a kernel, as `watch` reports it."""

    programs: int
    tensors: tuple[Any, ...]
    constants: tuple[Any, ...]
    """The arguments that follow the tensors."""
    compiled: Any
    again: Callable[[], Any]
    """Repeats it through Triton's own dispatch."""


watcher: ContextVar[list[Launch] | None] = ContextVar("watcher", default=None)


def watch(call: Callable[[], Any]) -> tuple[Any, list[Launch]]:
    """Run `call`, and return its result with the launches that it made."""
    launches: list[Launch] = []
    outer = watcher.get()
    token = watcher.set(launches)
    try:
        return call(), launches
    finally:
        watcher.reset(token)
        if outer is not None:
            outer += launches
