"""The sections of the notebooks that look at every fusion at once."""

import plotly.graph_objects as go

from fusedlib.evidence import timings
from fusedlib.evidence.summary import Kernels, Summary
from fusedlib.report import checks, figures, models, speed, summary
from fusedlib.report.document import Block, Caption, Folded, Heading, Paragraph
from fusedlib.report.render import Document
from fusedlib.report.study import nothing
from fusedlib.report.wording import count, factor


class OverviewView:
    """Tables cover every device. Sentences and figures are about the one that was timed last."""

    def __init__(self, found: Summary) -> None:
        self.summary = found
        self._devices = summary.by_device(found)
        newest = found.newest_kernels()
        self._device = newest.run.environment.device if newest else ""
        self._benches: list[Kernels] = self._devices.get(self._device, [])

    def conclusion(self) -> Document:
        blocks = [*checks.failures(self.summary.checks), *summary.verdict_table(self.summary)]
        if self._benches:
            blocks.insert(0, Paragraph(self._answer(), "plain"))
        return Document(blocks) if blocks else nothing("timing and no model")

    def kernels(self) -> Document:
        blocks = [block for found in self._devices.values() for block in summary.headline(found)]
        return Document(blocks) if blocks else nothing("kernel timing")

    def kernel_figure(self) -> go.Figure | None:
        return figures.overview(self._benches) if self._benches else None

    def losses(self) -> Document:
        blocks: list[Block] = []
        for device, benches in self._devices.items():
            found = summary.every_point_of(benches)
            blocks += [Heading(device)] * (len(self._devices) > 1)
            blocks += [Paragraph(speed.loss_sentence(found)), *speed.losses(found)]
            blocks += [*speed.floor_warning(found), *speed.missing(found)]
        return Document(blocks) if blocks else nothing("kernel timing")

    def host_cost(self) -> Document:
        table, note = speed.host_cost(self._benches), Caption(f"Recorded on {self._device}.")
        return Document([*table, note]) if table else nothing("host timing")

    def correctness(self) -> Document:
        blocks = summary.correctness(self.summary)
        return Document(blocks) if blocks else nothing("check")

    def gain_figure(self) -> go.Figure | None:
        return figures.gains(summary.ordered(self.summary.models))

    def models(self) -> Document:
        studies = summary.ordered(self.summary.models)
        blocks = [*models.speed_table(studies), *models.accuracy_table(studies)]
        return Document([*blocks, *self.sources().blocks]) if blocks else nothing("model")

    def overhead(self) -> Document:
        table = models.overhead_table(self.summary.models)
        return Document(table) if table else nothing("timing of the engine's overhead")

    def sources(self) -> Document:
        return Document([Folded("Devices, versions and commands", summary.commands(self.summary))])

    def _answer(self) -> str:
        benches = summary.studied(self._benches)

        def mean(peer: str | None) -> str:
            alone = [timings.in_mode(kernels.points, "alone") for kernels in benches]
            means = [timings.geomean(timings.decode_speedups(found, peer)) for found in alone]
            return factor(timings.geomean([found for found in means if found]))

        stale = ", some of it stale" * any(kernels.run.stale for kernels in benches)
        return (
            f"{count(len(benches), 'fusion')}, as recorded on {self._device}{stale}: "
            f"at {speed.DECODE} the speed-up is "
            f"{mean(None)} over the fastest peer of each case, and {mean('vllm')} over vLLM. "
            + speed.loss_sentence(summary.every_point_of(benches))
        )
