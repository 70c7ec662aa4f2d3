"""Turns a table into results, whichever way round it is laid out."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from fusedlib.errors import InputError
from fusedlib.evidence.accuracy import Score
from fusedlib.evidence.readers import values
from fusedlib.evidence.readers.labels import arm_of, heading, place
from fusedlib.evidence.readers.records import SHARES, score_name
from fusedlib.evidence.readers.result import Result, quotable
from fusedlib.evidence.readers.scan import Table
from fusedlib.evidence.readers.values import Name, is_missing, is_number, metric, number

Rows = dict[int, list[str]]

_DERIVED = re.compile(
    r"^(?!before|after|with|w/).*(?:\bdiff(?:erence)?\b|\bchange|delta|Δ|%|speed.?up|\bratio|\bgain|improve|\bvs\b)",
    re.IGNORECASE,
)
_COUNTER = re.compile(r"(?:run|round|trial|repeat|pair|seed|date|index)(?:.number)?|#|", re.I)
_STATISTIC = re.compile(r"mean|avg|average|median|std\w*|min|max|total|sum", re.IGNORECASE)
_SCORE = Name("accuracy", "")


def read_table(table: Table, notes: list[str], unnamed: Name | None) -> list[Result]:
    """The table's results. With `unnamed`, only a table that names no metric is read, as that."""
    respelt = values.with_decimal_points(cell for row in table.rows.values() for cell in row)
    rows = {line: [respelt.get(cell, cell) for cell in row] for line, row in table.rows.items()}
    header, titles = table.header, {cell.lower() for cell in table.header}
    if "metric" in titles and titles & {"task", "tasks", "groups", "filter"}:
        found = _lm_eval(header, rows)
    elif any(_is_measured(cell) for row in rows.values() for cell in row):
        found = _by_column(*_squared(header, rows), notes)
    elif any(_is_measured(_without_arm(cell)[0]) for cell in header):
        found = _by_row(*_squared(header, rows))
    elif unnamed and header:
        return list(_by_cell(*_squared(header, rows), unnamed))
    elif table.delimiter == ":":
        return []
    else:
        if header:
            notes.append(f"line {table.line}: a table that names no known metric (see --metric)")
        return []
    return [] if unnamed else list(found)


@contextmanager
def _at(line: int) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"line {line}: {error}") from None


def _is_measured(cell: str) -> bool:
    return bool((name := metric(cell)) and name.key not in values.SETTINGS)


def _is_summary(label: str) -> bool:
    """Whether a row was computed from the others, and so is no run."""
    return bool(_STATISTIC.fullmatch(label) or (not is_number(label) and _is_derived(label)))


def _is_derived(title: str) -> bool:
    return bool(_DERIVED.search(title[:200]))


def _squared(header: list[str], rows: Rows) -> tuple[list[str], Rows]:
    """The table with every row as wide as its header. A short row could shift an arm."""
    width = len(next(iter(rows.values())))
    if len(header) == width - 1 and header[0].lower() not in ("", "metric", "metrics"):
        header = ["", *header]  # an empty corner is lost in a paste
    header = header or [""] * width
    width = max((i + 1 for i, cell in enumerate(header) if cell), default=len(header))
    for line, row in rows.items():
        if len(row) < width or any(map(is_number, row[len(header) :])):
            raise InputError(
                f"line {line}: {len(row)} cells where the table has {len(header)} columns; "
                "mark an empty cell with -, and quote a number that holds the delimiter"
            )
    return header, {line: (row + [""] * len(header))[: len(header)] for line, row in rows.items()}


def _results(base: Result, cells: Iterable[tuple[int, Name, str]]) -> Iterator[Result]:
    """One arm's cells as a serving run, an evaluation, or both."""
    settings, figures, scores = dict(base.settings), dict[str, float](), dict[str, Score]()
    for line, name, cell in cells:
        with _at(line):
            if is_missing(cell):
                continue
            if name.key in figures or name.key in scores:
                raise InputError(f"{name.key} appears twice; give each run a table of its own")
            value, error = number(cell, name)
            if name.key in values.SCORES:
                scores[name.key] = Score(value, error)
            else:
                (settings if name.key in values.SETTINGS else figures)[name.key] = value
    if figures:
        yield replace(base, settings=settings, figures=figures)
    if scores:
        yield replace(base, settings=dict(base.settings), scores=scores)


