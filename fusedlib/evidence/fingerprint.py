"""A hash of the code that decides what a run executed, read without importing it.

It covers every definition that some roots reach, in any module. Where a definition stands does not
count, and neither do comments, docstrings, error messages or annotations that Triton ignores.
"""

import ast
import hashlib
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from fusedlib.paths import PACKAGE

Definition = tuple[str, str]
"""A module, as "ops.rope.kernel", and a name in it."""

HOSTS = {
    "engine": "engine",
    "compile": "plugins/compile",
    "vllm": "plugins/vllm",
    "sglang": "plugins/sglang",
    "aiter": "peers/aiter",
}
"""The folders that adapt the ops to something else. Each op that ran has its own fingerprint."""
PLUGINS = ("vllm", "sglang")
"""The hosts that are an installed engine's plugin."""
_OP_OR_BLOCK = re.compile(r"layers\b.*|ops\.\w+")
_RECORDS = re.compile(r"(evidence|report)\b.*")
"""These keep and show results, and run nothing."""
_LIST_OF_OPS = ("ops", "OPS")
"""It only leads from an op to its kernel, a step that `_reach` takes by itself."""
_READ_BY_TRITON = re.compile(r"tl\.(?!tensor|tuple)")
_LOOSE = "<module>"


def executed(calls: Iterable[tuple[str, str]]) -> list[str]:
    """What to fingerprint for these keys of `ops.calls`."""
    names = {"reference": "{}/reference", "aiter": "aiter"}
    return [name for op, backend in calls for name in (op, names.get(backend, op).format(op))]


def built_in_hashes(names: Iterable[str]) -> dict[str, str]:
    """The fingerprint of each of these that is fusedlib's own."""
    return {name: found for name in names if (found := built_in_hash(name))}


@cache
def built_in_hash(name: str, package: Path = PACKAGE) -> str | None:
    """The hash of an op, of "OP/reference", of "decode_layer" or of one of HOSTS; None if gone."""
    if folder := {**HOSTS, "decode_layer": "layers"}.get(name):
        modules = _modules(package, f"{folder}/**/*.py")
        roots = [(module, own) for module in modules for own in _read(package, module).definitions]
    else:
        function, _, file = name.partition("/")
        homes = [m for m in _modules(package, "ops/*/__init__.py") if _forms(package, m, function)]
        if not all(_file(package, f"{home}.kernel") for home in homes):
            return None
        modules = [f"{home}.{file}".rstrip(".") for home in homes]
        roots = [root for module in modules for root in _forms(package, module, function)]
    texts = _reach(package, roots, host=name in HOSTS)
    return hashlib.sha256("\n".join(sorted(texts)).encode()).hexdigest()[:16] if texts else None


def _reach(package: Path, roots: list[Definition], host: bool) -> set[str]:
    texts, seen = set(), {_LIST_OF_OPS}
    while roots:
        module, name = definition = roots.pop()
        if definition in seen or _RECORDS.fullmatch(module):
            continue
        seen.add(definition)
        if host and _OP_OR_BLOCK.fullmatch(module) and _forms(package, f"{module}.kernel", name):
            continue
        if not (host and module.startswith("layers")):
            text, used = _spelled(package, module, name)
            texts |= {text} - {""}
            roots += [*used, (module, _LOOSE), *_forms(package, f"{module}.kernel", name)]
    return texts


@dataclass
class _Module:
    definitions: dict[str, list[ast.stmt]] = field(default_factory=dict)
    """Under _LOOSE stand the statements that define no single name."""
    imports: dict[str, str] = field(default_factory=dict)
    """The dotted path that each imported name stands for."""


@cache
def _read(package: Path, module: str) -> _Module:
    found, file = _Module(), _file(package, module)
    tree = ast.parse(file.read_bytes() if file else "")
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            found.imports |= {alias.asname: alias.name for alias in node.names if alias.asname}
        elif isinstance(node, ast.ImportFrom):
            found.imports |= {a.asname or a.name: f"{node.module}.{a.name}" for a in node.names}
    for node in tree.body:
        match node:
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
                pass
            case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
                pass
            case _:
                name = _LOOSE
        if name != "__all__":
            found.definitions.setdefault(name, []).append(node)
    return found


