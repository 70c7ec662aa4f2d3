"""Figures, menus and tables in Chromium, at a desktop's and a phone's width."""

import json
from itertools import pairwise

import pytest
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook, new_output

from fusedlib.evidence.run import load_runs
from fusedlib.evidence.summary import Summary
from fusedlib.report import figures, speed
from fusedlib.report.layer import LayerView
from fusedlib.report.page import page
from fusedlib.report.render import Document
from tests.synthetic_runs import full_run, run, served_run, timing

CUT_LABELS = """() => [...document.querySelectorAll('figure')].flatMap(figure => {
    const frame = figure.querySelector('.main-svg').getBoundingClientRect();
    return [...figure.querySelectorAll('.bartext, .ytick text, .xtick text')].filter(text => {
        const box = text.getBoundingClientRect();
        return box.width && (box.left < frame.left - 1 || box.right > frame.right + 1);
    }).map(text => text.textContent);
})"""


@pytest.fixture
def show(browser):
    def open_page(width, *outputs):
        bundles = [
            {"text/html": shown.html()}
            if isinstance(shown, Document)
            else {"application/vnd.plotly.v1+json": json.loads(shown.to_json())}
            for shown in outputs
        ]
        cell = new_code_cell("", outputs=[new_output("display_data", b) for b in bundles])
        notebook = new_notebook(cells=[new_markdown_cell("# Page"), cell])
        tab = browser.new_page(viewport={"width": width, "height": 700}, offline=True)
        tab.set_content(page("rope", notebook, ["overview", "rope", "linear", "audit"]))
        return tab

    return open_page


def points(*timings):
    return Summary([run(*timings)]).kernels[0].points


@pytest.mark.parametrize("width", [380, 1280])
def test_every_choice_is_reached_by_keyboard_and_has_numbers_on_its_axis_and_whole_labels(
    show, width
):
    narrow = [timing({"fusedlib": 31 + n, "vllm": 38 + n}, n, floor_us=28) for n in (1, 2)]
    wide = [timing({"fusedlib": 2 * n, "vllm": 3 * n}, n, "Wide") for n in (1, 4096)]
    waterfall = LayerView(Summary(load_runs([]))).waterfall_figure()
    served = figures.served(Summary([served_run()]).served)
    tab = show(width, figures.times(points(*narrow, *wide)), waterfall, served)
    for figure in tab.locator("figure:has(select)").all():
        seen = set()
        for _ in range(choices := min(3, figure.locator("option").count())):
            ticks = [tick.bounding_box() for tick in figure.locator(".ytick text").all()]
            middles = sorted(box["y"] + box["height"] / 2 for box in ticks)
            assert len(middles) >= 2
            assert all(b - a > 9 for a, b in pairwise(middles))
            assert tab.evaluate(CUT_LABELS) == []
            seen.add(figure.locator(".cartesianlayer").text_content())
            figure.locator("select").press("ArrowDown")
        assert len(seen) == choices > 1


def test_the_pages_menus_open_and_close_by_keyboard_on_a_phone(show):
    tab = show(380, Document([]))
    for key in ("Tab", "Tab", "Enter", "Tab"):
        tab.keyboard.press(key)
    assert tab.locator(":focus").get_attribute("href") == "linear.html"
    assert tab.evaluate("document.documentElement.scrollWidth") == 380
    tab.keyboard.press("Escape")
    assert not tab.get_by_role("link", name="linear").is_visible()


def test_a_long_table_keeps_its_header_and_marks_the_fastest_peer(show):
    found = Summary([full_run("rope")]).kernels[0].points
    tab = show(380, Document([speed.points_table(found * 3)]))
    top = tab.locator("thead").bounding_box()["y"]
    assert tab.locator(".table").evaluate("box => (box.scrollTop = 500, box.scrollTop)") == 500
    assert tab.locator("thead").bounding_box()["y"] <= top
    assert tab.locator("thead").bounding_box()["y"] >= tab.locator(".table").bounding_box()["y"] - 1
    titles = tab.locator("th").all_text_contents()
    cells = tab.locator("tbody tr").first.locator("td").all_text_contents()
    assert [t for t, cell in zip(titles, cells, strict=True) if "★" in cell] == ["flashinfer, µs"]
