"""The report's plotly figures. Each keeps to one column, so that it also fits a phone."""

from collections.abc import Sequence
from statistics import geometric_mean
from typing import Any

import plotly.graph_objects as go
from plotly.subplots import make_subplots

from fusedlib.evidence import timings
from fusedlib.evidence.kernel_records import OURS
from fusedlib.evidence.run import Run
from fusedlib.evidence.served import ServedPoint
from fusedlib.evidence.statistics import median
from fusedlib.evidence.summary import Kernels, ModelStudy
from fusedlib.evidence.timings import Point
from fusedlib.report.headline import conditions, leading, workload
from fusedlib.report.models import gain, speed_rows, timed_with
from fusedlib.report.speed import by_case, subjects
from fusedlib.report.style import NEUTRAL, axis_title, in_reading_order, label, layout, look, menu
from fusedlib.report.wording import places, weights

_LOSS_MARKER = {"symbol": "x", "size": 10, "color": "#000000"}


def served(points: Sequence[ServedPoint]) -> go.Figure | None:
    """Each model's time per output token at its smallest batch, stock and with fusedlib."""
    firsts = [group[0] for group in leading(points)]
    if not firsts:
        return None
    figure = go.Figure(layout=layout(150 + 62 * len(firsts)))
    rows = list(range(len(firsts)))
    longest = 0.0
    for name, arm, style in (("stock", "off", NEUTRAL), (OURS, "on", look(OURS))):
        ms = [median(point.step.us[arm]).value / 1000 for point in firsts]
        texts = [f"{time:.2f}" for time in ms]
        if arm == "on":
            texts = [f"{t} ({p.speedup.value:.2f}x)" for t, p in zip(texts, firsts, strict=True)]
        figure.add_bar(name=name, x=ms, y=rows, text=texts, marker_color=style.colour)
        longest = max(longest, *ms)
    figure.update_traces(orientation="h", textposition="auto", cliponaxis=False, hoverinfo="skip")
    shared, own = conditions(
        [[p.served.engine, *workload(p), *["stale"] * p.run.stale] for p in firsts]
    )
    for place, point in enumerate(firsts):
        title = ", ".join([point.served.subject.model, *own[place]])
        figure.add_annotation(text=label(title), xref="paper", x=0, y=place - 0.42)
    figure.update_annotations(showarrow=False, xanchor="left", font_size=12, bgcolor="white")
    kinds = " or ".join(dict.fromkeys(weights(point.served.subject) for point in firsts))
    title = axis_title(
        "ms per output token; lower is better", ", ".join(shared), f"recorded, {kinds}"
    )
    figure.update_layout(bargap=0.42).update_xaxes(title=title, range=[0, 1.05 * longest])
    return figure.update_yaxes(visible=False, range=[len(firsts) - 0.6, -0.65])


def times(found: Sequence[Point]) -> go.Figure:
    """Microseconds against tokens: a line per library, the byte floor dashed, a menu of cases."""
    cases = by_case(sorted(found, key=lambda point: point.timing.tokens))
    traces = [(case, trace) for case, members in cases for trace in _case_traces(members)]
    first = [trace.update(visible=case == cases[0][0]) for case, trace in traces]
    figure = go.Figure(first, layout(470))
    choice, below = menu([case for case, _ in traces]), {"yref": "container", "y": 0}
    figure.update_layout(updatemenus=[choice], legend=below, hovermode="x unified")
    figure.update_xaxes(_token_axis(found), title="tokens")
    # The floor of a few tokens lies decades below any launch, and would flatten the lines.
    timed = [time.value for point in found for time in point.us.values() if time.value > 0]
    limits = {"clipmin": min(timed, default=1) / 3}
    figure.update_yaxes(type="log", title="µs per call", nticks=4, autorangeoptions=limits)
    return figure.update_yaxes(minorloglabels="complete")


def overview(benches: Sequence[Kernels]) -> go.Figure:
    """A panel per fusion: our time and the byte floor, as shares of the fastest peer's time."""
    titles = [label(kernels.fusion) for kernels in benches]
    figure = make_subplots(
        len(benches),
        1,
        figure=go.Figure(layout=layout(140 + 170 * len(benches))),
        shared_xaxes=True,
        subplot_titles=titles,
        vertical_spacing=0.3 / len(titles),
    )
    named: set[str] = set()
    for row, kernels in enumerate(benches, 1):
        for trace in _relative_traces(kernels.points):
            trace.update(legendgroup=trace.name, showlegend=trace.name not in named)
            figure.add_trace(trace, row, 1)
            named.add(trace.name)
    figure.update_layout(legend_y=1 + 0.17 / len(benches))
    figure.update_annotations(x=0, xanchor="left", font_size=14)
    figure.update_xaxes(_token_axis([p for kernels in benches for p in kernels.points]))
    title = axis_title("tokens", *places((kernels.run for kernels in benches), None))
    figure.update_xaxes(showticklabels=True).update_xaxes(title=title, row=len(benches))
    return figure.update_yaxes(rangemode="tozero", tickformat=".0%", title="relative time")


