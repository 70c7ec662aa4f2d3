"""What a user gets: time per output token in a real engine, stock and with fusedlib."""

from collections.abc import Sequence
from statistics import median

from fusedlib.evidence.model_records import DECODE_LAYER
from fusedlib.evidence.served import ServedPoint
from fusedlib.report.document import Block, Caption, Code, Line, Mark, Paragraph, Table
from fusedlib.report.wording import NONE, extent, factor, weights

NONE_SERVED = (
    "These runs hold no timing inside vLLM or SGLang. With a GPU and vLLM, "
    f"fusedlib measure {DECODE_LAYER} --engine vllm records one."
)
_LAUNCH = {
    "vllm": "vllm serve MODEL",
    "sglang": "python -m sglang.launch_server --model-path MODEL",
}


def by_model(points: Sequence[ServedPoint]) -> list[list[ServedPoint]]:
    """The plain points of each model in each engine, from the smallest batch and context up."""
    groups: dict[tuple[str, str, str], list[ServedPoint]] = {}
    for point in sorted(points, key=lambda point: (point.step.batch, point.step.context)):
        if point.plain:
            key = point.run.environment.device, point.served.engine, point.served.subject.model
            groups.setdefault(key, []).append(point)
    return [groups[key] for key in sorted(groups)]


def served_headline(points: Sequence[ServedPoint]) -> list[Block]:
    """One row for each model and engine, where it was measured, and the launch line."""
    groups = by_model(points)
    if not groups:
        return [Paragraph(NONE_SERVED, "warning")]
    firsts = [group[0] for group in groups]
    workloads = dict.fromkeys(map(workload, firsts))
    rows: list[list[Line]] = []
    for first, *others in groups:
        stale = (" ", Mark("stale", "bad")) if first.run.stale else ()
        rows.append(
            [
                (first.served.subject.model, *stale),
                first.served.engine + f", {workload(first)}" * (len(workloads) > 1),
                *(f"{median(first.step.us[arm]) / 1000:.2f}" for arm in ("off", "on")),
                factor(first.speedup),
                extent((point.speedup.value for point in others), "{:.2f}x"),
            ]
        )
    columns = ["model", "engine", "stock TPOT, ms", "with fusedlib", "speed-up (95% interval)"]
    table = Table([*columns, "other workloads"], rows, stacked=True)
    engines = dict.fromkeys(first.served.engine.split()[0].lower() for first in firsts)
    lines = [
        f"FUSEDLIB_FUSIONS={DECODE_LAYER} {_LAUNCH[name]}" for name in engines if name in _LAUNCH
    ]
    caption = Caption(_conditions(groups, list(workloads)))
    return [table.without_empty_columns(NONE), caption, Code("\n".join(lines), "shell")]


def workload(point: ServedPoint) -> str:
    step = point.step
    return f"{point.run.environment.device}, batch {step.batch}, context {step.context:,}"


def _conditions(groups: list[list[ServedPoint]], workloads: list[str]) -> str:
    kinds = " or ".join(dict.fromkeys(weights(group[0].served.subject) for group in groups))
    cuts = dict.fromkeys(g[0].served.subject.model for g in groups if g[0].served.subject.cuts)
    where = f" on {workloads[0]}" * (len(workloads) == 1)
    text = f"TPOT is the time per output token, recorded{where}, with {kinds}."
    text += f" Cut to fit: {', '.join(cuts)}." * bool(cuts)
    if steps := [point.step for group in groups for point in group[1:]]:
        batches = extent((step.batch for step in steps), "{}")
        contexts = extent((step.context for step in steps), "{:,}")
        text += f" Other workloads: batch {batches}, context {contexts}."
    stale = any(group[0].run.stale for group in groups)
    return text + " Stale means that fusedlib's code has changed since the run." * stale
