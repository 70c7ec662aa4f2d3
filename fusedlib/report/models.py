"""Tables and sentences about whole models with a fusion off and on."""

from collections.abc import Iterator, Sequence

from fusedlib.evidence.model_records import Answer, Scores, Step, Subject
from fusedlib.evidence.run import Run
from fusedlib.evidence.speed import in_words
from fusedlib.evidence.statistics import Estimate, median
from fusedlib.evidence.summary import ACCURACY_PARTS, TIMED_PARTS, ModelStudy, Summary
from fusedlib.evidence.timings import ratio
from fusedlib.evidence.verdict import Verdict, percent
from fusedlib.report.document import Block, Caption, Folded, Heading, Line, Mark, Table
from fusedlib.report.verdicts import metric_cells, metric_tables, verdict_blocks, verdict_mark
from fusedlib.report.wording import (
    NONE,
    count,
    factor,
    microseconds,
    place,
    places,
    proof,
    provenance,
    served_at,
    weights,
)

_UNITS = {"step_us": "µs", "output_throughput": "tok/s"}
_ENGINE = "fusedlib's embedded engine"
_ANSWERS_SHOWN = 3
_ANSWER_LENGTH = 600


def step_size(step: Step) -> str:
    return "prefill" if step.prefill else f"batch {step.batch}"


def speed_rows(studies: Sequence[ModelStudy]) -> Iterator[tuple[ModelStudy, str, Verdict]]:
    """Each timed comparison, with a few words on what was timed."""
    for study in studies:
        for step, verdict in zip(study.records("steps"), study.step_verdicts, strict=True):
            yield study, f"step, {step_size(step)}{_further_cuts(study, step)}", verdict
        for served, verdict in zip(study.records("serving"), study.serving_verdicts, strict=True):
            yield study, served_at(served), verdict


def gain(verdict: Verdict) -> Estimate | None:
    """On's speed over off's by the primary metric. Figures and tables show this, so up is good."""
    metric = verdict.metrics[verdict.primary] if verdict.primary else None
    if not metric or not metric.ratio:
        return None
    if not str(verdict.primary).endswith(("_us", "_ms")):
        return Estimate(metric.ratio, metric.interval)
    ends = metric.interval
    return Estimate(1 / metric.ratio, (1 / ends[1], 1 / ends[0]) if ends and ends[0] else None)


def _gain_cells(verdict: Verdict) -> list[str]:
    found = gain(verdict)
    ends = found and found.interval and " to ".join(map(percent, found.interval))
    return [percent(found.value) if found else NONE, ends or NONE]


def speed_table(studies: Sequence[ModelStudy]) -> list[Block]:
    rows: list[list[Line]] = []
    for study, what, verdict in speed_rows(studies):
        cells: list[Line] = [NONE] * 3
        if name := verdict.primary:
            off, on, *_ = metric_cells(name, verdict.metrics[name])
            cells = [f"{off} to {on} {_UNITS.get(name, name)}", *_gain_cells(verdict)]
        floor = NONE if verdict.noise_floor is None else f"±{verdict.noise_floor:.2%}"
        model = _model(study, ("steps", "serving"))
        rows.append([study.fusion, model, what, *cells, floor, verdict_mark(verdict)])
    columns = ["fusion", "model", "timed", "off to on", "gain in speed", "95% interval"]
    return (
        [Table([*columns, "noise floor", "verdict"], rows, grouped=2), _timed_on(studies)]
        if rows
        else []
    )


def accuracy_table(studies: Sequence[ModelStudy]) -> list[Block]:
    rows: list[list[Line]] = []
    for study in studies:
        if verdict := study.accuracy:
            kl, score = NONE, NONE
            if metric := verdict.metrics.get("mean_kl"):
                kl = f"{metric.on:.2g} against {metric.off:.2g}"
            if metric := verdict.metrics.get("flexible-extract"):
                answers = study.records("scores")[0]
                score = f"{metric.off:.1%} to {metric.on:.1%} of {len(answers.on):,}"
                score += ", kernel not exercised" * bool(answers.subject.idle)
            model = _model(study, ACCURACY_PARTS)
            rows.append([study.fusion, model, kl, score, verdict_mark(verdict)])
    columns = ["fusion", "model", "logit KL: on against its control"]
    return [Table([*columns, "GSM8K (flexible), off to on", "verdict"], rows)] if rows else []


