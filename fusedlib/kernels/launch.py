"""Planning and launching a kernel."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fusedlib.kernels import Launch, watcher
from fusedlib.kernels.target import target

TUNE: dict = {}


@dataclass(frozen=True, eq=False)
class Plan:
    """A kernel's compile-time constants. Plans are cached, so they hash by identity."""

    warps: int
    ptx: bool
    pdl: int
    prefetch: int
    ahead: int


def schedule(device: torch.device, warps: int, overlap: bool) -> dict[str, Any]:
    """Plan's fields. `warps` counts 32 lanes; `overlap` asks to start behind the last kernel."""
    gpu = target(device)
    pdl = TUNE.get("pdl", 2 * overlap) * gpu.pdl
    fetch = TUNE.get("prefetch", 0) * gpu.pdl
    return {"warps": max(warps * 32 // gpu.wave, 1), "ptx": gpu.ptx, "pdl": pdl, "prefetch": fetch, "ahead": TUNE.get("ahead", 0)}


def bucket(tokens: int) -> int:
    """The power of two that stands for this token count in a launch rule."""
    return 1 << (tokens - 1).bit_length()


def aligned(*tensors: Tensor | None) -> bool:
    return all(t is None or t.data_ptr() % 16 == 0 for t in tensors)


def launch(
    kernel: Any, programs: int, tensors: tuple[Any, ...], scalars: tuple[Any, ...], plan: Plan
) -> None:
    """Run `kernel(*tensors, *scalars, plan)`. Any tensor but the first may be None."""
    if not programs:
        return
    options = {"num_warps": plan.warps} | ({"launch_pdl": True} if plan.pdl not in (0, 5) else {})
    run = partial(kernel[(programs,)], *map(_as_bytes, tensors), *scalars, plan, **options)
    with torch.cuda.device(tensors[0].get_device()):
        compiled = run()
    if (launches := watcher.get()) is not None:
        launches.append(Launch(programs, tensors, (*scalars, plan), compiled, run))


def _as_bytes(tensor: Tensor | None) -> Tensor | None:
    """FP8 goes in as bytes, since some targets have no FP8 pointer type."""
    return tensor.view(torch.uint8) if tensor is not None and tensor.is_floating_point() and tensor.itemsize == 1 else tensor
