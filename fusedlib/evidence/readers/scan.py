"""Cuts a text into JSON values and tables, each with the lines above it.

A printed block is a table too: its delimiter is the colon, and it has no header.
"""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from fusedlib.evidence.readers import labels
from fusedlib.evidence.readers.layouts import is_pair
from fusedlib.evidence.readers.lines import BANNER, lines
from fusedlib.evidence.readers.names import SETTINGS, metric, split_title
from fusedlib.evidence.readers.values import is_missing, is_number, unit_of

Lines = list[tuple[int, str]]

_DELIMITERS = ("|", "\t", ";", "  ", ",")
_PROGRESS = re.compile(r"\d%\|[^|]{0,300}\| *\d+/\d")
_PHASE = re.compile(r"(?:Prefill|Decode|Total)[ \d]*\. ")
"""SGLang's bench_one_batch, whose lines do not say which batch they time, or if it is a warm-up."""
_RULE = re.compile(r"[\s|:+=,;\"\u2500-\u257f-]*")
_MARKDOWN_RULE = re.compile(r"(?=.*\|)(?=.*-)[\s|:-]*")


@dataclass
class Json:
    line: int
    above: Lines
    value: object


@dataclass
class Table:
    line: int
    above: Lines
    delimiter: str = ""
    header: list[str] = field(default_factory=list)
    rows: list[tuple[int, list[str]]] = field(default_factory=list)
    text: Lines = field(default_factory=list)
    """The header and the rows as they were typed."""
    between: Lines = field(default_factory=list)
    """Other lines among the rows, such as "Inter-token Latency"."""
    cells: dict[str, str] = field(default_factory=dict)
    """The first value of each metric that a row names."""

    @property
    def metrics(self) -> set[str]:
        return self.cells.keys() - SETTINGS.keys()


def scan(text: str) -> Iterator[Json | Table]:
    """Everything in the text, in order. A last table with no rows holds the closing lines."""
    table: Table | None = None
    above: Lines = []  # since the last row; "" is a blank line
    ruled = False  # the last line was the rule under a Markdown header
    banner = -1  # the line of the last banner
    for number, line in lines(text):
        if not isinstance(line, str):
            yield from [table] if table else []
            yield Json(number, above, line)
            table, above = None, []
        elif BANNER.match(line.strip()) or line.strip().startswith("=" * 30):
            banner = number
            if table and table.metrics:  # settings printed before the banner stay with the block
                yield table
                table = None
        elif _RULE.fullmatch(line):
            ruled = bool(_MARKDOWN_RULE.fullmatch(line))
            if ruled and table and not above and _was_header(table):
                table.rows.pop()
                if table.rows:
                    above = [table.text.pop()]
                else:
                    above, table = table.above + table.text, None
            ruled = ruled and bool(above) and "|" in above[-1][1]
            above += [] if "-" in line else [(number, "")]
            continue
        elif found := _rows(line, None if above else table, ruled, banner == number - 1):
            label, delimiter, rows = found
            above += [(number, label)] if label else []
            before = above[-8:]
            header, wordy = _take_header(above, delimiter, len(rows[0]))
            if table and not header and not _ends(table, delimiter, rows[0], above):
                table.between += above
            else:
                yield from [table] if table else []
                if table and not header and delimiter == table.delimiter:
                    header = table.header
                table = Table(number, above, delimiter, header)
            table.rows += [*wordy, *((number, row) for row in rows)]
            table.text += [*sorted(set(before) - set(above[-8:])), (number, line)]
            table.cells |= {n.key: row[1] for row in rows if (n := metric(row[0]))}
            above = []
        else:
            above.append((number, line))
        ruled = False
    yield from [table] if table else []
    yield Table(0, above)


def _was_header(table: Table) -> bool:
    """Whether the row above a Markdown rule was the header of a table, and no row."""
    first = len(table.rows) == 1 and not table.header
    return table.delimiter == "|" and (first or not any(map(is_number, table.rows[-1][1])))


def _rows(
    line: str, adjoining: Table | None, ruled: bool, under_banner: bool
) -> tuple[str, str, list[list[str]]] | None:
    """A line that holds data, as a leading label, its delimiter and its rows."""
    open_delimiter = adjoining.delimiter if adjoining else ""
    if _PROGRESS.search(line) or _PHASE.match(line):
        return None
    if len(line) < 400 and (found := _printed(line.strip(), under_banner or open_delimiter == ":")):
        return found[0], ":", found[1]
    header = adjoining.header if adjoining else []
    for delimiter in sorted(_DELIMITERS, key=lambda d: d != open_delimiter or not header):
        cells = _split(line, delimiter)
        if delimiter == open_delimiter and _one_figure(cells, header):
            return "", delimiter, [cells]
        if sum(map(bool, cells)) < 2 or (delimiter == "  " and cells[0].endswith((",", ":"))):
            continue
        named = metric(cells[0]) and all(is_missing(cell) or is_pair(cell) for cell in cells[1:])
        if named or any(map(is_number, cells)):
            return "", delimiter, [cells]
        alike = delimiter == open_delimiter and len(cells) == len(header) and cells[0] != header[0]
        if ruled or alike:
            return "", delimiter, [cells]
        if delimiter in "|\t":
            break
    return None


