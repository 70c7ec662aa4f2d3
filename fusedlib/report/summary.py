"""Whole documents about a set of runs: the summary, and the comparison of two."""

from collections.abc import Iterator, Sequence
from typing import TypeVar

from fusedlib.evidence import timings
from fusedlib.evidence.compare import Comparison
from fusedlib.evidence.kernel_records import LAYOUTS, YOURS
from fusedlib.evidence.model_records import DECODE_LAYER, STANDALONE
from fusedlib.evidence.run import Run
from fusedlib.evidence.statistics import Estimate
from fusedlib.evidence.summary import Kernels, ModelStudy, Summary
from fusedlib.evidence.timings import Point
from fusedlib.paths import NOTEBOOKS
from fusedlib.report import checks, models, speed
from fusedlib.report.document import (
    Block,
    Bullets,
    Caption,
    Code,
    Folded,
    Heading,
    Line,
    Link,
    Mark,
    Paragraph,
    Table,
    Tone,
    spans,
)
from fusedlib.report.headline import http_headline
from fusedlib.report.layouts import layout_table
from fusedlib.report.render import Document
from fusedlib.report.served import by_fusion
from fusedlib.report.style import in_reading_order
from fusedlib.report.verdicts import verdict_mark
from fusedlib.report.wording import count, factor, microseconds, origin, provenance, versions

_OfFusion = TypeVar("_OfFusion", ModelStudy, Kernels, Run)

METHOD = (
    "A speed-up is the median time of a peer's fastest variant over the studied kernel's, timed "
    "alone unless stated. Over several points it is a geometric mean. Brackets hold intervals of "
    "at least 90%, made from the medians' own 95% intervals."
)


def summary_document(summary: Summary, every_point: bool = False) -> Document:
    """Purpose, verdicts, tables with intervals, commands and versions."""
    fusions = ", ".join(in_reading_order(run.fusion for run in summary.runs))
    purpose = f"Is each fusion right, how fast is it, and does a model gain? Runs of: {fusions}."
    blocks: list[Block] = [Paragraph(purpose)]
    studies = ordered(summary.models)
    lead, *others = summary.by_device
    sections = {
        "Inside installed engines": by_fusion(summary.served),
        f"{DECODE_LAYER} through HTTP servers": http_headline(summary.http_points()),
        "Verdict": verdict_table(lead),
        "Correctness": correctness(lead),
        f"Kernels on {lead.device}": _kernels(lead, every_point),
        "Models, off and on": [*models.speed_table(studies), *models.accuracy_table(studies)],
        "The engine's own overhead": models.overhead_table(studies),
    }
    for other in others:
        sections[f"Kernels on {other.device}"] = _kernels(other, every_point)
        sections[f"Models on {other.device}"] = own_models(other)
    sections |= {"Not measured": skipped(lead.runs), "Commands and versions": commands(lead)}
    for title, section in sections.items():
        blocks += [Heading(title), *section] if section else []
    return Document(blocks)


def comparison_document(a: Run, b: Run, comparison: Comparison) -> Document:
    tones: dict[str, Tone] = {"slower": "bad", "faster": "good", "only in A": "warning"}
    rows: list[list[Line]] = [
        [pair.what, microseconds(pair.a), microseconds(pair.b), factor(pair.ratio)]
        for pair in comparison.pairs
    ]
    found = [pair.finding for pair in comparison.pairs]
    for row, finding in zip(rows, found, strict=True):
        row.append(Mark(finding, tones[finding]) if finding in tones else finding)
    tally = [f"{found.count(finding)} {finding}" for finding in dict.fromkeys(found)]
    detail = f" Of {count(len(found), 'time')}: {', '.join(tally)}." if found else ""
    word = Mark("B has regressed." if comparison.regressed else "No regression was found.")
    blocks: list[Block] = [Paragraph((word, detail), "bad" if comparison.regressed else "good")]
    if comparison.failures:
        blocks.append(Bullets(comparison.failures))
    if rows:
        blocks.append(Table([a.fusion, "A, µs", "B, µs", "B / A", "B is"], rows))
    for name, run in (("A", a), ("B", b)):
        blocks += [Caption((f"{name}: ", *spans(c.line))) for c in provenance([run], None)]
    return Document(blocks)


def ordered(found: Sequence[_OfFusion]) -> list[_OfFusion]:
    order = in_reading_order(one.fusion for one in found)
    return sorted(found, key=lambda one: order.index(one.fusion))


def own_models(summary: Summary) -> list[Block]:
    """What a device that does not lead adds about whole models."""
    studies = ordered(summary.own_models)
    tables = [*models.speed_table(studies), *models.accuracy_table(studies)]
    tables += models.overhead_table(studies)
    return [Folded("Each model", tables)] if tables else []


def every_point_of(benches: Sequence[Kernels]) -> list[Point]:
    return [point for kernels in benches for point in kernels.points]


def studied(benches: Sequence[Kernels]) -> list[Kernels]:
    """The standalone fusions, so that no other run can move the mean over them."""
    own = [kernels for kernels in benches if kernels.fusion in STANDALONE]
    return own or list(benches)


