"""An audit as a document: for a notebook, a terminal or a pull request."""

import functools
from collections import Counter
from collections.abc import Iterable
from typing import Any

from fusedlib.evidence import audit as evidence
from fusedlib.evidence.audit import Audit, Comparison
from fusedlib.evidence.published import PullRequest, published
from fusedlib.evidence.verdict import Verdict, recommendation
from fusedlib.report.document import (
    Block,
    Bullets,
    Caption,
    Folded,
    Heading,
    Line,
    Link,
    Mark,
    Paragraph,
    Table,
)
from fusedlib.report.render import Document
from fusedlib.report.verdicts import metric_cells, verdict_blocks, verdict_mark
from fusedlib.report.wording import NONE


class AuditDocument(Document):
    """An audit that shows as tables, and keeps its verdicts at hand."""

    def __init__(self, found: Audit, lead: Iterable[Block] = (), fold: bool = False) -> None:
        self.speed, self.accuracy = found.speed, found.accuracy
        self.comparisons, self.notes, self.to_json = found.comparisons, found.notes, found.to_json
        blocks = [*lead, Paragraph(Mark(recommendation(found.speed, found.accuracy)))]
        many = len(found.comparisons) > 2
        blocks += [_overview(found.comparisons), *([Bullets(found.notes)] if found.notes else [])]
        for comparison in found.comparisons:
            title = ": ".join(filter(None, [comparison.part.capitalize(), comparison.title]))
            arms = Caption(f"Off: {_runs(comparison.off)}. On: {_runs(comparison.on)}.")
            details = verdict_blocks(comparison.part.capitalize(), comparison.verdict, fold, False)
            if many and fold:
                blocks.append(Folded(title, [arms, *details]))
            else:
                blocks += [Heading(title), arms, *details]
        super().__init__(blocks)


@functools.wraps(evidence.audit, assigned=("__doc__",))
def audit(*sources: Any, **options: Any) -> AuditDocument:
    return AuditDocument(evidence.audit(*sources, **options))


def pull_request(fusion: str) -> Document:
    """The whole audit of the fusion's published pull request."""
    found = published(fusion)
    return AuditDocument(found.audit, _claim(found), fold=True) if found else _unpublished()


def show_published(fusion: str) -> Document:
    """The published pull request in brief, with a link to its audit."""
    found = published(fusion)
    if not found:
        return _unpublished()
    link = Paragraph(Link("The full audit of this pull request", f"audit.ipynb#{fusion}"))
    return Document([*_claim(found), _overview(found.audit.comparisons), link])


def pull_requests(fusions: Iterable[str]) -> Document:
    """One row for each pull request: its claim, and the gravest verdicts on its tables."""
    rows = [
        [
            Link(fusion, f"audit.ipynb#{fusion}"),
            Link(found.source, found.url),
            found.claim,
            verdict_mark(found.audit.speed),
            lead.why if (lead := found.audit.leading("speed")) else NONE,
            verdict_mark(found.audit.accuracy),
        ]
        for fusion in fusions
        if (found := published(fusion))
    ]
    columns = ["fusion", "pull request", "claim", "speed", "why", "accuracy"]
    return Document([Table(columns, rows, stacked=True)])


def _unpublished() -> Document:
    return Document([Paragraph("No published result is on file for this fusion.")])


def _claim(found: PullRequest) -> list[Block]:
    credit = ("Figures by the authors of ", Link(found.source, found.url), ", on their hardware. ")
    return [
        Paragraph((f"{found.change} ", Mark("The claim:"), f" {found.claim}")),
        Caption((*credit, found.workload)),
    ]


def _overview(comparisons: list[Comparison]) -> Table:
    rows = [
        [c.title or NONE, *_lead(c.verdict), verdict_mark(c.verdict), c.why] for c in comparisons
    ]
    return Table(["results", "metric", "off", "on", "change", "verdict", "why"], rows)


def _lead(verdict: Verdict) -> list[Line]:
    """The metric that decides, in both arms, and its change."""
    name = verdict.primary or next(iter(verdict.metrics), None)
    return [name, *metric_cells(name, verdict.metrics[name])[:3]] if name else [NONE] * 4


def _runs(labels: list[str]) -> str:
    counts = Counter(labels)
    shown = [label if n == 1 else f"{label} ({n} runs)" for label, n in list(counts.items())[:6]]
    return ", ".join(shown) + (f", of {len(labels)} runs" if len(counts) > 6 else "") or "none"
