"""Turns a table into results, whichever way round it is laid out.

Every column has one role. Every number in a value column is one figure, described by its column's
title and by its row's words and settings. Figures with one description make one run.
"""

import re
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Literal

from fusedlib.errors import InputError
from fusedlib.evidence.readers import labels, layouts, values
from fusedlib.evidence.readers.layouts import Row
from fusedlib.evidence.readers.names import (
    COUNTS,
    SCORES,
    SETTINGS,
    TIME,
    Name,
    has_other_unit,
    is_no_score,
    is_time,
    metric,
    split_title,
    with_statistic,
)
from fusedlib.evidence.readers.quoting import quotable
from fusedlib.evidence.readers.result import Result, Unread
from fusedlib.evidence.readers.scan import Table
from fusedlib.evidence.readers.values import is_missing, is_number, unit_of

Role = Literal[
    "value", "words", "setting", "round", "date", "launch", "remark", "computed", "unknown"
]

_COMPUTED = re.compile(
    r"\b(?:diff(?:erence)?|change|delta|ratio|gain|improvement|vs|std\w*|sd|error)\b|[δ∆%±]|speed.?up"
)
_DIFFERENCE = re.compile(r"(?i)reduction|savings?|saved|increase|decrease|drop|overhead")
"""Beside a metric, as in "TTFT reduction (ms)". Alone, each could name a kernel."""
_PHASE = re.compile(r"(?i)prefill|decode|kernel")
_CLAIM = re.compile(r"([0-9]{1,6}\.[0-9]{1,6}) ?[x\xd7]?")
_NOT_READ = {
    "computed": "is computed from the others",
    "unknown": "is not a known metric",
    "remark": "holds remarks",
    "date": "holds no date and time in the form 2026-03-01 14:30",
}
_FAILURE = re.compile(r"(?i)oom|fail(?:ed|s)?|error|crash(?:ed|es)?|time[d ]*out|hang")
_SUMMARY = re.compile(r"(?:geo)?mean|avg|average|median|min|max|(?:grand |sub)?total|sum")
_TITLES: dict[Role, re.Pattern[str]] = {
    "round": re.compile(
        r"(?:run|round|trial|rep(?:eat)?|iter(?:ation)?|pair|seed|index|row)\W?(?:number|id|#)?|id|#"
    ),
    "date": re.compile(r"date(?:\W?time)?|time(?:stamp)?|started"),
    "launch": re.compile(r"launch"),
    "remark": re.compile(r"notes?|comments?|remarks?|version|status"),
    "setting": re.compile(
        r"[bhkmnst]|bs|[tedp]p|top.?k|(?!acc)(?:\w+[ _])?(?:batch|tokens|size|len|length|dim|heads"
        r"|hidden|experts|gpus|rate|context|questions|problems|samples)"
    ),
}


@dataclass(frozen=True)
class Figure:
    """One cell, with all that the table says about it."""

    line: int
    column: int
    name: Name
    cell: str
    words: tuple[str, ...]
    settings: tuple[tuple[Name, str], ...]
    across: bool
    """Its column names the metric, so a run is a row. Otherwise a run is a column."""

    @property
    def run(self) -> Hashable:
        return self.line if self.across else self.column, self.words, self.settings


def read_table(table: Table, unread: Unread, unnamed: Name | None, unit: str) -> list[Result]:
    """The table's runs. `unnamed` is the metric, and `unit` that of times, where it names none."""
    header, rows = layouts.one_header(table.header, table.rows)
    titles = [title for _, row in rows for title in row] + header
    if not (unnamed and header) and not any(map(_measures, titles)):
        return []
    header, rows = _squared(header, rows)
    header, rows = layouts.one_number_a_cell(header, rows)
    if corner := _corner(header, rows):
        header, unnamed = ["", *header[1:]], corner
    if unnamed:
        header, rows = _apart(header, rows)
    block = table.delimiter == ":" and len(header) == 2
    roles: list[Role] = ["words", "value"] if block else _roles(header, rows)
    rows = list(_unmerged(rows, roles))
    figures = list(_figures(header, rows, roles, unread, unnamed, table.delimiter == ":"))
    for i, role in enumerate(roles):
        numbered = [
            line for line, row in rows if re.search(r"\d", row[i]) and not values.date_in(row[i])
        ]
        if numbered and (why := _NOT_READ.get(role)):
            unread.add(f"the column {quotable(header[i])!r} {why}", *numbered)
    if remarked := [figure.line for figure in figures if values.has_aside(figure.cell)]:
        unread.add("a second number in a cell", *remarked)
    figures = [
        replace(f, name=f.name._replace(unit=f.name.unit or unit)) if is_time(f.name) else f
        for f in figures
    ]
    figures = _in_one_locale(figures, table.delimiter)
    about = {}
    for line, row in rows:
        with at_line(line):
            about[line] = _about(header, row, roles)
    return [part for run in _runs(figures, about) for part in _parts(run, block)]


