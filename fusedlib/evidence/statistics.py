"""Estimates with intervals. Uses scipy.special, since scipy.stats takes a second to import."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy import special

from fusedlib.errors import InputError

ALPHA = 0.05

Interval = tuple[float, float]


@dataclass(frozen=True)
class Estimate:
    """A figure and how well it is known. One sample gives no interval."""

    value: float
    interval: Interval | None = None
    """95%."""
    inner: Interval | None = None
    """90%: lying inside a margin, it passes two one-sided tests at 5%."""
    p: float | None = None
    """Two-sided, against no change."""

    def map(self, rising: Callable[[float], float]) -> "Estimate":
        """The same estimate on another scale."""
        interval, inner = (
            ends and (rising(ends[0]), rising(ends[1])) for ends in (self.interval, self.inner)
        )
        return Estimate(rising(self.value), interval, inner, self.p)


class Error(NamedTuple):
    """One of an estimate's independent errors."""

    variance: float
    freedom: float = math.inf
    looks: int = 1
    """How many comparisons that are read together each have an error like it. They share the p."""

    def reach(self, level: float) -> float:
        """The size that it exceeds, either way, with this probability."""
        return -float(special.stdtrit(self.freedom, level / 2)) * math.sqrt(self.variance)


def scatter(samples: Sequence[float] | np.ndarray) -> Error:
    """The error of the mean of independent samples."""
    return Error(float(np.var(samples, ddof=1)) / len(samples), len(samples) - 1)


def welch(first: Error, second: Error) -> list[Error]:
    """The errors of a difference of means, as one with Satterthwaite's degrees of freedom.

    They stay apart if one mean has under 4 samples and the other more: Welch's test then errs in
    up to twice its share of studies.
    """
    total = first.variance + second.variance
    if not total or (first.freedom != second.freedom and min(first.freedom, second.freedom) < 3):
        return [first, second]
    doubt = sum((part.variance / total) ** 2 / part.freedom for part in (first, second))
    return [Error(total, 1 / doubt)]


def student(value: float, errors: Sequence[Error], bias: float = 0) -> Estimate:
    """A value with its intervals, tested against 0.

    Each error is scaled by its own Student's quantile before they are summed (Banerjee), so a
    variance from few samples stays in doubt even when it is small beside the others.
    bias: the most that a systematic error, such as rounding, can have moved the value.
    """
    errors = [error for error in errors if error.variance]
    outer, inner = (
        math.hypot(*(error.reach(level) for error in errors)) + bias for level in (ALPHA, 2 * ALPHA)
    )
    p = _p_value(max(0.0, abs(value) - bias), errors)
    return Estimate(value, (value - outer, value + outer), (value - inner, value + inner), p)


def mean(samples: Sequence[float] | np.ndarray) -> Estimate:
    """The mean with Student's interval, tested against 0."""
    value = float(np.mean(samples))
    return student(value, [scatter(samples)]) if len(samples) > 1 else Estimate(value)


def trend(samples: np.ndarray) -> float:
    """The change from one sample to the next, or 0 if their scatter could explain it."""
    if (n := len(samples)) < 3:
        return float(samples[-1] - samples[0])
    time = np.arange(n) - (n - 1) / 2
    slope = float(time @ samples / (time @ time))
    variance = float(np.var(samples - slope * time, ddof=2) / (time @ time))
    return slope if (student(slope, [Error(variance, n - 2)]).p or 0) < 4 * ALPHA else 0.0


def paired_ratio(top: Sequence[float], bottom: Sequence[float]) -> Estimate:
    """The geometric mean of top[i] / bottom[i], where the two come from the same round."""
    if len(top) != len(bottom):
        raise InputError(f"paired samples need equal counts, not {len(top)} and {len(bottom)}")
    return mean(_logs(top) - _logs(bottom)).map(exp)


