"""The newest evidence in a set of runs, gathered by fusion, device and model."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

from fusedlib.evidence import timings
from fusedlib.evidence.accuracy import accuracy_verdict
from fusedlib.evidence.kernel_records import OURS, Bench
from fusedlib.evidence.run import Run
from fusedlib.evidence.speed import serving_verdict, step_verdict
from fusedlib.evidence.statistics import Estimate, median
from fusedlib.evidence.timings import Point
from fusedlib.evidence.verdict import Verdict, recommendation

MODEL_PARTS = ("steps", "serving", "overhead", "logits", "scores")

_WEIGHT = ("regression", "trade-off", "gain", "equivalent", "inconclusive")


@dataclass(frozen=True)
class Kernels:
    """One fusion's microbenchmark on one device."""

    run: Run
    bench: Bench

    @cached_property
    def points(self) -> list[Point]:
        return timings.points(self.run.fusion, self.bench)


@dataclass(frozen=True)
class ModelStudy:
    """One model with one fusion off and on."""

    fusion: str
    model: str
    runs: dict[str, Run] = field(default_factory=dict)
    """The newest run that holds each of MODEL_PARTS."""

    def records(self, part: str) -> list[Any]:
        found = getattr(self.runs[part], part) if part in self.runs else []
        return [record for record in found if record.subject.model == self.model]

    @cached_property
    def step_verdicts(self) -> list[Verdict]:
        return [step_verdict(step) for step in self.records("steps")]

    @cached_property
    def serving_verdicts(self) -> list[Verdict]:
        devices = {run.environment.device for run in self.speed_runs}
        steps = self.records("steps") if len(devices) == 1 else []
        return [serving_verdict(serving, steps) for serving in self.records("serving")]

    @property
    def speed_runs(self) -> list[Run]:
        return [self.runs[part] for part in ("steps", "serving") if part in self.runs]

    @property
    def speed(self) -> Verdict | None:
        """A served model's verdict where there is one, else a bare decode step's."""
        return _weightiest(self.serving_verdicts or self.step_verdicts)

    @cached_property
    def accuracy(self) -> Verdict | None:
        return _weightiest(
            accuracy_verdict(logits, scores)
            for logits in self.records("logits") or [None]
            for scores in self.records("scores") or [None]
        )

    @property
    def verdicts_by_part(self) -> dict[str, list[Verdict]]:
        """The verdicts, under the part that each mainly rests on."""
        lead = "logits" if self.accuracy and self.accuracy.primary == "mean_kl" else "scores"
        accuracy = {lead: [self.accuracy]} if self.accuracy else {}
        return {"steps": self.step_verdicts, "serving": self.serving_verdicts, **accuracy}


