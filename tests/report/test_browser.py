"""Every page in Chromium, offline, wide and narrow."""

import shutil
from urllib.parse import unquote, urlparse

import nbformat
import pytest
from jupyter_client import KernelManager
from nbclient import NotebookClient
from playwright.sync_api import sync_playwright

from fusedlib.paths import NOTEBOOKS
from fusedlib.report.page import file_name, page
from fusedlib.report.style import look
from tests.synthetic_runs import full_run

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
STUDIES = ["rms_norm_quant", "rope", "grouped_topk", "qk_norm_rope", "mla_norm_quant"]
LABEL = "<img src=x onerror=console.error(1)>"
FACTS = """() => ({
    overflow: document.documentElement.scrollWidth - innerWidth,
    figures: [...document.querySelectorAll('figure')].map(f => f.querySelectorAll('.point').length),
    colours: [...document.querySelectorAll('.js-plotly-plot')].flatMap(
        plot => plot.data.map(trace => [trace.name, trace.line?.color])),
    formulas: [...document.querySelectorAll('math')].map(m => m.getBoundingClientRect().width),
    openCode: document.querySelectorAll('.input details[open]').length,
    firstBox: document.querySelector('main .box, main h2')?.className,
    links: [...document.links].map(link => link.href),
    ids: [...document.querySelectorAll('[id]')].map(node => node.id),
    text: document.body.innerText,
})"""


def write_pages(folder):
    """Notebooks that show runs execute on made-up ones, in one kernel so that torch loads once."""
    for fusion in (*STUDIES, "all"):
        full_run(fusion, case=LABEL).save(folder / f"{fusion}.json")
    notebooks = {path.stem: nbformat.read(path, 4) for path in NOTEBOOKS.glob("*.ipynb")}
    kernel = KernelManager()
    kernel.start_kernel()
    try:
        for name in ("overview", "serving", *STUDIES):
            nothing_live = "\nlive = []" * (name != "overview")
            notebooks[name].cells[1].source += f"\nrun = {str(folder)!r}{nothing_live}"
            client = NotebookClient(notebooks[name], km=kernel)
            client.execute()
            client.kc.stop_channels()
    finally:
        kernel.shutdown_kernel(now=True)
    for name, notebook in notebooks.items():
        (folder / file_name(name)).write_text(page(name, notebook, list(notebooks)), "utf-8")
    return notebooks


@pytest.mark.skipif(CHROMIUM is None, reason="needs chromium on the PATH")
def test_every_page_draws_offline_wide_and_narrow(tmp_path):
    notebooks, seen, errors = write_pages(tmp_path), {}, []
    with sync_playwright() as playwright:
        tab = playwright.chromium.launch(executable_path=CHROMIUM).new_page(offline=True)
        tab.on("console", lambda line: errors.append(line.text) if line.type == "error" else None)
        tab.on("pageerror", errors.append)
        tab.on("requestfailed", errors.append)
        for name in notebooks:
            tab.set_viewport_size({"width": 1280, "height": 800})
            tab.goto((tmp_path / file_name(name)).as_uri())
            seen[file_name(name)] = tab.evaluate(FACTS)
            tab.set_viewport_size({"width": 380, "height": 800})
            tab.wait_for_function("document.documentElement.scrollWidth <= innerWidth")
    assert errors == []

    for name, facts in seen.items():
        assert (facts["overflow"], facts["openCode"]) == (0, 0), name
        assert all(facts["figures"] + facts["formulas"]), name
        links = [urlparse(link) for link in facts["links"] if link.startswith("file:")]
        assert {link.path.rpartition("/")[2] for link in links} == seen.keys(), name
        for link in links:
            assert unquote(link.fragment) in ["", *seen[link.path.rpartition("/")[2]]["ids"]], link
    for name in STUDIES:
        facts = seen[f"{name}.html"]
        assert (len(facts["figures"]), facts["firstBox"]) == (3, "box")
        assert facts["formulas"]
        assert "$" not in facts["text"]
        assert LABEL in facts["text"]
        assert {c for library, c in facts["colours"] if library == "vllm"} == {look("vllm").colour}
    assert [len(seen[name]["figures"]) for name in ("index.html", "serving.html")] == [1, 1]