def median(samples: Sequence[float]) -> Estimate:
    """The median, between the order statistics that hold it 95% of the time.

    Fewer than 6 samples cannot reach 95%: their interval is their whole range.
    """
    ordered, n = sorted(map(float, samples)), len(samples)
    if n < 2:
        return Estimate(ordered[0])
    middle, cut = (ordered[n // 2] + ordered[(n - 1) // 2]) / 2, _outside_interval(n)
    return Estimate(middle, (ordered[cut], ordered[n - 1 - cut]))


@cache
def _outside_interval(n: int) -> int:
    """How many of n ordered samples lie below the median's interval."""
    return max(int((special.bdtr(np.arange(n // 2), n, 0.5) <= ALPHA / 2).sum()) - 1, 0)


def mcnemar(lost: int, won: int, problems: int) -> Estimate:
    """The change in a score, from the problems that only one arm got right.

    The p value is McNemar's exact one; the intervals are Agresti and Min's.
    """
    net, padded = won - lost, problems + 2
    error = math.sqrt(lost + won + 1 - net**2 / padded) / padded
    adjusted = normal(net / padded, error)
    p = min(1.0, 2 * float(special.bdtr(min(lost, won), lost + won, 0.5)))
    return Estimate(net / problems, adjusted.interval, adjusted.inner, p)


def fisher(off: int, on: int, problems: int) -> float:
    """Fisher's exact p for two counts of right answers, each out of `problems`."""
    from scipy.stats import fisher_exact

    return float(fisher_exact([[off, problems - off], [on, problems - on]]).pvalue)


def normal(value: float, error: float) -> Estimate:
    """A value with a known standard error, tested against 0."""
    return student(value, [Error(error**2)])


def holm(p_values: Sequence[float]) -> list[float]:
    """p values adjusted so that all the tests together raise a false alarm only ALPHA often."""
    order = np.argsort(p_values)
    adjusted = np.empty(len(order))
    adjusted[order] = np.maximum.accumulate(np.sort(p_values) * np.arange(len(order), 0, -1))
    return np.minimum(adjusted, 1).tolist()


def spread(interval: Interval, pairs: int) -> float:
    """The standard deviation of one pair that lies behind a 95% interval, up to 100%."""
    error = (interval[1] - interval[0]) / 2 / float(special.stdtrit(pairs - 1, 1 - ALPHA / 2))
    return min(error * math.sqrt(pairs), 1.0)


def pairs_needed(effect: float, spread: float) -> int:
    """Pairs that find `effect` 80% of the time, when one pair's standard deviation is `spread`."""
    z = special.ndtri(1 - ALPHA / 2)
    # Guenther's z^2 / 2 turns the normal sample size into Student's.
    return max(3, math.ceil(((z + special.ndtri(0.8)) * spread / effect) ** 2 + z**2 / 2 + 0.25))


def amdahl(share: float, speedup: float) -> float:
    """A whole step's speed-up when `share` of it becomes `speedup` times as fast."""
    return 1 / (1 - share + share / speedup)


def exp(value: float) -> float:
    """Two wild samples can give an interval past the float range, which JSON cannot hold."""
    return math.exp(min(value, 700))


def _p_value(size: float, errors: Sequence[Error]) -> float:
    """The level at which the errors together reach `size`."""
    if not (size and errors):
        return float(size == 0)
    if len(errors) == 1:
        ((variance, freedom, looks),) = errors
        return min(1.0, 2 * looks * float(special.stdtr(freedom, -size / math.sqrt(variance))))
    low, high = -100.0, 0.0  # logarithms
    while high - low > 1e-4:
        middle = (low + high) / 2
        reach = math.hypot(*(error.reach(math.exp(middle) / error.looks) for error in errors))
        low, high = (middle, high) if reach > size else (low, middle)
    return math.exp(high)


def _logs(samples: Sequence[float]) -> np.ndarray:
    if not len(samples) or not all(0 < sample < math.inf for sample in samples):
        raise InputError("a ratio needs at least one sample a side, each finite and above 0")
    return np.log(samples)
