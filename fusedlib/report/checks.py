"""Tables and sentences about correctness checks."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from fusedlib.evidence.kernel_records import YOURS, Check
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


def of_yours(checks: Sequence[Check]) -> bool:
    return any(check.backend.startswith(YOURS) for check in checks)


def outcome(checks: Sequence[Check]) -> Line:
    passed, failed, skipped = (
        sum(check.status == status for check in checks)
        for status in ("passed", "failed", "skipped")
    )
    ours = sum(c.status != "skipped" and c.backend.startswith("triton") for c in checks)
    asides = [f"{ours:,} on fusedlib's Triton kernels"] * (0 < ours < passed + failed)
    asides += [f"{skipped:,} skipped"] * bool(skipped)
    aside = f" ({'; '.join(asides)})" * bool(asides)
    if failed:
        return Mark(f"{failed:,} of {count(passed + failed, 'check')} failed{aside}", "bad")
    if not passed:
        return Mark("no check could run", "warning")
    return f"{count(passed, 'check')} passed and none failed{aside}"


def sentence(run: Run, live: Run | None) -> Line:
    ran = (check.backend.partition(" ")[0] for check in run.checks if check.status != "skipped")
    backends = ", ".join(dict.fromkeys(ran))
    which = f" for {backends}" * bool(backends)
    plain = (c for c in run.checks if c.input == "plain" and c.status != "skipped")
    if sizes := _tokens(plain):
        which += f", at {sizes} tokens"
    return (*spans(outcome(run.checks)), f"{which}, ", *spans(origin(run, live)), ".")


def by_input(checks: Sequence[Check]) -> list[Block]:
    """A row for each kind of input and a column for each back end, over all cases and sizes."""
    groups: dict[tuple[str, str], list[Check]] = defaultdict(list)
    for check in checks:
        groups[check.input, check.backend].append(check)
    ran = [key for key, group in groups.items() if any(c.status != "skipped" for c in group)]
    kinds, backends = (list(dict.fromkeys(key[at] for key in ran)) for at in (0, 1))
    rows = [[kind, *(_tally(groups[kind, backend]) for backend in backends)] for kind in kinds]
    note = "Checks passed, and in brackets the worst error as a share of what is allowed."
    skips = dict.fromkeys(f"{c.backend}: {c.detail}" for c in checks if c.status == "skipped")
    why = [Folded("Why some checks were skipped", [Bullets(list(skips))])] if skips else []
    return [Table(["input", *backends], rows), Caption(note), *why] if rows else list(why)


def by_case(checks: Sequence[Check]) -> list[Block]:
    """Each case that ran, with its arguments and token counts, and then the tolerances."""
    groups: dict[str, list[Check]] = defaultdict(list)
    for check in checks:
        if check.shape:
            groups[check.case].append(check)
    lines: list[Line] = [
        (Mark(case), f", at {_tokens(group)} tokens: {group[0].shape}")
        for case, group in groups.items()
    ]
    rules = dict.fromkeys(rule for c in checks for rule in c.tolerance.split("; ") if rule)
    shapes = Paragraph("Shapes, with the arguments at the first token count:"), Bullets(lines)
    against = Paragraph("Tolerances, against the reference in float64:"), Bullets(list(rules))
    return [*shapes, *against] if lines else []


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


def _tokens(checks: Iterable[Check]) -> str:
    counts = [f"{tokens:,}" for tokens in sorted({check.tokens for check in checks})]
    return " and ".join(filter(None, [", ".join(counts[:-1]), *counts[-1:]]))


def _tally(checks: Sequence[Check]) -> Line:
    ran = [check for check in checks if check.status != "skipped"]
    passed = sum(check.status == "passed" for check in ran)
    errors = [check.error for check in ran if check.error is not None]
    words = f"{passed} of {len(ran)}" + (f" ({max(errors):.0%})" if errors else "")
    return NONE if not ran else words if passed == len(ran) else Mark(words, "bad")
