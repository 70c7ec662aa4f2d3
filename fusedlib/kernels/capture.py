"""Whether a kernel that is being captured into a CUDA graph comes right after one of ours."""

import ctypes
from functools import cache

import torch

_last: dict[int, tuple[int, int] | None] = {}


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _tail(stream: int) -> tuple[int, int] | None:
    """The capture's id and the one node that a new node would follow, if there is just one."""
    status, capture, count = ctypes.c_int(), ctypes.c_uint64(), ctypes.c_size_t()
    graph, nodes = ctypes.c_void_p(), ctypes.POINTER(ctypes.c_void_p)()
    outputs = map(ctypes.byref, (status, capture, graph, nodes, count))
    failed = _driver().cuStreamGetCaptureInfo_v2(ctypes.c_void_p(stream), *outputs)
    return None if failed or count.value != 1 else (capture.value, nodes[0])


def follows_ours() -> bool:
    stream = torch.cuda.current_stream().cuda_stream
    return (tail := _tail(stream)) is not None and tail == _last.get(stream)


def mark_ours() -> None:
    """Note that the kernel just captured lets its successor start early."""
    stream = torch.cuda.current_stream().cuda_stream
    _last[stream] = _tail(stream)
