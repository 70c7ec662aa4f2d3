"""Estimates with intervals. Uses scipy.special, since scipy.stats takes a second to import."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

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


def mean(samples: Sequence[float] | np.ndarray, unseen: float = 0, bias: float = 0) -> Estimate:
    """The mean with Student's interval, tested against 0.

    unseen: the variance of an error that all the samples share, so that their scatter hides it.
    bias: the most that a systematic error, such as rounding, can have moved the mean.
    """
    if len(samples) < 2:
        return Estimate(float(samples[0]))
    return _student(float(np.mean(samples)), [_scatter(samples), (unseen, math.inf)], bias)


def welch(
    first: Sequence[float] | np.ndarray,
    second: Sequence[float] | np.ndarray,
    unseen: float = 0,
    bias: float = 0,
) -> Estimate:
    """The first mean less the second, for independent samples of unequal spread. See `mean`."""
    difference = float(np.mean(first) - np.mean(second))
    if min(len(first), len(second)) < 2:
        return Estimate(difference)
    return _student(difference, [_scatter(first), _scatter(second), (unseen, math.inf)], bias)


def trend(samples: np.ndarray) -> float:
    """The change from one sample to the next, or 0 if their scatter could explain it."""
    if (n := len(samples)) < 3:
        return float(samples[-1] - samples[0])
    time = np.arange(n) - (n - 1) / 2
    slope = float(time @ samples / (time @ time))
    variance = float(np.var(samples - slope * time, ddof=2) / (time @ time))
    return slope if (_student(slope, [(variance, n - 2)]).p or 0) < 4 * ALPHA else 0.0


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
    return _student(value, [(error**2, math.inf)])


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


def _scatter(samples: Sequence[float] | np.ndarray) -> tuple[float, float]:
    """The variance of the samples' mean, and its degrees of freedom."""
    return float(np.var(samples, ddof=1)) / len(samples), len(samples) - 1


def _student(value: float, errors: Sequence[tuple[float, float]], bias: float = 0) -> Estimate:
    """`errors` are independent, each a variance with its degrees of freedom (Satterthwaite)."""
    variance = sum(part for part, _ in errors)
    doubt = sum((part / variance) ** 2 / freedom for part, freedom in errors if part)
    error, freedom = math.sqrt(variance), 1 / doubt if doubt else math.inf
    outer, inner = (
        float(special.stdtrit(freedom, 1 - tail) * error + bias) for tail in (ALPHA / 2, ALPHA)
    )
    least = max(0.0, abs(value) - bias)
    p = 2 * float(special.stdtr(freedom, -least / error)) if error else float(least == 0)
    return Estimate(value, (value - outer, value + outer), (value - inner, value + inner), p)


def _logs(samples: Sequence[float]) -> np.ndarray:
    if not len(samples) or not all(0 < sample < math.inf for sample in samples):
        raise InputError("a ratio needs at least one sample a side, each finite and above 0")
    return np.log(samples)
