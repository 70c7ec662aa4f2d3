import ast
import re
import subprocess
import sys
from importlib.util import resolve_name

import pytest

from fusedlib.paths import PACKAGE

LAYERS = [
    "errors", "paths", "loading", "evidence", "reference", "kernels", "peers", "ops", "fusions",
    "engine", "study", "plugins", "report", "results", "workbook", "cli", "__init__", "__main__",
    "template",
]  # fmt: skip


def named_modules(node, package):
    """What a node may import. A string may reach `import_module` through a variable."""
    match node:
        case ast.Import(names=aliases):
            return [alias.name for alias in aliases]
        case ast.ImportFrom(module=module, names=aliases, level=level):
            parent = resolve_name("." * level + (module or ""), package)
            return [f"{parent}.{alias.name}" for alias in aliases]
        case ast.Call(func=function, args=[ast.Constant(value=str(name)), *_]):
            return [resolve_name(name, package)] if "import_module" in ast.unparse(function) else []
        case ast.Constant(value=str(text)):
            return re.findall(rf"^fusedlib\.(?:(?:{'|'.join(LAYERS)})(?:\.[\w.]*)?)?$", text)
    return []


def layers_in(source, package):
    """`fusedlib` itself, and each of its public names, can reach any layer: it is `__init__`."""
    nodes = list(ast.walk(ast.parse(source)))
    if not re.search("import_module|__import__|resolve_name", source):
        nodes = [node for node in nodes if not isinstance(node, ast.Constant)]
    names = {name for node in nodes for name in named_modules(node, package)}
    parts = [f"{name}.".split(".") for name in names - {"fusedlib.__version__"}]
    return {part[1] if part[1] in LAYERS else "__init__" for part in parts if part[0] == "fusedlib"}


def imported_layers(layer):
    found = set()
    for file in [*(PACKAGE / layer).rglob("*.py"), *PACKAGE.glob(f"{layer}.py")]:
        package = ".".join(file.parent.relative_to(PACKAGE.parent).parts)
        found |= layers_in(file.read_text(encoding="utf-8"), package)
    return found


def test_every_top_level_module_has_a_place_among_the_layers():
    found = {file.relative_to(PACKAGE).parts[0] for file in PACKAGE.rglob("*.py")}
    assert {name.removesuffix(".py") for name in found} == set(LAYERS)


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_only_those_before_it(layer):
    assert imported_layers(layer) <= set(LAYERS[: LAYERS.index(layer) + 1])


@pytest.mark.parametrize(
    ("source", "layer"),
    [
        ("import fusedlib.study.check", "study"),
        ("def late():\n from fusedlib import study", "study"),
        ("from ..study.check import check", "study"),
        ("from .. import results", "results"),
        ("from . import replay", "ops"),
        ("import_module('fusedlib.study')", "study"),
        ("importlib.import_module('..study', __package__)", "study"),
        ("home = f'fusedlib.study.{name}'; import_module(home)", "study"),
        ("import_module(f'fusedlib.{name}')", "__init__"),
        ("import fusedlib as fl", "__init__"),
        ("from fusedlib import measure", "__init__"),
    ],
)
def test_each_way_to_import_a_layer_is_seen(source, layer):
    assert layers_in(source, "fusedlib.ops") == {layer}


def test_reports_need_only_the_evidence():
    assert {"evidence"} <= imported_layers("report") <= {"errors", "paths", "evidence", "report"}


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
