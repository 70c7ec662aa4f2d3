"""The verdict of one comparison of two servers."""

from fusedlib.evidence.run import Run
from fusedlib.evidence.summary import Summary
from fusedlib.report.document import Block, Caption, Line, Mark, Paragraph, Table
from fusedlib.report.render import Document
from fusedlib.report.verdicts import metric_cells, verdict_blocks
from fusedlib.report.wording import count, proof, provenance, served_at

_SHOWN = ("output_throughput", "mean_tpot_ms", "mean_ttft_ms")


def servers_document(run: Run) -> Document:
    advice = Paragraph(Mark(Summary([run]).advice(run.fusion)))
    return Document([advice, *servers_blocks(run, live=run)])


def servers_blocks(run: Run, live: Run | None) -> list[Block]:
    """The main figures of every workload, and each verdict with its reasons."""
    rows: list[list[Line]] = []
    details: list[Block] = []
    for study in Summary([run]).models:
        for record, verdict in zip(study.records("serving"), study.serving_verdicts, strict=True):
            shown = [name for name in _SHOWN if name in verdict.metrics]
            rows += [[served_at(record), n, *metric_cells(n, verdict.metrics[n])] for n in shown]
            details += verdict_blocks(served_at(record).capitalize(), verdict, advise=False)[:2]
        details += verdict_blocks("Accuracy", study.accuracy) if study.accuracy else []
    columns = ["timed", "metric", "off", "on", "change", "95% interval", "finding"]
    table: list[Block] = []
    if rows:
        first = run.serving[0]
        rounds = count(len(first.runs.get("on", [])), "round")
        title = f"{first.subject.model} in {first.settings.get('engine')}, over {rounds}"
        table = [Paragraph(Mark(title)), Table(columns, rows, grouped=1)]
    subjects = [run.serving[0].subject] if run.serving else [s.subject for s in run.scores]
    about = [Caption(f"{subject.model}: {proof(subject)}.") for subject in subjects]
    return [*table, *details, *about, *provenance([run], live)]
