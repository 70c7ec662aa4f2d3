"""Whether serving runs can be compared at all: one workload, equal work, figures that add up."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from decimal import Decimal
from operator import mul, truediv
from statistics import fmean
from typing import NamedTuple

from fusedlib.evidence.verdict import percent

Result = Mapping[str, object]
"""One serving run, under the keys of `vllm bench serve`'s JSON. Any key may be missing."""

_WORKLOAD = (
    "model_id",
    "dataset_name",
    "num_prompts",
    "request_rate",
    "burstiness",
    "max_concurrency",
    "random_input_len",
    "random_output_len",
    "random_range_ratio",
)
_PRINTED = 0.005  # half the last digit of a printed block
_NEGLIGIBLE = 0.001  # above what rounding does to a total that is recovered from rates
_LARGEST = 1e15
_ROOM = 50  # last digits: over so many, runs seldom coincide by chance


class _Recipe(NamedTuple):
    keys: tuple[str, ...]
    formula: Callable[..., float]


_COUNTS = ("completed", "total_input_tokens", "total_output_tokens")
_OUTPUT, _TOTAL, _REQUESTS = "output_throughput", "total_token_throughput", "request_throughput"
_WORK = {
    "completed requests": [_Recipe(("completed",), float), _Recipe((_REQUESTS, "duration"), mul)],
    "input tokens": [
        _Recipe(("total_input_tokens",), float),
        _Recipe((_TOTAL, _OUTPUT, _REQUESTS), lambda total, out, served: (total - out) / served),
    ],
    "generated tokens": [
        _Recipe(("total_output_tokens",), float),
        _Recipe((_OUTPUT, "duration"), mul),
        _Recipe((_OUTPUT, _TOTAL), lambda out, total: out / (total - out) if total > out else 0),
    ],
    "generated tokens a request": [_Recipe((_OUTPUT, _REQUESTS), truediv)],
}
"""Each measure of work, with the ways to recover it from a run's figures, the best first."""


def figure(run: Result, key: str) -> float | None:
    """The run's value for `key`, if it is a number that a benchmark could have given."""
    value = run.get(key)
    if isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < _LARGEST:
        return float(value) if abs(value) > 1 / _LARGEST else 0.0
    return None


def figures(runs: Sequence[Result], key: str) -> list[float]:
    """The value for `key` of each run that has one."""
    return [value for run in runs if (value := figure(run, key)) is not None]


def resolution(runs: Sequence[Result], key: str) -> float:
    """The size of the last digit of these figures: as a reader stated it, or the finest seen."""
    steps = []
    for run in runs:
        if (value := figure(run, key)) is not None:
            stated = run.get("resolution")
            step = figure(stated, key) if isinstance(stated, Mapping) else None
            seen = 1 if value.is_integer() else 10.0 ** int(Decimal(repr(value)).as_tuple()[2])
            steps.append(seen if step is None else abs(step))
    return min(steps, default=0.0)


def workload_differences(runs: Sequence[Result]) -> Iterator[str]:
    """Settings that are not the same in every run. Text values may be private, so none is shown."""
    for key in _WORKLOAD:
        settings = {_setting(run[key]) for run in runs if key in run}
        if len(settings) > 1:
            numbers = sorted(value for value in settings if isinstance(value, float))
            shown = f" ({', '.join(f'{value:g}' for value in numbers[:8])})" if numbers else ""
            yield f"The runs are different workloads, not repeats: {key} differs{shown}."


def _setting(value: object) -> float | str:
    try:
        number = math.inf if value is None else float(str(value))  # no cap is saved as null
    except ValueError:
        return str(value)
    return "nan" if math.isnan(number) else number


def unequal_work(off: Sequence[Result], on: Sequence[Result], claimed: float) -> Iterator[str]:
    """Totals that differ by over 1%, or by over half the `claimed` relative change."""
    allowed = max(_NEGLIGIBLE, min(0.01, abs(claimed) / 2))
    unequal = {
        name: ratio
        for name, (ratio, rounding) in work(off, on).items()
        if abs(math.log(ratio)) > math.log1p(allowed) + rounding
    }
    for name, ratio in unequal.items():
        if name != "generated tokens a request" or "generated tokens" not in unequal:
            yield f"Unequal work: {name} differ by {percent(ratio)} from off to on."


def work(off: Sequence[Result], on: Sequence[Result]) -> dict[str, tuple[float, float]]:
    """On over off for each measure of work that both arms give, and how far rounding moves it."""
    keys = {key for recipes in _WORK.values() for names, _ in recipes for key in names}
    halves = {key: resolution([*off, *on], key) / 2 * (key not in _COUNTS) for key in keys}
    found = {}
    for name, recipes in _WORK.items():
        for recipe in recipes:
            before, after = (_amounts(arm, recipe, halves) for arm in (off, on))
            if before and after:
                (old, new), rounding = (
                    [fmean(amount[i] for amount in arm) for arm in (before, after)] for i in (0, 1)
                )
                found[name] = new / old, sum(rounding)
                break
    return found


