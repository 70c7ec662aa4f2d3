"""The summary on one screen."""

from fusedlib.evidence import timings
from fusedlib.evidence.model_records import DECODE_LAYER
from fusedlib.evidence.summary import Summary
from fusedlib.report import checks, speed
from fusedlib.report.document import Block, Caption, Line, Mark, Paragraph, Table
from fusedlib.report.headline import http_sentence, served_headline
from fusedlib.report.render import Document
from fusedlib.report.summary import kernel_answer, ordered
from fusedlib.report.wording import factor

_MORE = "For more, add --fusion NAME, --model NAME or --full; --json is for scripts."


def brief_document(summary: Summary) -> Document:
    """The served results, and then the kernels: in a sentence, or in a table if there is room."""
    blocks = served_headline(summary.served_of(), ends=5)
    timed = next((device for device in summary.by_device if device.kernels), None)
    if summary.served_of():
        over_http = http_sentence(summary.http_points())
        blocks.append(Paragraph((over_http, Mark(summary.advice(DECODE_LAYER)))))
    if timed:
        blocks.append(Paragraph(kernel_answer(timed)) if summary.served_of() else _kernels(timed))
    if failed := checks.failures(summary.checks):
        blocks.append(failed[0])
    return Document([*blocks, Caption(_MORE)])


def _kernels(device: Summary) -> Block:
    rows: list[list[Line]] = []
    for kernels in ordered(device.kernels):
        alone = timings.in_mode(kernels.points, "alone")
        if mean := timings.geomean(timings.decode_speedups(alone)):
            stale = (" ", Mark("stale", "bad")) if kernels.run.stale else ()
            rows.append([(kernels.fusion, *stale), factor(mean)])
    speedup = f"one call's speed-up over the fastest peer, {speed.DECODE}"
    return Table([f"kernel, on {device.device}", speedup], rows)