def overhead_table(studies: Sequence[ModelStudy]) -> list[Block]:
    rows: list[list[Line]] = []
    for study in studies:
        for record in study.records("overhead"):
            served, replay = median(record.served_us), median(record.replay_us)
            host = [f"{median(us).value:,.0f} at {queue}" for queue, us in record.host_us.items()]
            times = [microseconds(served), microseconds(replay), factor(ratio(served, replay))]
            rows.append([_model(study, ["overhead"]), f"{record.batch}", *times, ", ".join(host)])
    columns = ["model", "batch", "served, µs a token", "bare replay, µs", "served / bare"]
    table = Table([*columns, "host µs a step, by queued requests"], rows)
    return [table, _timed_on(studies)] if rows else []


def steps(study: ModelStudy, live: Run | None) -> Iterator[Block]:
    """Each decode step of one model, beside what its kernel times predict."""
    records = study.records("steps")
    if not records:
        return
    rows: list[list[Line]] = []
    for step, verdict in zip(records, study.step_verdicts, strict=True):
        cells = [*metric_cells("step_us", verdict.metrics["step_us"])[:2], *_gain_cells(verdict)]
        forecast = [NONE, NONE]
        if found := verdict.forecast:
            forecast = [f"{found.share:.1%}", percent(found.predicted)]
        size = step_size(step).removeprefix("batch ") + _further_cuts(study, step)
        rows.append([size, f"{step.context:,}", *cells, *forecast, verdict_mark(verdict)])
    columns = ["batch", "context", "off, µs", "on, µs", "gain in speed", "95% interval"]
    yield Heading(f"A decode step of {study.model}")
    yield Table([*columns, "replaced ops' share", "predicted gain", "verdict"], rows)
    yield Caption(f"{study.model}: {proof(records[-1].subject)}.")
    yield from provenance([study.runs["steps"]], live)


def serving(study: ModelStudy, live: Run | None) -> Iterator[Block]:
    for record, verdict in zip(study.records("serving"), study.serving_verdicts, strict=True):
        given = [f"{key} {value}" for key, value in record.settings.items() if value is not None]
        yield Heading(f"Serving {study.model}")
        yield from verdict_blocks("Speed", verdict, fold=True, advise=False)
        yield Caption(
            f"{study.model}: {proof(record.subject)}. {count(len(record.runs['on']), 'round')} "
            f"of workload {record.workload} ({', '.join(given)})."
        )
        yield from provenance([study.runs["serving"]], live)


def accuracy(study: ModelStudy, live: Run | None) -> Iterator[Block]:
    if study.accuracy is None:
        return
    made = next(study.runs[part] for part in ACCURACY_PARTS if part in study.runs)
    yield Heading(f"Accuracy of {study.model}, {place(made, live)}")
    yield from verdict_blocks("Accuracy", study.accuracy, advise=False)[:2]
    yield from metric_tables(study.accuracy)
    for record in study.records("logits"):
        yield Caption(f"Logits: {proof(record.subject)}.")
        yield from provenance([study.runs["logits"]], live)
    yield from replies(study, live)


def details(studies: Sequence[ModelStudy], live: Run | None) -> list[Block]:
    return [
        b for study in studies for part in (steps, serving, accuracy) for b in part(study, live)
    ]


def replies(study: ModelStudy, live: Run | None) -> Iterator[Block]:
    for record in study.records("scores"):
        yield _answers(record)
        yield Caption(f"GSM8K: {proof(record.subject)}.")
        yield from provenance([study.runs["scores"]], live)


def key_figure(verdict: Verdict) -> str:
    """The primary metric's change, in a sentence."""
    if verdict.primary is None:
        return verdict.reasons[0]
    metric = verdict.metrics[verdict.primary]
    _, _, change, interval, _ = metric_cells(verdict.primary, metric)
    ends = f" (95% interval {interval})" * (interval != NONE)
    if verdict.primary == "mean_kl":
        if metric.on == 0:
            return "The logits are identical."
        against = f", {change} that of its control{ends}" * (change != NONE)
        return f"The logits' mean KL is {metric.on:.2g} nats{against}."
    if metric.difference is None:
        faster, interval = _gain_cells(verdict)
        ends = f" (95% interval {interval})" * (interval != NONE)
        return f"The gain in speed is {faster}{ends}, by {in_words(verdict.primary)}."
    return f"{verdict.primary} changes by {change}{ends}."


def limits(subject: Subject) -> str:
    """In brief, what limits the meaning of a model's figures. `proof` has it in full."""
    return ", ".join([weights(subject), *subject.cuts])


