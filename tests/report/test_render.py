import re

import pytest
from bs4 import BeautifulSoup
from markdown_it import MarkdownIt

from fusedlib.report.document import Bullets, Code, Folded, Heading, Mark, Paragraph, Table
from fusedlib.report.render import Document

LABELS = [
    "<img src=x onerror=alert(1)>",
    "[click](https://example.com) ![i](x) <https://example.com>",
    "a | b \\| c \\",
    "**bold** _slanted_ `code` ~~gone~~ &amp; rms_norm_quant",
    "# title",
    "- item",
    "1. item",
    "=SUM(A1)",
    "[bold red]rich[/] :smile:",
    '" onmouseover="x',
]


def document(label):
    blocks = [Heading(label), Paragraph(label), Bullets([label]), Table([label], [[label]])]
    return Document([*blocks, Folded(label, [Paragraph(label, "bad")])])


@pytest.mark.parametrize("label", LABELS)
@pytest.mark.parametrize("form", ["html", "markdown"])
def test_a_label_stays_text_in_a_browser(label, form):
    markup = getattr(document(label), form)()
    if form == "markdown":
        markup = MarkdownIt().enable(["table", "strikethrough"]).render(markup)
    page = BeautifulSoup(markup, "html.parser")
    leaves = page.select("h3, p, li, th, td, summary")
    assert [(leaf.text, leaf.find(True)) for leaf in leaves] == [(label, None)] * 7
    assert not page.select("[onmouseover]")


@pytest.mark.parametrize("label", LABELS)
def test_a_label_stays_text_in_a_terminal(label):
    assert document(label).text().count(label) == 7


def test_control_characters_reach_no_output():
    shown = Document(
        [Paragraph(Mark("\x1b[2Ja\u202eb")), Table(["a"], [["b\nc"]]), Code("\x1b[2J")]
    )
    for text in (shown.text(), shown.markdown(), shown.html()):
        assert not re.search("[\x1b\u202e]|b\nc", text)


def test_code_cannot_close_its_fence():
    markup = MarkdownIt().render(Document([Code("```\n# out\n```")]).markdown())
    assert "<h1>" not in markup
