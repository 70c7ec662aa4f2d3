"""A model's time per output token on one GPU: recorded, forecast, or only its floor."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from statistics import median
from typing import NamedTuple

from fusedlib.advice.devices import Device, known_device
from fusedlib.advice.forecast import (
    FEWEST_MODELS,
    Fit,
    LeftOut,
    Sample,
    Shape,
    leave_one_out,
    names,
    samples,
    work,
)
from fusedlib.evidence.run import Run
from fusedlib.evidence.served import newest

LITTLE = 1.05
_SAME_CONTEXT = 0.1


class Estimate(NamedTuple):
    batch: int
    context: int
    floor_us: float
    basis: str
    """Where the times come from, or why there are none."""
    stock_us: float | None = None
    fusedlib_us: float | None = None
    speedup: float | None = None
    speedup_range: tuple[float, float] | None = None
    measured: bool = False

    @property
    def loses(self) -> bool:
        """Any loss that shows in print, but for a small one within a record's noise."""
        noisy = self.measured and self.speedup_range and self.speedup_range[1] >= 1
        return round(self.speedup or 1, 2) < (1 / LITTLE if noisy else 1)

    @property
    def surely_loses(self) -> bool:
        return self.loses and (self.speedup_range or (1, 1))[1] < 1

    @property
    def gains(self) -> bool:
        """A record counts beyond its noise, and a forecast only if it is more than a little."""
        if self.measured and self.speedup_range:
            return self.speedup_range[0] > 1
        return (self.speedup or 1) >= LITTLE


class Records:
    """The served runs of the newest recorded release of one engine on one GPU."""

    def __init__(self, runs: Sequence[Run], device: Device, engine: str) -> None:
        self.device, self.engine = device, engine
        points = [point for point in newest(runs) if point.served.engine.split()[0] == engine]
        if here := [p for p in points if known_device(p.run.environment.device) == device]:
            self.engine = max(here, key=lambda p: p.run.environment.created).served.engine
        self._here = [point for point in here if point.served.engine == self.engine]
        by_device: dict[Device | None, list[Sample]] = defaultdict(list)
        for sample in samples(point for point in points if point.served.engine == self.engine):
            by_device[known_device(sample.device)].append(sample)
        by_device.pop(None, None)
        self.samples = self.taught = by_device[device]
        if 0 < len(names(self.samples)) < FEWEST_MODELS:
            # This GPU's few runs cannot fit the costs, but they can test those of another.
            best = max(by_device.values(), key=lambda found: len(names(found)))
            self.taught = best if len(names(best)) >= FEWEST_MODELS else self.samples
        self.borrowed = self.taught is not self.samples
        copies = [sample.point.served.copy_bytes_per_us or 0 for sample in self.samples]
        self.bandwidth = median(copies) if copies else device.terabytes_per_s * 1e6
        """Bytes a microsecond: of a recorded copy, or else the nominal peak."""

    @cached_property
    def fit(self) -> Fit:
        return Fit(self.taught)

    @cached_property
    def left_out(self) -> list[LeftOut]:
        if len(names(self.taught)) < FEWEST_MODELS:
            return []
        return leave_one_out(self.taught + self.samples * self.borrowed, self.taught)

    @property
    def worst_error(self) -> float | None:
        return max((abs(r.error) for r in self.left_out if r.error is not None), default=None)

    @property
    def runs(self) -> list[Run]:
        return [sample.point.run for sample in self.samples + self.taught]

    def estimate(self, shape: Shape, batch: int, context: int) -> Estimate:
        step_work = work(shape, batch, context, self.bandwidth)
        found = Estimate(batch, context, step_work.floor, "")
        if batch * shape.tokens > shape.limit:
            why = f"above {shape.limit} tokens a step, " * bool(shape.limit)
            return found._replace(basis=f"{why}the engine's own kernels run", speedup=1.0)
        if sample := self._recorded(shape, batch, context):
            step, speedup = sample.point.step, sample.point.speedup
            basis = "recorded" + ", stale" * sample.point.run.stale
            return Estimate(
                batch, step.context, sample.work.floor, basis, sample.stock, sample.ours,
                speedup.value, speedup.interval, measured=True,
            )  # fmt: skip
        if (error := self.worst_error) is None:
            few = f"fewer than {FEWEST_MODELS} models are" if self.samples else "no model is"
            return found._replace(basis=f"no forecast: {few} timed in process on this GPU")
        if missing := self.fit.lacks(shape):
            return found._replace(basis=f"no forecast: it is fitted to runs with no {missing}")
        stock, ours = self.fit(step_work)
        # No run shows that the host can drive steps faster than the fastest one recorded.
        fastest = min(min(sample.stock, sample.ours) for sample in self.taught)
        low, basis = max(stock, fastest) / max(ours, fastest), "forecast"
        if self.borrowed:
            basis += f" with the costs of {self.taught[0].device}"
        if untested := self.fit.untested(shape):
            basis += f", untested for: {', '.join(untested)}"
        if batch > max(sample.point.step.batch for sample in self.fit.fitted):
            basis += ", beyond the recorded batches"
        if shape.model.ranks > 1:
            low, basis = 1, f"{basis}, without the all-reduces"
        # An error is a share of the true speed-up, so the range divides by it.
        limits = min(low, stock / ours) / (1 + error), stock / ours / max(1 - error, 0.01)
        return Estimate(batch, context, step_work.floor, basis, stock, ours, stock / ours, limits)

    def _recorded(self, shape: Shape, batch: int, context: int) -> Sample | None:
        found = (
            sample
            for sample in (samples(self._here, shape.tokens) if shape.tokens > 1 else self.samples)
            if sample.point.step.batch == batch
            and abs(sample.point.step.context - context) <= _SAME_CONTEXT * context
            and sample.chained
            and sample.shape.identity == shape.identity
        )
        return next(found, None)
