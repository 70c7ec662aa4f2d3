import ast
import re
import subprocess
import sys
from graphlib import TopologicalSorter
from importlib.util import resolve_name

import pytest

from fusedlib.paths import PACKAGE

LAYERS = [
    "errors", "paths", "limits", "loading", "evidence", "models",
    "arguments", "reference", "kernels", "peers", "ops",
    "fusions", "layers", "engine", "plugins", "study", "report", "advice",
    "results", "workbook", "cli",
    "__init__", "__main__", "template",
]  # fmt: skip
IN_OPS = {"reference": "reference", "cases": "fusions", "catalog": "fusions"}
"""The files of `ops/` that belong to another layer: a reference may not import its kernel."""
SOURCES = {
    ".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts): file
    for file in PACKAGE.rglob("*.py")
}


def layer_of(name):
    top, *rest = f"{name}.".split(".")[1:]
    if top == "ops":
        return next((IN_OPS[part] for part in rest[:2] if part in IN_OPS), top)
    return top if top in LAYERS else "__init__"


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
    ours = {name for name in names if name.split(".")[0] == "fusedlib"}
    return {layer_of(name) for name in ours - {"fusedlib.__version__"}}


def imported_layers(layer):
    found = set()
    for name, file in SOURCES.items():
        if layer_of(name) == layer:
            found |= layers_in(file.read_text(encoding="utf-8"), name.rpartition(".")[0])
    return found


def imported_modules(name):
    """The modules that one imports by a statement, at its top or inside a function."""
    found = set()
    source = re.sub(r"if TYPE_CHECKING:\n( +.*\n)+", "", SOURCES[name].read_text(encoding="utf-8"))
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for named in named_modules(node, name.rpartition(".")[0]):
                homes = [named, named.rpartition(".")[0]]
                homes = [file for home in homes for file in (home, f"{home}.__init__")]
                found |= set([home for home in homes if home in SOURCES][:1])
    return found - {name, "fusedlib.__init__"}


def test_no_modules_import_each_other_in_a_cycle():
    TopologicalSorter({name: imported_modules(name) for name in SOURCES}).prepare()


def test_every_top_level_module_has_a_place_among_the_layers():
    found = {file.relative_to(PACKAGE).parts[0] for file in PACKAGE.rglob("*.py")}
    assert {name.removesuffix(".py") for name in found} <= set(LAYERS)


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_only_those_before_it(layer):
    assert imported_layers(layer) <= set(LAYERS[: LAYERS.index(layer) + 1])


@pytest.mark.parametrize(
    ("source", "layer"),
    [
        ("import fusedlib.study.checks.check", "study"),
        ("def late():\n from fusedlib import study", "study"),
        ("from ..study.check import check", "study"),
        ("from .. import results", "results"),
        ("from . import replay", "ops"),
        ("from fusedlib.ops.rope import reference", "reference"),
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
    [
        ("fusedlib.cli", "torch"),
        ("fusedlib.report.summary", "torch"),
        ("fusedlib.ops.catalog", "triton"),
    ],
)
def test_imports_stay_light(module, heavy):
    code = f"import sys, {module}; sys.exit({heavy!r} in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_the_lock_names_only_the_public_index():
    hosts = set(re.findall(r"\w+://([^/]*)/", (PACKAGE.parent / "uv.lock").read_text()))
    assert hosts == {"pypi.org", "files.pythonhosted.org"}
