"""An executed notebook as one HTML file that needs no network."""

import html
import re
from collections.abc import Sequence
from pathlib import Path
from string import Template

import latex2mathml.converter
import plotly.io
import plotly.offline
from nbconvert.filters import strip_ansi
from nbconvert.filters.markdown_mistune import IPythonRenderer, MarkdownWithMath
from nbformat import NotebookNode

from fusedlib.evidence.files import read_text
from fusedlib.report.document import Code, Folded, printable
from fusedlib.report.navigation import figure_choice, file_name, page_links, with_contents
from fusedlib.report.render import Document

_FIGURE = "application/vnd.plotly.v1+json"
_NOTEBOOK_LINK = re.compile(r'<a href="(\w+)\.ipynb(#[^"]*)?"')


def page(name: str, notebook: NotebookNode, pages: Sequence[str]) -> str:
    """`pages` names the notebooks that have a page. A link to any other becomes plain text."""

    def relink(link: re.Match[str]) -> str:
        return f'<a href="{file_name(link[1])}{link[2] or ""}"' if link[1] in pages else "<a"

    body = _NOTEBOOK_LINK.sub(relink, "\n".join(map(_cell, notebook.cells)))
    return Template(read_text(Path(__file__).with_name("page.html"))).substitute(
        title=html.escape(notebook.cells[0].source.partition("\n")[0].lstrip("# ")),
        script=plotly.offline.get_plotlyjs() if 'class="plotly-graph-div"' in body else "",
        links=page_links(name, pages),
        body=with_contents(body),
    )


class _MathML(IPythonRenderer):
    """Browsers draw MathML themselves, where MathJax would have to be fetched."""

    def inline_math(self, body: str) -> str:
        return latex2mathml.converter.convert(body)

    def block_math(self, body: str) -> str:
        return f'<div class="formula">{latex2mathml.converter.convert(body, display="block")}</div>'


def _markdown(source: str) -> str:
    return str(MarkdownWithMath(renderer=_MathML(escape=False))(source))


def _cell(cell: NotebookNode) -> str:
    if cell.cell_type != "code":
        return _markdown(cell.source)
    tags = cell.metadata.get("tags", [])
    code = Code(cell.source, "python")
    titles = {"parameters": "Parameters", "injected-parameters": "Parameters of this report"}
    title = next((titles[tag] for tag in tags if tag in titles), "Code")
    source = Document([code if "show-code" in tags else Folded(title, [code])]).html()
    kind = "shown" if "show-code" in tags else "input"
    return f'<div class="{kind}">{source}</div>' + "\n".join(map(_output, cell.outputs))


def _output(output: NotebookNode) -> str:
    match output:
        case {"data": data} if _FIGURE in data:
            layout = dict(data[_FIGURE]["layout"])
            menus = [figure_choice(menu["buttons"]) for menu in layout.pop("updatemenus", [])]
            figure = plotly.io.to_html(
                {**data[_FIGURE], "layout": layout},
                config={"displayModeBar": False, "responsive": True},
                include_plotlyjs=False,
                full_html=False,
                validate=False,
                default_height=450,
            )
            return f"<figure>{''.join(menus)}{figure}</figure>"
        case {"data": {"text/html": markup}}:
            return markup
        case {"data": {"text/markdown": source}}:
            return _markdown(source)
        case {"data": {"text/plain": text}} | {"name": "stdout", "text": text}:
            return f"<pre>{html.escape(printable(strip_ansi(text)))}</pre>"
    return ""