def gains(studies: Sequence[ModelStudy], live: Run | None) -> go.Figure | None:
    """Each model's gain in speed with its 95% interval, over the off-against-off noise floor."""
    rows = [(*row, found) for row in speed_rows(studies) if (found := gain(row[2]))]
    if not rows:
        return None
    figure = go.Figure(layout=layout(170 + 52 * len(rows)))
    for index, (study, what, verdict, ratio) in enumerate(rows):
        low, high = ratio.interval or (ratio.value, ratio.value)
        title = label(f"{study.fusion}, {study.model}: {what}")
        figure.add_annotation(
            text=title, xref="paper", x=0, y=index - 0.42, showarrow=False, bgcolor="white"
        )
        shared = {"y": [index], "showlegend": index == 0}
        if floor := verdict.noise_floor:
            band = {"base": -floor, "x": [2 * floor], "width": 0.3, "marker_color": "#c9ced6"}
            figure.add_bar(name="noise floor", orientation="h", hoverinfo="skip", **band, **shared)
        figure.add_scatter(
            name="on against off, 95% interval",
            x=[ratio.value - 1],
            error_x={
                "array": [high - ratio.value],
                "arrayminus": [ratio.value - low],
                "color": look(OURS).colour,
            },
            mode="markers",
            hovertemplate="%{x:+.2%}<extra></extra>",
            **look(OURS).trace(),
            **shared,
        )
    figure.update_layout(barmode="overlay")
    figure.update_annotations(font_size=12, xanchor="left")
    title = axis_title("gain in speed", *timed_with(studies, live))
    figure.update_xaxes(title=title, tickformat="+.1%", zeroline=True)
    return figure.update_xaxes(zerolinecolor=NEUTRAL.colour).update_yaxes(
        visible=False, range=[len(rows) - 0.6, -0.7]
    )


def _token_axis(found: Sequence[Point]) -> dict[str, Any]:
    sizes = sorted({point.timing.tokens for point in found})
    if len(sizes) > 8:  # more labels than a phone has room for
        sizes = [4**power for power in range(11) if sizes[0] <= 4**power <= sizes[-1]] or sizes
    names = [f"{size // 1024}k" if size % 1024 == 0 else str(size) for size in sizes]
    return {"type": "log", "tickvals": sizes, "ticktext": names}


def _case_traces(found: Sequence[Point]) -> list[go.Scatter]:
    traces = []
    for library in in_reading_order(name for point in found for name in point.us):
        shown = {point.timing.tokens: point.us[library] for point in found if library in point.us}
        ends = [(time.value, *(time.interval or [time.value] * 2)) for time in shown.values()]
        bars = {
            "array": [high - value for value, _, high in ends],
            "arrayminus": [value - low for value, low, _ in ends],
        }
        traces.append(
            go.Scatter(
                name=label(library),
                x=list(shown),
                y=[time.value for time in shown.values()],
                error_y=bars | {"color": look(library).colour, "thickness": 1, "width": 0},
                mode="lines+markers",
                zorder=int(library == found[0].subject),
                **look(library).trace(width=3 if library == found[0].subject else 1.5),
            )
        )
    sizes, floors = [p.timing.tokens for p in found], [p.floor_us for p in found]
    floor = go.Scatter(name="byte floor", x=sizes, y=floors, mode="lines", **NEUTRAL.trace("dash"))
    return [trace.update(yhoverformat=",.2f") for trace in (*traces, floor)]


def _relative_traces(found: Sequence[Point]) -> list[go.Scatter]:
    raced = [(point, speedup.value) for point in found if (speedup := point.speedup())]

    def mean_line(name: str, shares: list[tuple[Point, float]], **style: Any) -> go.Scatter:
        sizes = sorted({point.timing.tokens for point, _ in shares})
        means = [geometric_mean(y for p, y in shares if p.timing.tokens == size) for size in sizes]
        return go.Scatter(name=name, x=sizes, y=means, **style)

    def dots(name: str, shares: list[tuple[Point, float]], marker: dict[str, Any]) -> go.Scatter:
        return go.Scatter(
            name=name,
            x=[point.timing.tokens for point, _ in shares],
            y=[share for _, share in shares],
            text=[label(f"{p.timing.case}, against {p.fastest_peer}") for p, _ in shares],
            mode="markers",
            marker=marker,
        )

    ours = [(point, 1 / speedup) for point, speedup in raced]
    alone = [(point, share) for point, share in ours if point.timing.mode == "alone"]
    chained = [(point, share) for point, share in ours if point.timing.mode != "alone"]
    floors = [(point, share * (point.bandwidth_share or 1)) for point, share in alone]
    subject = subjects(found)
    faint = {"color": look(subject).colour, "size": 5, "opacity": 0.35}
    traces = [
        mean_line("fastest peer", [(p, 1) for p, _ in ours], mode="lines", **NEUTRAL.trace()),
        mean_line(f"{subject}, alone", alone, mode="lines+markers", **look(subject).trace()),
        dots("each case, alone", alone, faint),
        mean_line("between GEMMs", chained, mode="lines", **look(subject).trace("dot")),
        mean_line("byte floor", floors, mode="lines", **NEUTRAL.trace("dash")),
        dots(f"over {timings.LOSS:.0%} slower", [x for x in ours if x[0].is_loss], _LOSS_MARKER),
    ]
    return [trace for trace in traces if trace.x]
