import re

import pytest

from fusedlib.evidence.run import load_runs
from fusedlib.evidence.summary import Summary
from fusedlib.paths import PACKAGE
from fusedlib.report.summary import summary_document

ROOT = PACKAGE.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", ["README.md", "docs/ops.md"])
def test_the_python_examples_run(page):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert examples
    exec("\n".join(examples), {})


@pytest.mark.parametrize("page", ["README.md", "docs/measuring.md"])
def test_each_fusions_figures_are_those_of_the_summary(page):
    summary = summary_document(Summary(load_runs())).markdown().splitlines()
    rows = re.findall(r"^\| `(\w+)` \|(.*)", (ROOT / page).read_text(), re.MULTILINE)
    figures = [(name, f) for name, row in rows for f in re.findall(r"[+±]?[\d.]+[x%]", row)]
    assert len(figures) >= 15
    for name, figure in figures:
        assert any(line.startswith(f"| {name} |") and figure in line for line in summary), figure


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
