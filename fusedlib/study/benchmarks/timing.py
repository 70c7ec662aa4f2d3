"""Clocks for kernels that take a microsecond: CUDA graphs, replayed in turn on a cold cache."""

import gc
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache, partial
from typing import Any

import numpy as np
import torch

Call = Callable[[], Any]


class Graph:
    """Calls captured in order. Their results are kept, so that each writes to its own memory."""

    def __init__(self, calls: Iterable[Call]) -> None:
        self._graph = torch.cuda.CUDAGraph()
        self._calls = list(calls)
        stream = _capture_stream(torch.cuda.current_device())
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for call in self._calls[:2]:  # compiles, and makes libraries' workspaces
                call()
            gc.disable()  # freeing another graph would spoil this capture
            self._graph.capture_begin()
            try:
                self._results = [call() for call in self._calls]
            finally:
                gc.enable()
                self._graph.capture_end()
        torch.cuda.current_stream().wait_stream(stream)
        self.replay = self._graph.replay
        self.replay()


@cache
def _capture_stream(device: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def time_graphs(graphs: Mapping[str, Graph], rounds: int) -> dict[str, np.ndarray]:
    """Microseconds per replay, one sample a round.

    Before each replay, reading five times the L2's size evicts every input and leaves no dirty
    line. It also keeps the GPU busy while the host submits the graph.
    """
    l2_bytes = torch.cuda.get_device_properties().L2_cache_size
    filler = torch.zeros(max(5 * l2_bytes, 2**28) // 4, device="cuda")
    events: dict[str, list[Any]] = {name: [] for name in graphs}
    for name in in_turn(list(graphs), rounds):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        filler.sum()
        start.record()
        graphs[name].replay()
        end.record()
        events[name].append((start, end))
    torch.cuda.synchronize()
    return {name: np.array([1e3 * a.elapsed_time(b) for a, b in e]) for name, e in events.items()}


def time_host(calls: Mapping[str, Call], rounds: int, repeats: int = 100) -> dict[str, list[float]]:
    """Host microseconds per call, one sample a round. The GPU's queue never fills."""
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for name in in_turn(list(calls), rounds):
        call = calls[name]
        call()
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        samples[name].append(round((time.perf_counter() - start) * 1e6 / repeats, 2))
    return samples


def copy_bandwidth(rounds: int) -> float:
    """Bytes read and written per microsecond by the best of a few plain copy kernels."""
    from fusedlib.kernels.copy import copy

    source = torch.randn(2**27, device="cuda")
    result = torch.empty_like(source)
    graphs = {str(b): Graph([partial(copy, source, result, b)] * 4) for b in (512, 1024, 4096)}
    fastest = min(float(np.median(us)) for us in time_graphs(graphs, rounds).values())
    return round(4 * 2 * source.nbytes / fastest)


def in_turn(names: list[str], rounds: int) -> Iterator[str]:
    """Each round starts one arm later, so that no arm always goes first."""
    for i in range(rounds):
        yield from names[i % len(names) :] + names[: i % len(names)]
