"""A small document that shows as HTML in a notebook, as Markdown and as terminal text.

Every string in it is text. Markup comes only from the types below, so a label that holds HTML,
Markdown or terminal escapes is shown as it was typed.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Literal

from fusedlib.evidence.privacy import anonymous, without_paths

Tone = Literal["plain", "good", "bad", "warning"]


@dataclass(frozen=True)
class Mark:
    """Emphasised text. The tone only adds colour: the words must carry the meaning."""

    text: str
    tone: Tone = "plain"


@dataclass(frozen=True)
class Link:
    """A link to an address that fusedlib made, never to one that a user's file gave."""

    text: str
    target: str


Span = str | Mark | Link
Line = Span | tuple[Span, ...]


@dataclass(frozen=True)
class Heading:
    text: str
    level: int = 3


@dataclass(frozen=True)
class Paragraph:
    """Prose. With a tone it stands out in a box."""

    line: Line
    tone: Tone | None = None


@dataclass(frozen=True)
class Caption:
    """Small print: where the figures above come from."""

    line: Line


@dataclass(frozen=True)
class Bullets:
    lines: Sequence[Line]


@dataclass(frozen=True)
class Table:
    """Columns whose cells are all short and start like numbers are aligned to the right."""

    columns: Sequence[str]
    rows: Sequence[Sequence[Line]]
    grouped: int = 0
    """Rows that agree in this many leading cells share them, except in Markdown."""
    stacked: bool = False
    """On a phone, a page wraps each row's cells under their column's name, so that none hides."""

    def groups(self) -> list[list[Sequence[Line]]]:
        return [list(rows) for _, rows in groupby(self.rows, lambda row: row[: self.grouped])]

    def without_empty_columns(self, empty: str) -> Table:
        kept = [i for i, _ in enumerate(self.columns) if any(r[i] != empty for r in self.rows)]
        rows = [[row[i] for i in kept] for row in self.rows]
        return replace(self, columns=[self.columns[i] for i in kept], rows=rows)

    def is_numeric(self, column: int) -> bool:
        cells = [plain(row[column]) for row in self.rows]
        return all(cell[:1] in "0123456789+-±\N{EN DASH}" and len(cell) < 27 for cell in cells)


@dataclass(frozen=True)
class Code:
    text: str
    language: str = "text"


@dataclass(frozen=True)
class Folded:
    """Detail that a reader opens on demand. A terminal shows it open."""

    title: str
    blocks: Sequence[Block]


Block = Heading | Paragraph | Caption | Bullets | Table | Code | Folded


def spans(line: Line) -> tuple[Span, ...]:
    return line if isinstance(line, tuple) else (line,)


def words(span: Span) -> str:
    """A span's text on one line, with no control characters."""
    return printable(anonymous(span if isinstance(span, str) else span.text)).replace("\n", " ")


def plain(line: Line) -> str:
    return "".join(map(words, spans(line)))


def printable(text: str) -> str:
    """The text without control characters and absolute paths."""
    return "".join(c if c.isprintable() or c == "\n" else " " for c in without_paths(text))
