"""Writing a document's blocks as HTML, Markdown or terminal text."""

import html
import io
import re
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import rich.box
import rich.console
import rich.padding
import rich.table
import rich.text

from fusedlib.report.document import (
    Block,
    Bullets,
    Caption,
    Code,
    Folded,
    Heading,
    Line,
    Link,
    Mark,
    Paragraph,
    Span,
    Table,
    plain,
    printable,
    spans,
    words,
)

# Inline styles, because JupyterLab drops style sheets from a notebook that is not yet trusted.
# These hues can be read on light and dark themes.
_HTML_TONES = {"plain": "#6b7280", "good": "#1a7fc1", "bad": "#d55e00", "warning": "#a87900"}
_TERMINAL_TONES = {"plain": "", "good": "blue", "bad": "red", "warning": "yellow"}
_SHORT_CELL = 15
_MARKDOWN_SYNTAX = re.compile(r"[\\`*\[\]<>|&~$#@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")
_MARKDOWN_LIST = re.compile(r"^(\d+(?=[.)](?: |$))|(?=[-+=]))")


class Document:
    """Blocks that a notebook shows as HTML, and that can be written out in three forms."""

    def __init__(self, blocks: Iterable[Block]) -> None:
        self.blocks = list(blocks)

    def html(self) -> str:
        body = "\n".join(map(_html, self.blocks))
        return f'<div class="fusedlib mathjax_ignore">\n{body}\n</div>'

    def markdown(self) -> str:
        return "\n\n".join(map(_markdown, self.blocks)) + "\n"

    def text(self, width: int = 120) -> str:
        out = io.StringIO()
        self.print(rich.console.Console(file=out, width=width, force_jupyter=False))
        return out.getvalue()

    def print(self, console: rich.console.Console | None = None) -> None:
        """Write to the terminal, in colour where it has any."""
        console = console or rich.console.Console(width=None if sys.stdout.isatty() else 160)
        for block in self.blocks:
            console.print(rich.console.Group(*_terminal(block), ""))

    def print_as(self, markdown: bool) -> None:
        if markdown:
            print(self.markdown(), end="")
        else:
            self.print()

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        return {"text/html": self.html(), "text/plain": "<a fusedlib document>"}


def _html(block: Block) -> str:
    match block:
        case Heading(text, level):
            anchor = _html_line(text).replace(" ", "-")
            return f'<h{level} id="{anchor}">{_html_line(text)}</h{level}>'
        case Paragraph(line, None):
            return f"<p>{_html_line(line)}</p>"
        case Paragraph(line, tone):
            box = f"border-left:4px solid {_HTML_TONES[str(tone)]};padding:0.4em 0.8em"
            return f'<p class="box" style="{box}">{_html_line(line)}</p>'
        case Caption(line):
            return f'<p class="caption"><small>{_html_line(line)}</small></p>'
        case Bullets(lines):
            return "<ul>" + "\n".join(f"<li>{_html_line(line)}</li>" for line in lines) + "</ul>"
        case Table():
            return _html_table(block)
        case Code(text, language):
            from pygments import formatters, highlight, lexers

            formatter = formatters.get_formatter_by_name("html")
            return highlight(printable(text), lexers.get_lexer_by_name(language), formatter)
        case Folded(title, blocks):
            body = "\n".join(map(_html, blocks))
            return f"<details><summary>{_html_line(title)}</summary>\n{body}</details>"


def _html_table(table: Table) -> str:
    def side(column: int) -> str:
        """JupyterLab and our pages align cells right by default. Only long text may wrap."""
        if table.is_numeric(column):
            return ""
        long = any(len(plain(row[column])) > _SHORT_CELL for row in table.rows)
        return ' style="text-align:left"' + ' class="long"' * long

    sides = [
        side(i) + f' data-column="{_html_line(name)}"' * table.stacked
        for i, name in enumerate(table.columns)
    ]

    def row(tag: str, cells: Iterable[Line], shared_by: int = 1) -> str:
        """A group's leading cells stand in its first row, and `shared_by` is 0 in the others."""
        span = f' rowspan="{shared_by}"' * (shared_by > 1)
        inner = "".join(
            f"<{tag}{side}{span * (i < table.grouped)}>{_html_line(cell)}</{tag}>"
            for i, (side, cell) in enumerate(zip(sides, cells, strict=True))
            if shared_by or i >= table.grouped
        )
        return f"<tr>{inner}</tr>\n"

    body = "".join(
        row("td", cells, 0 if index else len(group))
        for group in table.groups()
        for index, cells in enumerate(group)
    )
    head = row("th", table.columns)
    return f'<div class="table"><table><thead>{head}</thead><tbody>{body}</tbody></table></div>'


