"""The verdict on results that other tools wrote, by the rules that judge fusedlib's own runs."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from fusedlib.errors import InputError
from fusedlib.evidence.accuracy import scores_verdict
from fusedlib.evidence.readers import MAX_RESULTS, Source, arms, read, values
from fusedlib.evidence.readers.arms import Entry
from fusedlib.evidence.readers.labels import Arm
from fusedlib.evidence.readers.result import Result, quotable
from fusedlib.evidence.speed import speed_verdict
from fusedlib.evidence.statistics import mcnemar
from fusedlib.evidence.verdict import Metric, Verdict, not_comparable

Part = Literal["speed", "accuracy"]
Labels = str | Sequence[str]

_GRAVEST_FIRST = (
    *("regression", "trade-off", "not comparable", "inconclusive"),
    *("no baseline", "equivalent", "gain"),
)


@dataclass(frozen=True)
class Comparison:
    """One model and workload, off against on. `off` and `on` hold a label for each run."""

    part: Part
    title: str
    off: list[str]
    on: list[str]
    verdict: Verdict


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

    def _gravest(self, part: Part) -> Verdict | None:
        found = [comparison for comparison in self.comparisons if comparison.part == part]
        if len(found) < 2:
            return found[0].verdict if found else None
        worst = min(found, key=lambda c: _GRAVEST_FIRST.index(c.verdict.verdict))
        reason = f"This is the gravest of {len(found)} comparisons: {worst.title or 'untitled'}."
        return replace(worst.verdict, reasons=[reason, *worst.verdict.reasons])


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
    unnamed = values.metric(metric) if metric else None
    if metric and not unnamed:
        raise InputError(f"--metric: {quotable(metric)!r} is not a metric such as mean_ttft_ms")
    if max_concurrency is not None and max_concurrency < 1:
        raise InputError(f"--max-concurrency: {max_concurrency} is below 1")
    if not sources:
        sources, off, on = (off or (), on or ()), (), ()
    notes: list[str] = []
    results = [(i, result) for i, s in enumerate(sources) for result in read(s, notes, unnamed)]
    if not 0 < len(results) <= MAX_RESULTS:
        raise InputError(f"an audit takes from 1 to {MAX_RESULTS:,} results, not {len(results):,}")
    entries = [Entry(result, n, source) for n, (source, result) in enumerate(results, 1)]
    for label in _listed(only):
        kept = arms.matching(entries, label, "--only")
        entries = [entry for entry in entries if entry.number in kept]
    options: dict[Arm, list[str]] = {"off": _listed(off), "on": _listed(on)}
    picked = {
        arm: {n for label in labels for n in arms.matching(entries, label, f"--{arm}")}
        for arm, labels in options.items()
        if labels
    }

    def speed(off: list[Entry], on: list[Entry]) -> Verdict:
        stated = {"max_concurrency": max_concurrency} if max_concurrency else {}
        runs = ([{**stated, **e.result.settings, **e.result.figures} for e in a] for a in (off, on))
        verdict = speed_verdict(*runs, paired=paired, primary=primary, prefix_cache=prefix_cache)
        given = [set(entry.result.figures) for entry in (*off, *on)]
        if partial := sorted(set.union(*given) - set.intersection(*given)):
            reason = f"Not compared, since some runs lack them: {', '.join(partial)}."
            return replace(verdict, reasons=[*verdict.reasons, reason])
        return verdict

    comparisons: list[Comparison] = []
    parts: dict[Part, list[Entry]] = {
        "speed": [entry for entry in entries if entry.result.figures],
        "accuracy": [entry for entry in entries if entry.result.scores],
    }
    for part, members in parts.items():
        if members:
            arms.assign(members, picked, len(sources) == 2, notes)
            judge = speed if part == "speed" else _accuracy
            comparisons += _compare(part, _distinct(members, notes), judge)
    if not comparisons:
        raise InputError("the results hold no figures")
    return Audit(comparisons, [*notes, *_trend(comparisons)])


def _listed(labels: object) -> list[str]:
    many = labels if isinstance(labels, list | tuple) else [labels]
    return [str(label) for label in many if label is not None]


def _distinct(entries: list[Entry], notes: list[str]) -> list[Entry]:
    """Each run once, though a folder may hold its JSON, its log and its samples."""
    kept, copies, first = [], [], dict[Hashable, Result]()
    for entry in (entry for entry in entries if entry.arm):
        result = entry.result
        keys = ("duration", "output_throughput", "mean_ttft_ms", "mean_tpot_ms")
        marks = [round(result.figures[key], 2) for key in keys if key in result.figures]
        marks += sorted(round(s.accuracy, 4) for n, s in result.scores.items() if n != "numeric")
        twin = first.setdefault((entry.arm, *marks), result)
        clash = any(twin.settings.get(key, v) != v for key, v in result.settings.items())
        if twin.file == result.file or clash or (result.figures and len(marks) < 3):
            kept.append(entry)
            continue
        twin.settings |= result.settings
        if any(score.answers for score in result.scores.values()):
            twin.scores = result.scores
        copies.append(f"{twin.file} and {result.file}")
    if copies:
        more = f", and {len(copies) - 1} more such pairs" if copies[1:] else ""
        notes.append(f"Two files that hold one run count once: {copies[0]}{more}.")
    return kept


def _compare(
    part: Part, entries: list[Entry], judge: Callable[[list[Entry], list[Entry]], Verdict]
) -> Iterator[Comparison]:
    groups = _groups(entries)
    seen = [dict(group[0].result.settings) for group in groups]
    varying = {key for settings in seen for key, v in settings.items() if seen[0].get(key) != v}
    for group in groups:
        off, on = ([entry for entry in group if entry.arm == arm] for arm in ("off", "on"))
        arms.require_alike(off)
        arms.require_alike(on)
        labels = ([entry.title for entry in arm] for arm in (off, on))
        yield Comparison(part, _title(group, varying), next(labels), next(labels), judge(off, on))


def _groups(entries: list[Entry]) -> list[list[Entry]]:
    """The finest split into workloads that sets an off run against an on run."""
    keys: list[Callable[[Result], Hashable]] = [
        lambda result: (result.section, frozenset(result.settings.items())),
        lambda result: frozenset(result.settings.items()),
        lambda result: result.settings.get("task"),
    ]
    for key in keys:
        groups: dict[Hashable, list[Entry]] = {}
        for entry in entries:
            groups.setdefault(key(entry.result), []).append(entry)
        most = max((len({entry.arm for entry in group}) for group in groups.values()), default=0)
        if most == len({entry.arm for entry in entries}):
            return list(groups.values())
    return [entries]


def _title(group: list[Entry], varying: set[str]) -> str:
    """The heading and settings that all of a comparison's results share."""
    shared = dict(set.intersection(*(set(entry.result.settings.items()) for entry in group)))
    sections = {entry.result.section for entry in group}
    section = sections.pop() if len(sections) == 1 else ""
    names = [str(shared.get(key, "")) for key in ("model_id", "task")]
    words = [section, *(name for name in names if name.lower() not in section.lower())]
    words += [f"{key}={shared[key]:g}" for key in values.SETTINGS if key in varying & shared.keys()]
    return ", ".join(map(quotable, filter(None, words)))


