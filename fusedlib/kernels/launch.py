"""Planning and launching a kernel."""

from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, Literal

import torch
from torch import Tensor

from fusedlib.kernels import Launch, watcher
from fusedlib.kernels.capture import Memory, capturing, links, mark_ours, next_start
from fusedlib.kernels.target import target

Release = Literal["at once", "after the wait", "itself"] | None
"""When a kernel lets the next one start. "At once" is fastest, unless there are so many programs
that waiting ones crowd onto a few SMs. None also keeps the kernel itself from starting early."""

_paired: set[str] = set()
"""Compiled kernels whose early form is ready too."""


@dataclass(frozen=True, eq=False)
class Plan:
    """A kernel's compile-time constants. Plans are cached, so they hash by identity."""

    warps: int
    ptx: bool
    release: Release
    prefetch: bool
    """Prefetch the inputs when started early."""
    early: bool
    """This form of the kernel starts before the previous one ends, and waits for it."""
    registers: int | None
    """Exactly so many a thread, which decides how many programs share an SM."""


def schedule(
    device: torch.device, warps: int, release: Release, prefetch: bool, registers: int | None = None
) -> dict[str, Any]:
    """Plan's fields. `warps` counts 32 lanes, whatever the target's wave."""
    gpu = target(device)
    return {
        "warps": max(warps * 32 // gpu.wave, 1),
        "ptx": gpu.ptx,
        "release": release if gpu.pdl else None,
        "prefetch": prefetch,
        "early": False,
        "registers": registers if gpu.pdl else None,
    }


def bucket(tokens: int) -> int:
    """The power of two that stands for this token count in a launch rule."""
    return 1 << (tokens - 1).bit_length()


def aligned(*tensors: Tensor | None) -> bool:
    return all(t is None or t.data_ptr() % 16 == 0 for t in tensors)


def row_stride(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.stride(0)


def optional_stride(tensor: Tensor | None) -> int | None:
    """Triton makes no kernel parameter of None."""
    return None if tensor is None else tensor.stride(0)


def launch(
    kernel: Any,
    programs: int,
    tensors: tuple[Any, ...],
    scalars: tuple[Any, ...],
    plan: Plan,
    memory: Memory = None,
) -> None:
    """Run `kernel(*tensors, *scalars, plan)`. Any tensor but the first may be None.

    A dependent launch gains about 0.6 us behind a kernel that releases it early, as ours do, and
    loses 0.25 us behind one that does not, such as a library GEMM. So it is used only in a CUDA
    graph, where the kernel before is known, and only behind one of ours.
    """
    if not programs:
        return
    arguments = (*map(_as_bytes, tensors), *scalars)
    with torch.cuda.device(tensors[0].get_device()):
        captured = plan.release and capturing(tensors[0])
        start = next_start(memory) if captured else "late"
        if start == "early":
            plan = _early(plan)
        run = partial(kernel[(programs,)], *arguments, plan, **_options(plan))
        compiled = run()
        if captured:
            mark_ours(start, memory)
        elif plan.release and compiled.hash not in _paired:  # a capture is no time to compile
            early = kernel.warmup(*arguments, _early(plan), grid=(1,), **_options(_early(plan)))
            if tensors[0].is_cuda:
                early[1, 1, 1]  # loads it
            _paired.add(compiled.hash)
    if (chain := links.get()) is not None:
        chain.append((kernel.__name__, start))
    if (launches := watcher.get()) is not None:
        launches.append(Launch(programs, tensors, (*scalars, plan), compiled, run))


@cache
def _early(plan: Plan) -> Plan:
    return replace(plan, early=True)


def _options(plan: Plan) -> dict[str, Any]:
    nvidia = {"launch_pdl": plan.early, "maxnreg": plan.registers}
    return {"num_warps": plan.warps} | {name: value for name, value in nvidia.items() if value}


def _as_bytes(tensor: Tensor | None) -> Tensor | None:
    """FP8 goes in as bytes, since some targets have no FP8 pointer type."""
    fp8 = tensor is not None and tensor.is_floating_point() and tensor.itemsize == 1
    return tensor.view(torch.uint8) if tensor is not None and fp8 else tensor
