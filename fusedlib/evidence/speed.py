"""The verdict on speed, for fusedlib's own runs and for other tools' results alike."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from statistics import fmean, median

from fusedlib.errors import InputError
from fusedlib.evidence import comparability, statistics
from fusedlib.evidence.comparability import Result, figure, figures
from fusedlib.evidence.model_records import Serving, Step, Subject
from fusedlib.evidence.statistics import Estimate
from fusedlib.evidence.verdict import (
    Change,
    Finding,
    Forecast,
    Metric,
    Verdict,
    decide,
    findings,
    percent,
)

PRIMARY_MARGIN = 0.01
GUARD_MARGIN = 0.05

_RATES = ("output_throughput", "total_token_throughput", "request_throughput", "request_goodput")
_LATENCY = re.compile(r"(mean|median|p\d{1,2}(\.\d{1,3})?)_(ttft|tpot|itl|e2el)_ms|step_us")
_WORK = ("completed", "duration", "total_input_tokens", "total_output_tokens")
_UNGUARDED = ("total_token_throughput", "request_throughput")  # at equal work, output's twins
_HOW = "off and on back to back in alternating order, with --ignore-eos and no prefix cache"
_START_OVER = f"Run 6 pairs on one workload and seed, {_HOW}."


def speed_verdict(
    off: Sequence[Result],
    on: Sequence[Result],
    *,
    off_again: Sequence[Result] = (),
    paired: bool = False,
    primary: str | None = None,
    prefix_cache: bool | None = None,
) -> Verdict:
    """Judge serving runs. The run is the unit: one run per arm gives no interval, and no gain.

    `paired` says that entry i of each arm comes from the same round. `off_again` is the control.
    `prefix_cache` is whether a run could reuse an earlier one's prompts; None if unknown.
    """
    if not off and not on:
        raise InputError("off and on: there are no serving runs to judge")
    faults = [*comparability.faults(off, "off"), *comparability.faults(on, "on")]
    faults += comparability.workload_differences([*off, *on, *off_again])
    if not off or not on:
        return _one_arm(off, on, faults)
    if paired and (len(on) != len(off) or len(off_again) not in (0, len(off))):
        raise InputError(f"paired: the arms have {len(off)} and {len(on)} runs, not equal counts")

    ratios = {key: r for key in _judged(off) if (r := _ratio(off, on, key, paired)) is not None}
    if primary is not None and primary not in ratios:
        raise InputError(f"primary: {primary!r} is not among {', '.join(ratios) or 'no metrics'}")
    if not ratios:
        reasons = [*faults, "The arms have no throughput or latency in common."]
        return Verdict("not comparable", reasons, {}, _START_OVER)
    primary = primary or _choose_primary(off, list(ratios))
    metrics = _metrics(off, on, ratios, primary)
    control = _ratio(off, off_again, primary, paired) if off_again else None
    reasons = [*_describe(metrics, primary), *_unstreamed([*off, *on])]

    faults += comparability.unequal_work(off, on, ratios.get(_RATES[0], ratios[primary]).value - 1)
    if faults:
        return Verdict("not comparable", faults + reasons, metrics, _START_OVER, primary)

    floor = None
    if control and control.interval:
        floor = max(abs(end - 1) for end in control.interval)
        reasons.append(f"Off against off: {_change(control.value, control.interval)}.")
        if _explains(control, ratios[primary]):
            reasons.append("Two identical arms differ by as much, so the change is not credited.")
            metrics[primary] = replace(metrics[primary], finding=_uncredited(ratios[primary]))
    word = decide(metrics, primary)
    if prefix_cache and word in ("gain", "trade-off", "regression"):
        word = "inconclusive"
    reasons += _caveats(off, on, primary, prefix_cache)
    settle = _settle(ratios[primary], min(len(off), len(on))) if word == "inconclusive" else None
    return Verdict(word, reasons, metrics, settle, primary, floor)


def serving_verdict(serving: Serving, steps: Sequence[Step] = ()) -> Verdict:
    """Judge our own interleaved rounds. A step of the same model adds Amdahl's forecast.

    A workload can gain in prefill while some batch decodes slower, so steps also guard a gain.
    """
    off, on, again = (
        [{**serving.settings, **run} for run in serving.runs.get(arm, [])]
        for arm in ("off", "on", "off_again")
    )
    verdict = speed_verdict(off, on, off_again=again, paired=True, prefix_cache=False)
    alike = [step for step in steps if step.subject.model == serving.subject.model]
    slower = [
        f"A step at batch {step.batch} is a regression. {found.reasons[0]}"
        for step in alike
        if (found := step_verdict(step)).verdict == "regression"
    ]
    if verdict.verdict == "gain" and slower:
        verdict = replace(verdict, verdict="trade-off", reasons=[*verdict.reasons, *slower])
    limits = [n for key in ("slots", "max_concurrency", "completed") for n in figures(off, key)]
    batch = min(limits, default=1)
    nearest = min(alike, key=lambda step: abs(step.batch - batch), default=None)
    return _about(serving.subject, _with_forecast(verdict, nearest))


def step_verdict(step: Step) -> Verdict:
    """Judge interleaved replays of one decode step."""
    off, on, again = (
        [{"step_us": us, "round": index} for index, us in enumerate(step.us.get(arm, []))]
        for arm in ("off", "on", "off_again")
    )
    verdict = speed_verdict(off, on, off_again=again, paired=True, prefix_cache=False)
    return _about(step.subject, _with_forecast(verdict, step))


def _judged(runs: Sequence[Result]) -> list[str]:
    return [*_RATES, *(key for key in runs[0] if _LATENCY.fullmatch(key))]


def _one_arm(off: Sequence[Result], on: Sequence[Result], faults: list[str]) -> Verdict:
    runs = off or on
    means = {key: fmean(got) for key in (*_judged(runs), *_WORK) if (got := figures(runs, key))}
    metrics = {key: Metric(v, None) if off else Metric(None, v) for key, v in means.items()}
    reasons = ["Only one arm was run.", *faults, *_unstreamed(runs)]
    return Verdict("no baseline", reasons, metrics, _START_OVER)


def _ratio(off: Sequence[Result], on: Sequence[Result], key: str, paired: bool) -> Estimate | None:
    before, after = figures(off, key), figures(on, key)
    if not before or not after or min(before + after) < 0:
        return None
    if min(before + after) > 0:
        return (statistics.paired_ratio if paired else statistics.unpaired_ratio)(after, before)
    if key != "request_goodput" or not any(before):
        return None
    # Goodput can fall to 0, which has no logarithm and is the worst harm of all.
    gaps = [a - b for a, b in zip(after, before, strict=False)]
    change = statistics.mean(gaps) if paired else statistics.welch(after, before)
    return change.map(lambda gap: max(0.0, 1 + gap / fmean(before)))


def _choose_primary(off: Sequence[Result], known: list[str]) -> str:
    """Throughput, unless the server keeps up with its arrivals: they then fix the throughput."""
    offered, served = figures(off, "request_rate"), figures(off, "request_throughput")
    keeps_up = offered and served and fmean(served) > 0.8 * fmean(offered)
    latencies = ("mean_tpot_ms", "median_tpot_ms", "mean_e2el_ms", "mean_ttft_ms")
    preferred = (*latencies, *_RATES) if keeps_up else (*_RATES[:3], *latencies)
    return next(key for key in (*preferred, *known) if key in known)


def _metrics(
    off: Sequence[Result], on: Sequence[Result], ratios: Mapping[str, Estimate], primary: str
) -> dict[str, Metric]:
    changes = {
        key: Change(
            ratio.map(lambda value: value - 1),
            higher_is_better=key in _RATES,
            margin=PRIMARY_MARGIN if key == primary else GUARD_MARGIN,
        )
        for key, ratio in ratios.items()
        if key == primary or key not in _UNGUARDED
    }
    found = findings(changes, primary)
    metrics = {}
    for key in (primary, *ratios, *_WORK):
        if (before := figures(off, key)) and (after := figures(on, key)):
            old, new = fmean(before), fmean(after)
            finding, p = found.get(key, ("", None))
            if ratio := ratios.get(key):
                metrics[key] = Metric(old, new, ratio.value, ratio.interval, p, finding)
            else:
                metrics[key] = Metric(old, new, new / old if old else None)
    return metrics


def _change(ratio: float | None, interval: tuple[float, float] | None) -> str:
    ends = f" (95% interval {percent(interval[0])} to {percent(interval[1])})" if interval else ""
    return percent(ratio or 0) + ends


def _describe(metrics: Mapping[str, Metric], primary: str) -> Iterator[str]:
    lead = metrics[primary]
    yield f"{primary}, the primary metric: {_change(lead.ratio, lead.interval)}."
    for finding, title in (
        ("harm", "Harm"),
        ("possible regression", "Possible regression"),
        ("worse within margin", "A real loss, but inside the margin"),
    ):
        named = [f"{k} {percent(m.ratio or 0)}" for k, m in metrics.items() if m.finding == finding]
        if named:
            yield f"{title}: {', '.join(named)}."


def _unstreamed(runs: Sequence[Result]) -> Iterator[str]:
    if any(figure(run, key) == 0 for run in runs for key in ("median_itl_ms", "median_tpot_ms")):
        yield "Time between tokens is 0: the replies were not streamed, so latencies are unusable."


def _explains(control: Estimate, ratio: Estimate) -> bool:
    """Whether the harness tells identical arms apart, by as much as it tells off from on."""
    if control.interval is None or control.interval[0] <= 1 <= control.interval[1]:
        return False
    return abs(ratio.value - 1) <= max(abs(end - 1) for end in control.interval)


def _uncredited(ratio: Estimate) -> Finding:
    inside = ratio.inner and max(abs(end - 1) for end in ratio.inner) < PRIMARY_MARGIN
    return "equivalent" if inside else "unresolved"


def _caveats(
    off: Sequence[Result], on: Sequence[Result], primary: str, prefix_cache: bool | None
) -> Iterator[str]:
    if len(off) == len(on) == 1:
        yield "One run per arm: run-to-run noise is unknown, so there is no interval."
    elif min(len(off), len(on)) == 1:
        yield "One arm has a single run: its noise is unknown, so there is no interval."
    if primary != "step_us" and not comparability.generated_tokens(off, on)[0]:
        yield "No token totals are given, so equal work could not be checked."
    if prefix_cache is not False:
        state = "was on" if prefix_cache else "may have been on"
        yield f"The prefix cache {state}: with the same prompts, it favours the arm that ran last."


def _settle(ratio: Estimate, pairs: int) -> str:
    if ratio.interval is None:
        needed = statistics.pairs_needed(PRIMARY_MARGIN, 0.01)
        return f"Run {needed} pairs, {_HOW}: they resolve 1% if pairs scatter by 1%."
    spread = statistics.spread(ratio.interval, pairs)
    needed = statistics.pairs_needed(max(abs(ratio.value - 1), PRIMARY_MARGIN), spread)
    return f"Run {max(needed, pairs + 1)} fresh pairs, {_HOW}."


def _with_forecast(verdict: Verdict, step: Step | None) -> Verdict:
    if not (step and step.unfused_us and step.fused_us and step.us.get("off") and verdict.primary):
        return verdict
    share, speedup = step.unfused_us / median(step.us["off"]), step.unfused_us / step.fused_us
    ratio = verdict.metrics[verdict.primary].ratio
    if not (ratio and 0 < share < 1 and speedup > 0):
        return verdict
    measured = ratio if verdict.primary in _RATES else 1 / ratio
    ceiling = statistics.amdahl(share, math.inf)
    forecast = Forecast(share, speedup, statistics.amdahl(share, speedup), ceiling, measured)
    reasons = [
        f"The replaced ops are {share:.1%} of a decode step at batch {step.batch} and run "
        f"{speedup:.2f}x as fast, which predicts {percent(forecast.predicted)} "
        f"(at most {percent(ceiling)}); {percent(measured)} was measured."
    ]
    if verdict.verdict == "gain" and measured > ceiling:
        reasons.append("The gain is above that ceiling: part of it lies in prefill, or elsewhere.")
    if verdict.noise_floor and ceiling - 1 < verdict.noise_floor:
        reasons.append("That ceiling is below the noise floor: this run could not show the gain.")
    return replace(verdict, reasons=verdict.reasons + reasons, forecast=forecast)


def _about(subject: Subject, verdict: Verdict) -> Verdict:
    """A verdict on the arms is one on the kernels only if they ran."""
    if not subject.idle or verdict.verdict in ("no baseline", "not comparable"):
        return verdict
    reasons = [f"Kernel not exercised: {', '.join(subject.idle)}.", *verdict.reasons]
    return replace(verdict, verdict="inconclusive", reasons=reasons, settle="Repeat it on a GPU.")
