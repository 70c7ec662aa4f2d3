"""The sections of the decode layer's notebook: where a step's microseconds go."""

from collections.abc import Iterator
from itertools import pairwise
from statistics import median

import plotly.graph_objects as go

from fusedlib.evidence.kernel_records import OURS
from fusedlib.evidence.model_records import (
    DECODE_LAYER,
    FLASH_ARMS,
    LAUNCH_PROBE,
    PROBE_KERNELS,
    Step,
)
from fusedlib.evidence.statistics import Estimate, paired_ratio
from fusedlib.evidence.summary import ModelStudy, Summary
from fusedlib.report import models
from fusedlib.report.document import Block, Caption, Folded, Line, Mark, Paragraph, Table
from fusedlib.report.render import Document
from fusedlib.report.study import nothing
from fusedlib.report.style import NEUTRAL, axis_title, label, layout, look, menu
from fusedlib.report.verdicts import verdict_mark
from fusedlib.report.wording import NONE, extent, proof, provenance

PEERS, FLOOR = "best mix of peers", "byte floor"
_SLOW_LAUNCH_US = 1.2  # an H100 takes about 1.0 or 1.35 µs for a trivial kernel
_PEERS_COLOUR = "#3b4350"  # a mix is no one back end, so it takes none's colour


def stages(step: Step) -> dict[str, float]:
    """A step's median microseconds from the peers', through one more fusion each, to the floor."""
    us = {PEERS: median(step.us["off"])}
    us |= {arm: median(samples) for arm, samples in step.us.items() if arm.startswith("+")}
    return us | {
        f"+{step.subject.fusions[-1]}": median(step.us["on"]),
        FLOOR: sum(step.floor_us.values()),
    }


def speedup(step: Step) -> Estimate:
    return paired_ratio(step.us["off"], step.us["on"])


