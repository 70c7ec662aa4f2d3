"""Tables and sentences about correctness checks."""

from collections import defaultdict
from collections.abc import Sequence

from fusedlib.evidence.kernel_records import Check
from fusedlib.evidence.run import Run
from fusedlib.report.document import Block, Line, Mark, Paragraph, Table, spans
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
    backends = ", ".join(dict.fromkeys(check.backend for check in run.checks))
    return (*spans(outcome(run.checks)), f" for {backends}, ", *spans(origin(run, live)), ".")


def by_input(checks: Sequence[Check]) -> Table:
    """A row for each kind of input and back end, over all cases and token counts."""
    groups: dict[tuple[str, str], list[Check]] = defaultdict(list)
    for check in checks:
        groups[check.input, check.backend].append(check)
    rows: list[list[Line]] = []
    for (kind, backend), members in groups.items():
        errors = [check.error for check in members if check.error is not None]
        ran = [check for check in members if check.status != "skipped"]
        remarks = dict.fromkeys(check.detail for check in members if check.status == "skipped")
        passed = f"{sum(check.status == 'passed' for check in ran)} of {len(ran)}"
        failed = any(check.status == "failed" for check in ran)
        worst = f"{max(errors):.0%}" if errors else NONE
        rows.append(
            [kind, backend, Mark(passed, "bad") if failed else passed, worst, "; ".join(remarks)]
        )
    columns = ["input", "back end", "passed", "worst error, as a share of the limit", "why skipped"]
    shown = len(columns) if any(row[-1] for row in rows) else -1
    return Table(columns[:shown], [row[:shown] for row in rows])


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
