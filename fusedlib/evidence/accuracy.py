"""The verdict on accuracy: from paired answers, from totals alone, and from logits."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from fusedlib.errors import InputError
from fusedlib.evidence import statistics
from fusedlib.evidence.model_records import Answer, Logits, Scores
from fusedlib.evidence.statistics import Estimate
from fusedlib.evidence.verdict import (
    SUSPICIOUS,
    Change,
    Finding,
    Metric,
    Verdict,
    Word,
    broken_off,
    decide,
    findings,
    gravest,
    not_comparable,
)

MARGIN = 0.01
"""One point of accuracy."""
KL_MULTIPLE = 2
"""The most KL allowed, in controls. Independent errors add, so at 2 a fault equals the noise."""
WORST_KL_MULTIPLE = 10
"""The most KL allowed on any one token, in the control's worst."""
LOGIT_PROMPTS, LOGIT_TOKENS, LOGIT_CONTEXT = 16, 1000, 1024
"""The least that logits must cover to show equivalence: prompts, tokens and positions."""

_LARGE_KL_MULTIPLE = 10
_MOST_EXACT_PROBLEMS = 10**5
_LOWEST_USEFUL_SCORE = 0.1
_LOWEST_KL_RATIO = 0.1  # identical logits have a KL of 0, which has no logarithm
_PAIR_THEM = "Run both arms on all the problems with --log_samples, so that answers can be paired."


@dataclass(frozen=True)
class Score:
    """One arm's share of right answers under one filter."""

    accuracy: float
    stderr: float | None = None
    problems: int | None = None
    answers: Mapping[int, bool] | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.accuracy <= 1:
            raise InputError(f"a score is a share from 0 to 1, not {self.accuracy}")
        if self.stderr is not None and not 0 <= self.stderr <= 1:
            raise InputError(f"a score's standard error lies from 0 to 1, not at {self.stderr}")
        if self.problems is not None and not 0 < self.problems < 10**12:
            raise InputError(f"a score cannot come from {self.problems} problems")

    @classmethod
    def of(cls, answers: Mapping[int, bool]) -> "Score":
        """The score of these answers, by problem."""
        if not answers:
            raise InputError("answers: a score needs at least one")
        return cls(fmean(answers.values()), None, len(answers), answers)

    @property
    def error(self) -> float | None:
        """The standard error, as lm_eval defines it."""
        if self.problems is None or self.problems < 2:
            return self.stderr
        return math.sqrt(self.accuracy * (1 - self.accuracy) / (self.problems - 1))


def scores_verdict(off: Mapping[str, Score], on: Mapping[str, Score], looks: int = 1) -> Verdict:
    """Judge a task's scores, by filter. Answers are paired where both arms have them.

    looks: how many tasks are read together.
    """
    if not off and not on:
        raise InputError("off and on: there are no scores to judge")
    if not off or not on:
        metrics = {name: Metric(score.accuracy, None) for name, score in off.items()}
        metrics |= {name: Metric(None, score.accuracy) for name, score in on.items()}
        return Verdict("no baseline", ["Only one arm was scored."], metrics, _PAIR_THEM)
    pairs = {name: (off[name], on[name]) for name in off if name in on}
    if not pairs:
        return not_comparable(["The arms have no filter in common."])
    if any(_different_problems(*pair) for pair in pairs.values()):
        metrics = {name: Metric(a.accuracy, b.accuracy) for name, (a, b) in pairs.items()}
        return not_comparable(["The arms answered different problems (a --limit?)."], metrics)

    primary = "strict-match" if "strict-match" in pairs else next(iter(pairs))
    changes = {name: Change(_difference(*pair), True, MARGIN) for name, pair in pairs.items()}
    metrics = {
        name: _score_metric(*pairs[name], changes[name].estimate, finding, p)
        for name, (finding, p) in findings(changes, primary, looks).items()
    }
    word, guards = decide(metrics, changes, primary)
    reasons = [_describe(name, metrics[name], _flips(*pairs[name])) for name in pairs] + guards
    flips = _flips(*pairs[primary])
    settle = _PAIR_THEM if flips is None else _more_problems(sum(flips), off[primary])
    if flips is None:
        reasons.append("Totals hide which answers flipped, so they resolve only large changes.")
    if word == "equivalent" and off[primary].accuracy < _LOWEST_USEFUL_SCORE:
        word, settle = "inconclusive", "Score a model that can do the task."
        reasons.append("The model scores too little for equal scores to show anything.")
    fall, name = min((change.estimate.value, name) for name, change in changes.items())
    large = round(fall, 6) <= -SUSPICIOUS
    alarm = f"The {name} score fell by {-100 * fall:.1f} points." if large else None
    open_case = word == "inconclusive"
    return Verdict(word, reasons, metrics, settle if open_case else None, primary, alarm=alarm)