def _html_line(line: Line) -> str:
    def one(span: Span) -> str:
        text = html.escape(words(span))
        match span:
            case Mark(tone="plain"):
                return f"<strong>{text}</strong>"
            case Mark(tone=tone):
                return f'<strong style="color:{_HTML_TONES[tone]}">{text}</strong>'
            case Link(target=target):
                return f'<a href="{html.escape(target)}">{text}</a>'
        return text

    return "".join(map(one, spans(line)))


def _markdown(block: Block) -> str:
    match block:
        case Heading(text, level):
            return f"{'#' * level} {_markdown_line(text)}"
        case Paragraph(line, tone):
            return ("> " if tone else "") + _markdown_start(line)
        case Caption(line):
            return f"<sub>{_markdown_line(line)}</sub>"
        case Bullets(lines):
            return "\n".join(f"- {_markdown_start(line)}" for line in lines)
        case Table(columns, rows):
            rule = ["---:" if block.is_numeric(i) else "---" for i in range(len(columns))]
            head, *rest = ([_markdown_line(cell) for cell in row] for row in (columns, *rows))
            return "\n".join(f"| {' | '.join(cells)} |" for cells in (head, rule, *rest))
        case Code(text, language):
            fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
            return f"{fence}{language}\n{printable(text).rstrip()}\n{fence}"
        case Folded(title, blocks):
            body = "\n\n".join(map(_markdown, blocks))
            return f"<details><summary>{_html_line(title)}</summary>\n\n{body}\n\n</details>"


def _markdown_start(line: Line) -> str:
    """A line that opens a block, where a leading dash or number would begin a list."""
    return _MARKDOWN_LIST.sub(r"\1\\", _markdown_line(line).lstrip())


def _markdown_line(line: Line) -> str:
    def one(span: Span) -> str:
        text = _MARKDOWN_SYNTAX.sub(r"\\\g<0>", words(span))
        match span:
            case Mark():
                return f"**{text}**"
            case Link(target=target) if target.startswith("https://"):
                return f"[{text}]({target})"  # links between pages mean nothing once pasted
        return text

    return "".join(map(one, spans(line)))


def _terminal(block: Block) -> Iterator[rich.console.RenderableType]:
    match block:
        case Heading(text):
            yield rich.text.Text(words(text), "bold underline")
        case Paragraph(line):
            yield _terminal_line(line)
        case Caption(line):
            yield rich.text.Text(plain(line), "dim")
        case Bullets(lines):
            grid = rich.table.Table.grid(padding=(0, 1))
            grid.add_column()
            grid.add_column(overflow="fold")
            for line in lines:
                grid.add_row("-", _terminal_line(line))
            yield grid
        case Table(columns):
            table = rich.table.Table(box=rich.box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
            for i, name in enumerate(columns):
                side: Any = "right" if block.is_numeric(i) else "left"
                table.add_column(_terminal_line(name), justify=side, overflow="fold")
            for first, *rest in block.groups():
                blank = [""] * block.grouped
                for row in (first, *([*blank, *row[block.grouped :]] for row in rest)):
                    table.add_row(*map(_terminal_line, row))
            yield table
        case Code(text):
            yield rich.padding.Padding.indent(rich.text.Text(printable(text).rstrip()), 2)
        case Folded(title, blocks):
            yield _terminal_line(Mark(title))
            for inner in blocks:
                yield from _terminal(inner)


def _terminal_line(line: Line) -> rich.text.Text:
    text = rich.text.Text()
    for span in spans(line):
        bold = f"bold {_TERMINAL_TONES[span.tone]}" if isinstance(span, Mark) else None
        text.append(words(span), bold)
    return text