def _by_column(header: list[str], rows: Rows, notes: list[str]) -> Iterator[Result]:
    """A metric in each row, an arm or a run in each column."""
    side = max(range(len(header)), key=lambda i: sum(bool(metric(r[i])) for r in rows.values()))
    named = {line: name for line, row in rows.items() if (name := metric(row[side]))}
    for line, row in rows.items():
        if line not in named and any(map(is_number, row)):
            notes.append(f"line {line}: {quotable(row[side])!r} is not a known metric")
    for column, title in enumerate(header):
        cells = [(line, name, rows[line][column]) for line, name in named.items()]
        measured = any(
            re.match(r"[-~≈.]?\d", cell)
            and (name.key in values.SCORES or not re.search(r"^[^(]*[%x\xd7]", cell))
            for _, name, cell in cells
        )
        if column != side and measured and not _is_derived(title):
            label = "" if title.lower() in ("value", "result") else title
            yield from _results(Result(min(rows), label), cells)


def _by_row(header: list[str], rows: Rows) -> Iterator[Result]:
    """A run in each row. Headers such as "Mean TTFT (before)" put both arms in one row."""
    arms: dict[str, dict[int, Name]] = {}
    for column, title in enumerate(header):
        text, arm = _without_arm(title)
        if name := metric(text):
            arms.setdefault(arm, {})[column] = name
    taken = {column for names in arms.values() for column in names}
    others = [i for i, t in enumerate(header) if i not in taken and not _is_derived(t)]
    keys = [
        i for i in others if i < min(taken) and not (header[i] and _COUNTER.fullmatch(header[i]))
    ]
    for line, row in rows.items():
        if any(_is_summary(row[i]) for i in (0, *keys)):
            continue
        shown = [i for i in others if i in keys or arm_of(row[i])]
        words = [quotable(f"{header[i]}={row[i]}").partition("=")[2] for i in shown]
        texts = [text for word in words if not is_number(word) and (text := heading(word))]
        label, section = place(texts, "", "")
        sizes = [f"{header[i]} {row[i]}" for i in keys if header[i] and is_number(row[i])]
        tags = tuple(f"{header[i]}={row[i]}" for i in others)
        for arm, names in arms.items():
            about = ", ".join(filter(None, [section, label if arm else "", *sizes]))
            cells = [(line, name, row[i]) for i, name in (arms.get("", {}) | names).items()]
            if arm or len(arms) == 1:
                yield from _results(Result(line, arm or label, about, tags), cells)


def _without_arm(title: str) -> tuple[str, str]:
    """A header's metric and its arm: "TTFT (before)" gives "TTFT" and "before"."""
    words = re.findall(r"[^\s()_]+", title[:200])
    for size in () if metric(title) else range(1, len(words)):
        for text, arm in ((words[:-size], words[-size:]), (words[size:], words[:size])):
            name, label = " ".join(text), " ".join(arm)
            if metric(name) and arm_of(label) and not _is_derived(label):
                return name, label
    return title, ""


def _by_cell(header: list[str], rows: Rows, name: Name) -> Iterator[Result]:
    """A run in each cell, labelled by its own first word or else by its column."""
    for line, row in rows.items():
        for title, cell in () if _is_summary(row[0]) else zip(header, row, strict=True):
            label, value = (title, cell) if is_number(cell) else cell.partition(" ")[::2]
            if is_number(value) and not (_COUNTER.fullmatch(title) or _is_derived(title)):
                yield from _results(Result(line, label), [(line, name, value)])


def _lm_eval(header: list[str], rows: Rows) -> Iterator[Result]:
    """lm_eval's printed table, also with a value and an error column for each arm."""
    found: dict[tuple[str, str], Result] = {}
    task = ""
    for line, row in rows.items():
        titles, cells = header, row
        if len(row) != len(header):  # a paste lost the empty cells, which are on the left
            titles, cells = ([c for c in r if c.strip("↑↓±_")] for r in (header, row))
        pairs = list(zip(reversed(titles), reversed(cells), strict=False))[::-1]
        cell = {title.lower(): text for title, text in pairs}
        task = (cell.get("tasks") or cell.get("task") or cell.get("groups") or task).strip("- ")
        if cell.get("metric") not in SHARES:
            continue
        errors = {_arm(title): text for title, text in pairs if "stderr" in title.lower()}
        for title, text in pairs:
            is_value = "value" in title.lower() or arm_of(title)
            if not is_value or "stderr" in title.lower() or _is_derived(title):
                continue
            arm, name = _arm(title), score_name(cell["metric"], cell.get("filter", "none"))
            result = found.setdefault((task, arm), Result(line, arm, settings={"task": task}))
            if cell.get("n-shot", "").isascii() and cell.get("n-shot", "").isdigit():
                result.settings["n-shot"] = float(cell["n-shot"])
            with _at(line):
                if name in result.scores:
                    raise InputError(f"{name} appears twice; give each run a table of its own")
                value, error = number(text, _SCORE)
                if not is_missing(errors.get(arm, "")):
                    error = number(errors[arm].lstrip("± "), _SCORE)[0]
                result.scores[name] = Score(value, error)
    yield from found.values()


def _arm(title: str) -> str:
    return re.sub("value|stderr", "", title, flags=re.IGNORECASE).strip(" ()_")
