"""A page's menus: the other pages in groups, its own contents, and each figure's choices."""

import html
import json
import re
from collections.abc import Sequence
from typing import Any

from fusedlib.evidence.model_records import CHAIN_OPS

OVERVIEW = "overview"

_GROUPS = {
    "Whole models": ("decode_layer", "serving", "advise"),
    "Decode layer's ops": CHAIN_OPS,
    "Your work": ("your_kernel", "your_ops", "audit"),
}
_OTHERS = "Other ops"
_SECTION = re.compile(r'<h2 id="([^"]*)">(.*?)</h2>', re.DOTALL)
_FEWEST_SECTIONS = 4


def file_name(notebook: str) -> str:
    return "index.html" if notebook == OVERVIEW else f"{notebook}.html"


def page_links(current: str, pages: Sequence[str]) -> str:
    """The overview, and a menu for each group of pages."""

    def link(name: str) -> str:
        mark = " aria-current=page" * (name == current)
        return f'<a href="{file_name(name)}"{mark}>{html.escape(name)}</a>'

    placed = {OVERVIEW}.union(*_GROUPS.values())
    *first, last = ((title, [n for n in names if n in pages]) for title, names in _GROUPS.items())
    groups = [*first, (_OTHERS, [name for name in pages if name not in placed]), last]
    menus = [
        f'<details name="pages"><summary>{title}</summary>'
        f"<div>{''.join(map(link, names))}</div></details>"
        for title, names in groups
        if names
    ]
    return "\n".join([link(OVERVIEW)] * (OVERVIEW in pages) + menus)


def with_contents(body: str) -> str:
    """A long page with a list of its sections, after its opening answer."""
    sections = list(_SECTION.finditer(body))
    if len(sections) < _FEWEST_SECTIONS:
        return body
    titles = [re.sub(r'<a class="anchor-link".*?</a>|<[^>]*>', "", found[2]) for found in sections]
    items = "".join(
        f'<li><a href="#{found[1]}">{title}</a></li>'
        for found, title in zip(sections, titles, strict=True)
    )
    contents = f'<nav class="contents" aria-label="Contents"><b>Contents</b><ol>{items}</ol></nav>'
    return body[: sections[0].start()] + contents + body[sections[0].start() :]


def figure_choice(buttons: Sequence[dict[str, Any]]) -> str:
    """A figure's menu as the browser's own, since plotly's cannot be reached by keyboard."""
    options = "".join(
        f'<option value="{html.escape(json.dumps(button["args"][0]))}">{button["label"]}</option>'
        for button in buttons
    )
    return f'<select aria-label="What the figure shows" autocomplete="off">{options}</select>'
