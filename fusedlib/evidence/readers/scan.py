"""Cuts a text into JSON values and tables, each with the headings above it.

A printed block is a table too: its delimiter is the colon, and it has no header.
"""

import csv
import json
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, field

from fusedlib.errors import InputError
from fusedlib.evidence.readers.labels import arm_of, heading, model_in
from fusedlib.evidence.readers.values import SETTINGS, is_missing, is_number, metric

MAX_LINES = 200_000
_WIDEST = 20_000  # a longer line is a log's, not a table's

_JSON = re.compile(r'[ \t]*((?:\[\s*)?\{\s*")')
_PREFIX = re.compile(
    r"(?: *(?:#+|>|//|[-*•] |\[[\w :.,/+-]{1,60}\] |\(\w+ pid=\d+\)|\d{4}-\d\d-\d\dT[\d:.]+Z))*"
)
_NOISE = re.compile(r"\x1b\[[\d;]*[A-Za-z]|\*\*|`|[\u200b\ufeff]")
_PLAIN = str.maketrans("\u2212│┃", "-||")
_RULE = re.compile(r"[\s|:+=,;\"\u2500-\u257f-]*")


@dataclass
class Json:
    line: int
    headings: list[str]
    value: object


@dataclass
class Table:
    line: int
    headings: list[str]
    delimiter: str
    header: list[str]
    rows: dict[int, list[str]] = field(default_factory=dict)
    """By line number."""
    figures: set[str] = field(default_factory=set)


def scan(text: str) -> Iterator[Json | Table]:
    """Everything in the text that may hold results, in order."""
    table: Table | None = None
    above: list[str] = []  # the lines since the last row; "" is a blank one
    ruled = False  # the last line was the rule under a Markdown header
    for number, line in _lines(text):
        if not isinstance(line, str):
            yield from [table] if table else []
            yield Json(number, _headings(above), line)
            table, above = None, []
        elif "serving benchmark result" in line.lower() or line.strip().startswith("=" * 30):
            if table and table.figures:  # settings printed before the banner stay with the block
                yield table
                table, above = None, [] if _RULE.fullmatch(line) else above
        elif _RULE.fullmatch(line):
            ruled = "-" in line and "|" in "".join(above[-1:])
            above += [] if "-" in line or above[-1:] == [""] else [""]
            continue
        elif row := _row(line, None if above else table, ruled):
            delimiter, cells = row
            name = metric(cells[0])
            figure = {name.key} - SETTINGS.keys() if name else set()
            header, skipped = _take_header(above, delimiter, len(cells))
            headings = _headings(above)
            if not table or header or _ends(table, delimiter, figure, headings):
                yield from [table] if table else []
                if table and not header and delimiter == table.delimiter:
                    header = table.header
                table = Table(number, headings, delimiter, header)
            table.rows |= {number - len(skipped) + i: row for i, row in enumerate(skipped)}
            table.rows[number] = cells
            table.figures |= figure
            above = []
        else:
            above.append(line)
        ruled = False
    yield from [table] if table else []


def _lines(text: str) -> Iterator[tuple[int, object]]:
    """Each line without its comment marks and colours, or the JSON value that starts there."""
    decoder, start, number = json.JSONDecoder(), 0, 1
    for _ in range(MAX_LINES + 1):
        if start >= len(text):
            return
        if opening := _JSON.match(text, start):
            try:
                value, end = decoder.raw_decode(text, opening.start(1))
            except json.JSONDecodeError as error:
                raise InputError(f"line {error.lineno}: damaged JSON: {error.msg}") from None
            except (ValueError, RecursionError):
                raise InputError(f"line {number}: JSON too deep, or a number too long") from None
            yield number, value
            end += text[end : end + 1] in ("\n", ",")
        else:
            end = text.find("\n", start) + 1 or len(text)
            line = unicodedata.normalize("NFKC", text[start:end] if end - start < _WIDEST else "")
            line = line.rstrip("\n ") if len(line) < _WIDEST else ""
            yield number, _PREFIX.sub("", _NOISE.sub("", line.translate(_PLAIN)), count=1)
        number += text.count("\n", start, end)
        start = end
    raise InputError(f"more than the limit of {MAX_LINES:,} lines")


def _row(line: str, adjoining: Table | None, ruled: bool) -> tuple[str, list[str]] | None:
    """The delimiter and cells of a line that holds data."""
    label, _, value = (part.strip() for part in line.rpartition(":"))
    if metric(label) and not re.search(r"[|\t;]|  |^,", value):
        return (":", [label, value]) if value else None
    for delimiter in ("|", "\t", ";", "  ", ","):
        cells = _split(line, delimiter)
        if sum(map(bool, cells)) < 2 or (delimiter == "  " and cells[0].endswith(",")):
            continue
        if any(map(is_number, cells)) or (metric(cells[0]) and all(map(is_missing, cells[1:]))):
            return delimiter, cells
        header = adjoining.header if adjoining and adjoining.delimiter == delimiter else []
        if ruled or (len(cells) == len(header) and cells[0] != header[0]):
            return delimiter, cells
        if delimiter in "|\t":
            break
    return None


def _split(line: str, delimiter: str) -> list[str]:
    if delimiter == "|":
        cells = re.split(r"(?<!\\)\|", line.strip().removeprefix("|").removesuffix("|"))
    elif delimiter == "  ":
        cells = re.split(" {2,}", line.strip())
    else:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    return [cell.strip() for cell in cells]


def _take_header(above: list[str], delimiter: str, width: int) -> tuple[list[str], list[list[str]]]:
    """Remove a table's header from the lines above its first number, with any rows between."""
    rows: list[list[str]] = []
    for index in reversed(range(len(above) if delimiter != ":" else 0)):
        cells = _split(above[index], delimiter)
        if sum(map(bool, cells)) >= 2 and (not rows or len(cells) == width):
            rows.append(cells)
            del above[index]
        elif rows or index < len(above) - 3:  # a section's title may follow the header
            break
    if not rows:
        return [], []
    fullest = max(reversed(rows), key=lambda cells: sum(map(bool, cells[1:])))  # not group names
    return fullest, rows[: rows.index(fullest)][::-1]


def _ends(table: Table, delimiter: str, figure: set[str], headings: list[str]) -> bool:
    """Whether a row belongs to a new table. Titles such as "Inter-token Latency" end none."""
    repeated = figure & table.figures and (headings or not table.header)
    named = any(arm_of(text) or model_in(text) for text in headings)
    return bool(delimiter != table.delimiter or repeated or named)


def _headings(lines: list[str]) -> list[str]:
    return [text for line in lines if (text := heading(line.strip()))]
