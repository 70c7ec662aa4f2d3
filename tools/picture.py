"""Draw the README's figure from the recorded runs. It needs playwright, and Chromium on PATH.

Usage: python tools/picture.py docs/speed.png
"""

import shutil
import sys

import plotly.graph_objects as go
from playwright.sync_api import sync_playwright

from fusedlib.evidence.run import load_runs
from fusedlib.evidence.summary import Summary
from fusedlib.evidence.timings import in_mode
from fusedlib.report import figures
from fusedlib.report.speed import by_case
from fusedlib.report.style import label

FUSION = "rms_norm_quant"


def figure(summary: Summary) -> go.Figure:
    """The first figure of the fusion's page, with a title in place of its menu."""
    kernels = summary.kernels_of(FUSION)
    assert kernels, f"no recorded run has timed {FUSION}"
    case, points = by_case(in_mode(kernels.points, "alone"))[0]
    when = kernels.run.environment.created[:10]
    title = {
        "text": label(f"Residual add + RMSNorm + FP8 quantisation: {case}"),
        "subtitle_text": label(f"Recorded on {summary.device}, {when}. Lower is better."),
        "x": 0.01,
        "y": 0.95,
    }
    drawn = figures.times(points).update_layout(title=title, width=820, margin_t=88)
    drawn.layout.updatemenus = []
    return drawn


def save(drawn: go.Figure, path: str) -> None:
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        tab = browser.new_page(device_scale_factor=2, offline=True)
        tab.set_content(drawn.to_html(config={"staticPlot": True}))
        tab.locator(".point").first.wait_for()
        tab.locator(".svg-container").screenshot(path=path)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    save(figure(Summary(load_runs())), sys.argv[1])
