"""The microbenchmark: our kernel and its peers on the same inputs, alone and between GEMMs."""

import multiprocessing
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from fusedlib.errors import FusedlibError
from fusedlib.evidence.kernel_records import COMPILED, OURS, HostCost, Mode, Timing
from fusedlib.fusions.fusion import Adapter, Awkward, Case, Fusion, Inputs
from fusedlib.kernels import watch
from fusedlib.study.benchmarks.timing import Call, Graph, time_graphs, time_host
from fusedlib.study.checks.awkward import AWKWARD, PLAIN
from fusedlib.study.checks.check import Kernel, check_one
from fusedlib.study.gpu_lock import gpu_turn

TOKENS = (1, 4, 16, 64, 256, 1024, 4096, 16384)
ROUNDS = 15
GRAPH_BYTES = 1.5e9  # so that what is still in L2 when a replay ends is about 2% of its traffic
GEMM_DEPTH = 512


@dataclass(frozen=True)
class Contest:
    """One input size, with the kernels under study. The fusion adds its peers."""

    fusion: Fusion
    kernels: Mapping[str, Kernel]
    case: Case
    tokens: int
    dtype: torch.dtype
    seed: int = 0
    layout: str = PLAIN.name
    """The name of the awkward input that lays out the activations."""

    @property
    def awkward(self) -> Awkward:
        return next(awkward for awkward in AWKWARD if awkward.name == self.layout)

    def adapters(self) -> dict[str, Adapter]:
        own = {name: partial(partial, kernel) for name, kernel in self.kernels.items()}
        return {**own, **self.fusion.peers()}

    def inputs(self) -> Inputs:
        inputs = self.fusion.inputs(self.case, self.tokens, self.dtype, "cuda")
        return self.awkward.changed(self.fusion, inputs)


def bench(points: Sequence[Contest], jobs: int = 1) -> list[Timing]:
    """Time each point in both modes.

    With several jobs, processes compile their shares side by side, then take turns at the GPU.
    """
    if (jobs := min(jobs, len(points))) == 1:
        shares = [_work(points)]
    else:
        with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
            shares = list(pool.map(_work, [points[i::jobs] for i in range(jobs)]))
    return [timing for i in range(len(points)) for timing in shares[i % jobs][i // jobs]]


@torch.no_grad()
def _work(points: Sequence[Contest]) -> list[list[Timing]]:
    with gpu_turn(timed=False):
        for point in _progress(points, "compile"):
            for adapter in point.adapters().values():
                with suppress(Exception):  # time_point meets it again, and records it
                    adapter(**point.inputs())()
            torch.cuda.empty_cache()
    with gpu_turn(timed=True):
        return [time_point(point) for point in _progress(points, "time")]


def _progress(points: Sequence[Contest], doing: str) -> Any:
    return tqdm(points, f"{doing} {points[0].fusion.name}", leave=False, disable=None)


def time_point(point: Contest) -> list[Timing]:
    torch.cuda.empty_cache()  # frees the last point's graphs, which a capture cannot do
    adapters, missing = _checked(point)
    size = point.fusion.bytes(point.case, point.tokens, point.dtype)
    count = min(max(int(GRAPH_BYTES / size), 4), 128)
    with torch.random.fork_rng([torch.cuda.current_device()]):
        torch.manual_seed(point.seed)
        sets = [point.inputs() for _ in range(count)]
        gemms = _gemms([inputs[point.fusion.activations[0]] for inputs in sets])
    calls = {name: [adapter(**inputs) for inputs in sets] for name, adapter in adapters.items()}

    def record(mode: Mode, us: Mapping[str, Any]) -> Timing:
        samples = {name: (us[name] / count).round(3).tolist() for name in calls}
        return Timing(point.case.name, point.tokens, mode, size, samples, missing)

    alone = time_graphs({name: Graph(arm) for name, arm in calls.items()}, ROUNDS)
    chains = {name: Graph(_between(gemms, arm)) for name, arm in calls.items()}
    chained = time_graphs(chains | {"": Graph([*gemms, gemms[0]])}, ROUNDS)
    added = {name: chained[name] - chained[""] for name in calls}
    return [record("alone", alone), record("between_gemms", added)]


@torch.no_grad()
def host_cost(point: Contest) -> HostCost:
    """What one call costs the host, with no CUDA graph. Only the peers' outputs are ready-made."""
    with gpu_turn(timed=False):
        inputs, kernel = point.inputs(), point.kernels[OURS]
        calls = {name: adapter(**inputs) for name, adapter in _checked(point)[0].items()}
        if launches := watch(calls[OURS])[1]:
            compiled = torch.compile(lambda given: kernel(**given), fullgraph=True, dynamic=False)
            compiled(inputs)
            calls |= {"triton": launches[0].again, COMPILED: partial(compiled, inputs)}
    with gpu_turn(timed=True):
        return HostCost(point.case.name, time_host(calls, ROUNDS))


def _checked(point: Contest) -> tuple[dict[str, Adapter], dict[str, str]]:
    """The arms whose output is right at this size, and why each other one is left out."""
    passed, missing = {}, {}
    for name, adapter in point.adapters().items():
        outcome = check_one(
            point.fusion, name, partial(_once, adapter), point.case, point.awkward,
            point.tokens, point.dtype, torch.device("cuda"), point.seed, guard_inputs=False,
        )  # fmt: skip
        if outcome.status == "passed":
            passed[name] = adapter
            continue
        prefix = "failed its check: " if outcome.status == "failed" else ""
        missing[name] = prefix + outcome.detail
        if name in point.kernels:
            where = f"{point.case.name} at {point.tokens} tokens"
            raise FusedlibError(f"{name} cannot be timed on {where}: {missing[name]}")
    return passed, missing


def _once(adapter: Adapter, **inputs: Any) -> Any:
    return adapter(**inputs)()


def _gemms(activations: Sequence[Tensor]) -> list[Callable[[], Tensor]]:
    """For each activation, a GEMM that fills the buffer that it lies in with unit normals."""
    buffers = [(x if x._base is None else x._base).flatten(1) for x in activations]
    if buffers[0].itemsize == 1:  # no GEMM writes FP8 codes, so these fill buffers of their own
        buffers = [torch.empty_like(x, dtype=torch.bfloat16) for x in buffers]
    tokens, width = buffers[0].shape
    left = buffers[0].new_empty(tokens, GEMM_DEPTH).normal_()
    right = buffers[0].new_empty(width, GEMM_DEPTH).normal_(0, GEMM_DEPTH**-0.5).T
    return [partial(torch.mm, left, right, out=buffer) for buffer in buffers]


def _between(gemms: Sequence[Call], calls: Sequence[Call]) -> Iterator[Call]:
    for gemm, call in zip(gemms, calls, strict=True):
        yield from (gemm, call)
    yield gemms[0]
