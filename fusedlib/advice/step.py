"""Finding the steady decode step in a trace, and splitting its wall time among its kernels."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np

from fusedlib.advice.kernels import classify, short
from fusedlib.advice.trace import Trace, read_trace
from fusedlib.errors import InputError

LAUNCH_GAP_US = 5
"""A shorter pause is the gap between two launches. In a longer one the GPU waits for the host."""
_MOST_SEQUENCES = 512


class Kernel(NamedTuple):
    name: str
    kind: str
    start: float
    end: float
    stream: float


@dataclass(frozen=True)
class TracedStep:
    """The median of a trace's steady decode steps."""

    device: str | None
    periods: list[float]
    """From the start of each such step to the start of the next, in µs."""
    graphed: bool
    batch: int | None
    """Where a kernel's grid shows it."""
    classes: dict[str, float]
    """Wall time, which adds up to the step."""
    launch_gaps_us: float
    """The part of the idle time that lies between launches."""
    kernels: list[Kernel]
    shares: list[float]
    """Each kernel's part of the wall time."""

    @property
    def step_us(self) -> float:
        return sum(self.classes.values())

    @property
    def layer(self) -> range:
        """The kernels from a middle layer's attention up to the next layer's."""
        names = Counter(kernel.name for kernel in self.kernels if kernel.kind == "attention")
        anchor = max(names, key=names.__getitem__, default=None)
        places = [i for i, kernel in enumerate(self.kernels) if kernel.name == anchor]
        middle = len(places) // 2
        return range(places[middle - 1], places[middle]) if middle else range(0)


def traced_step(path: str | Path) -> TracedStep:
    trace = read_trace(Path(path).expanduser())
    kinds = np.array([classify(name) for name in trace.names])
    attends, samples = ((kinds == kind)[trace.name] for kind in ("attention", "sampling"))
    graphed = _alike(_graph_starts(trace, attends))
    steps = graphed or _alike(_after_sampling(attends, samples))
    steps = [step for step in steps if (_tokens(trace, step) or 1) <= _MOST_SEQUENCES]
    if not steps:
        raise InputError(
            f"{path}: the trace has no steady decode step: no CUDA graph with attention, and no "
            "pass from attention to sampling, repeats in it. Profile at least four decode steps"
        )
    steps.sort(key=lambda step: trace.start[step.stop] - trace.start[step.start])
    periods = [float(trace.start[step.stop] - trace.start[step.start]) for step in steps]
    splits = []
    for index in sorted({(len(steps) - 1) // 2, len(steps) // 2}):
        kernels = _kernels(trace, kinds, steps[index])
        shares, gaps = _shares(kernels, periods[index])
        split: dict[str, float] = defaultdict(float, idle=sum(gaps))
        for kernel, share in zip(kernels, shares, strict=True):
            split[kernel.kind] += share
        splits.append(split)
    classes = {
        kind: fmean(split[kind] for split in splits) for kind in [*splits[0], *split, "other"]
    }
    return TracedStep(
        trace.device and short(trace.device),
        periods,
        bool(graphed),
        _tokens(trace, steps[0]),
        dict(sorted(classes.items(), key=lambda item: -item[1])),
        min(sum(gap for gap in gaps if gap < LAUNCH_GAP_US), classes["idle"]),
        kernels,
        shares,
    )


def _graph_starts(trace: Trace, attends: np.ndarray) -> list[range]:
    """From each replay of the most used CUDA graph that holds attention to the next replay."""
    launches, first, inverse, sizes = np.unique(
        trace.launch, return_index=True, return_inverse=True, return_counts=True
    )
    whole = (launches != 0) & (np.bincount(inverse, attends) > 1)
    # A graph is known by its kernels and their grids, which differ from batch to batch.
    marks = np.bincount(inverse, (trace.name + 1) * (trace.blocks + 1))
    used: Counter[float] = Counter()
    for mark, size in zip(marks[whole], sizes[whole], strict=True):
        used[mark] += size
    if not used:
        return []
    starts = np.sort(first[whole & (marks == used.most_common(1)[0][0])])
    return [range(*pair) for pair in pairwise(starts)]


def _after_sampling(attends: np.ndarray, samples: np.ndarray) -> list[range]:
    """From the first sampling kernel after a forward pass to the first after the next."""
    marked = np.flatnonzero(attends | samples)
    turns = marked[1:][samples[marked[1:]] & attends[marked[:-1]]]
    passes = np.cumsum(attends)
    return [range(a, b) for a, b in pairwise(turns) if passes[b] - passes[a] > 1]


def _alike(steps: list[range]) -> list[range]:
    """Those with about the usual number of kernels, and so with no prefill in them."""
    if not steps:
        return []
    lengths = Counter(map(len, steps))
    usual = min(lengths, key=lambda length: (-lengths[length], length))
    alike = [step for step in steps if abs(len(step) - usual) <= 0.05 * usual]
    return alike if len(alike) > 1 else []


def _tokens(trace: Trace, step: range) -> int | None:
    """vLLM's cache write has one block for each token."""
    for name in np.unique(names := trace.name[step.start : step.stop]):
        if "reshape_and_cache_flash_kernel" in trace.names[name]:
            return int(trace.blocks[step.start + np.argmax(names == name)]) or None
    return None


def _kernels(trace: Trace, kinds: np.ndarray, step: range) -> list[Kernel]:
    zero = trace.start[step.start]
    labels = {name: short(trace.names[name]) for name in set(trace.name[step.start : step.stop])}
    kernels = [
        Kernel(
            labels[trace.name[i]],
            str(kinds[trace.name[i]]),
            float(trace.start[i] - zero),
            float(trace.end[i] - zero),
            float(trace.stream[i]),
        )
        for i in step
    ]
    return _with_head(kernels)


def _with_head(kernels: list[Kernel]) -> list[Kernel]:
    """The last GEMM makes the logits."""
    gemms = [
        i for i, k in enumerate(kernels) if k.kind == "gemm" and "reduce" not in k.name.lower()
    ]
    return [k._replace(kind="head") if [i] == gemms[-1:] else k for i, k in enumerate(kernels)]


def _shares(kernels: list[Kernel], period: float) -> tuple[list[float], list[float]]:
    """Each kernel's wall time, and the pauses in which none ran.

    Under PDL a kernel starts early and waits, so on one stream an instant belongs to the oldest
    kernel still running. Streams that are busy at once share it equally.
    """
    busy_until: dict[float, float] = defaultdict(float)
    edges = [(period, 0, -1)]
    for index, kernel in enumerate(kernels):
        start, end = max(kernel.start, busy_until[kernel.stream]), min(kernel.end, period)
        if start < end:
            edges += [(start, 1, index), (end, 0, index)]
            busy_until[kernel.stream] = end
    shares, gaps, now = [0.0] * len(kernels), [], 0.0
    running: set[int] = set()
    for time, starts, index in sorted(edges):
        for other in running:
            shares[other] += (time - now) / len(running)
        if not running:
            gaps.append(time - now)
        (running.add if starts else running.discard)(index)
        now = time
    return shares, gaps
