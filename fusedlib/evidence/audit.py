"""The verdict on results that other tools wrote, by the rules that judge fusedlib's own runs."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean
from typing import Any, Literal

from fusedlib.errors import InputError
from fusedlib.evidence.accuracy import scores_verdict
from fusedlib.evidence.comparability import figures
from fusedlib.evidence.readers import MAX_RESULTS, Source, arms, groups, names, read
from fusedlib.evidence.readers.arms import Entry
from fusedlib.evidence.readers.labels import Arm
from fusedlib.evidence.readers.quoting import quotable
from fusedlib.evidence.readers.result import Result, Unread
from fusedlib.evidence.speed import speed_verdict
from fusedlib.evidence.statistics import mcnemar
from fusedlib.evidence.verdict import Metric, Verdict, gravest, not_comparable

Part = Literal["speed", "accuracy"]
Labels = str | Sequence[str]

_TEMPLATE = re.compile(r"(?i)purpose|summary|motivation|(?:test )?(?:plan|results?)|accuracy")
"""Headings that any pull request has, and that so make no title."""


@dataclass(frozen=True)
class Comparison:
    """One model and workload, off against on. `off` and `on` hold a label for each run."""

    part: Part
    title: str
    off: list[str]
    on: list[str]
    verdict: Verdict
    incidental: bool = False
    """The timings that an evaluation prints beside its score."""

    @property
    def why(self) -> str:
        """The reason that decided the verdict."""
        verdict = self.verdict
        if verdict.verdict == "inconclusive" and verdict.primary:
            lead = verdict.metrics[verdict.primary]
            if lead.interval or lead.difference_interval:
                doubt = "The runs rule out neither a change nor its absence."
            elif self.part == "speed":
                doubt = "An arm has one run, so the noise is unknown."
            else:
                doubt = "No count of problems is given, so the noise is unknown."
            return " ".join(filter(None, [verdict.alarm, doubt]))
        return (
            verdict.verdict in ("regression", "trade-off") and verdict.alarm
        ) or verdict.reasons[0]


@dataclass(frozen=True)
class Audit:
    """Every comparison that the results allow, and what was passed over."""

    comparisons: list[Comparison]
    notes: list[str]

    @property
    def speed(self) -> Verdict | None:
        """The verdict on speed: the gravest, where there are several comparisons."""
        return self._gravest("speed")

    @property
    def accuracy(self) -> Verdict | None:
        """The verdict on accuracy: the gravest, where there are several comparisons."""
        return self._gravest("accuracy")

    def to_json(self) -> dict[str, Any]:
        return {
            "speed": self.speed and self.speed.to_json(),
            "accuracy": self.accuracy and self.accuracy.to_json(),
            "comparisons": [vars(c) | c.verdict.to_json() for c in self.comparisons],
            "notes": self.notes,
        }

    def leading(self, part: Part) -> Comparison | None:
        """The gravest comparison. An evaluation's timings outrank no benchmark, short of harm."""
        found = [comparison for comparison in self.comparisons if comparison.part == part]
        if not all(c.incidental for c in found):
            found = [c for c in found if not c.incidental or c.verdict.alarm]
        verdict = gravest(comparison.verdict for comparison in found) if found else None
        return next((comparison for comparison in found if comparison.verdict is verdict), None)

    def _gravest(self, part: Part) -> Verdict | None:
        worst, count = self.leading(part), sum(c.part == part for c in self.comparisons)
        if worst is None or count == 1:
            return worst.verdict if worst else None
        reason = f"This is the gravest of {count} comparisons: {worst.title or 'untitled'}."
        return replace(worst.verdict, reasons=[*worst.verdict.reasons, reason])


