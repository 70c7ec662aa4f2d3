"""The findings as a document, for a notebook, a terminal or Markdown."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from fusedlib.advice.blocks import NAMES
from fusedlib.advice.findings import ENGINES, ModelFindings, TraceFindings
from fusedlib.advice.forecast import LeftOut, names
from fusedlib.advice.records import LITTLE, Estimate, Records
from fusedlib.advice.step import TracedStep
from fusedlib.models.quantization import quantization
from fusedlib.report.document import Block, Caption, Code, Heading, Mark, Paragraph, Table, words
from fusedlib.report.wording import NONE, staleness

_BAR = 44
_NAME = 40


def model_blocks(found: ModelFindings) -> Iterator[Block]:
    model, records = found.model, found.records
    ranks = f", tensor parallel {model.ranks}" * (model.ranks > 1)
    yield Heading(f"{model.source} on {records.device.name}{ranks}")
    yield Paragraph(Mark(_answer(found)))
    if found.steps:
        columns = ["batch", "context", "byte floor, µs", "stock, µs", "fusedlib, µs", "speed-up"]
        yield Table([*columns, "range", "basis"], list(map(_step_row, found.steps)))
        timed = "Time per output token (TPOT)"
        if found.tokens > 1:
            timed = f"Time of a step that verifies {found.tokens} tokens of each sequence"
        yield Caption(f"{timed}. {_basis(records)}")
        if found.gigabytes > (records.device.gigabytes or found.gigabytes):
            yield Paragraph(
                f"The weights and the cache of batch {max(found.batches)} take "
                f"{found.gigabytes:.0f} GB a GPU, and this one has {records.device.gigabytes} GB. "
                "Raise the tensor parallel size.",
                "warning",
            )
    else:
        yield Paragraph(f"There is no byte floor. {found.no_floor}.")
    stored = quantization(model.config, model.source) if found.blocks[found.engine] else None
    rows, mxfp4 = _block_rows(found), bool(stored and stored.method == "mxfp4")
    rows += [[name, why or "if the engine's code fits"] for name, why in found.fusions.items()]
    yield Table(["fusion", "applies in vLLM and SGLang"], rows)
    yield Caption(
        "From the config. The manual's page on vLLM and SGLang lists where each hooks a single "
        "fusion, and a server's log says what it took with your back ends."
        + " MXFP4 experts are taken only on Hopper GPUs."
        * mxfp4
    )
    if proof := found.proof():
        if found.refused_images:
            yield Paragraph(f"decode_layer does not serve {found.refused_images}.", "warning")
        if found.losses:
            yield Paragraph(_losses(found), "warning")
        if found.launch(found.engine):
            yield Paragraph("Switch it on, with fusedlib installed in the engine's environment:")
            yield Code("\n".join(filter(None, map(found.launch, ENGINES))), "shell")
        yield Paragraph("Prove the gain on your own GPU:")
        yield Code(proof, "shell")


def _block_rows(found: ModelFindings) -> list[list[str]]:
    """A row names its engine only where the two differ."""
    engines: dict[tuple[str, str], list[str]] = defaultdict(list)
    for engine, groups in found.blocks.items():
        rows = [(f": {kind} block, {n} layer{'s' * (n > 1)}", left) for kind, n, left in groups]
        for what, left in rows or [("", found.refusals[engine])]:
            engines[what, f"no: {left}" if left else "yes"].append(NAMES[engine])
    return [
        ["decode_layer" + f" in {names[0]}" * (len(names) == 1) + what, answer]
        for (what, answer), names in engines.items()
    ]


def _answer(found: ModelFindings) -> str:
    if found.refusal:
        return f"Nothing from decode_layer, which does not serve this model: {found.refusal}."
    if all(step.speedup is None for step in found.steps):
        return f"decode_layer serves this model, but there is {found.steps[0].basis}."

    return f"decode_layer gives {'; '.join(map(_gain, found.steps))}."


def _gain(step: Estimate) -> str:
    if step.speedup is None:
        return f"an unknown gain at batch {step.batch}"
    if not step.stock_us:
        return f"little or nothing at batch {step.batch}"
    figure = _times(step.speedup)
    if step.loses:
        figure = f"a {'' if step.surely_loses else 'possible '}loss, {figure},"
    elif step.speedup < LITTLE:
        figure = f"little or nothing, {figure},"
    return f"{figure} at batch {step.batch} ({step.basis if step.measured else 'forecast'})"


def _losses(found: ModelFindings) -> str:
    verb = "is" if any(step.surely_loses for step in found.losses) else "may be"
    text = f"decode_layer {verb} slower than stock: {'; '.join(map(_gain, found.losses))}. "
    if found.max_batch == 0:
        return f"{text}No batch clearly gains, so leave it off unless your own run shows a gain."
    if found.max_batch:
        text += (
            f"The {NAMES[found.engine]} launch line sets FUSEDLIB_MAX_BATCH, so that batches "
            f"above {found.max_batch} stay on the engine's own kernels. "
        )
    if found.max_batch is None or found.losses[0].batch < found.max_batch:
        text += "A limit cannot avoid a loss below a batch that gains, so measure your own batches."
    return text.strip()


def _step_row(step: Estimate) -> list[str]:
    times = map(_us, (step.floor_us, step.stock_us, step.fusedlib_us))
    limits = "{:.2f} to {:.2f}".format(*step.speedup_range) if step.speedup_range else NONE
    return [str(step.batch), f"{step.context:,}", *times, _times(step.speedup), limits, step.basis]


def _basis(records: Records) -> str:
    text = f"The floor is a step's bytes at {records.bandwidth / 1e6:.2f} TB/s, "
    if not records.samples:
        return (
            f"{text}the nominal peak. No run inside {records.engine}'s process is recorded on this "
            "GPU, and timings through HTTP servers are not used here."
        )
    seeded = not all(sample.point.served.subject.pretrained for sample in records.samples)
    text += (
        f"the speed of a plain copy. The baseline is stock {records.engine} on "
        f"{records.samples[0].device}, recorded for "
        f"{', '.join(names(records.samples))}{', with random weights' * seeded}."
    )
    if records.borrowed:
        text += (
            " Those are too few to fit, so a forecast takes its costs above the floor from "
            f"{len(names(records.taught))} models on {records.taught[0].device}."
        )
    if (error := records.worst_error) is not None:
        text += (
            f" A forecast's range covers the largest error, {error:.0%}, "
            "with each recorded model left out in turn."
        )
    used = records.samples + records.taught
    if stale := names(sample for sample in used if sample.point.run.stale):
        which = "every model" if stale == names(used) else ", ".join(stale)
        text += f" {staleness(records.runs)} That holds for {which}."
    return text


def left_out_blocks(records: Records) -> list[Block]:
    """How well the forecast does on models that it has not seen, and what it learned."""
    if not records.left_out:
        why = f"too few models are recorded in {records.engine} on {records.device.name}"
        return [Paragraph(f"There is no forecast to test: {why}.")]
    rows = list(map(_left_out_row, records.left_out))
    errors = [abs(r.error) for r in records.left_out if r.error is not None]
    close = sum(error <= 0.1 for error in errors)
    answer = f"{close} of {len(errors)} forecasts are within 10% of the recorded speed-up."
    if misses := [r for r in records.left_out if abs(r.error or 0) > 0.1]:
        named = (f"{r.model} at batch {r.batch} and context {r.context:,}" for r in misses)
        answer += f" The misses are {'; '.join(named)}."
    if untested := len(rows) - len(errors):
        answer += f" {untested} more points have none: no other model is of their kind."
    fit = records.fit
    arms = fit.stock, fit.ours
    costs = [
        [term, *(_cost(term, arm.get(term)) for arm in arms)]
        for term in sorted(fit.stock | fit.ours)
    ]
    columns = ["model left out", "GPU", "batch", "context", "recorded", "forecast", "error"]
    return [
        Paragraph(Mark(answer)),
        Table(columns, rows, 2),
        Caption(_basis(records)),
        Table(["fitted cost above the floor", "stock", "fusedlib"], costs),
    ]


def _left_out_row(row: LeftOut) -> list[str]:
    figures = _times(row.measured), _times(row.forecast), _error(row)
    return [row.model, row.device, str(row.batch), f"{row.context:,}", *figures]


def _error(row: LeftOut) -> str:
    return NONE if row.error is None else f"{row.error:+.1%}"


def _cost(term: str, cost: float | None) -> str:
    return NONE if cost is None else f"{cost:+.1%}" if "bytes" in term else f"{cost:.2f} µs"


def trace_blocks(traces: Sequence[TraceFindings], model: ModelFindings | None) -> Iterator[Block]:
    """A trace is named by its place, since the profiler puts the host's name in a file's."""
    if len(traces) == 2:
        first, second = (found.step for found in traces)
        yield Heading("The two traces")
        speedup = first.step_us / second.step_us
        yield Paragraph(Mark(f"The second trace's step is {speedup:.2f}x as fast as the first's."))
        if (first.device, first.batch or second.batch) != (
            second.device,
            second.batch or first.batch,
        ):
            yield Paragraph("They differ in their GPU or their batch.", "warning")
        kinds = dict.fromkeys([*first.classes, *second.classes])
        pairs = {kind: (first.classes.get(kind, 0), second.classes.get(kind, 0)) for kind in kinds}
        pairs["whole step"] = first.step_us, second.step_us
        rows = [[kind, _us(a), _us(b), f"{b - a:+,.0f}"] for kind, (a, b) in pairs.items()]
        yield Table(["class", "first, µs", "second, µs", "change, µs"], rows)
    titles = ["The trace"] if len(traces) == 1 else ["The first trace", "The second trace"]
    for title, found in zip(titles, traces, strict=False):
        yield Heading(title)
        yield from _trace(found, model)


def _trace(found: TraceFindings, model: ModelFindings | None) -> Iterator[Block]:
    step, floored = found.step, any(row.floor_us for row in found.savings)
    glue = sum(row.at_most_us or 0 for row in found.savings if not row.floor_us)
    waits = step.classes["idle"] - step.launch_gaps_us
    excess = sum(row.at_most_us or 0 for row in found.savings) - glue
    yield Paragraph(
        Mark(
            f"A decode step takes {_us(step.step_us)} µs in {len(step.kernels):,} launches. Fusing "
            f"could save up to {_us(glue)} µs of small kernels and the gaps between launches."
            + f" The large kernels are {_us(excess)} µs above their byte floors." * floored
            + f" The GPU waits {_us(waits)} µs for the host." * (waits > 0.05 * step.step_us)
        )
    )
    rows = [
        [kind, str(count), _us(us), f"{us / step.step_us:.1%}", _us(floor), _us(saved)]
        for kind, us, count, floor, saved in found.savings
    ]
    yield Table(["class", "launches", "µs", "share", "byte floor, µs", "could save, µs"], rows)
    floors = "Name the model to set the classes against their bytes."
    if model:
        floors = f"Floors are for batch {found.batch} at context {model.context:,}." * floored
    yield Caption(
        f"The median of {len(step.periods)} steps, from {_us(step.periods[0])} to "
        f"{_us(step.periods[-1])} µs, on {step.device or 'an unnamed GPU'}, "
        f"{'in a' if step.graphed else 'with no whole-model'} CUDA graph, under the profiler. "
        f"Savings are upper bounds. {floors}"
    )
    if found.too_fast:
        yield Paragraph(
            f"Faster than their floors: {', '.join(found.too_fast)}. The trace has another model, "
            "context, tensor parallel size or cache dtype than the floors, or uneven routing.",
            "warning",
        )
    unknown: dict[str, float] = defaultdict(float)
    for kernel, share in zip(step.kernels, step.shares, strict=True):
        unknown[kernel.name] += share * (kernel.kind == "other")
    names = sorted(unknown, key=unknown.__getitem__, reverse=True)[:5]
    if largest := [[name, _us(unknown[name])] for name in names if unknown[name] >= 0.5]:
        yield Table(["unclassified kernel", "µs"], largest)
    if step.layer:
        yield Code(_timeline(step))
        yield Caption(
            "One layer, from its attention to the next. Dashes are time in which a kernel had "
            "started, but waited for the one before it (PDL) or ran beside another."
        )


def _timeline(step: TracedStep) -> str:
    kernels = [(step.kernels[index], step.shares[index]) for index in step.layer]
    zero = kernels[0][0].start
    scale = _BAR / (max(kernel.end for kernel, _ in kernels) - zero or 1)
    lines = [f"{'kernel':{_NAME}}  {'class':14} {'start':>6} {'µs':>6}"]
    for kernel, share in kernels[:100]:
        start, own, end = (
            round((time - zero) * scale) for time in (kernel.start, kernel.end - share, kernel.end)
        )
        bar = " " * start + "-" * (own - start) + "#" * max(end - own, 1)
        name = words(kernel.name).split("::")[-1].removeprefix("triton_")[:_NAME]
        lines.append(
            f"{name:{_NAME}}  {kernel.kind:14} {kernel.start - zero:6.1f} {share:6.1f} |{bar}"
        )
    return "\n".join(lines)


def _us(value: float | None) -> str:
    return NONE if value is None else f"{value:,.0f}"


def _times(value: float | None) -> str:
    return NONE if value is None else f"{value:.2f}x"