@contextmanager
def at_line(line: int) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"line {line}: {error}") from None


def _measures(text: str) -> bool:
    name = split_title(text)[0]
    return bool(name and not _is_setting(name))


def _is_setting(name: Name) -> bool:
    return name.key in SETTINGS or name.key == "concurrency"


def _is_computed(title: str) -> bool:
    name, rest = split_title(title)
    if name and _DIFFERENCE.fullmatch(rest):
        return True
    return bool(_COMPUTED.search(rest[:200].lower().replace("_", " "))) and not (
        labels.names_arm(rest) and not re.search(r"(?i)[δ∆]|(?<!\()%|vs|speed|std", rest)
    )


def _squared(header: list[str], rows: list[Row]) -> tuple[list[str], list[Row]]:
    """The table with every row as wide as its header. A short row could shift an arm."""
    width = len(rows[0][1])
    if len(header) == width - 1 and header[0].lower() not in ("", "metric", "metrics"):
        header = ["", *header]  # an empty corner is lost in a paste
    header = header or [""] * width
    width = max((i + 1 for i, cell in enumerate(header) if cell), default=len(header))
    for line, row in rows:
        if len(row) < width or any(map(is_number, row[len(header) :])):
            raise InputError(
                f"line {line}: {len(row)} cells where the table has {len(header)} columns; "
                "mark an empty cell with -, and quote a number that holds the delimiter"
            )
    return header, [(line, (row + [""] * len(header))[: len(header)]) for line, row in rows]


def _corner(header: list[str], rows: list[Row]) -> Name | None:
    """The metric of a table that names it above its rows' labels, and nowhere else."""
    first = [row[0] for _, row in rows]
    if any(map(_measures, (*header[1:], *first))) or not _measures(header[0]):
        return None
    figures = any(is_number(cell) or _FAILURE.fullmatch(cell) for cell in first)
    return None if figures else metric(header[0])


def _roles(header: list[str], rows: list[Row]) -> list[Role]:
    columns = list(zip(*(row for _, row in rows), strict=True))
    roles = [_role(title, cells) for title, cells in zip(header, columns, strict=True)]
    if any(labels.round_in(title) is not None for title in header):  # "Avg" beside "Run 1"
        roles = [
            "computed" if _SUMMARY.fullmatch(title.lower()) else role
            for title, role in zip(header, roles, strict=True)
        ]
    words = [cell for i, cells in enumerate(columns) if roles[i] == "words" for cell in cells]
    if "value" not in roles or any(map(_measures, words)):  # the rows name the metrics
        first = not words and roles[0] == "unknown" and len(roles) > 2 and not _arm(header[0])
        roles = ["value" if role == "unknown" else role for role in roles]
        return [_key_role(header[0], columns[0], False), *roles[1:]] if first else roles
    left = roles.index("value")
    side_by_side = any(_arm(split_title(title)[1]) for title in header)
    for i in (i for i, role in enumerate(roles) if role == "unknown"):
        if _arm(header[i]):
            roles[i] = "value"
        elif (
            i == 0 and not header[0] and any(map(_arm, words)) and len(set(columns[0])) == len(rows)
        ):
            roles[i] = "round"  # a data frame's index, which may have gaps
        elif i < left:
            roles[i] = _key_role(header[i], columns[i], i > 0 and not side_by_side)
    return roles