def audit(
    *sources: Source,
    off: Any = (),
    on: Any = (),
    only: Labels = (),
    metric: str | None = None,
    paired: bool = False,
    primary: str | None = None,
    max_concurrency: int | None = None,
    prefix_cache: bool | None = None,
) -> Audit:
    """Judge the results of vLLM, SGLang and lm_eval, or tables pasted from a pull request.

    A source is a file, a folder, pasted text, or a list of them. Two sources are the off arm and
    the on arm. Otherwise labels such as "before" and "after" tell the arms apart.

    off, on: the labels or numbers of each arm's results; with no sources, each arm's source.
    only: keep just the results that have these labels.
    metric: what a table that names no metric holds, such as "mean_ttft_ms".
    paired: run i of each arm comes from the same round.
    primary: the metric that decides speed; the others are guards.
    max_concurrency, prefix_cache: facts about the runs that their results leave out.
    """
    unnamed = names.metric(metric) if metric else None
    if metric and not unnamed:
        raise InputError(f"--metric: {quotable(metric)!r} is not a metric such as mean_ttft_ms")
    if max_concurrency is not None and max_concurrency < 1:
        raise InputError(f"--max-concurrency: {max_concurrency} is below 1")
    if not sources:
        sources, off, on = (off or (), on or ()), (), ()
    unread, notes = Unread(), list[str]()
    results = [(i, result) for i, s in enumerate(sources) for result in read(s, unread, unnamed)]
    if not 0 < len(results) <= MAX_RESULTS:
        raise InputError(f"an audit takes from 1 to {MAX_RESULTS:,} results, not {len(results):,}")
    entries = [Entry(result, n, source) for n, (source, result) in enumerate(results, 1)]
    for label in _listed(only):
        entries = arms.matching(entries, label, "--only")
    options: dict[Arm, list[str]] = {"off": _listed(off), "on": _listed(on)}
    arms.choose(entries, options)

    stated = {"max_concurrency": max_concurrency} if max_concurrency else {}
    speed = partial(_speed, stated, paired=paired, primary=primary, prefix_cache=prefix_cache)
    parts: dict[Part, list[Entry]] = {
        "speed": [entry for entry in entries if entry.result.figures],
        "accuracy": [entry for entry in entries if entry.result.scores],
    }
    comparisons: list[Comparison] = []
    for part, members in parts.items():
        if not members:
            continue
        arms.assign(members, [arm for arm in options if options[arm]], len(sources) == 2, notes)
        found = groups.workloads(groups.distinct(members, notes))
        varying = groups.differing([entry.result for entry in members])
        for group in found:
            if not paired:
                groups.require_one_workload(group)
            before, after = (_in_order([e for e in group if e.arm == arm]) for arm in options)
            verdict = (speed if part == "speed" else _accuracy)(before, after, looks=len(found))
            runs = ([entry.title for entry in arm] for arm in (before, after))
            title = _title(group, varying)
            aside = part == "speed" and group[0].result.settings.get("workload") == "evaluation"
            comparisons.append(Comparison(part, title, next(runs), next(runs), verdict, aside))
            claims = _false_claims([entry.result for entry in group], verdict.metrics)
            notes += [f"{title}: {claim}" if title else claim for claim in claims]
    if not comparisons:
        raise InputError("the results hold no figures")
    return Audit(comparisons, [*notes, *_trend(comparisons), *unread.notes()])


def _listed(labels: object) -> list[str]:
    many = labels if isinstance(labels, list | tuple) else [labels]
    return [str(label) for label in many if label is not None]


def _in_order(arm: list[Entry]) -> list[Entry]:
    """By round, where every run has one, so that pairs are of the same round."""
    numbered = all(entry.result.round is not None for entry in arm)
    return sorted(arm, key=lambda entry: entry.result.round or 0) if numbered else arm


def _title(group: list[Entry], varying: list[str]) -> str:
    """The headings and settings that all of a comparison's results share."""
    results = [entry.result for entry in group]
    differing = groups.differing(results)
    settings = {key: value for key, value in results[0].settings.items() if key not in differing}
    words = [w for w in results[0].section if all(w in result.section for result in results)]
    words = [w for w in words if len(w.split()) < 8 and not _TEMPLATE.fullmatch(w)][-3:]
    said = " ".join(words).lower()
    for key, value in sorted(settings.items(), key=lambda pair: pair[0] != "model_id"):
        text = value if isinstance(value, str) else f"{value:g}"
        if key in ("model_id", "task", "workload"):
            words += [text] if text.lower() not in said else []
        elif key in varying and not key.endswith(("hash", "hashes")):
            words += [f"{key}={text}"] if key not in said or text not in said else []
    return ", ".join(map(quotable, words))


