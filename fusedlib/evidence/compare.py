"""Two runs of one fusion side by side: what got slower, and what stopped being right."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from fusedlib.errors import InputError
from fusedlib.evidence.design import allowance
from fusedlib.evidence.kernel_records import OURS
from fusedlib.evidence.model_records import Subject
from fusedlib.evidence.run import Run
from fusedlib.evidence.statistics import Estimate, median
from fusedlib.evidence.summary import Summary
from fusedlib.evidence.timings import LOSS, ratio, subject

Finding = Literal["slower", "faster", "same", "unresolved", "only in A", "only in B"]
_FEWEST = 3
"""Of two rounds each, one run's times both lie above the other's in one comparison of six."""


@dataclass(frozen=True)
class Pair:
    """One time of the kernel under study, in microseconds, in run A and in run B."""

    what: str
    a: Estimate | None
    b: Estimate | None
    finding: Finding

    @property
    def ratio(self) -> Estimate | None:
        return ratio(self.b, self.a) if self.a and self.b else None


@dataclass(frozen=True)
class Comparison:
    pairs: list[Pair]
    failures: list[str]
    """Checks that fail in B, kernels that it could not time, and harm to accuracy."""

    @property
    def regressed(self) -> bool:
        return bool(self.failures) or any(pair.finding == "slower" for pair in self.pairs)


def compare(a: Run, b: Run, tolerance: float = LOSS) -> Comparison:
    """Set B against A. A time changed if it moved by over `tolerance` and the intervals part."""
    if not 0 <= tolerance < 1:
        raise InputError(f"tolerance: a share from 0 to below 1, such as 0.03, not {tolerance}")
    if a.fusion != b.fusion:
        raise InputError(f"the runs are of different fusions: {a.fusion} and {b.fusion}")
    old, new = dict(_times(a)), dict(_times(b))
    shared = old.keys() & new.keys()
    if shared and a.environment.device != b.environment.device:
        devices = f"{a.environment.device} and {b.environment.device}"
        raise InputError(f"times from different devices cannot be compared: {devices}")
    failures = list(_failures(b))
    judged = [bool(run.checks or run.logits or run.scores) for run in (a, b)]
    if not shared and not failures and (old or not all(judged)):
        raise InputError("the runs have no measurement in common")
    pairs = [
        Pair(what, old.get(what), new.get(what), _finding(old.get(what), new.get(what), tolerance))
        for what in old | new
    ]
    return Comparison(pairs, failures)


def _times(run: Run) -> Iterator[tuple[str, Estimate]]:
    def timed(what: str, samples: Sequence[float] | None) -> list[tuple[str, Estimate]]:
        if not samples or run.environment.interpreted:
            return []
        time = median(samples)
        return [(what, time if len(samples) >= _FEWEST else Estimate(time.value))]

    for timing in run.bench.timings if run.bench else []:
        case, mode = run.case_name(timing.case), timing.mode.replace("_", " ")
        what = f"{case}, {timing.tokens:,} tokens, {mode}"
        yield from timed(what, timing.us.get(subject(timing)))
    if run.bench and run.bench.host:
        yield from timed(f"{run.case_name(run.bench.host.case)}, host", run.bench.host.us.get(OURS))
    for step in run.steps:
        decode = f"decode step at batch {step.batch}, context {step.context}"
        what = f"prefill of {step.context} tokens" if step.prefill else decode
        yield from timed(f"{_model(step.subject)}, {what}", step.us.get("on"))
    for serving in run.serving:
        rates = [result.get("output_throughput", 0) for result in serving.runs.get("on", [])]
        cap = serving.settings.get("max_concurrency")
        load = serving.workload + (f" at concurrency {cap:g}" if cap else "")
        what = f"{_model(serving.subject)}, serving {load}, per output token"
        launches = {result.get("launch") for result in serving.runs.get("on", [])}
        for _, time in timed(what, [1e6 / rate for rate in rates if rate > 0]):
            yield what, _of_one_launch(time) if len(launches - {None}) == 1 else time


def _of_one_launch(time: Estimate) -> Estimate:
    """The time with half the allowance between two launches, whose luck its rounds all share."""
    half, ends = allowance() ** 0.5, time.interval
    return Estimate(time.value, ends and (ends[0] / half, ends[1] * half))


def _model(about: Subject) -> str:
    """A model that was cut otherwise is another model."""
    return f"{about.model} ({' '.join(about.cuts.values())})" if about.cuts else about.model


def _finding(a: Estimate | None, b: Estimate | None, tolerance: float) -> Finding:
    if a is None or b is None:
        return "only in A" if a else "only in B"
    if abs(b.value - a.value) <= tolerance * abs(a.value):
        return "same"
    if a.interval and b.interval and b.interval[0] > a.interval[1]:
        return "slower"
    if a.interval and b.interval and b.interval[1] < a.interval[0]:
        return "faster"
    return "unresolved"


def _failures(run: Run) -> Iterator[str]:
    for check in run.checks:
        if check.status == "failed":
            yield f"{check.backend} fails {check.case} on {check.input} input: {check.detail}"
    for timing in run.bench.timings if run.bench else []:
        if reason := timing.missing.get(subject(timing)):
            yield f"{timing.case} at {timing.tokens:,} tokens could not be timed: {reason}"
    for failure in dict.fromkeys(s.subject.failure for s in run.serving if s.subject.failure):
        yield f"The study broke off: {failure}."
    for study in Summary([run]).models:
        if study.accuracy and study.accuracy.verdict in ("regression", "trade-off"):
            yield f"Accuracy is harmed on {study.model}: {study.accuracy.reasons[0]}"