def _key_role(title: str, cells: Sequence[str], may_be_measured: bool) -> Role:
    """An unknown column left of the figures tells workloads apart, unless it counts or measures."""
    seen = {cell for cell in cells if not is_missing(cell)}
    if not title and seen <= set(map(str, range(len(seen) + 1))):
        return "round"
    if may_be_measured and 2 * len(seen) > len(cells) and not all(map(str.isdigit, seen)):
        return "unknown" if all(map(is_number, seen)) else "words"
    return "setting"


def _arm(title: str) -> bool:
    return labels.names_arm(title)


def _role(title: str, cells: Sequence[str]) -> Role:
    name, rest = split_title(title)
    filled = [cell for cell in cells if not is_missing(cell)]
    unshaped = (cell for cell in filled if labels.arm_of(title) or not _is_shape(cell))
    numeric = any(re.match(r"[-+~≈<>.]?\d", cell) for cell in unshaped)
    numeric = numeric or any(map(is_number, filled)) or any(map(_FAILURE.fullmatch, filled))
    if "[hidden]" in quotable(f"{title}=x"):
        return "remark"
    if name and _is_setting(name) and not rest and numeric:
        return "setting"
    failed = name and name.key != TIME and not _is_setting(name) and not any(map(_measures, filled))
    if name and (numeric or failed or not filled) and not _is_computed(title):
        return "date" if any(map(values.date_in, filled)) else "value"
    for role, pattern in _TITLES.items():
        if pattern.fullmatch(title[:80].lower()) and (
            numeric or role in ("date", "launch", "remark")
        ):
            return role
    signed = all(unit_of(c) == "x" or (unit_of(c) == "%" and c[0] in "+-") for c in filled)
    if _is_computed(title) or (filled and signed):
        return "computed"
    if any(map(metric, filled)) or not numeric:
        return "remark" if title and set(cells) <= {"n/a", "N/A"} else "words"
    return "value" if any(metric(f"({unit_of(cell)})") for cell in filled) and title else "unknown"


def _is_shape(cell: str) -> bool:
    shape = r"\d+[kK]?(?: ?[x\xd7/] ?\d+[kK]?)+|\d+[bB]|\d+\W?bit|\d+ ?[x\xd7] ?[A-Z]+\d.*"
    return bool(re.fullmatch(shape, cell))


def _apart(header: list[str], rows: list[Row]) -> tuple[list[str], list[Row]]:
    """Where numbers carry their own arms, as in "main 183.3", a table with a row for each."""
    cells = [(line, cell.rpartition(" ")[::2]) for line, row in rows for cell in row[1:]]
    if all(labels.arm_of(label) and is_number(value) for _, (label, value) in cells):
        return ["", "value"], [(line, list(pair)) for line, pair in cells]
    return header, rows


def _unmerged(rows: list[Row], roles: list[Role]) -> Iterator[Row]:
    """A spreadsheet leaves a merged cell empty in all but its first row."""
    above: dict[int, str] = {}
    for line, row in rows:
        yield line, [cell or above.get(i, "") for i, cell in enumerate(row)]
        above |= {i: c for i, c in enumerate(row) if c and roles[i] in ("words", "setting")}