def _speed(stated: dict[str, int], off: list[Entry], on: list[Entry], **options: Any) -> Verdict:
    results = [entry.result for entry in (*off, *on)]
    before, after = ([{**stated, **_run(entry.result)} for entry in arm] for arm in (off, on))
    verdict = speed_verdict(before, after, **options)
    metrics = dict(verdict.metrics)
    for key in dict.fromkeys(key for result in results for key in result.figures):
        old, new = (fmean(got) if (got := figures(arm, key)) else None for arm in (before, after))
        metrics.setdefault(key, Metric(old, new, new / old if old and new else None))
    reasons = [*verdict.reasons, *_other_headings(off, on)]
    verdict = replace(verdict, metrics=metrics, reasons=reasons)
    return _if_alike(verdict, results)


def _run(result: Result) -> dict[str, object]:
    design = {key: v for key, v in (("date", result.date), ("launch", result.launch)) if v}
    return {**result.settings, **result.figures, **design, "resolution": result.resolution}


def _false_claims(results: list[Result], metrics: dict[str, Metric]) -> Iterator[str]:
    """A printed speed-up that no metric of a single pair of runs bears out."""
    speedups = [
        1 / m.ratio if key.endswith(("_ms", "_us", "duration")) else m.ratio
        for key, m in metrics.items()
        if m.ratio
    ]
    for claim in results[-1].claims if speedups and len(results) == 2 else ():
        if all(abs(claim.value - real) > claim.step + 0.02 * real for real in speedups):
            yield f"The table claims {claim.value:g}x, but its figures give {speedups[0]:.2f}x."


def _other_headings(off: list[Entry], on: list[Entry]) -> Iterator[str]:
    before, after = ({word for e in arm for word in e.result.section} for arm in (off, on))
    if before - after and after - before:
        a, b = (quotable(min(own)) for own in (before - after, after - before))
        yield f"The arms stand under different headings, such as {a!r} and {b!r}."


def _accuracy(off: list[Entry], on: list[Entry], looks: int) -> Verdict:
    if len(off) > 1 or len(on) > 1:
        raise arms.unsettled("accuracy takes one evaluation for each arm and task", [*off, *on])
    before, after = (arm[0].result if arm else Result(0) for arm in (off, on))
    verdict = scores_verdict(before.scores, after.scores, looks)
    lone = {name: Metric(score.accuracy, None) for name, score in before.scores.items()}
    lone |= {name: Metric(None, score.accuracy) for name, score in after.scores.items()}
    metrics = verdict.metrics | {name: m for name, m in lone.items() if name not in verdict.metrics}
    reasons = [*verdict.reasons, *_other_headings(off, on)]
    return _if_alike(replace(verdict, metrics=metrics, reasons=reasons), [before, after])


def _if_alike(verdict: Verdict, results: list[Result]) -> Verdict:
    """The verdict, unless the results state different models or settings."""
    if not (differing := groups.differing(results)):
        return verdict
    reason = f"The arms were not asked the same thing: they differ in {', '.join(differing)}"
    if "model_id" in differing:
        models = dict.fromkeys(quotable(str(r.settings.get("model_id", ""))) for r in results)
        reason += f" ({' and '.join(filter(None, models))})"
    metrics = {name: Metric(m.off, m.on) for name, m in verdict.metrics.items()}
    others = verdict.reasons if verdict.verdict == "not comparable" else []
    reasons = [f"{reason}.", *others] if "model_id" in differing else [*others, f"{reason}."]
    return not_comparable(reasons, metrics)


def _trend(comparisons: list[Comparison]) -> Iterator[str]:
    """Small changes that all point one way say more than each does alone."""
    verdicts = [c.verdict for c in comparisons if c.part == "accuracy"]
    changes = [v.metrics[v.primary].difference or 0 for v in verdicts if v.primary]
    if len(changes) >= 3:
        fell, rose = sum(change < 0 for change in changes), sum(change > 0 for change in changes)
        p = mcnemar(fell, rose, len(changes)).p  # the exact McNemar test is the sign test
        yield f"Of {len(changes)} scores, {fell} fell and {rose} rose (sign test, p = {p:.3g})."
