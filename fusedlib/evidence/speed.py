"""The verdict on speed, for fusedlib's own runs and for other tools' results alike."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from statistics import fmean, median

from fusedlib.errors import InputError
from fusedlib.evidence import comparability, statistics
from fusedlib.evidence.comparability import Result, figure, figures
from fusedlib.evidence.design import Design, allowance, design_of
from fusedlib.evidence.model_records import Serving, Step, Subject
from fusedlib.evidence.statistics import Estimate
from fusedlib.evidence.verdict import (
    LARGE,
    Change,
    Finding,
    Forecast,
    Metric,
    Verdict,
    broken_off,
    decide,
    findings,
    percent,
)

PRIMARY_MARGIN = 0.01
GUARD_MARGIN = 0.05

_RATES = ("output_throughput", "total_token_throughput", "request_throughput", "request_goodput")
_DEVICE_TIMES = {"step_us": "the time of a step", "time_us": "the time"}
_LATENCY = re.compile(r"(mean|median|p\d{1,2}(?:\.\d{1,3})?)_(ttft|tpot|itl|e2el|latency)_ms")
_WORK = ("completed", "duration", "total_input_tokens", "total_output_tokens")
_UNGUARDED = ("total_token_throughput", "request_throughput")  # at equal work, output's twins
_HOW = "off and on in alternating order, with a launch for each run"
_START_OVER = f"Run 6 pairs on one workload and seed, {_HOW}, --ignore-eos and no prefix cache."
_CONTROL_MULTIPLE = 6
"""A steady gap between identical arms is one sample of such gaps: 5% of others are 6 times it."""
_ONE_LAUNCH = "one launch served every round"
"""How a subject's notes begin in run files whose runs do not name their launch."""


def speed_verdict(
    off: Sequence[Result],
    on: Sequence[Result],
    *,
    off_again: Sequence[Result] = (),
    paired: bool = False,
    primary: str | None = None,
    prefix_cache: bool | None = None,
    rotated: bool = False,
    looks: int = 1,
) -> Verdict:
    """Judge serving runs. One run per arm gives no interval, and no gain.

    paired: entry i of each arm comes from the same round, and rounds are independent repeats.
        The runs' own "date" and "launch" overrule it.
    off_again: the control. rotated: the arms took turns to go first.
    prefix_cache: whether a run could reuse an earlier one's prompts; None if unknown.
    looks: how many comparisons are read together, such as the concurrencies of a sweep.
    """
    if not off and not on:
        raise InputError("off and on: there are no serving runs to judge")
    faults = [*comparability.faults(off, "off"), *comparability.faults(on, "on")]
    differences = list(comparability.workload_differences([*off, *on, *off_again]))
    faults += differences
    if not off or not on:
        return _one_arm(off, on, faults)
    if paired and (len(on) != len(off) or len(off_again) not in (0, len(off))):
        raise InputError(f"paired: the arms have {len(off)} and {len(on)} runs, not equal counts")

    design = design_of(off, on, off_again, paired=paired, rotated=rotated)
    ratios = {key: ratio for key in _judged([*off, *on]) if (ratio := design.ratio(key, looks))}
    if primary is not None and primary not in ratios:
        raise InputError(f"primary: {primary!r} is not among {', '.join(ratios) or 'no metrics'}")
    if not ratios:
        reasons = [*faults, "The arms have no throughput or latency in common."]
        return Verdict("not comparable", reasons, {}, _START_OVER)
    primary = primary or _choose_primary(off, list(ratios))
    changes = {
        key: Change(
            ratio.map(lambda value: value - 1),
            higher_is_better=key in _RATES,
            margin=PRIMARY_MARGIN if key == primary else GUARD_MARGIN,
        )
        for key, ratio in ratios.items()
        if key == primary or key not in _UNGUARDED or _RATES[0] not in ratios
    }
    found = findings(changes, primary)
    metrics = _metrics(off, on, ratios, found, primary)
    reasons = [*_describe(metrics, primary), *_unstreamed([*off, *on])]
    alarm = None if differences else _alarm(metrics, changes)

    faults += comparability.unequal_work(off, on, ratios.get(_RATES[0], ratios[primary]).value - 1)
    if faults:
        reasons = faults + reasons
        return Verdict("not comparable", reasons, metrics, _START_OVER, primary, alarm=alarm)

    floor = None
    again = Design([[run] for run in off], [[run] for run in off_again], paired)
    if (control := again.ratio(primary)) and control.interval:
        floor = max(abs(end - 1) for end in control.interval)
        reasons.append(f"Off against off: {_change(control.value, control.interval)}.")
        pooled = len(design.off[0]) > 1  # the control is then in the baseline, and in its scatter
        if not pooled and _explains(control, ratios[primary]):
            reasons.append("Two identical arms can differ by as much, so it is not credited.")
            narrower = PRIMARY_MARGIN - abs(control.value - 1)
            changes[primary] = replace(changes[primary], margin=narrower)
            finding: Finding = "equivalent" if changes[primary].inside else "unresolved"
            metrics[primary] = replace(metrics[primary], finding=finding)
    word, guards = decide(metrics, changes, primary)
    if prefix_cache and word in ("gain", "trade-off", "regression"):
        word = "inconclusive"
    reasons += [*guards, *_grounds(off, on, design, primary, prefix_cache)]
    settle = _settle(ratios[primary], design) if word == "inconclusive" else None
    return Verdict(word, reasons, metrics, settle, primary, floor, alarm=alarm)