def _figures(
    header: list[str],
    rows: list[Row],
    roles: list[Role],
    unread: Unread,
    unnamed: Name | None,
    block: bool,
) -> Iterator[Figure]:
    texts, sized, valued = (
        [i for i, role in enumerate(roles) if role == wanted]
        for wanted in ("words", "setting", "value")
    )
    named_rows = block or any(metric(row[i]) for _, row in rows for i in texts)
    if any(_measures(row[i]) for _, row in rows for i in texts):
        unnamed = None  # the other rows are other quantities
    task = next((i for i in texts if header[i].lower() in ("task", "tasks", "benchmark")), None)
    scored = task is not None and any((metric(row[task]) or Name("")).task for _, row in rows)
    percentiles = any(re.fullmatch(r"[pP]\d\d", row[i]) for _, row in rows for i in texts)
    for line, row in rows:
        keys = [row[i] for i in (*texts, *sized, *(i for i, r in enumerate(roles) if r == "round"))]
        if not percentiles and (summary := next(filter(_is_summary, keys), None)):
            unread.add(f"the row {quotable(summary)!r} is computed from the others", line)
            continue
        settings = tuple((_setting(header[i]), row[i]) for i in sized if row[i])
        words = {i: _under(header[i], row[i]) for i in texts if row[i]}
        of_row, words = _row_metric(words, whole=named_rows)
        for i in valued:
            name, title = split_title(header[i])
            name, across = (
                (name, True) if name and name.key != TIME else (of_row or name, not of_row)
            )
            cell = row[i]
            if name and not name.unit and header[i]:
                name = name._replace(unit=(split_title(header[i])[0] or name).unit)
            if not name and not any(map(has_other_unit, (title, *words.values()))):
                score = scored and task in words and not any(map(is_no_score, words.values()))
                name = unnamed or (Name("accuracy") if score else None)
            other = name and name.key in SCORES and is_no_score(header[i])
            name = None if other else name
            name = _with_unit(name and with_statistic(name, words.values()), cell, named_rows)
            if name is None or (name.key == TIME and not (name.unit or unit_of(cell))):
                if re.search(r"\d", cell):
                    by_row = not other and (named_rows or any(map(has_other_unit, words.values())))
                    what = ", ".join(words.values()) if by_row else header[i]
                    unread.add(f"{quotable(what or row[0])!r} is not a known metric", line)
                continue
            own = dict(words)
            if name.key in SCORES and across and of_row and of_row.task:
                name = name._replace(task=of_row.task)
            elif name.key in SCORES and task in own:
                name = name._replace(task=f"{name.task} {own.pop(task)}".strip())
            elif across and of_row:
                own = {i: row[i] for i in texts if row[i]}
            sizes = ((_setting(header[0] or "column"), title),) if is_number(title) else ()
            title = "" if sizes or title.lower() in ("value", "result") else title
            yield Figure(line, i, name, cell, (*own.values(), title), settings + sizes, across)


def _under(title: str, cell: str) -> str:
    return f"{title} {cell}" if labels.negates(title) and labels.arm_of(cell) else cell


def _is_summary(cell: str) -> bool:
    text = cell[:80].lower()
    return bool(_SUMMARY.fullmatch(text)) or (
        not is_number(cell) and not metric(cell) and len(text.split()) < 4 and _is_computed(cell)
    )


def _setting(title: str) -> Name:
    name = metric(title) or Name(quotable(title.lower()) or "row")
    return Name("max_concurrency") if name.key == "concurrency" else name


def _row_metric(words: dict[int, str], whole: bool) -> tuple[Name | None, dict[int, str]]:
    """The metric that a row's words name, and the words that remain."""
    if name := metric(" ".join(words.values())):
        return name, {}
    for i, text in reversed(words.items()):
        name, rest = split_title(text)
        placed = not rest or _arm(rest) or _PHASE.fullmatch(rest)
        if name and (placed or not whole or name.key in SCORES):
            return name, {j: rest if j == i else other for j, other in words.items()}
    return None, words


def _with_unit(name: Name | None, cell: str, named_rows: bool) -> Name | None:
    """The metric once the cell's unit is heeded: "6.2 us" is a time, and "3 req/s" a rate."""
    by_unit = metric(f"({unit_of(cell)})")
    if name is None:
        return None if named_rows else by_unit
    vague = name.key == "output_throughput" and by_unit and by_unit.key == "request_throughput"
    return by_unit if vague else name


def _in_one_locale(figures: list[Figure], delimiter: str) -> list[Figure]:
    """The figures with decimal points and scores as shares, or a question about a separator."""
    marks = values.decimal_marks(figure.cell for figure in figures)
    if marks == {","}:
        figures = [replace(f, cell=values.swap_marks(f.cell)) for f in figures]
    sizes: dict[Hashable, list[float]] = {}
    scores = []
    for figure in figures:
        if not is_missing(figure.cell):
            with at_line(figure.line):
                value = values.number(figure.cell, figure.name).value
            sizes.setdefault((figure.name, figure.settings), []).append(value)
            scores += [value] if figure.name.key in SCORES else []
    apart = {key for key, got in sizes.items() if max(got) > 200 * min(got) > 0}
    for figure in figures:
        doubt = (figure.name, figure.settings) in apart and not (marks and figure.name.key == TIME)
        fraction = figure.name.key in COUNTS and "." in figure.cell
        if values.is_ambiguous(figure.cell) and (
            doubt or fraction or (delimiter == ";" and not marks)
        ):
            shown = values.swap_marks(figure.cell) if marks == {","} else figure.cell
            raise InputError(
                f"line {figure.line}: the separator in {quotable(shown)!r} is ambiguous; write "
                "thousands with no separator, or a fraction with a fourth digit"
            )
    if scores and min(scores) > 1:  # only percentages can be
        return [
            replace(f, name=f.name._replace(unit="%")) if f.name.key in SCORES else f
            for f in figures
        ]
    return figures


