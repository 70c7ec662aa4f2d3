"""Every page in Chromium, offline, wide and narrow."""

import shutil
from dataclasses import replace
from urllib.parse import unquote, urlparse

import nbformat
import pytest
from jupyter_client import KernelManager
from nbclient import NotebookClient

from fusedlib.paths import NOTEBOOKS, RECORDED_RUNS
from fusedlib.report.navigation import file_name
from fusedlib.report.page import page
from tests.synthetic_runs import full_run, served_run

STUDIES = ["rms_norm_quant", "rope", "grouped_topk", "qk_norm_rope", "mla_norm_quant"]
LATER = ["rope_cache", "silu_mul_quant", "fp8_linear", "linear", "decode_attention", "experts"]
LATER += ["gated_delta"]
FIGURES = dict.fromkeys(STUDIES, 3) | dict.fromkeys(LATER, 2)
FIGURES |= {"overview": 2, "serving": 1, "decode_layer": 3}
LABEL = "<img src=x onerror=console.error(1)>"
FACTS = """() => ({
    overflow: document.documentElement.scrollWidth - innerWidth,
    figures: [...document.querySelectorAll('figure')].map(f => f.querySelectorAll('.point').length),
    colours: [...document.querySelectorAll('.js-plotly-plot')].flatMap(
        plot => plot.data.map(t => [t.name, t.line?.color ?? t.marker?.color, t.marker?.symbol])),
    axisTitles: [...document.querySelectorAll('.infolayer')].map(g => g.textContent).join(),
    formulas: [...document.querySelectorAll('math')].map(m => m.getBoundingClientRect().width),
    openCode: document.querySelectorAll('.input details[open]').length,
    opensWithAnswer: document.querySelector('.box, blockquote, table, h2').tagName != 'H2',
    sections: document.querySelectorAll('h2').length,
    contents: document.querySelectorAll('.contents a').length,
    links: [...document.links].map(link => link.href),
    ids: [...document.querySelectorAll('[id]')].map(node => node.id),
    text: document.body.innerText,
})"""

HIDDEN = """() => [...document.querySelectorAll('.table, .table ~ .highlight pre')].slice(0, 3)
    .map(box => box.scrollWidth - box.clientWidth)"""


def write_pages(folder):
    """Notebooks that show runs execute on made-up ones, in one kernel so that torch loads once."""
    for fusion in (*STUDIES, *LATER, "all"):
        run = full_run(fusion, case=LABEL)
        run.save(folder / f"{fusion}.json")
        older = replace(run.environment, device="Another GPU", created="2019-01-01")
        replace(run, environment=older).save(folder / f"{fusion}.other.json")
    shutil.copy(RECORDED_RUNS / "decode_layer.Qwen3-14B.json", folder)
    served_run().save(folder / "served.json")
    notebooks = {path.stem: nbformat.read(path, 4) for path in NOTEBOOKS.glob("*.ipynb")}
    kernel = KernelManager()
    kernel.start_kernel()
    try:
        for name in FIGURES:
            nothing_live = "\nlive = []" * (name != "overview")
            notebooks[name].cells[1].source += f"\nrun = {str(folder)!r}{nothing_live}"
            notebooks[name].cells[1].source += "\ndevice = 'Synthetic'"
            client = NotebookClient(notebooks[name], km=kernel)
            client.execute()
            client.kc.stop_channels()
    finally:
        kernel.shutdown_kernel(now=True)
    for name, notebook in notebooks.items():
        (folder / file_name(name)).write_text(page(name, notebook, list(notebooks)), "utf-8")
    return notebooks


@pytest.fixture
def notebooks(tmp_path):
    return write_pages(tmp_path)


def test_every_page_draws_offline_wide_and_narrow(notebooks, browser, tmp_path):
    tab, seen, errors = browser.new_page(offline=True), {}, []
    tab.on("console", lambda line: errors.append(line.text) if line.type == "error" else None)
    tab.on("pageerror", errors.append)
    tab.on("requestfailed", errors.append)
    for name in notebooks:
        tab.set_viewport_size({"width": 1280, "height": 800})
        tab.goto((tmp_path / file_name(name)).as_uri())
        seen[name] = tab.evaluate(FACTS)
        tab.set_viewport_size({"width": 380, "height": 800})
        tab.wait_for_function("document.documentElement.scrollWidth <= innerWidth")
        if name == "overview":  # what a user gets, and how, needs no scrolling sideways
            assert tab.evaluate(HIDDEN) == [0, 0, 0]
    assert errors == []

    ids = {file_name(name): facts["ids"] for name, facts in seen.items()}
    for name, facts in seen.items():
        assert (facts["overflow"], facts["openCode"]) == (0, 0), name
        assert len(facts["figures"]) == FIGURES.get(name, 0), name
        assert all(facts["figures"] + facts["formulas"]), name
        prose = "".join(c.source for c in notebooks[name].cells if c.cell_type == "markdown")
        assert (bool(facts["formulas"]), "$" in facts["text"]) == ("$" in prose, False), name
        assert facts["opensWithAnswer"], name
        assert facts["contents"] == (facts["sections"] if facts["sections"] > 3 else 0), name
        links = [urlparse(link) for link in facts["links"] if link.startswith("file:")]
        assert {link.path.rpartition("/")[2] for link in links} == ids.keys(), name
        for link in links:
            assert unquote(link.fragment) in ["", *ids[link.path.rpartition("/")[2]]], link
    assert all(LABEL in seen[name]["text"] for name in STUDIES)
    for name in ("overview", "serving", "decode_layer"):  # no caption stands by these figures
        assert "recorded on " in seen[name]["axisTitles"], name
    assert "random weights" in seen["serving"]["axisTitles"]
    opening = seen["overview"]["text"].partition("What should I switch on?")[0]
    assert "Model\tvllm 0.36.0\t4.00\t2.00\t2.00x (" in opening
    assert "And on Another GPU?" in seen["overview"]["text"]

    libraries = ["fusedlib", "vllm", "flashinfer", "inductor"]
    looks = {tuple(t) for facts in seen.values() for t in facts["colours"] if t[0] in libraries}
    assert len({look[:2] for look in looks}) == 4  # a bar has the colour, but no marker
    lines = [look for look in looks if look[2]]
    assert [len(set(column)) for column in zip(*lines, strict=True)] == [len(lines)] * 3 == [4] * 3
