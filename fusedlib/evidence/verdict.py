"""What a verdict is, and the one rule that turns estimates into it, for speed and accuracy."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from fusedlib.evidence.statistics import ALPHA, Estimate, Interval, holm

Word = Literal[
    "no baseline", "not comparable", "trade-off", "regression", "gain", "equivalent", "inconclusive"
]
Finding = Literal[
    "better", "harm", "worse within margin", "equivalent", "possible regression", "unresolved", ""
]

SUSPICIOUS = 0.05
"""A metric worse by more than this is named even when no interval proves it."""

_ADVICE: dict[Word, str] = {
    "no baseline": "Do not decide on this: there is nothing to compare it with.",
    "not comparable": "Do not decide on this: the arms cannot be compared.",
    "trade-off": "Switch it on only where the harmed metric does not matter.",
    "regression": "Leave it off: it does measurable harm.",
    "gain": "This speaks for switching it on.",
    "equivalent": "This speaks neither for nor against it: the arms agree within the margin.",
    "inconclusive": "Keep it behind a switch: this shows neither a change nor its absence.",
}


@dataclass(frozen=True)
class Metric:
    """One figure in both arms. `interval` is the 95% interval of `ratio`, on / off."""

    off: float | None
    on: float | None
    ratio: float | None = None
    interval: Interval | None = None
    p: float | None = None
    """Adjusted by Holm's method for a guard."""
    finding: Finding = ""
    """Empty for a figure that is shown but not judged."""
    difference: float | None = None
    """On less off, for scores: 0.01 is one point."""
    difference_interval: Interval | None = None


@dataclass(frozen=True)
class Forecast:
    """What Amdahl's law expects of a decode step, beside what was measured. 1.02 is 2% faster."""

    share: float
    kernel_speedup: float
    predicted: float
    ceiling: float
    measured: float


@dataclass(frozen=True)
class Verdict:
    """The answer on speed or on accuracy, with its grounds."""

    verdict: Word
    reasons: list[str]
    metrics: dict[str, Metric]
    settle: str | None = None
    """The run that would settle an open case."""
    primary: str | None = None
    noise_floor: float | None = None
    """How far from 1 the off-against-off 95% interval reaches: 0.003 is ±0.3%."""
    forecast: Forecast | None = None
    advice: str = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "advice", _ADVICE[self.verdict])

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


@dataclass(frozen=True)
class Change:
    """How far a metric moved from off to on, with 0 for no change, and how much is tolerable."""

    estimate: Estimate
    higher_is_better: bool
    margin: float


def findings(
    changes: Mapping[str, Change], primary: str
) -> dict[str, tuple[Finding, float | None]]:
    """Each metric's finding and p value. All but the primary are guards, tested as one family."""
    p = {name: change.estimate.p for name, change in changes.items()}
    guards = {name: value for name, value in p.items() if name != primary and value is not None}
    p |= dict(zip(guards, holm(list(guards.values())), strict=True))
    return {name: (_finding(change, p[name]), p[name]) for name, change in changes.items()}


def _finding(change: Change, p: float | None) -> Finding:
    estimate = change.estimate
    benefit = estimate.value if change.higher_is_better else -estimate.value
    inside = estimate.inner is not None and max(map(abs, estimate.inner)) < change.margin
    if p is not None and p < ALPHA:
        return "better" if benefit > 0 else "worse within margin" if inside else "harm"
    if inside:
        return "equivalent"
    return "possible regression" if benefit < -SUSPICIOUS else "unresolved"


def decide(metrics: Mapping[str, Metric], primary: str) -> Word:
    """The verdict on two comparable arms."""
    lead = metrics[primary].finding
    if any(metric.finding == "harm" for metric in metrics.values()):
        return "trade-off" if lead == "better" else "regression"
    if lead == "better":
        return "gain"
    return "equivalent" if lead in ("equivalent", "worse within margin") else "inconclusive"


def not_comparable(reasons: Sequence[str], metrics: Mapping[str, Metric] | None = None) -> Verdict:
    """The verdict on arms that did different work."""
    settle = "Rerun both arms with the same model, prompts, seed and settings."
    return Verdict("not comparable", list(reasons), dict(metrics or {}), settle)


def recommendation(speed: Verdict | None, accuracy: Verdict | None) -> str:
    """One sentence on whether to switch the fusion on."""
    fast, right = (found.verdict if found else "not measured" for found in (speed, accuracy))
    if right in ("regression", "trade-off"):
        return "Leave it off: it harms accuracy."
    if fast == "regression":
        return "Leave it off: it slows the model down."
    if right in ("equivalent", "gain"):
        held = "accuracy holds"
        decided = {
            "gain": f"Switch it on: it is faster, and {held}.",
            "trade-off": f"Switch it on only for throughput: {held}, but a latency is harmed.",
            "equivalent": f"Either setting will do: speed agrees within the margin, and {held}.",
        }
        return decided.get(fast, f"Keep it behind a switch: {held}, but speed is open ({fast}).")
    if fast == "gain":
        return f"It is faster, but check accuracy before you switch it on ({right})."
    return f"Keep it behind a switch: no safe gain is shown (speed: {fast}; accuracy: {right})."


def percent(ratio: float) -> str:
    """A ratio as a signed change: 1.0173 is "+1.73%"."""
    return f"{ratio - 1:+.2%}"