class LayerView:
    def __init__(self, summary: Summary) -> None:
        self._live = summary.live
        found = [study for study in summary.models if study.fusion == DECODE_LAYER]
        timed = [study for study in found if study.records("steps")]
        self._studies = sorted(timed, key=lambda study: not study.records("serving"))

    def answer(self) -> Document:
        """Each model's gain at decode sizes, and its worst at any other size."""
        sentences = []
        for study in self._studies:
            steps = study.records("steps")
            gains = extent((speedup(s).value for s in steps if s.floor_us), "{:.2f}x")
            worst = min(steps, key=lambda step: speedup(step).value)
            sizes = ", ".join(str(step.batch) for step in steps if step.floor_us)
            stale = ", stale" * study.runs["steps"].stale
            stale += ", with slow launches" * any(map(_state, steps))
            sentences.append(
                f"{study.model} ({models.limits(steps[0].subject)}{stale}) decodes at {gains} the "
                f"peers' speed at batches {sizes}; its least is {speedup(worst).value:.2f}x "
                f"({models.step_size(worst)})."
            )
        if not sentences:
            return nothing("decode step")
        devices = dict.fromkeys(study.runs["steps"].environment.device for study in self._studies)
        return Document([Paragraph(f"On {', '.join(devices)}: {' '.join(sentences)}", "plain")])

    def waterfall_figure(self) -> go.Figure | None:
        """One model and batch at a time, chosen from a menu."""
        found = list(self._waterfalls())
        if not found:
            return None
        traces = [_bars(step).update(visible=step is found[0][1]) for _, step in found]
        choice = menu(
            [f"{study.model}, {models.step_size(step)}{_state(step)}" for study, step in found]
        )
        figure = go.Figure(traces, layout(440)).update_layout(
            updatemenus=[choice],
            showlegend=False,
            margin_r=56,  # room for the last bar's number
        )
        title = axis_title("µs per step", *models.timed_with(self._studies, self._live))
        return figure.update_xaxes(title=title).update_yaxes(autorange="reversed")

    def waterfall(self) -> Document:
        rows: list[list[Line]] = []
        floors: list[list[Line]] = []
        names = list(dict.fromkeys(n for _, s in self._waterfalls() for n in [*stages(s)][1:-1]))
        for study, step in self._waterfalls():
            (_, peers), *added, (_, floor) = found = stages(step).items()
            changes = {name: f"{b - a:+,.0f}" for (_, a), (name, b) in pairwise(found)}
            cells = [changes.get(name, NONE) for name in names]
            ends = [f"{us:,.0f}" for us in (added[-1][1], floor)]
            rows.append(
                [_marked(study.model, step), f"{step.batch}", f"{peers:,.0f}", *cells, *ends]
            )
            parts = [f"{us:,.0f}" for us in step.floor_us.values()]
            floors.append([study.model, f"{step.batch}", *parts])
        if not rows:
            return nothing("waterfall")
        columns = ["model", "batch", "peers, µs", *names, OURS, FLOOR]
        cuts = dict.fromkeys(models.limits(step.subject) for _, step in self._waterfalls())
        floor_table = Table(["model", "batch", "weights, µs", "attention", "head"], floors)
        return Document(
            [
                Table(columns, rows),
                Caption(f"Models have {'; '.join(cuts)}."),
                Folded("What makes up the floor", [floor_table]),
                *self._sources(),
            ]
        )

    def steps(self) -> Document:
        rows: list[list[Line]] = []
        for study in self._studies:
            for step, verdict in zip(study.records("steps"), study.step_verdicts, strict=True):
                off, on, gain = median(step.us["off"]), median(step.us["on"]), speedup(step)
                ends = "{:.3f} to {:.3f}".format(*gain.interval) if gain.interval else NONE
                limit = f"{off / sum(step.floor_us.values()):.2f}x" if step.floor_us else NONE
                times = [f"{step.context:,}", f"{off:,.0f}", f"{on:,.0f}", f"{gain.value:.3f}x"]
                rows.append(
                    [
                        _model(step),
                        models.step_size(step),
                        *times,
                        ends,
                        limit,
                        verdict_mark(verdict),
                    ]
                )
        columns = ["model", "step", "context", "peers, µs", f"{OURS}, µs", "speed-up"]
        table = Table([*columns, "95% interval", "at the floor", "verdict"], rows, grouped=1)
        return Document([table, *self._sources()]) if rows else nothing("decode step")

    def controls(self) -> Document:
        """The gain with a library's attention in both arms, and the GPU's state at the time."""
        rows: list[list[Line]] = []
        for _, step in self._waterfalls():
            if {*FLASH_ARMS, LAUNCH_PROBE} <= step.us.keys():
                off, on = (step.us[arm] for arm in FLASH_ARMS)
                gains = [f"{gain.value:.3f}x" for gain in (speedup(step), paired_ratio(off, on))]
                slower = f"{median(off) - median(step.us['off']):+,.0f}"
                launch = f"{median(step.us[LAUNCH_PROBE]) / PROBE_KERNELS:.2f}"
                rows.append([_model(step), f"{step.batch}", *gains, slower, launch])
        columns = ["model", "batch", "speed-up", "with FlashAttention"]
        columns += ["which costs the peers, µs", "a trivial kernel, µs"]
        table = Table(columns, rows, grouped=1)
        return Document([table, *self._provenance()]) if rows else nothing("control")

    def serving(self) -> Document:
        blocks = [block for study in self._studies for block in models.serving(study, self._live)]
        return Document(blocks) if blocks else nothing("serving run")

    def _waterfalls(self) -> Iterator[tuple[ModelStudy, Step]]:
        for study in self._studies:
            yield from ((study, step) for step in study.records("steps") if step.floor_us)

    def _sources(self) -> Iterator[Block]:
        proofs: list[Block] = []
        for study in self._studies:
            subjects = {tuple(s.subject.notes): s.subject for s in study.records("steps")}
            proofs += [Caption((Mark(study.model), f": {proof(s)}.")) for s in subjects.values()]
            for step in study.records("steps"):
                if chain := step.chain:
                    counted = Caption((Mark(study.model), f", batch {step.batch}: {chain}."))
                    if chain.early and chain.breaks:
                        yield counted
                    else:
                        proofs.append(counted)
        yield Folded("Kernel calls, and how each model was cut", proofs)
        yield from self._provenance()

    def _provenance(self) -> list[Caption]:
        return provenance([study.runs["steps"] for study in self._studies], self._live)


def _model(step: Step) -> Line:
    return _marked(f"{step.subject.model} ({models.limits(step.subject)})", step)


def _state(step: Step) -> str:
    """Slow launches delay the baseline and not the chain, and so flatter the chain."""
    probe = step.us.get(LAUNCH_PROBE)
    slow = probe and median(probe) / PROBE_KERNELS > _SLOW_LAUNCH_US
    return " (slow launches flatter this)" if slow else ""


def _marked(name: str, step: Step) -> Line:
    return (name, Mark(_state(step), "warning")) if _state(step) else name


def _bars(step: Step) -> go.Bar:
    """Totals start at 0. Each fusion's bar spans the time that it saves or costs."""
    (_, peers), *added, (_, floor) = stages(step).items()
    ours, blue = added[-1][1], look(OURS).colour
    bars = [(PEERS, 0.0, peers, _PEERS_COLOUR, f"{peers:,.0f}")]
    for (_, before), (name, after) in pairwise([(PEERS, peers), *added]):
        bars.append((name, before, after, blue, f"{after - before:+,.0f}"))
    bars.append((OURS, 0.0, ours, blue, f"{ours:,.0f}"))
    bars.append((FLOOR, 0.0, floor, NEUTRAL.colour, f"{floor:,.0f}"))
    names, starts, ends, colours, texts = zip(*bars, strict=True)
    return go.Bar(
        y=list(map(label, names)),
        base=list(map(min, starts, ends)),
        x=[abs(end - start) for start, end in zip(starts, ends, strict=True)],
        text=texts,
        textposition=["outside" if start else "inside" for start in starts],
        cliponaxis=False,
        marker_color=colours,
        marker_pattern_shape=["/" if start else "" for start in starts],
        orientation="h",
        hoverinfo="skip",
    )
