"""A verdict as a boxed answer, its reasons and its table of metrics."""

from fusedlib.evidence.statistics import Interval
from fusedlib.evidence.verdict import Metric, Verdict, percent
from fusedlib.report.document import Block, Bullets, Folded, Line, Mark, Paragraph, Table, Tone
from fusedlib.report.wording import NONE, number

_TONES: dict[str, Tone] = {
    "gain": "good",
    "better": "good",
    "regression": "bad",
    "harm": "bad",
    "trade-off": "warning",
    "not comparable": "warning",
    "no baseline": "warning",
    "possible regression": "warning",
    "worse within margin": "warning",
}
_LOGIT_METRICS = ("mean_kl", "worst_kl", "top1_agreement")


def verdict_mark(verdict: Verdict | None) -> Line:
    """The verdict's word, for a table cell."""
    return (
        Mark(verdict.verdict, _TONES.get(verdict.verdict, "plain")) if verdict else "not measured"
    )


def verdict_blocks(
    title: str, verdict: Verdict, fold: bool = False, advise: bool = True
) -> list[Block]:
    """With `fold`, the table of metrics opens on demand.

    A verdict that is one of several on a page gives no advice, which is the page's to give.
    """
    remark = verdict.advice if advise else verdict.alarm
    answer = (Mark(f"{title}: {verdict.verdict}."), f" {remark}" if remark else "")
    settle = [f"To settle it: {verdict.settle}"] if verdict.settle else []
    tables = metric_tables(verdict)
    return [
        Paragraph(answer, _TONES.get(verdict.verdict, "plain")),
        Bullets([*verdict.reasons, *settle]),
        *([Folded("Every metric", tables)] if fold and tables else tables),
    ]


def metric_tables(verdict: Verdict) -> list[Block]:
    """Logits get a table of their own, since they are set against a control and not against off."""
    rows = {
        name: [Mark(name) if name == verdict.primary else name, *metric_cells(name, metric)]
        for name, metric in verdict.metrics.items()
    }
    logits = [rows.pop(name) for name in _LOGIT_METRICS if name in rows]
    tail = ["change", "95% interval", "finding"]
    tables = [
        Table(["logits", "control", "on", *tail], logits),
        Table(["metric", "off", "on", *tail], list(rows.values())),
    ]
    return [table for table in tables if table.rows]


def metric_cells(name: str, metric: Metric) -> list[Line]:
    """Off, on, the change, its interval and the finding."""

    def shown(value: float) -> str:
        if metric.difference is not None:
            return f"{100 * value:+.2f}"
        return f"{value:.2f}x" if name in _LOGIT_METRICS else percent(value)

    value: float | None = metric.ratio
    ends: Interval | None = metric.interval
    unit = ""
    if metric.difference is not None:
        value, ends, unit = metric.difference, metric.difference_interval, " points"
    tone = _TONES.get(metric.finding)
    identical = name == "mean_kl" and metric.on == 0
    return [
        number(metric.off),
        number(metric.on),
        "identical" if identical else NONE if value is None else shown(value) + unit,
        f"{shown(ends[0])} to {shown(ends[1])}" if ends and not identical else NONE,
        Mark(metric.finding, tone) if tone else metric.finding,
    ]