def _one_figure(cells: list[str], header: list[str]) -> bool:
    """Whether a row is empty but for one number. In a column of labels, that is a heading."""
    filled = [cell for cell in cells if cell]
    if len(cells) != len(header) or len(filled) != 1 or not is_number(filled[0]):
        return False
    return not cells[0] or bool(split_title(header[0])[0]) or labels.names_arm(header[0])


def _printed(line: str, in_block: bool) -> tuple[str, list[list[str]]] | None:
    """The rows of "Mean TTFT: 5", or of "Before: Throughput: 2 requests/s, 9 total tokens/s"."""
    label, colon, value = (part.strip() for part in line.partition(":"))
    if not colon or re.search(r"[|;]", line) or not value:
        return None
    if metric(label) and (is_number(value) or not re.search(r"\t|  |,|:", value)):
        return "", [[label, value]]
    for lead, rest in (("", line), (label, value), (label, f"time: {value}")):
        parts = re.split(r",\s+", re.sub(r"(?i)^throughput: *(?=\S+ .*/s)", "", rest))
        rows = [_pair(part) for part in parts]
        known = all(metric(a) and is_number(b) and (a != "time" or unit_of(b)) for a, b in rows)
        if known and (not lead or labels.names_arm(lead) or rest == value):
            return lead, rows
    aligned = ":   " in line and not labels.names_arm(label)
    return ("", [[label, value]]) if in_block and (is_number(value) or aligned) else None


def _pair(text: str) -> list[str]:
    """A label and a value, from "TTFT: 5", "TTFT 5" or "5 tokens/s"."""
    if len(parts := re.split(r":|=| (?=\d)", text, maxsplit=1)) == 2:
        return [part.strip() for part in parts]
    value, _, label = text.partition(" ")
    return [label.strip() if "/" in label else "", value]


def _split(line: str, delimiter: str) -> list[str]:
    if delimiter == "|":
        cells = re.split(r"(?<!\\)\|", line.strip().removeprefix("|").removesuffix("|"))
    elif delimiter == "  ":
        cells = re.split(" {2,}", line.strip())
    else:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    return [cell.strip() for cell in cells]


def _take_header(
    above: Lines, delimiter: str, width: int
) -> tuple[list[str], list[tuple[int, list[str]]]]:
    """Remove a table's header from the lines above its first number, with any rows between."""
    rows: list[tuple[int, list[str]]] = []
    typed, gaps = {}, 0
    for index in reversed(range(len(above) if delimiter != ":" else 0)):
        number, line = above[index]
        cells = _split(line, delimiter)
        if sum(map(bool, cells[1:])) + (width == 2 or bool(cells[:1] and cells[0])) >= 2 and (
            not rows or len(cells) == width
        ):
            rows.insert(0, (number, cells))
            typed[number] = above.pop(index)
        elif rows or (gaps := gaps + bool(line)) > 1:  # a section's title may follow the header
            break
    if not rows:
        return [], []
    at = max(range(len(rows)), key=lambda i: _likeness_to_header(rows[i][1]))
    header = rows[at][1]
    if at and len(set(filter(None, header))) < sum(map(bool, header)):
        return _under_groups(rows[at - 1][1], header), rows[at + 1 :]
    above += [typed[number] for number, _ in rows[:at]]
    return header, rows[at + 1 :]


def _likeness_to_header(cells: list[str]) -> tuple[bool, int]:
    return any(split_title(cell)[0] for cell in cells[1:]), sum(map(bool, cells[1:]))


def _under_groups(groups: list[str], header: list[str]) -> list[str]:
    """Titles that repeat, each with the name of the group of columns that it stands under."""
    titles, group = [], ""
    for over, title in zip(groups, header, strict=False):
        group = over or group
        titles.append(f"{group} {title}" if header.count(title) > 1 else title)
    return titles


def _ends(table: Table, delimiter: str, row: list[str], above: Lines) -> bool:
    """Whether a row starts a new table. A title among a run's metrics does not end the run."""
    headings = [text for _, line in above if (text := labels.heading(line))]
    name = metric(row[0])
    earlier = table.cells.get(name.key) if name else None
    restated = name and name.key in SETTINGS and (earlier == row[1] or not table.metrics)
    repeats = earlier is not None and not restated
    named = any(labels.names_arm(text) or labels.settings_in([text]) for text in headings)
    if delimiter != table.delimiter or named or (repeats and not table.header):
        return True
    new_metric = name is not None and not repeats
    return bool(headings) and not new_metric and delimiter != ":"
