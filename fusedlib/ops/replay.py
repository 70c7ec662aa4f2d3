"""Repeating a GPU call without checking and planning it again.

An op's outputs' layout, its launch, and every check but that for overlap depend only on its
arguments' metadata. So the first call with some metadata is watched, and later ones just allocate
and launch. That takes the host a third of the time.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from fusedlib.kernels import Launch, watch, watcher
from fusedlib.ops.overlap import Finder, overlap_finder

_MOST_KEPT = 4096
_HIP = torch.version.hip is not None


def replaying(
    body: Callable[..., Any], tensor_count: int, mutated: Sequence[int], count: Callable[[], None]
) -> Callable[..., Any]:
    """Wrap `body`, whose first `tensor_count` arguments are tensors or None."""
    known: dict[Any, tuple[Callable[[list[Any]], Any], Finder]] = {}

    def call(*args: Any) -> Any:
        tensors = args[:tensor_count]
        # A capture needs a launch that suits its place in the graph, and pays the host only once.
        if not getattr(args[0], "is_cuda", False) or torch._C._cuda_isCurrentStreamCapturing():
            return body(*args)
        try:
            addresses = [None if t is None else t.data_ptr() for t in tensors]
            layouts = [
                address and (t.shape, t.stride(), t.dtype, t.get_device(), address & 15)
                for t, address in zip(tensors, addresses)  # noqa: B905
            ]
            # AMD's compiler also looks at storage sizes.
            key = (args[tensor_count:], _HIP and _small(tensors), *layouts)
            seen = known.get((torch._C._cuda_getDevice(), key))
        except (AttributeError, TypeError):  # body names the argument that is at fault
            return body(*args)

        if seen is not None and watcher.get() is None:
            repeat, finder = seen
            if mutated:
                if _overlap(finder, *addresses):
                    return body(*args)  # which names the two
                torch._C._increment_version([tensors[i] for i in mutated if addresses[i]])
            count()
            return repeat(addresses)
        result, launches = watch(lambda: body(*args))
        if len(launches) == 1 and (replay := _record(launches[0], addresses, result)):
            if len(known) >= _MOST_KEPT:
                known.clear()
            device = launches[0].tensors[0].get_device()
            known[device, key] = replay, overlap_finder(tensors, mutated)
        return result

    return call


@lru_cache(_MOST_KEPT)
def _overlap(finder: Finder, *addresses: int | None) -> bool:
    """Addresses recur, and a look-up costs less than comparing each pair of tensors."""
    return finder(addresses) is not None


def _small(tensors: Sequence[Tensor | None]) -> tuple[bool, ...]:
    return tuple(t.untyped_storage().nbytes() < 2**31 for t in tensors if t is not None)


def _record(launch: Launch, given: list[Any], result: Any) -> Callable[[list[Any]], Any] | None:
    """A function that repeats the launch on other inputs, or None if it did more than launch."""
    outputs = [result] if isinstance(result, Tensor) else list(result or ())
    present = [address for address in given if address is not None]
    known = [*given, *(t.data_ptr() for t in outputs), None]
    used = [None if t is None else t.data_ptr() for t in launch.tensors]
    if launch.compiled is None or len(set(present)) < len(present) or set(used) - set(known):
        return None  # interpreted, aliased or copied
    if any(t.data_ptr() not in used for t in outputs):
        return None  # torch computed an output

    slots = [-1 if address is None else known.index(address) for address in used]
    layouts = [(tuple(t.shape), t.stride(), t.dtype) for t in outputs]
    shape: Any = {Tensor: lambda made: made[0], list: list, tuple: tuple}.get(type(result))
    kernel, device = launch.compiled, launch.tensors[0].get_device()
    run, programs, constants = kernel.run, launch.programs, launch.constants
    handles = (kernel.function, kernel.packed_metadata, None, None, None)  # no profiler hooks
    # Inductor's generated code allocates and finds its stream through the same two functions.
    empty = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
    stream = torch._C._cuda_getCurrentRawStream

    def replay(addresses: list[Any]) -> Any:
        made = [empty(*layout) for layout in layouts]
        addresses += [t.data_ptr() for t in made]
        addresses.append(None)
        run(programs, 1, 1, stream(device), *handles, *[addresses[i] for i in slots], *constants)
        return shape and shape(made)

    return replay