@cache
def _spelled(package: Path, module: str, name: str) -> tuple[str, list[Definition]]:
    """A definition as words, which are the same in every Python version, and what it uses."""
    used: list[Definition] = []

    def words(node: object, local: frozenset[str]) -> Iterator[str]:
        match node:
            case None | ast.Expr(value=ast.Constant()) | ast.Import() | ast.ImportFrom():
                pass
            case ast.If(test=ast.Name(id="TYPE_CHECKING")) | ast.expr_context():
                pass
            case ast.Raise():
                yield "raise"
            case ast.AnnAssign(target=target, value=value) if not _compiled(node.annotation):
                yield from words(ast.Assign([target], value), local)  # type: ignore[arg-type]
            case ast.Name() | ast.Attribute() if path := _global_path(node, local):
                spelling, definitions = _resolve(package, module, path)
                used.extend(definitions)
                yield spelling
            case ast.AST():
                inner = local | _locals(node)
                yield f"({type(node).__name__}"
                for key, child in ast.iter_fields(node):
                    if key in ("annotation", "returns") and not _compiled(child):
                        continue
                    if spelled := list(words(child, local if key == "decorator_list" else inner)):
                        yield from (key, *spelled)
                yield ")"
            case list():
                for item in node:
                    yield from words(item, local) if item is not None else ["None"]
            case _:
                yield repr(node)

    return " ".join(words(_read(package, module).definitions.get(name), frozenset())), used


def _resolve(package: Path, module: str, path: list[str]) -> tuple[str, list[Definition]]:
    """How a dotted name in a module reads wherever it stands, and the definitions behind it."""
    found = _read(package, module)
    if not path:  # a module that is passed around whole
        return module.rpartition(".")[2], [(module, name) for name in found.definitions]
    first, *rest = path
    if first in found.definitions:
        return ".".join(path), [(module, first)]
    if first not in found.imports:
        return ".".join(path), []
    top, *path = [*found.imports[first].split("."), *rest]
    if top != PACKAGE.name:
        return ".".join([top, *path]), []
    depth = next(n for n in range(len(path), -1, -1) if _file(package, ".".join(path[:n])))
    return _resolve(package, ".".join(path[:depth]), path[depth:])


def _global_path(node: ast.expr, local: frozenset[str]) -> list[str] | None:
    """a.b.c as its parts, if `a` is read from the module."""
    match node:
        case ast.Name(id=name, ctx=ast.Load()) if name not in local:
            return [name]
        case ast.Attribute(value=value, attr=name) if path := _global_path(value, local):
            return [*path, name]
    return None


def _locals(node: ast.AST) -> set[str]:
    if not isinstance(node, ast.FunctionDef | ast.Lambda):
        return set()
    inside = list(ast.walk(node))
    stored = {n.id for n in inside if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    return stored | {n.arg for n in ast.walk(node.args) if isinstance(n, ast.arg)}


def _compiled(annotation: ast.expr | None) -> bool:
    return annotation is not None and bool(_READ_BY_TRITON.match(ast.unparse(annotation)))


def _forms(package: Path, module: str, function: str) -> list[Definition]:
    """The function and its in-place form, as far as the module has them."""
    names = (function, f"{function}_")
    return [(module, name) for name in names if name in _read(package, module).definitions]


def _modules(package: Path, pattern: str) -> list[str]:
    paths = (file.relative_to(package).with_suffix("") for file in package.glob(pattern))
    return [".".join(path.parts).removesuffix(".__init__") for path in paths]


@cache
def _file(package: Path, module: str) -> Path | None:
    """Letter case counts on every file system: `Weight` is never the module `weight`."""
    path = package.joinpath(*module.split("."))
    files = (path / "__init__.py", path.with_suffix(".py"))
    return next((file for file in files if module == module.lower() and file.is_file()), None)
