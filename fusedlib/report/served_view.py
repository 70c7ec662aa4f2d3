"""The sections of a notebook that show a fusion inside installed engines."""

from collections.abc import Sequence
from statistics import median

import plotly.graph_objects as go

from fusedlib.evidence.kernel_records import OURS
from fusedlib.evidence.model_records import DECODE_LAYER
from fusedlib.evidence.served import ServedPoint
from fusedlib.evidence.summary import Summary
from fusedlib.report.document import Folded
from fusedlib.report.headline import http_headline, served_headline
from fusedlib.report.render import Document
from fusedlib.report.served import by_fusion, served_blocks
from fusedlib.report.servers import servers_blocks
from fusedlib.report.study import nothing
from fusedlib.report.style import NEUTRAL, axis_title, label, layout, look, menu

_WHAT = "run inside an installed engine"


class ServedView:
    def __init__(self, summary: Summary) -> None:
        self._points = summary.served_of(DECODE_LAYER)
        self._singles = [point for point in summary.served if point.run.fusion != DECODE_LAYER]
        self._servers = [study.runs["serving"] for study in summary.over_http(DECODE_LAYER)]
        self._over_http = http_headline(summary.http_points())

    def answer(self) -> Document:
        return Document(served_headline(self._points))

    def table(self) -> Document:
        return Document(served_blocks(self._points)) if self._points else nothing(_WHAT)

    def servers(self) -> Document:
        blocks = [block for run in self._servers for block in servers_blocks(run, live=None)]
        if not blocks:
            return nothing("comparison of two servers")
        return Document([*self._over_http, Folded("Throughput, TTFT and verdicts", blocks)])

    def single_fusions(self) -> Document:
        blocks = by_fusion(self._singles)
        return Document(blocks) if blocks else nothing(f"single fusion's {_WHAT}")

    def by_batch(self) -> go.Figure | None:
        """TPOT of both arms over the byte floor, for one model at a time."""
        series: dict[str, list[ServedPoint]] = {}
        for point in self._points:
            if point.plain:
                name = f"{_name(point)}, context {point.step.context:,}"
                series.setdefault(name, []).append(point)
        longest_first = sorted(series.items(), key=lambda item: -len(item[1]))
        traces = [(name, t) for name, found in longest_first if found[1:] for t in _lines(found)]
        if not traces:
            return None
        figure = _with_menu(traces, 440).update_layout(hovermode="x unified")
        batches = sorted({point.step.batch for point in self._points})
        figure.update_xaxes(type="log", tickvals=batches, title=axis_title("batch", self._source))
        return figure.update_yaxes(title="µs per output token", rangemode="tozero")

    def timeline(self) -> go.Figure | None:
        """One layer's kernels, a row each, with the engine's above fusedlib's."""
        starts = {id(p.served): p for p in reversed(self._points) if p.served.timeline}.values()
        traces = [
            (f"{_name(point)}, batch {point.served.steps[0].batch}", _bars(point, arm))
            for point in sorted(
                starts, key=lambda point: -len(point.served.timeline.get("off", []))
            )
            for arm in ("off", "on")
            if point.served.timeline.get(arm)
        ]
        if not traces:
            return None
        title = axis_title("µs since the layer's attention began", "under a profiler", self._source)
        figure = _with_menu(traces, 680).update_layout(barmode="overlay").update_xaxes(title=title)
        return figure.update_yaxes(autorange="reversed", type="category", tickfont_size=10)

    @property
    def _source(self) -> str:
        weights = {"pretrained" if p.served.subject.pretrained else "random" for p in self._points}
        return f"recorded on a GPU, with {' or '.join(sorted(weights))} weights"


def _name(point: ServedPoint) -> str:
    device = point.run.environment.device.removeprefix("NVIDIA ")
    stale = ", stale" * point.run.stale
    return f"{point.served.subject.model}, {point.served.engine}, {device}{stale}"


def _library(point: ServedPoint, arm: str) -> str:
    return OURS if arm == "on" else point.served.engine.split()[0]


def _with_menu(traces: Sequence[tuple[str, go.Scatter | go.Bar]], height: int) -> go.Figure:
    shown = [trace.update(visible=name == traces[0][0]) for name, trace in traces]
    choice, below = menu([name for name, _ in traces]), {"yref": "container", "y": 0}
    return go.Figure(shown, layout(height)).update_layout(updatemenus=[choice], legend=below)


def _lines(points: Sequence[ServedPoint]) -> list[go.Scatter]:
    shared = {"x": [point.step.batch for point in points], "yhoverformat": ",.0f"}
    lines = [
        go.Scatter(
            name=label(library := _library(points[0], arm)),
            y=[median(point.step.us[arm]) for point in points],
            mode="lines+markers",
            **look(library).trace(),
            **shared,
        )
        for arm in ("off", "on")
    ]
    floors = [point.floor_us for point in points]
    floor = go.Scatter(name="byte floor", y=floors, mode="lines", **NEUTRAL.trace("dash"), **shared)
    return [*lines, floor]


def _bars(point: ServedPoint, arm: str) -> go.Bar:
    names, starts, ends = zip(*point.served.timeline[arm], strict=True)
    library = _library(point, arm)
    return go.Bar(
        name=label(f"{library}: {len(names)} launches"),
        y=[label(f"{library} {n}: {_short(name)}") for n, name in enumerate(names, 1)],
        base=starts,
        x=[end - start for start, end in zip(starts, ends, strict=True)],
        hovertext=[label(name[:80]) for name in names],
        hoverinfo="text",
        orientation="h",
        marker_color=look(library).colour,
    )


def _short(kernel: str) -> str:
    """A C++ kernel's name without its namespaces and template arguments."""
    wrapped = kernel.removeprefix("void ").removeprefix("cutlass::device_kernel<")
    return wrapped.partition("<")[0].partition("(")[0].rpartition("::")[2][:22] or kernel[:22]