def _accuracy(off: list[Entry], on: list[Entry]) -> Verdict:
    if len(off) > 1 or len(on) > 1:
        raise arms.unsettled("accuracy takes one evaluation for each arm and task", [*off, *on])
    before, after = (arm[0].result if arm else Result(0) for arm in (off, on))
    verdict = scores_verdict(before.scores, after.scores)
    differing = [key for key, v in before.settings.items() if after.settings.get(key, v) != v]
    if not differing or verdict.verdict == "not comparable":
        return verdict
    reason = f"The arms were not asked the same thing: they differ in {', '.join(differing)}."
    return not_comparable([reason], {n: Metric(m.off, m.on) for n, m in verdict.metrics.items()})


def _trend(comparisons: list[Comparison]) -> Iterator[str]:
    """Small changes that all point one way say more than each does alone."""
    verdicts = [c.verdict for c in comparisons if c.part == "accuracy"]
    changes = [v.metrics[v.primary].difference or 0 for v in verdicts if v.primary]
    if len(changes) >= 3:
        fell, rose = sum(change < 0 for change in changes), sum(change > 0 for change in changes)
        p = mcnemar(fell, rose, len(changes)).p  # the exact McNemar test is the sign test
        yield f"Of {len(changes)} scores, {fell} fell and {rose} rose (sign test, p = {p:.3g})."
