"""Source code on a page, read from the package's own files."""

import ast
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from fusedlib.errors import InputError
from fusedlib.evidence.files import read_text
from fusedlib.paths import PACKAGE
from fusedlib.report.document import Block, Caption, Code, Folded
from fusedlib.report.render import Document

Place = tuple[Path, str]
"""A function's file and name."""


def source(module: str, *names: str, folded: str | None = None) -> Document:
    """A fusedlib module's functions, by default its Triton ones, and all blocks that they call."""
    path = _file(f"fusedlib.{module}")
    defined = _functions(path)
    if absent := [name for name in names if name not in defined]:
        raise InputError(f"names: fusedlib.{module} defines no {', '.join(absent)}")
    shown = [(path, name) for name in names or defined if names or _is_triton(defined[name])]
    reached = list(shown)
    for place in reached:
        reached += [called for called in dict.fromkeys(_calls(place)) if called not in reached]
    blocks = list(_listing(shown))
    if called := reached[len(shown) :]:
        title = f"The blocks that it calls: {', '.join(name for _, name in called)}"
        blocks.append(Folded(title, list(_listing(called))))
    return Document([Folded(folded, blocks)] if folded else blocks)


def _listing(places: list[Place]) -> Iterator[Block]:
    for path in dict.fromkeys(path for path, _ in places):
        lines = read_text(path).splitlines()
        nodes = [_functions(path)[name] for file, name in places if file == path]
        starts = [min([node.lineno, *(d.lineno for d in node.decorator_list)]) for node in nodes]
        texts = ("\n".join(lines[a - 1 : n.end_lineno]) for a, n in zip(starts, nodes, strict=True))
        yield Code("\n\n\n".join(texts), "python")
        yield Caption(f"From fusedlib/{path.relative_to(PACKAGE).as_posix()}.")


def _calls(place: Place) -> Iterator[Place]:
    """The Triton functions that a Triton function names, in its own file or an imported one."""
    path, name = place
    function, imports = _functions(path)[name], _imports(path)
    for node in ast.walk(function) if _is_triton(function) else ():
        if isinstance(node, ast.Name | ast.Attribute):
            first, dot, rest = ast.unparse(node).partition(".")
            module, _, called = (imports.get(first, first) + dot + rest).rpartition(".")
            file = _file(module) if module else path
            if (found := _functions(file).get(called)) and _is_triton(found):
                yield file, called


def _file(module: str) -> Path:
    return PACKAGE.parent.joinpath(*module.split(".")).with_suffix(".py")


@cache
def _statements(path: Path) -> list[ast.stmt]:
    ours = path.is_relative_to(PACKAGE) and path.is_file()
    return ast.parse(read_text(path)).body if ours else []


def _functions(path: Path) -> dict[str, ast.FunctionDef]:
    return {node.name: node for node in _statements(path) if isinstance(node, ast.FunctionDef)}


def _imports(path: Path) -> dict[str, str]:
    found = (node for node in _statements(path) if isinstance(node, ast.ImportFrom))
    return {a.asname or a.name: f"{node.module}.{a.name}" for node in found for a in node.names}


def _is_triton(function: ast.FunctionDef) -> bool:
    return any(ast.unparse(d).startswith(("block", "triton.jit")) for d in function.decorator_list)
