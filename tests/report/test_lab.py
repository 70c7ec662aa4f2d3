"""Real JupyterLab in Chromium, as `fusedlib lab` starts it."""

import os
import re
import subprocess
import sys

import pytest
from playwright.sync_api import expect

PARAMETERS = '\nshape = ["Llama-3-8B", "Qwen3-32B TP 4"]\ntokens = [1, 64]'
RESULTS = """from fusedlib.paths import RECORDED_RUNS
display(fl.check("rope", cases="Qwen3-32B", tensor_parallel=8, backend="reference"))
display(fl.load_run(RECORDED_RUNS / "rope.model.json"), study.summary.verdicts("rope")[0])
fl.load_run(RECORDED_RUNS / "rope.bench.json")"""


@pytest.fixture
def lab(tmp_path):
    """The address of a server that keeps its settings in the test's folder."""
    homes = ("JUPYTER_CONFIG_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR")
    options = ["--no-browser", "--allow-root", "--ip=127.0.0.1", "--ServerApp.port=0"]
    options += ["--LabApp.news_url=None", "--LabApp.extension_manager=readonly"]
    server = subprocess.Popen(
        [sys.executable, "-m", "fusedlib", "lab", "--folder", tmp_path / "work", "--", *options],
        env=os.environ | {name: str(tmp_path / name) for name in homes},
        stderr=subprocess.PIPE,
        text=True,
    )
    try:
        found = (re.search(r"(http://127\S+/lab)(\?token=\w+)", line) for line in server.stderr)
        yield next(filter(None, found)).groups()
    finally:
        server.terminate()
        server.communicate(timeout=30)


def test_a_study_runs_with_edited_parameters_and_shows_tables_and_figures(lab, browser):
    # So tall that JupyterLab, which draws only what is in view, draws every cell.
    tab = browser.new_page(viewport={"width": 1100, "height": 16000})
    tab.set_default_timeout(60_000)
    tab.goto("/tree/rope.ipynb".join(lab))
    tab.get_by_text(re.compile(r"Python 3.*\| Idle")).wait_for()
    tab.locator(".jp-CodeCell .cm-content").first.click()
    tab.keyboard.press("Control+End")
    tab.keyboard.insert_text(PARAMETERS)
    tab.locator(".jp-Notebook-footer").dispatch_event("click")
    tab.locator(".jp-CodeCell .cm-content:has(.cm-line:only-child > br)").fill(RESULTS)
    tab.get_by_role("menuitem", name="Run", exact=True).click()
    tab.locator(".lm-Menu [data-command='runmenu:run-all']").click()

    drawn = tab.locator(".js-plotly-plot:has(.point)")
    errors = tab.locator(".jp-RenderedText", has_text="Traceback")
    drawn.nth(4).or_(errors).first.wait_for(timeout=180_000)
    expect(errors).to_have_count(0)
    assert drawn.first.evaluate("plot => plot.data[0].x") == [1, 64]
    shown = "\n".join(tab.locator(".jp-OutputArea-output").all_inner_texts())
    for expected in (
        "q_heads=16, k_heads=2",
        "Verdict: ",
        "Recorded 20",
        "at 2 and 67 tokens, live",
    ):
        assert expected in shown
    plain = tab.locator(".jp-OutputArea-output.jp-RenderedText").all_inner_texts()
    assert not "".join(plain).strip()  # a finished progress bar leaves only spaces
