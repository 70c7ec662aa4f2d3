"""Brings a table into the plain form: one row of titles, and one number in each cell."""

import re

from bs4 import BeautifulSoup, ParserRejectedMarkup

from fusedlib.evidence.readers import labels
from fusedlib.evidence.readers.names import is_statistic, metric
from fusedlib.evidence.readers.values import is_missing, is_number, unit_of

Row = tuple[int, list[str]]

_HTML = re.compile(r"(?ims)^[ \t]{0,20}<table\b(?:(?!<table\b).){0,200000}?</table>")
"""At the start of a line, and so never inside a model's reply in JSON."""
_MOST_CELLS, _MOST_COLUMNS = 2_000, 100
_ARROW = r"→|-+>|=>"
_JOINS = {"arrow": rf" ?(?:{_ARROW}) ?", "slash": r" ?/ ?(?=\d)", "brackets": r" ?\((?=[^(]*\)$)"}
_NAMED_PAIR = re.compile(rf"(?=\b((?:this )?\w+) ?(?:{_ARROW}|/|vs\.? |\() ?((?:this )?\w+)\b)")


def without_html(text: str) -> str:
    """The text with each HTML table as Markdown rows. A merged cell fills only its first place."""
    return _HTML.sub(lambda table: _as_markdown(table[0]), text)


def _as_markdown(html: str) -> str:
    """A table that is too large or damaged stays as it is and is not read."""
    opened, closed = (len(re.findall(rf"(?i)<{end}t[dh]\b", html)) for end in ("", "/"))
    if not closed == opened <= _MOST_CELLS:
        return html
    try:
        rows = BeautifulSoup(html, "html.parser").find_all("tr")
    except ParserRejectedMarkup:
        return html
    lines: list[str] = []
    taken: dict[int, int] = {}  # by column, the first row that no cell above reaches
    for index, row in enumerate(rows):
        cells: list[str] = []
        for cell in row.find_all(["th", "td"], recursive=False):
            while taken.get(len(cells), 0) > index:
                cells.append("")
            down, across = (_span(str(cell.get(key))) for key in ("rowspan", "colspan"))
            taken |= dict.fromkeys(range(len(cells), len(cells) + across), index + down)
            cells += [" ".join(cell.get_text(" ").replace("|", "/").split()), *[""] * (across - 1)]
        if len(taken) > _MOST_COLUMNS:
            return html
        cells += [""] * (len(taken) - len(cells))
        lines += [f"|{'|'.join(cells)}|", *["|-|"] * (index == 0)]
    return "\n".join(lines) + "\n" * (html.count("\n") + 1 - len(lines))


def _span(stated: str) -> int:
    return int(stated) if re.fullmatch("[1-9][0-9]?", stated) else 1


def one_header(header: list[str], rows: list[Row]) -> tuple[list[str], list[Row]]:
    """Where the first row holds units or a second level of titles, each joined to its own."""
    under = rows[0][1] if len(rows) > 1 else []
    grouped = len(set(filter(None, header[1:]))) < len(header[1:])
    titles = sum(not is_missing(cell) for cell in under[1:]) > 1 and not any(map(is_number, under))
    filled = [cell for cell in under if not is_missing(cell)]
    units = filled and all(unit_of(f"1 {cell}") and not is_number(cell) for cell in filled)
    if not (((grouped and titles) or units) and len(under) == len(header)):
        return header, rows
    joined, group = [], ""
    for over, title in zip(header, under, strict=True):
        title = "" if is_missing(title) else title
        group = over or (group if title else "")
        joined.append(f"{group} {title}".strip())
    return joined, rows[1:]


def one_number_a_cell(header: list[str], rows: list[Row]) -> tuple[list[str], list[Row]]:
    """Two columns for each that holds pairs: "5 → 6", or "5 / 6" under "TTFT (main / PR)"."""
    armed = any(labels.arm_of(cell) for _, row in rows for cell in row)
    for i in reversed(range(1, len(header))):
        for kind, join in _JOINS.items():
            pairs = [_pair(row[i], join) for _, row in rows]
            if all(pairs) and (titles := _titles(header[i], kind == "arrow" and not armed)):
                header = [*header[:i], *titles, *header[i + 1 :]]
                rows = [
                    (line, [*row[:i], *pair, *row[i + 1 :]])
                    for (line, row), pair in zip(rows, pairs, strict=True)
                ]
                break
    return header, rows


def is_pair(cell: str) -> bool:
    return any(_pair(cell, join) for join in _JOINS.values())


def _pair(cell: str, join: str) -> list[str]:
    """The two numbers, or none. A unit after the second holds for both."""
    first, *rest = re.split(join, cell[:200], maxsplit=1)
    second = "".join(rest).removesuffix(")" * (join == _JOINS["brackets"]))
    if not (is_number(first) and is_number(second)) or second[0] in "+-":
        return []
    return [first if unit_of(first) else first + unit_of(second), second]


def _titles(title: str, arrow: bool) -> list[str]:
    """A title for each number of a pair. Only an arrow says by itself which is which."""
    for pair in _NAMED_PAIR.finditer(title[:200]):
        names = pair.groups()
        if all(map(labels.arm_of, names)) or all(map(is_statistic, names)):
            return [f"{title[: pair.start(1)]} {name} {title[pair.end(2) :]}" for name in names]
    plain = arrow and (metric(title) or labels.bare(title).lower() in ("", "value", "result"))
    title = re.sub(r"(?i)^(?:value|result)$", "", title)
    return [f"{arm} {title}".strip() for arm in ("before", "after")] if plain else []
