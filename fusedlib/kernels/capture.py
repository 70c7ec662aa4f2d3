"""Which launches in a CUDA graph come right after one of ours, and so use PDL."""

import ctypes
import warnings
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache
from typing import TypeVar

import torch
from torch import Tensor

from fusedlib.evidence.kernel_records import LaunchCount

Result = TypeVar("Result")
_last: dict[int, tuple[int, int] | None] = {}
links: ContextVar[list[tuple[str, bool]] | None] = ContextVar("links", default=None)
"""Inside `chain_of`, each launch: its kernel's name, and whether it starts early."""


def chain_of(call: Callable[[], Result]) -> tuple[Result, LaunchCount]:
    """Run `call`, which a CUDA graph captures, and count its launches that use PDL."""
    found: list[tuple[str, bool]] = []
    token = links.set(found)
    try:
        result = call()
    finally:
        links.reset(token)
    late = [name for name, early in found[1:] if not early]  # the first has nothing to follow
    return result, LaunchCount(
        sum(early for _, early in found), len(found), list(dict.fromkeys(late))
    )


def capturing(x: Tensor) -> bool:
    return x.is_cuda and torch.cuda.is_current_stream_capturing()


def follows_ours() -> bool:
    stream, tail = _tail()
    return tail is not None and tail == _last.get(stream)


def mark_ours() -> None:
    """Note that the kernel just captured lets its successor start early."""
    stream, tail = _tail()
    _last[stream] = tail


def _tail() -> tuple[int, tuple[int, int] | None]:
    """The stream, with the capture's id and the node that a new one would follow, if just one."""
    stream = torch.cuda.current_stream().cuda_stream
    status, capture, count = ctypes.c_int(), ctypes.c_uint64(), ctypes.c_size_t()
    graph, nodes = ctypes.c_void_p(), ctypes.POINTER(ctypes.c_void_p)()
    outputs = map(ctypes.byref, (status, capture, graph, nodes, count))
    if error := _driver().cuStreamGetCaptureInfo_v2(ctypes.c_void_p(stream), *outputs):
        warnings.warn(f"fusedlib captures without PDL: CUDA driver error {error}", stacklevel=1)
    return stream, None if error or count.value != 1 else (capture.value, nodes[0])


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")
