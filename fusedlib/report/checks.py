"""Tables and sentences about correctness checks."""

from collections import defaultdict
from collections.abc import Sequence

from fusedlib.evidence.kernel_records import Check
from fusedlib.evidence.run import Run
from fusedlib.report.document import (
    Block,
    Bullets,
    Caption,
    Folded,
    Line,
    Mark,
    Paragraph,
    Table,
    spans,
)
from fusedlib.report.wording import NONE, count, origin


def outcome(checks: Sequence[Check]) -> Line:
    passed, failed, skipped = (
        sum(check.status == status for check in checks)
        for status in ("passed", "failed", "skipped")
    )
    aside = f" ({skipped:,} skipped)" * bool(skipped)
    if failed:
        return Mark(f"{failed:,} of {count(passed + failed, 'check')} failed{aside}", "bad")
    if not passed:
        return Mark("no check could run", "warning")
    return f"{count(passed, 'check')} passed and none failed{aside}"


def sentence(run: Run, live: Run | None) -> Line:
    ran = (check.backend.partition(" ")[0] for check in run.checks if check.status != "skipped")
    backends = ", ".join(dict.fromkeys(ran))
    which = f" for {backends}" * bool(backends)
    return (*spans(outcome(run.checks)), f"{which}, ", *spans(origin(run, live)), ".")


def by_input(checks: Sequence[Check]) -> list[Block]:
    """A row for each kind of input and a column for each back end, over all cases and sizes."""
    groups: dict[tuple[str, str], list[Check]] = defaultdict(list)
    for check in checks:
        groups[check.input, check.backend].append(check)
    kinds, backends = (list(dict.fromkeys(names)) for names in zip(*groups, strict=True))
    rows = [[kind, *(_tally(groups[kind, backend]) for backend in backends)] for kind in kinds]
    note = "Checks passed, and in brackets the worst error as a share of what is allowed."
    skips = dict.fromkeys(f"{c.backend}: {c.detail}" for c in checks if c.status == "skipped")
    why = [Folded("Why some checks were skipped", [Bullets(list(skips))])] if skips else []
    return [Table(["input", *backends], rows), Caption(note), *why]


def failures(runs: Sequence[Run]) -> list[Block]:
    rows = [
        [run.fusion, check.backend, check.case, check.input, f"{check.tokens:,}", check.detail]
        for run in runs
        for check in run.checks
        if check.status == "failed"
    ]
    warning = Paragraph(Mark(f"{count(len(rows), 'check')} failed."), "bad")
    columns = ["fusion", "back end", "case", "input", "tokens", "what differs"]
    return [warning, Table(columns, rows)] if rows else []


def _tally(checks: Sequence[Check]) -> Line:
    ran = [check for check in checks if check.status != "skipped"]
    passed = sum(check.status == "passed" for check in ran)
    errors = [check.error for check in ran if check.error is not None]
    words = f"{passed} of {len(ran)}" + (f" ({max(errors):.0%})" if errors else "")
    return NONE if not ran else words if passed == len(ran) else Mark(words, "bad")
