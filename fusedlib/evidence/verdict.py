"""What a verdict is, and the one rule that turns estimates into it, for speed and accuracy."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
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
LARGE = 0.1
"""A speed metric worse by this much leads the first line, proven or not."""

_GRAVEST_FIRST: tuple[Word, ...] = (
    "regression",
    "trade-off",
    "not comparable",
    "inconclusive",
    "no baseline",
    "equivalent",
    "gain",
)
_UNPROVEN = "Keep it behind a switch: these runs neither prove that harm nor rule it out."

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
    """Adjusted by Holm's method for a guard, and by Bonferroni's for several comparisons."""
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
    alarm: str | None = None
    """A sentence on a large harm, whether or not the runs prove it."""
    advice: str = field(init=False)

    def __post_init__(self) -> None:
        advice = _UNPROVEN if self.suspect else _ADVICE[self.verdict]
        object.__setattr__(self, "advice", f"{self.alarm} {advice}" if self.alarm else advice)

    @property
    def suspect(self) -> bool:
        """Whether it shows a large harm that it cannot prove."""
        return bool(self.alarm) and self.verdict in ("gain", "equivalent", "inconclusive")

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


@dataclass(frozen=True)
class Change:
    """How far a metric moved from off to on, with 0 for no change, and how much is tolerable."""

    estimate: Estimate
    higher_is_better: bool
    margin: float

    @property
    def inside(self) -> bool:
        """Whether the change is shown to be smaller than the margin."""
        return self.estimate.inner is not None and max(map(abs, self.estimate.inner)) < self.margin


def findings(
    changes: Mapping[str, Change], primary: str, looks: int = 1
) -> dict[str, tuple[Finding, float | None]]:
    """Each metric's finding and p value, in one of `looks` comparisons that are read together.

    All but the primary are guards. They are tested as one family at half the level, so that their
    false alarms and the primary's together stay well below ALPHA.
    """
    p = {name: change.estimate.p for name, change in changes.items()}
    guards = {name: value for name, value in p.items() if name != primary and value is not None}
    p |= dict(zip(guards, holm(list(guards.values())), strict=True))
    p = {name: value and min(1.0, value * looks) for name, value in p.items()}
    return {
        name: (_finding(change, p[name], ALPHA if name == primary else ALPHA / 2), p[name])
        for name, change in changes.items()
    }


def _finding(change: Change, p: float | None, level: float) -> Finding:
    benefit = change.estimate.value if change.higher_is_better else -change.estimate.value
    if p is not None and p < level:
        return "better" if benefit > 0 else "worse within margin" if change.inside else "harm"
    if change.inside:
        return "equivalent"
    return "possible regression" if benefit < -SUSPICIOUS else "unresolved"


def decide(
    metrics: Mapping[str, Metric], changes: Mapping[str, Change], primary: str
) -> tuple[Word, list[str]]:
    """The verdict on two comparable arms, and the reason if only a guard keeps it open."""
    lead = metrics[primary].finding
    if any(metric.finding == "harm" for metric in metrics.values()):
        return "trade-off" if lead == "better" else "regression", []
    if lead == "better":
        return "gain", []
    if not changes[primary].inside:
        return "inconclusive", []
    if outside := [name for name, change in changes.items() if not change.inside]:
        return "inconclusive", [f"Not shown to lie inside the margin: {', '.join(outside)}."]
    return "equivalent", []


def gravest(verdicts: Iterable[Verdict], order: Sequence[Word] = _GRAVEST_FIRST) -> Verdict:
    """The verdict that a reader must see first: proven harm, then a large one, then by `order`."""

    def rank(found: Verdict) -> tuple[bool, bool, int]:
        place = (*order, found.verdict).index(found.verdict)
        return found.verdict not in ("regression", "trade-off"), not found.alarm, place

    return min(verdicts, key=rank)


def not_comparable(reasons: Sequence[str], metrics: Mapping[str, Metric] | None = None) -> Verdict:
    """The verdict on arms that did different work."""
    settle = "Rerun both arms with the same model, prompts, seed and settings."
    return Verdict("not comparable", list(reasons), dict(metrics or {}), settle)


def broken_off(failure: str, verdict: Verdict) -> Verdict:
    """The verdict on a study that a fault ended: the runs before it are not a fair sample."""
    reasons = [f"The study broke off: {failure}.", *verdict.reasons]
    settle = "Find the fault in the log, and repeat the study."
    return replace(verdict, verdict="not comparable", reasons=reasons, settle=settle)


def recommendation(
    speed: Verdict | None,
    accuracy: Verdict | None,
    slower: Sequence[str] = (),
    unproven: Mapping[str, str] | None = None,
) -> str:
    """Whether to switch the fusion on, after any large harm.

    slower: the workloads that it is proven to slow down.
    unproven: those with a large harm that is not proven, and each one's alarm.
    `speed` is the verdict on all the others.
    """
    alarms = [found.alarm for found in (accuracy, speed) if found and found.alarm]
    decision = _decision(speed, accuracy)
    exceptions = [f"Leave it off where it is slower: {', '.join(slower)}."] * bool(slower)
    if unproven:
        harms = (f"{place}, where {_as_clause(alarm)}" for place, alarm in unproven.items())
        exceptions.append(
            "Keep it behind a switch where a harm is neither proven nor ruled out: "
            f"{'; '.join(harm.removesuffix('.') for harm in harms)}."
        )
    if exceptions:
        decision = f"Elsewhere, {_as_clause(decision)}"
    return " ".join([*alarms, *exceptions, decision])


def _as_clause(sentence: str) -> str:
    return sentence[0].lower() + sentence[1:]


def _decision(speed: Verdict | None, accuracy: Verdict | None) -> str:
    fast, right = (found.verdict if found else "not measured" for found in (speed, accuracy))
    if right in ("regression", "trade-off"):
        return "Leave it off: it harms accuracy."
    if fast == "regression":
        return "Leave it off: it slows the model down."
    if any(found and found.suspect for found in (speed, accuracy)):
        return _UNPROVEN
    if right in ("equivalent", "gain"):
        held = "accuracy holds"
        decided = {
            "gain": f"Switch it on: it is faster, and {held}.",
            "trade-off": f"Switch it on only where the harmed metric does not matter: {held}.",
            "equivalent": f"Either setting will do: speed agrees within the margin, and {held}.",
        }
        return decided.get(fast, f"Keep it behind a switch: {held}, but speed is open ({fast}).")
    if fast == "gain":
        return f"It is faster, but check accuracy before you switch it on ({right})."
    return f"Keep it behind a switch: no safe gain is shown (speed: {fast}; accuracy: {right})."


def percent(ratio: float) -> str:
    """A ratio as a signed change: 1.0173 is "+1.73%"."""
    return f"{ratio - 1:+.2%}"
