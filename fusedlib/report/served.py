"""Timings from installed engines: the table, and what each start of an engine found."""

from collections.abc import Sequence
from itertools import zip_longest
from statistics import fmean, median

from fusedlib.evidence.accuracy import accuracy_verdict
from fusedlib.evidence.run import Run
from fusedlib.evidence.served import ServedPoint
from fusedlib.evidence.served_records import Served, ServedStep
from fusedlib.evidence.statistics import Estimate, paired_ratio
from fusedlib.report.document import (
    Block,
    Bullets,
    Caption,
    Folded,
    Heading,
    Mark,
    Paragraph,
    Table,
)
from fusedlib.report.headline import by_model, model_key
from fusedlib.report.style import in_reading_order
from fusedlib.report.verdicts import verdict_blocks
from fusedlib.report.wording import NONE, staleness

_COLUMNS = (
    "model", "batch", "context", "stock TPOT (µs)", "fusedlib TPOT (µs)", "speed-up (95%)",
    "control", "graph alone", "byte floor (µs)", "distinct experts", "launches with PDL",
)  # fmt: skip
_KEY = (
    "TPOT is the time per output token, with the engine's scheduler and sampler. The control is "
    "stock against a second capture of itself, and should read 1.00. Graph alone is the speed-up "
    "of the model's CUDA graph, without the output head or the host. The byte floor is the time "
    "that a step's weights and KV cache take at the bandwidth of a plain copy. A launch goes "
    "without PDL if it is a step's first, if it follows a foreign kernel, or by design: after a "
    "fork or a join, and where a large GEMV is faster on a drained GPU."
)


def served_blocks(points: Sequence[ServedPoint]) -> list[Block]:
    """A table for each device and engine, then each start's details."""
    blocks: list[Block] = []
    points = _in_headline_order(points)
    for (device, engine), here in _by_place(points).items():
        blocks += [Paragraph(Mark(f"{engine} on {device}")), Table(_COLUMNS, [*map(_row, here)], 1)]
    starts = {id(point.served): point for point in points}.values()
    details = [
        Folded(f"{served.subject.model} on {run.environment.device}", start_blocks(run, served))
        for run, served, _ in starts
    ]
    return blocks + [Caption(_KEY)] * bool(points) + details


def by_fusion(points: Sequence[ServedPoint]) -> list[Block]:
    blocks: list[Block] = []
    for fusion in in_reading_order(point.run.fusion for point in points):
        own = [point for point in points if point.run.fusion == fusion]
        blocks += [Heading(fusion, 4), *served_blocks(own)]
    return blocks


def run_blocks(run: Run) -> list[Block]:
    """One run, for whoever made it. Unlike a report, it shows a wrong chain's times too."""
    (served,) = run.served
    points = [ServedPoint(run, served, step) for step in served.steps if run.timed]
    blocks = served_blocks(points) or start_blocks(run, served)
    for logits, scores in zip_longest(run.logits, run.scores):
        if verdict := accuracy_verdict(logits, scores):
            blocks += verdict_blocks("Accuracy", verdict)
    faults = [f"No {part}: {reason}" for part, reason in run.skipped.items()]
    faults += [f"Do not use these times: {served.subject.failure}."] * bool(served.subject.failure)
    return blocks + [Paragraph(fault, "bad") for fault in faults]


def start_blocks(run: Run, served: Served) -> list[Block]:
    """All but the decode steps, with where they come from."""
    lines = ["Pretrained weights." if served.subject.pretrained else "Random weights."]
    if served.ttft_ms and run.timed:
        off, on = served.ttft_ms["off"], served.ttft_ms["on"]
        lines.append(
            f"TTFT for {served.ttft_tokens:,} tokens: {median(off):.1f} ms off and "
            f"{median(on):.1f} ms on, a speed-up of {_ratio(paired_ratio(off, on))}."
        )
    if served.memory.get("on"):
        off_bytes, on_bytes = served.memory["off"], served.memory["on"]
        lines.append(
            f"torch holds {off_bytes / 2**30:.2f} GiB of GPU memory off, and "
            f"{on_bytes / off_bytes - 1:+.2%} with the on arm's graphs beside the off arm's."
        )
    if served.tuned_moe is not None:
        lines.append(f"The engine had {'a' if served.tuned_moe else 'no'} tuned file for its MoE.")
    if logits := served.logits:
        lines.append(
            f"On against off, on the same tokens through the decode path: mean KL "
            f"{fmean(logits.mean_kl):.2g}, top-1 agreement {fmean(logits.top1_agreement):.1%}."
        )
    versions = ", ".join(f"{name} {number}" for name, number in run.environment.versions.items())
    origin = f"{run.environment.created[:10]}; {versions}; {run.environment.command}"
    origin = f"{staleness([run])} {origin}".strip()
    return [Bullets([*lines, *served.subject.notes]), Caption(origin)]


def _in_headline_order(points: Sequence[ServedPoint]) -> list[ServedPoint]:
    """Cut models come last, as do a model's steps above the batch limit."""
    order = [model_key(group[0]) for group in by_model(points)]

    def place(point: ServedPoint) -> tuple[bool, int, bool]:
        key, cut = model_key(point), bool(point.served.subject.cuts)
        return cut, [*order, key].index(key), not point.step.launches

    return sorted(points, key=place)


def _by_place(points: Sequence[ServedPoint]) -> dict[tuple[str, str], list[ServedPoint]]:
    places: dict[tuple[str, str], list[ServedPoint]] = {}
    for point in points:
        places.setdefault((point.run.environment.device, point.served.engine), []).append(point)
    return places


def _row(point: ServedPoint) -> list[str]:
    step, floor = point.step, point.floor_us
    again, replay = step.us.get("off_again"), step.replay_us
    return [
        point.served.subject.model + " (stale)" * point.run.stale,
        str(step.batch),
        _context(step),
        *(f"{median(step.us[arm]):,.0f}" for arm in ("off", "on")),
        _ratio(point.speedup),
        f"{paired_ratio(step.us['off'], again).value:.2f}" if again else NONE,
        f"{paired_ratio(replay['off'], replay['on']).value:.2f}" if replay else NONE,
        f"{floor:,.0f}" if floor else NONE,
        f"{step.experts:.1f}" + " skewed" * step.skewed if step.experts else NONE,
        "{} of {}".format(*step.launches) if step.launches else NONE,
    ]


def _context(step: ServedStep) -> str:
    return "{:,} to {:,}".format(*step.lengths) if step.lengths else f"{step.context:,}"


def _ratio(ratio: Estimate) -> str:
    interval = " ({:.2f} to {:.2f})".format(*ratio.interval) if ratio.interval else ""
    return f"{ratio.value:.2f}{interval}"