def logits_verdict(logits: Logits) -> Verdict:
    """Judge the on arm's KL against KL_MULTIPLE times the control's. The prompt is the unit."""
    on, control, subject = logits.on, logits.control, logits.subject
    moved, harmless = fmean(on.mean_kl), fmean(control.mean_kl)
    reasons = [
        f"{subject.model}: mean KL is {moved:.2g} nats from {logits.baseline} over "
        f"{logits.tokens:,} tokens, against {harmless:.2g} for the control "
        f"({logits.control_change})."
    ]
    ratio = _kl_ratio(on.mean_kl, control.mean_kl)
    word: Word = "inconclusive"
    settle = "Compare logits on more prompts."
    if moved == 0:
        word = "equivalent"
        reasons.append("The logits are identical.")
    elif ratio is None:
        reasons.append("The control left some logits unchanged, so it sets no scale.")
    elif ratio.interval:
        low, high = ratio.interval
        reasons.append(
            f"By prompt that is {ratio.value:.2f}x the control (95% interval {low:.2f} to "
            f"{high:.2f}; no prompt counts as less than {_LOWEST_KL_RATIO}x); the limit is "
            f"{KL_MULTIPLE}x."
        )
        within = ratio.inner and ratio.inner[1] < KL_MULTIPLE and not _beyond_limits(logits)
        word = "regression" if low > KL_MULTIPLE else "equivalent" if within else word
    least = f"{LOGIT_PROMPTS} prompts, {LOGIT_TOKENS:,} tokens and positions to {LOGIT_CONTEXT:,}"
    if word != "regression" and (lacking := _too_little(logits)):
        word, settle = "inconclusive", f"Compare logits on at least {least}."
        reasons.append(f"Too little to show equivalence: {lacking}.")
    found: dict[Word, Finding] = {"regression": "harm", "equivalent": "equivalent"}
    times, ends = (ratio.value, ratio.interval) if ratio else (None, None)
    metrics = {
        "mean_kl": Metric(harmless, moved, times, ends, finding=found.get(word, "unresolved")),
        "worst_kl": Metric(max(control.worst_kl), max(on.worst_kl)),
        "top1_agreement": Metric(fmean(control.top1_agreement), fmean(on.top1_agreement)),
    }
    if subject.idle:
        word, settle = "inconclusive", "Compare logits with the real kernel in the on arm."
        reasons.append(f"Kernel not exercised: {', '.join(subject.idle)}.")
    elif not subject.pretrained and word != "regression":
        word, settle = "inconclusive", "Compare logits on a pretrained model that has this op."
        reasons.append(
            f"{subject.model} has random weights, which can expose a fault but lack a trained "
            "model's outliers."
        )
    large = 0 < _LARGE_KL_MULTIPLE * harmless < moved
    alarm = (
        f"The logits moved {moved / harmless:,.0f} times as far as the control's."
        if large
        else None
    )
    open_case = word == "inconclusive"
    return Verdict(word, reasons, metrics, settle if open_case else None, "mean_kl", alarm=alarm)


def _beyond_limits(logits: Logits) -> bool:
    """Whether the plain figures pass their limits: a few wrong tokens hide in a geometric mean."""
    on, control = logits.on, logits.control
    mean = fmean(on.mean_kl) > KL_MULTIPLE * fmean(control.mean_kl)
    return mean or max(on.worst_kl) > WORST_KL_MULTIPLE * max(control.worst_kl)


def _too_little(logits: Logits) -> str:
    sizes = {
        "prompts": (len(logits.on.mean_kl), LOGIT_PROMPTS),
        "tokens": (logits.tokens, LOGIT_TOKENS),
        "positions": (logits.context, LOGIT_CONTEXT),
    }
    return ", ".join(
        f"{size:,} of {least:,} {name}" if size else f"the {name} were not recorded"
        for name, (size, least) in sizes.items()
        if size < least
    )


def accuracy_verdict(logits: Logits | None, scores: Scores | None) -> Verdict | None:
    """Judge our own runs. One part shows equivalence only if the other does not point to harm."""
    parts = [logits_verdict(logits)] if logits else []
    if scores:
        parts.append(_answers_verdict(scores))
    if not parts:
        return None
    order: list[Word] = ["regression", "trade-off", "not comparable", "equivalent", "gain"]
    lead = gravest(parts, order)
    reasons = [reason for part in parts for reason in part.reasons]
    if logits and scores and lead.verdict in ("equivalent", "gain"):
        fell = any((metric.difference or 0) < -MARGIN for metric in parts[1].metrics.values())
        if fell or _beyond_limits(logits):
            lead = replace(parts[fell], verdict="inconclusive")
    if len({part.verdict for part in parts}) > 1:
        rests = "logits" if lead.primary == "mean_kl" else "answers"
        reasons.append(f"The verdict rests on the {rests}.")
    metrics = {name: metric for part in parts for name, metric in part.metrics.items()}
    return replace(lead, reasons=reasons, metrics=metrics)