def grounds(summary: Summary, fusions: Sequence[str]) -> str:
    """Where the runs behind these fusions' verdicts were made, and with what weights."""
    groups: dict[tuple[str, str], list[str]] = {}
    for fusion in fusions:
        timed = [(p.run, p.served.subject, p.served.engine) for p in summary.served_of(fusion)]
        own = [study for study in summary.models if study.fusion == fusion]
        for title, found in (
            ("Model speed", timed or _measured(own, ("steps", "serving"))),
            ("Accuracy", _measured(summary.accuracy_studies(fusion), ACCURACY_PARTS)),
        ):
            if found:
                groups.setdefault((title, _basis(found, summary.live)), []).append(fusion)
    titles = [title for title, _ in groups]
    return " ".join(
        title + f" of {', '.join(names)}" * (titles.count(title) > 1) + f": {basis}."
        for (title, basis), names in sorted(groups.items(), key=lambda g: g[0][0], reverse=True)
    )


def _measured(
    studies: Sequence[ModelStudy], parts: Sequence[str]
) -> list[tuple[Run, Subject, str]]:
    return [
        (study.runs[part], record.subject, _engine(record) if part in TIMED_PARTS else "")
        for study in studies
        for part in parts
        for record in study.records(part)
    ]


def _basis(found: Sequence[tuple[Run, Subject, str]], live: Run | None) -> str:
    kinds = sorted({weights(subject).removesuffix(" weights") for _, subject, _ in found})
    engines = " and ".join(dict.fromkeys(engine for _, _, engine in found if engine))
    where = ", and ".join(sorted({place(run, live) for run, _, _ in found}))
    return f"{' or '.join(kinds)} weights{f' in {engines}' * bool(engines)}, {where}"


def _engine(record: object) -> str:
    return str(getattr(record, "settings", {}).get("engine", _ENGINE))


def timed_with(studies: Sequence[ModelStudy], live: Run | None) -> list[str]:
    """Where the studies were timed, and with what weights and cuts: short lines for a figure."""
    runs = [run for study in studies for run in study.speed_runs]
    subjects = [r.subject for s in studies for part in TIMED_PARTS for r in s.records(part)[:1]]
    kinds = " or ".join(dict.fromkeys(map(weights, subjects)))
    cut = ", ".join(dict.fromkeys(subject.model for subject in subjects if subject.cuts))
    return [*places(runs, live), kinds + f"; cut: {cut}" * bool(cut)]


def _further_cuts(study: ModelStudy, step: Step) -> str:
    """Those beyond the first step's, which stand beside the model's name."""
    more = [cut for cut in step.subject.cuts if cut not in study.records("steps")[0].subject.cuts]
    return f" ({', '.join(more)})" * bool(more)


def _timed_on(studies: Sequence[ModelStudy]) -> Caption:
    devices = dict.fromkeys(run.environment.device for s in studies for run in s.speed_runs)
    engines = [engine for _, _, engine in _measured(studies, TIMED_PARTS)]
    return Caption(f"Timed on {', '.join(devices)}, in {' and '.join(dict.fromkeys(engines))}.")


def _model(study: ModelStudy, parts: Sequence[str]) -> Line:
    """The model's name, with all that limits what its figures mean."""
    subjects = [record.subject for part in parts for record in study.records(part)]
    runs = [study.runs[part] for part in parts if part in study.runs]
    interpreted = ", interpreted" * any(run.environment.interpreted for run in runs)
    name = f"{study.model} ({limits(subjects[0])}{interpreted})"
    return (f"{name} ", Mark("stale", "bad")) if any(run.stale for run in runs) else name


def _answers(scores: Scores) -> Folded:
    """A few pairs of replies; those that differ come first."""

    def reply(answer: Answer) -> Line:
        right = [name for name, correct in answer.correct.items() if correct]
        cut = answer.text[:_ANSWER_LENGTH] + " …" * (len(answer.text) > _ANSWER_LENGTH)
        return Mark(f"Right ({', '.join(right)})." if right else "Wrong."), f" {cut}"

    on = {answer.problem: answer for answer in scores.on}
    pairs = [(answer, on[answer.problem]) for answer in scores.off]
    pairs.sort(key=lambda pair: (pair[0].correct == pair[1].correct, pair[0].text == pair[1].text))
    rows = [[f"{a.problem}", reply(a), reply(b)] for a, b in pairs[:_ANSWERS_SHOWN]]
    differing = sum(a.text != b.text for a, b in pairs)
    title = f"{differing:,} of {len(pairs):,} replies differ in their text: read some"
    return Folded(title, [Table(["problem", "off", "on"], rows)])
