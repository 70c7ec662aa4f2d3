"""The newest timings from installed engines in a set of runs, and their verdicts."""

from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import pairwise
from typing import Any, NamedTuple

from fusedlib.evidence.model_records import DECODE_LAYER, Serving, Step
from fusedlib.evidence.run import Run
from fusedlib.evidence.served_records import Served, ServedStep
from fusedlib.evidence.speed import step_verdict
from fusedlib.evidence.statistics import Estimate, median, paired_ratio
from fusedlib.evidence.verdict import Verdict

TPOT = "mean_tpot_ms"
_ARMS = {"stock": "off", "fusedlib": "on"}


class ServedPoint(NamedTuple):
    run: Run
    served: Served
    step: ServedStep

    @property
    def plain(self) -> bool:
        """Whether it has equal lengths and the model's own routing."""
        return not (self.step.lengths or self.step.skewed)

    @property
    def floor_us(self) -> float | None:
        return self.served.floor_us(self.step)

    @property
    def speedup(self) -> Estimate:
        return paired_ratio(self.step.us["off"], self.step.us["on"])

    @property
    def label(self) -> str:
        """Enough to find this point in a table, with its speed-up."""
        figure = f"{self.speedup.value:.2f}x" + ", stale" * self.run.stale
        if self.run.fusion == DECODE_LAYER and not self.step.launches:
            figure += ", above the batch limit"
        return f"{self.served.subject.model} at batch {self.step.batch} ({figure})"

    def verdict(self, looks: int = 1) -> Verdict:
        step = self.step
        return step_verdict(Step(self.served.subject, step.batch, step.context, step.us), looks)

    def to_json(self) -> dict[str, Any]:
        names = self.served.engine, self.served.subject.model
        step = self.step
        return _as_json(self.run, *names, step.batch, step.context, self.floor_us, step.us)


class HttpPoint(NamedTuple):
    """One workload of a comparison of two servers."""

    run: Run
    record: Serving
    verdict: Verdict

    @property
    def engine(self) -> str:
        return str(self.record.settings.get("engine"))

    @property
    def workload(self) -> tuple[int, ...]:
        """The concurrency, and a request's tokens in and out."""
        settings = self.record.settings
        sizes = [settings.get("max_concurrency") or settings.get("num_prompts")]
        sizes += [settings.get("random_input_len"), settings.get("random_output_len")]
        return tuple(int(size or 0) for size in sizes)

    @property
    def speedup(self) -> Estimate | None:
        """In time per output token. The interval allows for the luck of a launch."""
        if not ((tpot := self.verdict.metrics.get(TPOT)) and tpot.ratio):
            return None
        ends = tpot.interval
        return Estimate(1 / tpot.ratio, ends and (1 / ends[1], 1 / ends[0]))

    def to_json(self) -> dict[str, Any]:
        batch, read, written = self.workload
        us = {arm: [1000 * run[TPOT] for run in runs] for arm, runs in self.record.runs.items()}
        names = self.engine.lower(), self.record.subject.model
        return _as_json(self.run, *names, batch, read + written // 2, None, us)


def _as_json(
    run: Run,
    engine: str,
    model: str,
    batch: int,
    context: int,
    floor_us: float | None,
    us: Mapping[str, list[float]],
) -> dict[str, Any]:
    times = {name: median(us[arm]) for name, arm in _ARMS.items()}
    return {
        "engine": engine,
        "model": model,
        "batch": batch,
        "context": context,
        "device": run.environment.device,
        "stale": run.stale,
        "floor_us": floor_us,
        "us": {name: time.value for name, time in times.items()},
        "intervals": {name: time.interval for name, time in times.items()},
    }


def newest(runs: Iterable[Run], fusion: str = DECODE_LAYER) -> list[ServedPoint]:
    """The newest timing of each device, engine, model and workload."""
    points = {
        (run.environment.device, served.engine, served.subject.model, *_workload(step)): (
            ServedPoint(run, served, step)
        )
        for run in sorted(runs, key=lambda run: run.environment.created)
        if run.fusion == fusion and run.timed
        for served in run.served
        if not served.subject.failure
        for step in served.steps
    }
    return [points[key] for key in sorted(points)]


def one_layer(kernels: list[Any], layers: int) -> list[tuple[str, float, float]]:
    """The kernels from one attention launch to the next, in a layer of median duration.

    In a hybrid model, it is one of the Gated DeltaNet layers, which are the many.
    """
    kernels = sorted(kernels, key=lambda kernel: kernel[1])
    names = Counter(name for name, _, _ in kernels)
    words = ("attention", "attn", "mla", "conv1d", "gdn", "cached_kernel", "delta_prepare_kernel")
    marks = [n for n in names if names[n] > 2 * layers and any(w in n.lower() for w in words)]
    starts = [index for index, (name, _, _) in enumerate(kernels) if [name] == marks[:1]]
    spans = sorted(pairwise(starts), key=lambda span: kernels[span[1]][1] - kernels[span[0]][1])
    if not spans:
        return []
    layer = kernels[slice(*spans[len(spans) // 2])]
    zero = layer[0][1]
    return [
        (name[:160], round(start - zero, 2), round(end - zero, 2)) for name, start, end in layer
    ]


def _workload(step: ServedStep) -> tuple[Any, ...]:
    return step.skewed, step.lengths or (), step.context, step.batch
