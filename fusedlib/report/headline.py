"""What a user gets: time per output token in a real engine, stock and with fusedlib."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from itertools import filterfalse
from statistics import median

from fusedlib.evidence.model_records import DECODE_LAYER
from fusedlib.evidence.served import TPOT, HttpPoint, ServedPoint
from fusedlib.report.document import Block, Caption, Code, Line, Mark, Paragraph, Table
from fusedlib.report.wording import NONE, extent, factor, staleness, weights

NONE_SERVED = (
    "These runs hold no timing inside vLLM or SGLang. With a GPU and vLLM, "
    f"fusedlib measure {DECODE_LAYER} --engine vllm records one."
)
_TIMES = ("stock TPOT, ms", "with fusedlib", "speed-up (95% interval)")
_LAUNCH = {
    "vllm": "vllm serve MODEL",
    "sglang": "python -m sglang.launch_server --model-path MODEL",
}
_OMITTED: dict[str, Callable[[ServedPoint], object]] = {
    "cut models": lambda point: point.served.subject.cuts,
    "steps above the batch limit": lambda point: not point.step.launches,
    "stale runs": lambda point: point.run.stale,
}


def model_key(point: ServedPoint) -> tuple[str, str, str]:
    return point.run.environment.device, point.served.engine, point.served.subject.model


def by_model(points: Sequence[ServedPoint]) -> list[list[ServedPoint]]:
    """The plain points of each model in each engine, from the smallest batch and context up.

    The device with the most models comes first, and on each device the largest speed-up.
    """
    groups: dict[tuple[str, str, str], list[ServedPoint]] = {}
    for point in sorted(points, key=lambda point: (point.step.batch, point.step.context)):
        if point.plain:
            groups.setdefault(model_key(point), []).append(point)
    models = Counter(device for device, _, _ in groups)
    order = sorted(groups, key=lambda k: (-models[k[0]], k[0], -groups[k][0].speedup.value, k))
    return [groups[key] for key in order]


def leading(points: Sequence[ServedPoint]) -> list[list[ServedPoint]]:
    """Of `by_model`, the whole models that ran today's code, as far as there are any."""
    return _sifted(points)[0]


def _sifted(points: Sequence[ServedPoint]) -> tuple[list[list[ServedPoint]], list[str]]:
    """The leading groups, and what was left out of them."""
    kept = [point for point in points if point.plain]
    omitted: list[str] = []
    for what, omits in _OMITTED.items():
        if 0 < len(fewer := list(filterfalse(omits, kept))) < len(kept):
            kept, omitted = fewer, [*omitted, what]
    return by_model(kept), omitted


def served_headline(points: Sequence[ServedPoint], ends: int | None = None) -> list[Block]:
    """One row for each model and engine, where it was measured, and the launch line.

    ends: keep only so many rows from the top, and as many from the bottom.
    """
    groups, omitted = _sifted(points)
    if not groups:
        return [Paragraph(NONE_SERVED, "warning")]
    if ends and (between := len(groups) - 2 * ends) > 1:
        groups = groups[:ends] + groups[-ends:]
        omitted.append(f"{between} rows between the first and the last {ends}")
    firsts = [group[0] for group in groups]
    shared, own = conditions(list(map(workload, firsts)))
    rows: list[list[Line]] = []
    for (first, *others), where in zip(groups, own, strict=True):
        stale = (" ", Mark("stale", "bad")) if first.run.stale else ()
        rows.append(
            [
                (first.served.subject.model, *stale),
                ", ".join([first.served.engine, *where]),
                *(f"{median(first.step.us[arm]) / 1000:.2f}" for arm in ("off", "on")),
                factor(first.speedup),
                extent((point.speedup.value for point in others), "{:.2f}x"),
            ]
        )
    table = Table(["model", "engine", *_TIMES, "other workloads"], rows, stacked=True)
    engines = dict.fromkeys(first.served.engine.split()[0].lower() for first in firsts)
    lines = [
        f"FUSEDLIB_FUSIONS={DECODE_LAYER} {_LAUNCH[name]}" for name in engines if name in _LAUNCH
    ]
    omits = f" The table omits: {', '.join(omitted)}." * bool(omitted)
    caption = Caption(_caption(groups, shared) + omits)
    return [table.without_empty_columns(NONE), caption, Code("\n".join(lines), "shell")]


def http_headline(points: Sequence[HttpPoint]) -> list[Block]:
    """One row for each workload that two real servers were compared on."""
    if not points:
        return []
    shared, own = conditions([[point.run.environment.device] for point in points])
    rows: list[list[Line]] = []
    for point, where in zip(points, own, strict=True):
        tpot, (concurrency, *lengths) = point.verdict.metrics[TPOT], point.workload
        stale = (" ", Mark("stale", "bad")) if point.run.stale else ()
        rows.append(
            [
                (point.record.subject.model, *stale),
                ", ".join([point.engine, *where]),
                str(concurrency),
                "{:,} / {:,}".format(*lengths),
                *(f"{ms:.2f}" for ms in (tpot.off, tpot.on)),
                factor(point.speedup),
            ]
        )
    columns = ["model", "HTTP server", "concurrency", "tokens in / out", *_TIMES]
    kinds = " or ".join(dict.fromkeys(weights(point.record.subject) for point in points))
    caption = f"Recorded with {', '.join([kinds, *shared])}. An interval allows for the luck of a "
    caption += f"server's launch. {staleness(point.run for point in points)}"
    return [Table(columns, rows, stacked=True), Caption(caption.strip())]


def http_sentence(points: Sequence[HttpPoint]) -> str:
    """For each engine, the range of speed-ups in the fresh comparisons, or in all if none is."""
    found: dict[str, list[HttpPoint]] = defaultdict(list)
    for point in points:
        if point.speedup:
            found[point.engine].append(point)
    return "".join(map(_http_range, found.values()))


def _http_range(points: list[HttpPoint]) -> str:
    fresh = [point for point in points if not point.run.stale]
    shown, stale = (fresh, "") if fresh else (points, " (stale)")
    gains = extent((point.speedup.value for point in shown if point.speedup), "{:.2f}x")
    sizes = extent((point.workload[0] for point in shown), "{}")
    return f"Over HTTP, {points[0].engine} gains {gains} in TPOT at concurrency {sizes}{stale}. "


def workload(point: ServedPoint) -> list[str]:
    step = point.step
    return [point.run.environment.device, f"batch {step.batch}", f"context {step.context:,}"]


def conditions(each: Sequence[list[str]]) -> tuple[list[str], list[list[str]]]:
    """The parts that all these descriptions share, and the rest of each."""
    shared = [part for part in each[0] if all(part in other for other in each)]
    return shared, [[part for part in parts if part not in shared] for parts in each]


def _caption(groups: list[list[ServedPoint]], shared: list[str]) -> str:
    kinds = " or ".join(dict.fromkeys(weights(group[0].served.subject) for group in groups))
    cuts = dict.fromkeys(g[0].served.subject.model for g in groups if g[0].served.subject.cuts)
    where = f" ({', '.join(shared)})" * bool(shared)
    text = f"TPOT is the time per output token, recorded with {kinds}{where}."
    text += f" Cut to fit: {', '.join(cuts)}." * bool(cuts)
    if steps := [point.step for group in groups for point in group[1:]]:
        batches = extent((step.batch for step in steps), "{}")
        contexts = extent((step.context for step in steps), "{:,}")
        text += f" Other workloads: batch {batches}, context {contexts}."
    return f"{text} {staleness(group[0].run for group in groups)}".strip()