def serving_verdict(serving: Serving, steps: Sequence[Step] = (), looks: int = 1) -> Verdict:
    """Judge our own interleaved rounds. A step of the same model adds Amdahl's forecast.

    A workload can gain in prefill while some batch decodes slower, so steps also guard a gain.
    """
    once = any(note.startswith(_ONE_LAUNCH) for note in serving.subject.notes)
    settings = {**serving.settings, **({"launch": 1} if once else {})}
    arms = {arm: [{**settings, **run} for run in runs] for arm, runs in serving.runs.items()}
    verdict = _rounds_verdict(arms, looks)
    alike = [step for step in steps if step.subject.model == serving.subject.model]
    slower = [
        f"A step at batch {step.batch} is a regression. {found.reasons[0]}"
        for step in alike
        if (found := step_verdict(step, len(alike))).verdict == "regression"
    ]
    if verdict.verdict == "gain" and slower:
        verdict = replace(verdict, verdict="trade-off", reasons=[*verdict.reasons, *slower])
    off = arms["off"]
    limits = [n for key in ("slots", "max_concurrency", "completed") for n in figures(off, key)]
    batch = min(limits, default=1)
    nearest = min(alike, key=lambda step: abs(step.batch - batch), default=None)
    return _about(serving.subject, _with_forecast(verdict, nearest))


def step_verdict(step: Step, looks: int = 1) -> Verdict:
    """Judge interleaved replays of one decode step."""
    arms = {
        arm: [{"step_us": us, "round": index} for index, us in enumerate(samples)]
        for arm, samples in step.us.items()
    }
    return _about(step.subject, _with_forecast(_rounds_verdict(arms, looks), step))


def _rounds_verdict(arms: Mapping[str, Sequence[Result]], looks: int) -> Verdict:
    return speed_verdict(
        arms["off"], arms["on"], off_again=arms.get("off_again", ()), paired=True,
        prefix_cache=False, rotated=True, looks=looks,
    )  # fmt: skip


def _judged(runs: Sequence[Result]) -> list[str]:
    keys = dict.fromkeys(key for run in runs for key in run)
    times = [key for key in keys if key in _DEVICE_TIMES or _LATENCY.fullmatch(key)]
    return [*(key for key in _RATES if key in keys), *times]


def _one_arm(off: Sequence[Result], on: Sequence[Result], faults: list[str]) -> Verdict:
    runs = off or on
    means = {key: fmean(got) for key in (*_judged(runs), *_WORK) if (got := figures(runs, key))}
    metrics = {key: Metric(v, None) if off else Metric(None, v) for key, v in means.items()}
    reasons = ["Only one arm was run.", *faults, *_unstreamed(runs)]
    return Verdict("no baseline", reasons, metrics, _START_OVER)


def _choose_primary(off: Sequence[Result], known: list[str]) -> str:
    """Throughput, unless the server keeps up with its arrivals: they then fix the throughput."""
    offered, served = figures(off, "request_rate"), figures(off, "request_throughput")
    keeps_up = offered and served and fmean(served) > 0.8 * fmean(offered)
    latencies = ("mean_tpot_ms", "median_tpot_ms", "mean_e2el_ms", "mean_ttft_ms")
    preferred = (*latencies, *_RATES) if keeps_up else (*_RATES[:3], *latencies)
    return next(key for key in (*preferred, *known) if key in known)