def _amounts(
    runs: Sequence[Result], recipe: _Recipe, halves: Mapping[str, float]
) -> list[tuple[float, float]]:
    """Each run's amount of work, and the share of it that the rounding of its figures can be."""
    keys, formula = recipe
    amounts = []
    for run in runs:
        given = {key: figure(run, key) or 0 for key in keys}
        if min(given.values()) > 0 and (amount := formula(*given.values())) > 0:
            moved = (formula(*{**given, key: given[key] + halves[key]}.values()) for key in keys)
            amounts.append((amount, sum(abs(other / amount - 1) for other in moved)))
    return amounts


def faults(runs: Sequence[Result], arm: str) -> Iterator[str]:
    """What is wrong with one arm's runs, whatever they are compared with."""
    for index, run in enumerate(runs):
        name = f"run {index + 1} of the {arm} arm" if len(runs) > 1 else f"the {arm} arm"
        asked, completed = figure(run, "num_prompts"), figure(run, "completed")
        failed = figure(run, "failed") or (asked - completed if asked and completed else 0)
        if completed == 0:
            yield f"No request completed in {name}."
        elif failed > 0:
            yield f"{failed:,.0f} requests failed in {name}."
        for fault in (*_wrong_rates(run), *_wrong_latencies(run), *_wrong_concurrency(run)):
            yield f"Impossible figures in {name}: {fault}."
    marks = [(figure(run, "duration"), figure(run, "mean_ttft_ms")) for run in runs]
    timed = [mark for mark in marks if all(mark)]
    if len(set(timed)) < len(timed) or _copied(runs):
        yield f"The {arm} arm holds one run more than once, which would fake a narrow interval."


def _copied(runs: Sequence[Result]) -> bool:
    """Whether the runs are all alike, or half are copies though the digits leave room to differ."""
    distinct = len(set(map(repr, runs)))
    if not runs or 2 * distinct > len(runs):
        return False
    columns = {key: got for key in runs[0] if (got := figures(runs, key))}
    room = (max(got) - min(got) > _ROOM * resolution(runs, key) for key, got in columns.items())
    return distinct == 1 or any(room)


def _wrong_rates(run: Result) -> Iterator[str]:
    duration = figure(run, "duration")
    read, written = figure(run, "total_input_tokens"), figure(run, "total_output_tokens")
    totals = {
        "request_throughput": figure(run, "completed"),
        "output_throughput": written,
        "total_token_throughput": read and written and read + written,
    }
    for key, total in totals.items():
        rate = figure(run, key)
        if rate is not None and (rate < 0 or (rate == 0 and key != "request_throughput")):
            yield f"{key} is {rate:g}"
        elif rate is not None and duration is not None and total:
            slack = _PRINTED * (rate + abs(duration)) + 0.01 * total
            if abs(rate * duration - total) > slack:
                yield f"{key} times the duration is {rate * duration:,.0f}, not {total:,.0f}"
    good, served = figure(run, "request_goodput"), figure(run, "request_throughput")
    if good and served and good > served + 2 * _PRINTED:
        yield f"goodput ({good:g}) is above request throughput ({served:g})"


def _wrong_latencies(run: Result) -> Iterator[str]:
    duration = figure(run, "duration")
    for name in ("ttft", "tpot", "itl", "e2el"):
        average, middle, tail = (figure(run, f"{s}_{name}_ms") for s in ("mean", "median", "p99"))
        known = [value for value in (average, middle, tail) if value is not None] or [0]
        if min(known) < -_PRINTED:
            yield f"a {name.upper()} is negative"
        if middle and tail and middle > tail + 2 * _PRINTED:
            yield f"median {name.upper()} ({middle:g} ms) is above its P99 ({tail:g} ms)"
        if duration and max(known) / 1000 > duration + _PRINTED:
            yield f"a {name.upper()} of {max(known):g} ms is longer than the run"
    first, whole = figure(run, "mean_ttft_ms"), figure(run, "mean_e2el_ms")
    if first and whole and first > whole + 2 * _PRINTED:
        yield f"mean TTFT ({first:g} ms) is above mean E2EL ({whole:g} ms)"


def _wrong_concurrency(run: Result) -> Iterator[str]:
    keys = ("completed", "mean_e2el_ms", "duration", "max_concurrency")
    completed, latency_ms, duration, cap = (figure(run, key) for key in keys)
    if not (completed and latency_ms and duration and cap):
        return
    busy = completed * latency_ms / 1000
    if busy > 1.01 * cap * (duration + _PRINTED):
        yield f"mean concurrency is {busy / duration:.2f}, above the cap of {cap:g}"
    # With requests always waiting, every slot is busy until the last request starts.
    tail_ms = figure(run, "p99_e2el_ms")
    unlimited = _setting(run.get("request_rate")) == math.inf
    if tail_ms and unlimited and duration > 1.25 * (busy / cap + tail_ms / 1000):
        yield (
            f"mean concurrency is {busy / duration:.2f} under a cap of {cap:g}, so the duration "
            "holds idle time (a profiler, perhaps) and the throughputs are unusable"
        )
