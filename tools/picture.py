"""Draw the README's figure from the recorded runs. It needs playwright, and Chromium on PATH.

Usage: python tools/picture.py docs/speed.png
"""

import shutil
import sys

import plotly.graph_objects as go
from playwright.sync_api import sync_playwright

from fusedlib.evidence.run import load_runs
from fusedlib.evidence.summary import Summary
from fusedlib.report import figures


def figure(summary: Summary) -> go.Figure:
    """The overview's first figure."""
    drawn = figures.served(summary.served_of())
    assert drawn, "no recorded run has timed decode_layer in an engine"
    return drawn.update_layout(width=760)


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
