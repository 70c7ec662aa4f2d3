import ast
import re
import subprocess
import sys

import pytest

from fusedlib.paths import PACKAGE

LAYERS = [
    "errors", "paths", "evidence", "reference", "kernels", "peers", "ops", "fusions", "engine",
    "study", "plugins", "report", "workbook", "cli",
]  # fmt: skip


def imported_layers(layer):
    files = [*(PACKAGE / layer).rglob("*.py"), *PACKAGE.glob(f"{layer}.py")]
    assert files
    names = set()
    for node in (node for file in files for node in ast.walk(ast.parse(file.read_text()))):
        if isinstance(node, ast.ImportFrom):
            names |= {f"{node.module}.{alias.name}" for alias in node.names}
        elif isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
    return {name.split(".")[1] for name in names if name.startswith("fusedlib.")} & set(LAYERS)


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_only_those_before_it(layer):
    assert imported_layers(layer) <= set(LAYERS[: LAYERS.index(layer) + 1])


def test_reports_need_only_the_evidence():
    assert imported_layers("report") <= {"errors", "paths", "evidence", "report"}


@pytest.mark.parametrize(
    ("module", "heavy"),
    [("fusedlib.cli", "torch"), ("fusedlib.report.summary", "torch"), ("fusedlib.ops", "triton")],
)
def test_imports_stay_light(module, heavy):
    code = f"import sys, {module}; sys.exit({heavy!r} in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_the_lock_names_only_the_public_index():
    hosts = set(re.findall(r"\w+://([^/]*)/", (PACKAGE.parent / "uv.lock").read_text()))
    assert hosts == {"pypi.org", "files.pythonhosted.org"}
