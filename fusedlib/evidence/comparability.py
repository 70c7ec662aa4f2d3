"""Whether serving runs can be compared at all: one workload, equal work, figures that add up."""

import math
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean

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


def figure(run: Result, key: str) -> float | None:
    """The run's value for `key`, if it is a number that a benchmark could have given."""
    value = run.get(key)
    if isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < _LARGEST:
        return float(value) if abs(value) > 1 / _LARGEST else 0.0
    return None


def figures(runs: Sequence[Result], key: str) -> list[float]:
    """Every run's value for `key`, or nothing if one of them lacks it."""
    values = [value for run in runs if (value := figure(run, key)) is not None]
    return values if len(values) == len(runs) else []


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
    totals = {
        "completed requests": (figures(off, "completed"), figures(on, "completed")),
        "input tokens": (figures(off, "total_input_tokens"), figures(on, "total_input_tokens")),
        "generated tokens": generated_tokens(off, on),
    }
    for name, (before, after) in totals.items():
        if before and after and min(before) > 0:
            ratio = fmean(after) / fmean(before)
            if abs(ratio - 1) > allowed:
                yield f"Unequal work: {name} differ by {percent(ratio)} from off to on."


def generated_tokens(off: Sequence[Result], on: Sequence[Result]) -> tuple[list[float], ...]:
    """Each run's generated tokens, in the best unit that all the runs allow."""
    for recover in (_stated_tokens, _tokens_from_duration, _tokens_per_input_token):
        arms = tuple([total for run in arm if (total := recover(run))] for arm in (off, on))
        if sum(map(len, arms)) == len(off) + len(on):
            return arms
    return [], []


def _stated_tokens(run: Result) -> float | None:
    return figure(run, "total_output_tokens")


def _tokens_from_duration(run: Result) -> float | None:
    return (figure(run, "output_throughput") or 0) * (figure(run, "duration") or 0)


def _tokens_per_input_token(run: Result) -> float | None:
    output, total = figure(run, "output_throughput"), figure(run, "total_token_throughput")
    return output / (total - output) if output and total and total > output else None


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
    if len(set(timed)) < len(timed) or (len(runs) > 1 and all(run == runs[0] for run in runs)):
        yield f"The {arm} arm holds one run more than once, which would fake a narrow interval."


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