def _metrics(
    off: Sequence[Result],
    on: Sequence[Result],
    ratios: Mapping[str, Estimate],
    found: Mapping[str, tuple[Finding, float | None]],
    primary: str,
) -> dict[str, Metric]:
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


def _alarm(metrics: Mapping[str, Metric], changes: Mapping[str, Change]) -> str | None:
    """The primary metric's large harm, and the guards' largest: a mean's, if one is large."""
    sizes = {
        key: abs(changes[key].estimate.value)
        for key, metric in metrics.items()
        if metric.finding in ("harm", "possible regression")
    }
    large = [key for key in sizes if round(sizes[key], 3) >= LARGE]
    primary = next(iter(metrics))
    guards = (key for key in large if key != primary)
    worst = sorted(guards, key=lambda key: (key.startswith("mean_"), sizes[key]))[-1:]
    text = ", and ".join(
        f"{in_words(key)} {'fell' if key in _RATES else 'rose'} by {sizes[key]:.0%}"
        for key in [primary] * (primary in large) + worst
    )
    return f"{text[0].upper()}{text[1:]}." if text else None


def in_words(key: str) -> str:
    if match := _LATENCY.fullmatch(key):
        statistic, name = match[1].replace("p", "P"), match[2]
        return f"{statistic} {name if name == 'latency' else name.upper()}"
    return _DEVICE_TIMES.get(key) or key.replace("_", " ")


def _unstreamed(runs: Sequence[Result]) -> Iterator[str]:
    if any(figure(run, key) == 0 for run in runs for key in ("median_itl_ms", "median_tpot_ms")):
        yield "Time between tokens is 0: the replies were not streamed, so latencies are unusable."


def _explains(control: Estimate, ratio: Estimate) -> bool:
    """Whether the harness tells identical arms apart, by as much as it tells off from on."""
    if control.interval is None or control.interval[0] <= 1 <= control.interval[1]:
        return False
    return abs(ratio.value - 1) <= _CONTROL_MULTIPLE * abs(control.value - 1)


def _grounds(
    off: Sequence[Result],
    on: Sequence[Result],
    design: Design,
    primary: str,
    prefix_cache: bool | None,
) -> Iterator[str]:
    """What the runs leave unknown."""
    if len(off) == len(on) == 1:
        yield "One run per arm: run-to-run noise is unknown, so there is no interval."
    elif min(len(off), len(on)) == 1:
        yield "One arm has a single run: its noise is unknown, so there is no interval."
    elif design.unrepeated:
        yield (
            f"{design.unrepeated}, so the intervals allow {allowance() - 1:.0%} for differences "
            "between launches and for drift."
        )
    keys = _judged([*off, *on])
    if lone := [key for key in keys if bool(figures(off, key)) != bool(figures(on, key))]:
        yield f"Not compared, since one arm lacks them: {', '.join(lone)}."
    if primary in _DEVICE_TIMES:
        return
    if not any(name.startswith("generated") for name in comparability.work(off, on)):
        yield "No token totals are given, so equal work could not be checked."
    if prefix_cache is not False:
        state = "was on" if prefix_cache else "may have been on"
        yield f"The prefix cache {state}: with the same prompts, it favours the arm that ran last."


def _settle(ratio: Estimate, design: Design) -> str:
    if ratio.interval is None or design.unrepeated:
        needed = statistics.pairs_needed(PRIMARY_MARGIN, 0.01)
        return f"Run {needed} pairs, {_HOW}: they resolve 1% if pairs scatter by 1%."
    pairs = min(len(design.off), len(design.on))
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
    """A verdict on the arms is one on the kernels only if they ran, and to the end."""
    if subject.failure:
        return broken_off(subject.failure, verdict)
    if not subject.idle or verdict.verdict in ("no baseline", "not comparable"):
        return verdict
    reasons = [f"Kernel not exercised: {', '.join(subject.idle)}.", *verdict.reasons]
    return replace(verdict, verdict="inconclusive", reasons=reasons, settle="Repeat it on a GPU.")
