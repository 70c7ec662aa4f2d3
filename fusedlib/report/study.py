"""The sections of one fusion's notebook, each as a document or a figure."""

import plotly.graph_objects as go

from fusedlib.evidence import timings
from fusedlib.evidence.kernel_records import Mode
from fusedlib.evidence.run import Run
from fusedlib.evidence.served import ServedPoint
from fusedlib.evidence.summary import Kernels, Summary
from fusedlib.evidence.timings import Point
from fusedlib.evidence.verdict import Verdict
from fusedlib.report import checks, figures, models, speed
from fusedlib.report.audit import show_published
from fusedlib.report.document import (
    Block,
    Bullets,
    Caption,
    Folded,
    Heading,
    Line,
    Mark,
    Paragraph,
    Span,
    Table,
    spans,
)
from fusedlib.report.headline import workload
from fusedlib.report.render import Document
from fusedlib.report.served import served_blocks
from fusedlib.report.summary import METHOD
from fusedlib.report.verdicts import verdict_mark
from fusedlib.report.wording import MODES, count, extent, origin, provenance


class StudyView:
    """What a summary holds about one fusion.

    Kernel timings and timed models each come from the first device that has any.
    """

    def __init__(self, fusion: str, summary: Summary, notes: list[str] | None = None) -> None:
        self.fusion, self.notes = fusion, notes or []
        self.summary = summary.leading_models(fusion)
        self._live, self._devices = summary.live, summary.by_device
        self._checked = sorted(
            (run for run in reversed(summary.checks) if run.fusion == fusion),
            key=lambda run: (run is not self._live, run.environment.device != summary.device),
        )
        self._models = [study for study in self.summary.models if study.fusion == fusion]
        self._benches = [found for d in self._devices if (found := d.kernels_of(fusion))]
        self._kernels = self._benches[0] if self._benches else None

    def conclusion(self) -> Document:
        verdicts = self.summary.verdicts(self.fusion)
        lines = [self._check_line(run) for run in self._checked if not self._is_aside(run)]
        lines += map(self._kernel_line, self._benches[:1])
        if any(verdicts):
            lines += map(self._verdict_line, ("Model speed", "Accuracy"), verdicts)
        left_out: dict[str, list[str]] = {}
        for part, why in self._live.skipped.items() if self._live else []:
            left_out.setdefault(why, []).append(part)
        notes = [f"Not run here: {', '.join(parts)} ({why})." for why, parts in left_out.items()]
        box = Paragraph(Mark(self.summary.advice(self.fusion)), "plain")
        blocks: list[Block] = [box, Bullets(lines), *self._elsewhere()]
        return Document([*blocks, *map(Caption, [*notes, *self.notes])])

    def traffic(self) -> Document:
        """The fewest bytes of each case, and how long they take."""
        largest = timings.at_largest(self._points("alone"))
        if not largest or not self._kernels:
            return nothing("byte floor")
        tokens, rate = largest[0].timing.tokens, self._kernels.copy_bytes_per_us / 1e6
        rows = [
            [p.timing.case, f"{p.timing.bytes / tokens:,.0f}", f"{p.floor_us:,.1f}"]
            for p in largest
        ]
        columns = ["case", "bytes a token", f"byte floor at {count(tokens, 'token')}, µs"]
        where = spans(origin(self._kernels.run, self._live))
        note = (f"A copy moves {rate:.2f} TB/s, reads and writes together, ", *where, ".")
        return Document([Table(columns, rows), Caption(note)])

    def correctness(self) -> Document:
        blocks: list[Block] = []
        for run in self._checked:
            table = checks.by_input(run.checks)
            blocks += [
                Paragraph(checks.sentence(run, self._live)),
                *checks.failures([run]),
                *(table if run is self._checked[0] else [Folded("Those checks, by input", table)]),
                *provenance([run], self._live),
            ]
        return Document(blocks) if blocks else nothing("check")

    def speed_figure(self, mode: Mode) -> go.Figure | None:
        found = self._points(mode)
        return figures.times(found) if found else None

    def speed(self, mode: Mode) -> Document:
        found = self._points(mode)
        if not found or not self._kernels:
            return nothing(f"timing {MODES[mode]}")
        return Document(
            [
                *provenance(self._kernels.runs, self._live),
                Paragraph(f"{speed.answer(found)} {speed.loss_sentence(found)}", "plain"),
                speed.ratio_table(found),
                *speed.losses(found),
                *speed.floor_warning(found),
            ]
        )

    def speed_details(self) -> Document:
        """Missing peers, host cost, and every time with its interval."""
        if not self._kernels:
            return Document([])
        found = self._kernels.points
        tables = [speed.headline_table("case", speed.by_case(found)), speed.points_table(found)]
        return Document(
            [
                *speed.missing(found),
                *speed.host_cost([self._kernels]),
                Folded(
                    "Every case and time, with intervals",
                    [*tables, Caption(f"{speed.MARKS} {METHOD}")],
                ),
            ]
        )

    def gain_figure(self) -> go.Figure | None:
        return figures.gains(self._models, self._live)

    def model_speed(self) -> Document:
        parts = (models.steps, models.serving)
        blocks = [b for study in self._models for part in parts for b in part(study, self._live)]
        if served := self.summary.served_of(self.fusion):
            blocks = [Heading("Inside an installed engine"), *served_blocks(served), *blocks]
        return Document(blocks) if blocks else nothing("timing of a model")

    def accuracy(self) -> Document:
        studies = self.summary.accuracy_studies(self.fusion)
        studies.sort(key=lambda study: all(run.stale for run in study.runs.values()))
        blocks = [block for study in studies for block in models.accuracy(study, self._live)]
        for study in self.summary.models:
            scored = [name for scores in study.records("scores") for name in scores.subject.fusions]
            if study.fusion != self.fusion and self.fusion in scored:
                blocks.append(Heading(f"GSM8K with {', '.join(scored)} on together"))
                blocks += [*models.accuracy_table([study]), *models.replies(study, self._live)]
        return Document(blocks) if blocks else nothing("comparison of logits or answers")

    def model_results(self) -> Document:
        """Speed and accuracy in a model, or no block at all if the runs hold neither."""
        return Document(models.details(self._models, self._live))

    def published(self) -> Document:
        """The pull request's own result, and ours beside it."""
        note = (
            "The hardware, the engine and the kernel all differ between the two, so neither "
            "result confirms or refutes the other."
        )
        ours = self._verdict_line("Our model speed", self.summary.verdicts(self.fusion)[0])
        return Document([*show_published(self.fusion).blocks, Paragraph(ours), Caption(note)])

    def _points(self, mode: Mode) -> list[Point]:
        return timings.in_mode(self._kernels.points, mode) if self._kernels else []

    def _elsewhere(self) -> list[Block]:
        lines = [self._check_line(run) for run in self._checked if self._is_aside(run)]
        lines += map(self._kernel_line, self._benches[1:])
        served = self.summary.served_of(self.fusion)  # then all devices count
        for device in [] if served else self._devices:
            if device is not self.summary and (verdict := device.verdicts(self.fusion)[0]):
                lines.append(self._verdict_line("Model speed", verdict))
        return [Folded("On other devices", [Bullets(lines)])] if lines else []

    def _is_aside(self, run: Run) -> bool:
        """Whether these checks are another device's, and all is well with them."""
        other = run is not self._live and run.environment.device in self._devices[0].devices[1:]
        return other and len(self._checked) > 1 and not checks.failures([run])

    def _check_line(self, run: Run) -> Line:
        return Mark("Correctness. "), *spans(checks.sentence(run, self._live))

    def _kernel_line(self, kernels: Kernels) -> Line:
        alone = speed.answer(timings.in_mode(kernels.points, "alone"))
        words = f"). {alone} {speed.loss_sentence(kernels.points)}"
        return (Mark("Kernel speed"), " (", *spans(origin(kernels.run, self._live)), words)

    def _verdict_line(self, title: str, verdict: Verdict | None) -> Line:
        """A verdict's word, with the model, the run and the figure that it rests on."""
        line = (Mark(f"{title}: "), *spans(verdict_mark(verdict)))
        if verdict is None:
            return (*line, ".")
        for point, found in self.summary.served_verdicts:
            if found is verdict:
                return (*line, *self._served_grounds(point, verdict))
        study, part = next(
            (study, part)
            for device in (*self._devices, *self.summary.by_device)
            for study in device.models
            if study.fusion == self.fusion
            for part, found in study.verdicts_by_part.items()
            if any(verdict is other for other in found)
        )
        subject = study.records(part)[0].subject
        where = spans(origin(study.runs[part], self._live))
        about = (f", for {study.model} ({models.limits(subject)}; ", *where, ").")
        return (*line, *about, f" {models.key_figure(verdict)}")

    def _served_grounds(self, point: ServedPoint, verdict: Verdict) -> tuple[Span, ...]:
        subject, others = point.served.subject, self.summary.served_of(self.fusion)
        about = f", for {subject.model} in {point.served.engine} ({', '.join(workload(point))}; "
        stale = (", ", Mark("stale", "bad")) if point.run.stale else ()
        gains = extent((other.speedup.value for other in others), "{:.2f}x")
        whole = f" Over every model and workload, the speed-up is {gains}." * (len(others) > 1)
        return about, models.limits(subject), *stale, f"). {models.key_figure(verdict)}{whole}"


def nothing(what: str) -> Document:
    return Document([Paragraph(f"These runs hold no {what}.", "warning")])