def _about(header: list[str], row: list[str], roles: list[Role]) -> Result:
    """What a row says about its runs, besides their figures."""
    about = Result(0)
    for title, cell, role in zip(header, row, roles, strict=True):
        if role in ("words", "setting") and title:
            about.tags += (f"{title[:200]}={cell[:200]}",)
        elif role == "round" and re.fullmatch("[0-9]{1,9}", cell):
            about.round = int(cell)
        elif role == "remark" and _FAILURE.fullmatch(re.split("[(,:]", cell)[0].strip()):
            raise InputError(f"this run is marked {quotable(cell)!r}; run it again")
        elif role == "launch":
            about.launch = cell
        elif role == "date":
            about.date = values.date_in(cell)
        elif re.search(r"(?i)speed.?up", title) and (claim := _CLAIM.fullmatch(cell)):
            about.claims.append(values.number(claim[1], Name("speed-up")))
    return about


def _runs(figures: list[Figure], about: dict[int, Result]) -> Iterator[tuple[Result, list[Figure]]]:
    """Each run with its figures. A row's counts hold for every arm that the row has."""
    runs: dict[Hashable, list[Figure]] = {}
    shared: dict[int, list[Figure]] = {}
    for figure in figures:
        if figure.across and figure.name.key in COUNTS and not figure.words[-1]:
            shared.setdefault(figure.line, []).append(figure)
        else:
            runs.setdefault(figure.run, []).append(figure)
    for own in runs.values():
        first, row = own[0], about[own[0].line]
        rounds = [n for word in first.words if (n := labels.round_in(word)) is not None]
        run = Result(
            first.line,
            section=tuple(filter(None, map(labels.without_round, first.words))),
            tags=row.tags if first.across else (),
            claims=[claim for line in {f.line for f in own} for claim in about[line].claims],
            date=row.date,
            launch=row.launch,
            round=rounds[0] if rounds else row.round if first.across else None,
        )
        for name, cell in first.settings:
            with at_line(first.line):
                if name.key not in SETTINGS or (name.key.endswith("_len") and not is_number(cell)):
                    run.settings[name.key] = quotable(cell)
                elif not is_missing(cell):
                    run.add(name, values.number(cell, name))
        yield run, own + (shared.get(first.line, []) if first.across else [])


def _parts(run: tuple[Result, list[Figure]], block: bool) -> Iterator[Result]:
    """A run as its timed result, and an evaluation for each task."""
    base, figures = run
    scored = block and any(figure.name.key in SCORES for figure in figures)
    if scored:  # an evaluation's own timings are another workload than a benchmark's
        base.settings["workload"] = "evaluation"
    parts: dict[str | None, Result] = {}
    for figure in sorted(figures, key=lambda figure: not _is_setting(figure.name)):
        name = figure.name
        name = name._replace(key="duration") if scored and name.key == TIME else name
        task = name.task if name.key in SCORES else None
        if task not in parts:
            settings = base.settings | (parts[None].settings if None in parts else {})
            settings |= {"task": task.lower()} if task else {}
            parts[task] = replace(
                base, settings=settings, figures={}, resolution={}, scores={}, offered=set()
            )
        with at_line(figure.line):
            if name.key in parts[task].offered and not (block and name.key in SETTINGS):
                raise InputError(f"{name.key} appears twice; give each run a table of its own")
            parts[task].offered.add(name.key)
            if not is_missing(figure.cell):
                parts[task].add(name, values.number(figure.cell, name))
    yield from (part for part in parts.values() if part.figures or part.scores)
