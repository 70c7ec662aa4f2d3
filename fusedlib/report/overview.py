"""The sections of the notebooks that look at every fusion at once."""

import plotly.graph_objects as go

from fusedlib.evidence.model_records import DECODE_LAYER
from fusedlib.evidence.summary import Summary
from fusedlib.report import checks, figures, models, speed, summary
from fusedlib.report.document import Block, Caption, Folded, Heading, Paragraph
from fusedlib.report.headline import http_headline, served_headline
from fusedlib.report.render import Document
from fusedlib.report.study import nothing


class OverviewView:
    """About the leading device. The served results and `other_devices` also cover the rest."""

    def __init__(self, found: Summary) -> None:
        self.summary = found.leading_models()
        self._devices = found.by_device
        self._timed = next((device for device in self._devices if device.kernels), found)
        self._benches = summary.ordered(self._timed.kernels)
        studies = summary.ordered(self.summary.models)
        self._studies = [study for study in studies if study.fusion != DECODE_LAYER]

    def served(self) -> Document:
        return Document(served_headline(self.summary.served_of()))

    def served_figure(self) -> go.Figure | None:
        return figures.served(self.summary.served_of())

    def over_http(self) -> Document:
        blocks = http_headline(self.summary.http_points())
        return Document(blocks) if blocks else nothing("comparison of two servers")

    def conclusion(self) -> Document:
        blocks = [*checks.failures(self.summary.checks), *summary.verdict_table(self.summary)]
        return Document(blocks) if blocks else nothing("model with a fusion off and on")

    def kernels(self) -> Document:
        if not self._benches:
            return nothing("kernel timing")
        answer = Paragraph(summary.kernel_answer(self._timed), "plain")
        return Document([answer, *summary.headline(self._timed)])

    def kernel_figure(self) -> go.Figure | None:
        raced = [k for k in self._benches if any(point.fastest_peer for point in k.points)]
        return figures.overview(raced) if raced else None

    def losses(self) -> Document:
        return Document(_losses(self._timed)) if self._benches else nothing("kernel timing")

    def host_cost(self) -> Document:
        table, note = speed.host_cost(self._benches), Caption(f"Recorded on {self._timed.device}.")
        return Document([*table, note]) if table else nothing("host timing")

    def other_devices(self) -> Document:
        """A section for each device that the others leave out."""
        blocks: list[Block] = []
        for device in self._devices:
            section: list[Block] = []
            if device.kernels and device is not self._timed:
                section += [Paragraph(summary.kernel_answer(device)), *summary.headline(device)]
                section.append(Folded("Losses, and what was not timed", _losses(device)))
            if device is not self.summary:
                section += summary.own_models(device)
            blocks += [Heading(f"And on {device.device}?", 2), *section] if section else []
        return Document(blocks)

    def correctness(self) -> Document:
        blocks = summary.correctness(self.summary)
        return Document(blocks) if blocks else nothing("check")

    def gain_figure(self) -> go.Figure | None:
        return figures.gains(self._studies, self.summary.live)

    def models(self) -> Document:
        blocks = [*models.speed_table(self._studies), *models.accuracy_table(self._studies)]
        return Document([*blocks, *self.sources().blocks]) if blocks else nothing("model")

    def overhead(self) -> Document:
        table = models.overhead_table(self.summary.models)
        return Document(table) if table else nothing("timing of the engine's overhead")

    def sources(self) -> Document:
        return Document([Folded("Devices, versions and commands", summary.commands(self.summary))])


def _losses(device: Summary) -> list[Block]:
    found = summary.every_point_of(summary.ordered(device.kernels))
    sentence = Paragraph(speed.loss_sentence(found))
    return [sentence, *speed.losses(found), *speed.floor_warning(found), *speed.missing(found)]
