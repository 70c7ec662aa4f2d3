"""Launching a kernel at a fraction of the host cost of Triton's own dispatch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import triton
from torch import Tensor

from fusedlib.kernels.target import INTERPRETED, target

TUNE: dict = {}


@dataclass(frozen=True, eq=False)
class Plan:
    """A kernel's compile-time constants. Plans are cached, so they hash by identity."""

    warps: int
    ptx: bool
    pdl: int
    prefetch: int


def schedule(device: torch.device, warps: int, overlap: bool) -> dict[str, Any]:
    """Plan's fields. `warps` counts 32 lanes; `overlap` asks to start behind the last kernel."""
    gpu = target(device)
    pdl = TUNE.get("pdl", 2 * overlap) * gpu.pdl
    fetch = TUNE.get("prefetch", 64) * bool(pdl)
    return {"warps": max(warps * 32 // gpu.wave, 1), "ptx": gpu.ptx, "pdl": pdl, "prefetch": fetch}


def bucket(tokens: int) -> int:
    """The power of two that stands for this token count in a launch rule."""
    return 1 << (tokens - 1).bit_length()


def aligned(a: Tensor, b: Tensor | None) -> bool:
    return not (a.data_ptr() | (0 if b is None else b.data_ptr())) & 15


_compiled: dict[tuple[Any, ...], Any] = {}
_watchers: list[list[Callable[[], Any]]] = []
_FP8 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz)


def launch(
    kernel: Any,
    programs: int,
    tensors: tuple[Any, ...],
    strides: tuple[int, ...],
    values: tuple[float, ...],
    plan: Plan,
) -> None:
    """Run `kernel(*tensors, *strides, *values, plan)`. Any tensor but the first may be None.

    Triton specialises a kernel on dtypes, alignments and strides. Once it has seen these, the
    compiled kernel is called directly. `values` must be floats, or integers that the kernel
    declares with a fixed type and lists under `do_not_specialize`.
    """
    if not programs:
        return
    device = tensors[0].get_device()
    if device >= 0 and device != torch.cuda.current_device():
        with torch.cuda.device(device):
            return launch(kernel, programs, tensors, strides, values, plan)

    addresses = [None if t is None else t.data_ptr() for t in tensors]
    dtypes = [None if t is None else t.dtype for t in tensors]
    key = (plan, strides, *dtypes, *[a and a & 15 for a in addresses])
    if (compiled := _compiled.get(key)) is not None:
        stream = triton.runtime.driver.active.get_current_stream(device)
        compiled[programs, 1, 1](*addresses, *strides, *values, plan, stream=stream)
        return

    options = {"num_warps": plan.warps} | ({"launch_pdl": True} if plan.pdl else {})
    arguments = (*map(_as_bytes, tensors), *strides, *values, plan)
    compiled = kernel[(programs,)](*arguments, **options)
    for watcher in _watchers:
        watcher.append(lambda: kernel[(programs,)](*arguments, **options))
    # AMD's compiler also specialises on the size of each tensor's storage.
    if plan.ptx and device >= 0 and not INTERPRETED:
        if len(_compiled) > 4096:  # callers can vary strides without end
            _compiled.clear()
        _compiled[key] = compiled


def bare_launches(call: Callable[[], Any]) -> list[Callable[[], Any]]:
    """Run `call`, and return each launch that it made as a plain Triton launch."""
    _compiled.clear()
    _watchers.append(launches := [])
    try:
        call()
    finally:
        _watchers.pop()
    return launches


def _as_bytes(tensor: Tensor | None) -> Tensor | None:
    """FP8 goes in as bytes, since some targets have no FP8 pointer type."""
    return tensor.view(torch.uint8) if tensor is not None and tensor.dtype in _FP8 else tensor