def _answers_verdict(scores: Scores) -> Verdict:
    verdict = scores_verdict(dict(_by_filter(scores.off)), dict(_by_filter(scores.on)))
    subject = scores.subject
    reasons = [f"{subject.model} on {len(scores.on):,} GSM8K problems:", *verdict.reasons]
    reasons[:2] = [" ".join(reasons[:2])]
    if subject.failure:
        return broken_off(subject.failure, replace(verdict, reasons=reasons))
    if not subject.idle:
        return replace(verdict, reasons=reasons)
    reasons.append(
        f"Kernel not exercised ({', '.join(subject.idle)}): the reference computed these answers, "
        "so they say nothing about the kernel."
    )
    settle = "Run the gsm8k part on a GPU, or the logits part anywhere."
    return replace(verdict, verdict="inconclusive", reasons=reasons, settle=settle)


def _by_filter(answers: Sequence[Answer]) -> Iterator[tuple[str, Score]]:
    for name in dict.fromkeys(name for answer in answers for name in answer.correct):
        yield name, Score.of({a.problem: a.correct[name] for a in answers if name in a.correct})


def _different_problems(off: Score, on: Score) -> bool:
    if off.answers and on.answers:
        return off.answers.keys() != on.answers.keys()
    if off.problems and on.problems:
        return off.problems != on.problems
    # A standard error gives the count away, though only roughly once it is rounded for print.
    a, b = (
        score.problems
        or (score.stderr and score.accuracy * (1 - score.accuracy) / score.stderr / score.stderr)
        for score in (off, on)
    )
    return bool(a and b and not 2 / 3 < a / b < 3 / 2)


def _flips(off: Score, on: Score) -> tuple[int, int] | None:
    """Problems right only when off, and only when on."""
    if not off.answers or not on.answers:
        return None
    both = [(right, on.answers[problem]) for problem, right in off.answers.items()]
    return both.count((True, False)), both.count((False, True))


def _difference(off: Score, on: Score) -> Estimate:
    if (flips := _flips(off, on)) and off.problems:
        return statistics.mcnemar(*flips, off.problems)
    change = Estimate(on.accuracy - off.accuracy)
    if off.error is not None and on.error is not None and (off.error or on.error):
        change = statistics.normal(change.value, math.hypot(off.error, on.error))
    if off.problems and off.problems == on.problems and off.problems <= _MOST_EXACT_PROBLEMS:
        right = (round(score.accuracy * off.problems) for score in (off, on))
        return replace(change, p=statistics.fisher(next(right), next(right), off.problems))
    return change


def _score_metric(
    off: Score, on: Score, change: Estimate, finding: Finding, p: float | None
) -> Metric:
    metric = Metric(
        off.accuracy, on.accuracy, None, None, p, finding, change.value, change.interval
    )
    if off.accuracy < 1e-9:
        return metric
    ratio = change.map(lambda points: max(0.0, 1 + points / off.accuracy))
    return replace(metric, ratio=ratio.value, interval=ratio.interval)


def _describe(name: str, metric: Metric, flips: tuple[int, int] | None) -> str:
    text = f"{name}: {100 * (metric.difference or 0):+.2f} points"
    if ends := metric.difference_interval:
        text += f" (95% interval {100 * ends[0]:+.2f} to {100 * ends[1]:+.2f}, p = {metric.p:.2g})"
    if flips:
        text += f", {flips[0]} answers lost and {flips[1]} won"
    remarks = {"unresolved": "no change detected", "worse within margin": "a real loss, but small"}
    return f"{text}: {remarks.get(metric.finding, metric.finding)}."


def _more_problems(flipped: int, score: Score) -> str:
    problems = score.problems or 1
    needed = statistics.pairs_needed(MARGIN, math.sqrt((flipped + 1) / (problems + 2)))
    return (
        f"At this rate of flips one point takes about {max(needed, problems + 1):,} paired "
        "problems; comparing logits settles it sooner."
    )


def _kl_ratio(on: Sequence[float], control: Sequence[float]) -> Estimate | None:
    if min(control) <= 0:
        return None
    floored = [max(a, _LOWEST_KL_RATIO * b) for a, b in zip(on, control, strict=True)]
    return statistics.paired_ratio(floored, control)
