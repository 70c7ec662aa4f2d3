"""What a comparison's independent samples are, and the interval that they allow for a ratio."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from statistics import fmean, geometric_mean
from typing import Any

import numpy as np

from fusedlib.evidence import statistics
from fusedlib.evidence.comparability import Result, figure, figures, resolution
from fusedlib.evidence.statistics import Error, Estimate

LAUNCH_SPREAD = 0.05
"""The standard deviation assumed for a launch or a stretch of time that was never repeated."""

Sample = Sequence[Result]
"""Runs that share a launch or a stretch of time, and so count once."""


@dataclass(frozen=True)
class Design:
    """Both arms' samples, and how they were taken."""

    off: Sequence[Sample]
    on: Sequence[Sample]
    paired: bool
    lag: float = 0.0
    """The mean time from one run of a pair to the other, in rounds: 0 if the arms take turns."""
    unrepeated: str = ""
    """Why an arm holds one sample of a launch, if it does. The samples are then its runs."""

    def ratio(self, key: str, looks: int = 1) -> Estimate | None:
        """On over off, from the samples that have this figure, as one of `looks` comparisons."""
        before, after = (
            [_middle(found) if (found := figures(sample, key)) else None for sample in arm]
            for arm in (self.off, self.on)
        )
        pairs = [pair for pair in zip(before, after, strict=False) if None not in pair]
        paired = self.paired and len(pairs) > 1
        if paired:
            before, after = (list(arm) for arm in zip(*pairs, strict=True))
        off, on = (np.array([x for x in arm if x is not None]) for arm in (before, after))
        if not (len(off) and len(on)) or min(*off, *on) < 0:
            return None
        # Goodput can fall to 0, which has no logarithm and is the worst harm of all.
        linear = min(*off, *on) == 0
        if linear and (key != "request_goodput" or not off.any()):
            return None
        step = resolution([run for sample in (*self.off, *self.on) for run in sample], key)
        # Rounding is part of the scatter, unless the runs scatter by less than the last digit.
        bias = sum(
            step / 2 / (off.mean() if linear else max(arm.min() - step / 2, step / 100))
            for arm in (off, on)
            if arm.std() < step
        )
        old, new = (arm / off.mean() if linear else np.log(arm) for arm in (off, on))
        if paired and self.lag:
            bias += self.lag * abs(statistics.trend((old + new) / 2))
        change = Estimate(float(np.mean(new - old) if paired else new.mean() - old.mean()))
        if min(len(old), len(new)) > 1:
            errors = [error._replace(looks=looks) for error in self._scatter(old, new, paired)]
            if self.unrepeated:  # all the comparisons on one launch share its luck
                errors.append(Error(2 * LAUNCH_SPREAD**2))
            change = statistics.student(change.value, errors, bias)
        return change.map((lambda gap: max(0.0, 1 + gap)) if linear else statistics.exp)

    def _scatter(self, old: np.ndarray, new: np.ndarray, paired: bool) -> list[Error]:
        if paired:
            return [statistics.scatter(new - old)]
        if self.unrepeated:
            # Runs in a row may wander together, so their mean is known no better than one run.
            return [Error(float(arm.var(ddof=1)), len(arm) - 1) for arm in (old, new)]
        return statistics.welch(statistics.scatter(old), statistics.scatter(new))


def design_of(
    off: Sequence[Result],
    on: Sequence[Result],
    off_again: Sequence[Result] = (),
    *,
    paired: bool,
    rotated: bool = False,
) -> Design:
    """Read the design from the runs' "launch" and "date", which overrule `paired`."""
    singly = [[run] for run in off], [[run] for run in on]
    order = _order(off, on)
    paired = paired and _adjacent(off, on)
    lead = fmean(np.sign(np.subtract(*order))) if order and paired else 1
    lag = 0 if rotated else abs(lead) / 2

    shared, why = None, ""
    if any("launch" in run for run in (*off, *on)):
        shared = [_grouped(arm, _launches(arm)) for arm in (off, on)]
        why = "One launch served every run of an arm"
        if len(shared[0]) == len(off) > 1 and len(shared[1]) == len(on) > 1:
            if paired and off_again:  # a launch of its own, so it sharpens the baseline
                return Design(list(zip(off, off_again, strict=True)), singly[1], True, lag)
            shared = None
    if order and not paired and (shared is None or min(map(len, shared)) > 1):
        stretches = _stretches(*order)
        timed = [_grouped(arm, ids) for arm, ids in zip((off, on), stretches, strict=True)]
        if shared is None or min(map(len, timed)) < min(map(len, shared)):
            shared, why = timed, "The dates show that an arm's runs all came in one stretch"
    if not order and not paired:
        return Design(*singly, False, 0, "Nothing shows that the arms' runs alternated")
    if shared is None:
        return Design(*singly, True, lag)
    if min(map(len, shared)) > 1:
        return Design(shared[0], shared[1], False)
    return Design(*singly, paired, lag, why)


def allowance() -> float:
    """The ratio that two identical arms of one launch each stay below, 95% of the time."""
    interval = statistics.normal(0, math.sqrt(2) * LAUNCH_SPREAD).interval
    return math.exp(interval[1]) if interval else math.inf


def _middle(values: list[float]) -> float:
    """An arithmetic mean of several runs would lie above a single run's logarithm on average."""
    return geometric_mean(values) if len(values) > 1 and min(values) > 0 else fmean(values)


def _launches(arm: Sequence[Result]) -> list[object]:
    """A run that names no launch is not shown to have had one of its own."""
    named = next((run["launch"] for run in arm if "launch" in run), None)
    return [run.get("launch", named) for run in arm]


def _dates(runs: Sequence[Result]) -> list[Any]:
    """As numbers if all that are given are numbers, else as text. A missing one is None."""
    texts = [None if run.get("date") in (None, "") else str(run["date"]) for run in runs]
    numbers = [figure(run, "date") for run in runs]
    return numbers if numbers.count(None) == texts.count(None) else texts


def _adjacent(off: Sequence[Result], on: Sequence[Result]) -> bool:
    """Whether the dates allow that no other pair's run came between the two of a pair."""
    dates = _dates([*off, *on])
    pairs = zip(dates[: len(off)], dates[len(off) :], strict=True)
    spans = sorted(sorted(pair) for pair in pairs if None not in pair)
    return all(earlier[1] <= later[0] for earlier, later in pairwise(spans))


def _order(off: Sequence[Result], on: Sequence[Result]) -> tuple[list[int], list[int]] | None:
    """Each run's place in time, if every run has a date of its own."""
    dates = _dates([*off, *on])
    if None in dates or len(set(dates)) < len(dates):
        return None
    places = np.argsort(np.argsort(np.array(dates))).tolist()
    return places[: len(off)], places[len(off) :]


def _stretches(off: list[int], on: list[int]) -> tuple[list[int], list[int]]:
    """For each run, the number of the unbroken series of one arm's runs that it belongs to."""
    series = groupby(range(len(off) + len(on)), set(off).__contains__)
    number = [index for index, (_, places) in enumerate(series) for _ in places]
    return [number[place] for place in off], [number[place] for place in on]


def _grouped(runs: Sequence[Result], ids: Sequence[object]) -> list[Sample]:
    groups = defaultdict(list)
    for run, name in zip(runs, ids, strict=True):
        groups[str(name)].append(run)
    return list(groups.values())
