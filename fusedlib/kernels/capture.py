"""Which launches in a CUDA graph come right after one of ours, and so use PDL."""

import ctypes
import warnings
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache
from typing import Literal, NamedTuple, TypeVar

import torch
from torch import Tensor

from fusedlib.evidence.kernel_records import LaunchCount

Result = TypeVar("Result")
Other = TypeVar("Other")
Start = Literal["early", "drained", "late"]
"""With PDL; or without, either by design or for want of a kernel of ours to follow."""
Memory = Literal["shared", "L1"] | None
"""Which part of an SM's on-chip memory a kernel needs much of."""


class _Ours(NamedTuple):
    """The kernel of ours that a stream captured last."""

    node: tuple[int, int] | None
    small_l1: bool


_BRANCH = _Ours(None, False)
"""Stands for a fork or a join, which PDL does not cross."""
_last: dict[int, _Ours] = {}
links: ContextVar[list[tuple[str, Start]] | None] = ContextVar("links", default=None)
"""Inside `chain_of`, each launch: its kernel's name, and how it starts."""


def chain_of(call: Callable[[], Result]) -> tuple[Result, LaunchCount]:
    """Run `call`, which a CUDA graph captures, and count its launches that use PDL."""
    found: list[tuple[str, Start]] = []
    token = links.set(found)
    try:
        result = call()
    finally:
        links.reset(token)
    starts = [start for _, start in found]
    late = [name for name, start in found[1:] if start == "late"]  # the first has none to follow
    return result, LaunchCount(
        starts.count("early"), len(found), list(dict.fromkeys(late)), starts.count("drained")
    )


def capturing(x: Tensor) -> bool:
    return x.is_cuda and torch.cuda.is_current_stream_capturing()


def next_start(memory: Memory) -> Start:
    """How the kernel that is about to be captured should start.

    An SM divides its memory between shared memory and L1 anew only when it is idle, and under PDL
    it never is. A GEMV's loads in flight live in L1, so in what attention or a GEMM has left of it
    a large one takes up to 30% longer. Letting the GPU drain first costs about 1 us.
    """
    stream, tail = _tail()
    last = _last.get(stream)
    if last is _BRANCH:
        return "drained"
    if tail is None or last is None or last.node != tail:
        return "late"
    return "drained" if memory == "L1" and last.small_l1 else "early"


def mark_ours(start: Start, memory: Memory) -> None:
    """Note that the kernel just captured lets its successor start early."""
    stream, tail = _tail()
    _last[stream] = _Ours(tail, memory == "shared" or (start == "early" and _last[stream].small_l1))


def side_by_side(
    x: Tensor, aside: Callable[[], Other], main: Callable[[], Result]
) -> tuple[Other, Result]:
    """Two calls that both read x, and not each other's results: in a CUDA graph, two branches."""
    if torch.compiler.is_compiling() or not (torch.version.cuda and capturing(x)):
        return aside(), main()
    own, side = torch.cuda.current_stream(), _side_stream(x.device)
    side.wait_stream(own)
    _last[side.cuda_stream] = _BRANCH
    with torch.cuda.stream(side):
        other = aside()
    result = main()
    own.wait_stream(side)
    _last[own.cuda_stream] = _BRANCH
    return other, result


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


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