def headline(summary: Summary) -> list[Block]:
    """Every fusion on one device against its peers and the byte floor."""

    def group(kernels: Kernels) -> tuple[Line, Sequence[Point]]:
        stale = (" ", Mark("stale", "bad")) if kernels.run.stale else ()
        whose = ", your kernel" * (YOURS in speed.subjects(kernels.points))
        return (page_link(kernels.fusion), whose, *stale), kernels.points

    benches = ordered(summary.kernels)
    first = studied(benches)
    later = [k for k in benches if k not in first and isinstance(page_link(k.fusion), Link)]
    rest = [k for k in benches if k not in first + later and k.fusion != LAYOUTS]
    parts = {"fusion": first, "the decode layer's fusions": later, "other runs": rest}
    tables = [speed.headline_table(k, list(map(group, part))) for k, part in parts.items() if part]
    when = "Measured live" if benches[0].run is summary.live else "Recorded"
    return [*tables, Caption(f"{when} on {summary.device}. {METHOD}")]


def kernel_answer(device: Summary) -> str:
    benches = studied(device.kernels)

    def mean(peer: str | None) -> Estimate | None:
        alone = [timings.in_mode(kernels.points, "alone") for kernels in benches]
        means = [timings.geomean(timings.decode_speedups(found, peer)) for found in alone]
        return timings.geomean([found for found in means if found])

    means = {"the fastest peer of each case": mean(None), "vLLM": mean("vllm")}
    gains = ", and ".join(f"{factor(found)} over {peer}" for peer, found in means.items() if found)
    stale = ", some of it stale" * any(kernels.run.stale for kernels in benches)
    return (
        f"{count(len(benches), 'kernel')}, as recorded on {device.device}{stale}"
        + (f": at {speed.DECODE} a single call has a speed-up of {gains}. " if gains else ". ")
        + speed.loss_sentence(every_point_of(benches))
    )


def verdict_table(summary: Summary, studies: Sequence[ModelStudy] | None = None) -> list[Block]:
    """A row for the fusion of each study; by default, of all that the summary has."""
    served = {point.run.fusion for point in summary.served if studies is None}
    studies = summary.models if studies is None else studies
    fusions = in_reading_order([*served, *(study.fusion for study in studies)])
    rows: list[list[Line]] = []
    for fusion in fusions:
        found = summary.verdicts(fusion)
        runs = [run for s in summary.models if s.fusion == fusion for run in s.runs.values()]
        runs = [point.run for point in summary.served_of(fusion)] or runs
        word = "stale" if all(run.stale for run in runs) else "partly stale"
        stale = (" ", Mark(word, "bad")) if any(run.stale for run in runs) else ()
        advice = summary.advice(fusion)
        rows.append([(page_link(fusion), *stale), *map(verdict_mark, found), advice])
    table = Table(["fusion", "model speed", "accuracy", "switch it on?"], rows, stacked=True)
    return [table, Caption(models.grounds(summary, fusions))] if rows else []


def correctness(summary: Summary) -> list[Block]:
    rows = [
        [page_link(run.fusion), checks.outcome(run.checks), origin(run, summary.live)]
        for run in ordered(sorted(summary.checks, key=lambda run: run.environment.device))
    ]
    table = Table(["fusion", "against the float64 oracle", "where"], rows, grouped=1)
    blocks: list[Block] = [table, *checks.failures(summary.checks)] if rows else []
    for run in summary.checks:
        if checks.of_yours(run.checks):  # a pull request's reviewer cannot look these up
            blocks += [*checks.by_input(run.checks), *checks.by_case(run.checks)]
    return blocks


def skipped(runs: Sequence[Run]) -> list[Block]:
    gaps = dict.fromkeys(
        (run.fusion, run.environment.device, part, why)
        for run in runs
        for part, why in run.skipped.items()
    )
    return [Table(["fusion", "on", "left out", "why"], list(gaps))] if gaps else []


def commands(summary: Summary) -> list[Block]:
    """The commands behind the figures, under the machine that ran them."""
    machines: dict[str, list[Run]] = {}
    for run in summary.sources:
        made = run.environment
        how = ", Triton's interpreter" * made.interpreted
        machine = f"Recorded {made.created[:10]} on {made.device}{how}; {versions(run)}."
        machines.setdefault(machine, []).append(run)
    blocks: list[Block] = []
    for machine, runs in machines.items():
        lines = dict.fromkeys(run.environment.command for run in runs)
        blocks += [Paragraph(machine), Code("\n".join(lines))]
    if unused := sum(run.measured for run in summary.runs) - len(summary.sources):
        blocks.append(
            Caption(f"Not used: {count(unused, 'run')}, such as those that newer ones replace.")
        )
    return blocks


def page_link(fusion: str) -> Link | str:
    if fusion == "all":
        return Link("all together", "serving.ipynb")
    known = fusion in {path.stem for path in NOTEBOOKS.glob("*.ipynb")}
    return Link(fusion, f"{fusion}.ipynb") if known else fusion


def _kernels(summary: Summary, every_point: bool) -> list[Block]:
    benches = ordered(summary.kernels)
    raced = [kernels for kernels in benches if kernels.fusion != LAYOUTS]
    blocks = [*headline(summary), *_kernel_details(raced, every_point)] if raced else []
    layouts = summary.kernels_of(LAYOUTS)
    return blocks + (layout_table(layouts) if layouts else [])


def _kernel_details(benches: Sequence[Kernels], every_point: bool) -> Iterator[Block]:
    found = every_point_of(benches)
    if lost := speed.losses(found):
        yield from (Paragraph(f"Every point {speed.SLOWER}:"), *lost)
    yield from speed.floor_warning(found)
    yield from speed.host_cost(benches)
    yield from speed.missing(found)
    for kernels in benches if every_point or len(benches) == 1 else []:
        cases = speed.by_case(kernels.points)
        yield speed.headline_table(f"{kernels.fusion}, by case", cases)
        if every_point:
            yield Folded("Every time", [speed.points_table(kernels.points), Caption(speed.MARKS)])
