"""One run as it is shown to whoever made it, with what is known of each failure."""

from dataclasses import replace

from fusedlib.evidence.kernel_records import Check
from fusedlib.evidence.run import Run
from fusedlib.evidence.summary import Summary
from fusedlib.report import checks, models
from fusedlib.report.document import Block, Bullets, Caption, Code, Heading, Mark, Paragraph
from fusedlib.report.summary import correctness, summary_document

_OTHERS = "Not shown: the same inputs in other cases, and failures that follow from these."
_INTERPRETED = (
    "This ran in Triton's interpreter, corrected to round as a GPU does. Only a GPU can show "
    "races, misaligned accesses and code that fails to compile."
)


def run_blocks(run: Run, live: bool) -> list[Block]:
    summary = Summary([], run) if live else Summary([run])
    blocks = _checks(run, summary.live) if run.checks else []
    if run.skipped or replace(run, checks=[]).measured:
        shown = [Heading("Correctness"), *correctness(summary)]
        blocks += [b for b in summary_document(summary, True).blocks[1:] if b not in shown]
        details = models.details(summary.models, summary.live)
        blocks += [Heading("Each model in detail"), *details] if details else []
    return blocks


def _checks(run: Run, live: Run | None) -> list[Block]:
    failed = [check for check in run.checks if check.status == "failed"]
    blocks: list[Block] = [Paragraph(checks.sentence(run, live), "bad" if failed else "good")]
    if explained := [check for check in failed if "\n" in check.detail]:
        blocks += [block for check in explained for block in _explained(check)]
        blocks += [Caption(_OTHERS)] * (len(failed) > len(explained))
    else:
        blocks += checks.failures([run])[1:]
    blocks += [*checks.by_input(run.checks), *checks.by_case(run.checks)]
    mended = run.environment.interpreted and checks.of_yours(run.checks)
    return blocks + [Caption(_INTERPRETED)] * mended


def _explained(check: Check) -> list[Block]:
    """A diagnosed detail has what differs, then lines of "label: text", the last of them code."""
    *lines, (_, code) = (line.split(": ", 1) for line in check.detail.splitlines()[1:])
    return [
        Paragraph(Mark(f"Failed on the input {check.input!r}", "bad")),
        Bullets([(Mark(f"{label}: "), text) for label, text in lines]),
        Code(f"inputs = {code}", "python"),
    ]