class Summary:
    """For each part of each fusion, on each device or model, the newest run that has it."""

    def __init__(self, runs: Iterable[Run], live: Run | None = None) -> None:
        """`runs` come oldest first. `live` is a run that was made just now."""
        self.live = live
        self.runs = [*runs, live] if live else list(runs)
        self.checks = _standing_checks(self.runs)
        timed = [run for run in self.runs if not run.environment.interpreted]
        benches = {_place(run): Kernels(run, run.bench) for run in timed if run.bench}
        self.kernels = list(benches.values())
        models: dict[tuple[str, str, bool], ModelStudy] = {}
        for run in self.runs:
            for part in MODEL_PARTS:
                accuracy = part in ("logits", "scores")
                if run.environment.interpreted and not accuracy:
                    continue  # interpreter time is never shown as speed
                for record in getattr(run, part):
                    # A live accuracy run is often short, so it stands beside the recorded one.
                    key = run.fusion, record.subject.model, accuracy and run is live
                    models.setdefault(key, ModelStudy(*key[:2])).runs[part] = run
        self.models = list(models.values())

    @property
    def sources(self) -> list[Run]:
        """The runs that no newer one replaced altogether."""
        used = [*self.checks, *(kernels.run for kernels in self.kernels)]
        used += [run for study in self.models for run in study.runs.values()]
        return list({id(run): run for run in used}.values())

    def newest_kernels(self, fusion: str | None = None) -> Kernels | None:
        """The latest benchmark of a fusion on any device; by default, of any fusion."""
        age = {id(run): index for index, run in enumerate(self.runs)}
        found = [kernels for kernels in self.kernels if fusion in (None, kernels.run.fusion)]
        return max(found, key=lambda kernels: age[id(kernels.run)], default=None)

    def verdicts(self, fusion: str) -> tuple[Verdict | None, Verdict | None]:
        """Speed and accuracy over a fusion's models: served ones first, then the worst news."""
        studies = [study for study in self.models if study.fusion == fusion]
        served = [study for study in studies if study.serving_verdicts]
        speed = _weightiest(study.speed for study in served or studies)
        return speed, _weightiest(study.accuracy for study in studies)

    def advice(self, fusion: str) -> str:
        """Whether to switch the fusion on. No gain outweighs a failed check."""
        checks = [check for run in self.checks if run.fusion == fusion for check in run.checks]
        failing = dict.fromkeys(check.backend for check in checks if check.status == "failed")
        if failing:
            return f"Leave it off with {', '.join(failing)}: it fails its checks."
        return recommendation(*self.verdicts(fusion))

    def to_json(self) -> dict[str, Any]:
        """A part with no data is None."""
        kernels = [
            {"fusion": point.fusion, "case": point.timing.case, "tokens": point.timing.tokens}
            | {"mode": point.timing.mode, "floor_us": point.floor_us}
            | _origin(found.run)
            | _times(point.us)
            | {"missing": point.timing.missing, "below_floor": point.below_floor}
            for found in self.kernels
            for point in found.points
        ]
        steps = [
            {"fusion": study.fusion, "batch": step.batch, **asdict(step.subject)}
            | {"context": step.context, "prefill": step.prefill}
            | {"floor_us": sum(step.floor_us.values()) or None}
            | _origin(study.runs["steps"])
            | _times({OURS: median(step.us["on"]), "best_peers": median(step.us["off"])})
            for study in self.models
            for step in study.records("steps")
        ]
        studies = [
            {"fusion": study.fusion, "model": study.model}
            | {"stale": any(run.stale for run in study.runs.values())}
            | {"speed": study.speed and study.speed.to_json()}
            | {"accuracy": study.accuracy and study.accuracy.to_json()}
            for study in self.models
            if study.speed or study.accuracy
        ]
        failed = [
            {"fusion": run.fusion, **asdict(check), **_origin(run)}
            for run in self.checks
            for check in run.checks
            if check.status == "failed"
        ]
        parts = {"kernels": kernels, "steps": steps, "studies": studies, "failed_checks": failed}
        return {name: part or None for name, part in parts.items()}


def _standing_checks(runs: list[Run]) -> list[Run]:
    """The newest checks of each place, and older ones with a failure that none has settled."""
    standing: list[Run] = []
    for run in runs:
        if run.checks:
            standing = [old for old in standing if _stands(old, run)] + [run]
    return standing


def _stands(old: Run, new: Run) -> bool:
    if _place(old) != _place(new):
        return True
    failed = {(c.backend, c.case, c.input) for c in old.checks if c.status == "failed"}
    rerun = {(c.backend, c.case, c.input) for c in new.checks if c.status != "skipped"}
    return old.kernel_hashes == new.kernel_hashes and bool(failed - rerun)


def _place(run: Run) -> tuple[str, str]:
    return run.fusion, run.environment.device


def _weightiest(verdicts: Iterable[Verdict | None]) -> Verdict | None:
    def rank(verdict: Verdict) -> int:
        return (*_WEIGHT, verdict.verdict).index(verdict.verdict)

    return min(filter(None, verdicts), key=rank, default=None)


def _origin(run: Run) -> dict[str, Any]:
    return {"device": run.environment.device, "stale": run.stale}


def _times(us: Mapping[str, Estimate]) -> dict[str, Any]:
    return {
        "us": {name: time.value for name, time in us.items()},
        "intervals": {name: time.interval for name, time in us.items()},
    }
