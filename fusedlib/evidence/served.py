"""The newest timings from installed engines in a set of runs, and their verdicts."""

from collections import Counter
from collections.abc import Iterable
from itertools import pairwise
from typing import Any, NamedTuple

from fusedlib.evidence.model_records import DECODE_LAYER, Step
from fusedlib.evidence.run import Run
from fusedlib.evidence.served_records import Served, ServedStep
from fusedlib.evidence.speed import step_verdict
from fusedlib.evidence.statistics import Estimate, median, paired_ratio
from fusedlib.evidence.verdict import Verdict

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
        return f"{self.served.subject.model} at batch {self.step.batch} ({self.speedup.value:.2f}x)"

    def verdict(self, looks: int = 1) -> Verdict:
        step = self.step
        return step_verdict(Step(self.served.subject, step.batch, step.context, step.us), looks)

    def to_json(self) -> dict[str, Any]:
        times = {name: median(self.step.us[arm]) for name, arm in _ARMS.items()}
        return {
            "engine": self.served.engine,
            "model": self.served.subject.model,
            "batch": self.step.batch,
            "context": self.step.context,
            "device": self.run.environment.device,
            "stale": self.run.stale,
            "floor_us": self.floor_us,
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
