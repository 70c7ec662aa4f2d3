"""A hash of the code that decides a kernel's result and speed, read without importing it."""

import ast
import hashlib
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from fusedlib.paths import PACKAGE

_KERNELS = r"fusedlib\.(kernels\.\w+|ops\.\w+\.kernel)"
_WHERE = "pick"
"""Counts as `tl.where`. Its spelling depends only on Triton's version, which a run records."""


@cache
def built_in_hash(fusion: str) -> str | None:
    """The fingerprint of one of fusedlib's kernels, or None if it has none of that name."""
    files = {path.stem: path for path in PACKAGE.glob("kernels/*.py")}
    files |= {path.parent.name: path for path in PACKAGE.glob("ops/*/kernel.py")}
    return source_hash(files[fusion]) if fusion in files else None


def source_hash(path: Path, package: Path = PACKAGE) -> str:
    """Hash a module's definitions, and those that they reach in `fusedlib.kernels`.

    Comments, docstrings, layout, order and blocks that this module never uses do not count.
    """
    reached: dict[tuple[Path, str], str] = {}
    modules: dict[Path, dict[str, ast.stmt]] = {path: _top_level(path)}
    pending = [(path, name) for name in modules[path]]
    while pending:
        file, name = key = pending.pop()
        if file not in modules:
            modules[file] = _top_level(file)
        node = modules[file].get(name)
        if node is None or key in reached or name == _WHERE:
            continue
        if isinstance(node, ast.ImportFrom):
            pending.append(
                (package.joinpath(*f"{node.module}".split(".")[1:]).with_suffix(".py"), name)
            )
        else:
            reached[key] = " ".join(_words(node))
            pending += [(file, used.id) for used in ast.walk(node) if isinstance(used, ast.Name)]
    return hashlib.sha256("\n".join(sorted(reached.values())).encode()).hexdigest()[:16]


def _top_level(path: Path) -> dict[str, ast.stmt]:
    found: dict[str, ast.stmt] = {}
    for node in ast.parse(path.read_text(encoding="utf-8")).body:
        match node:
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
                found[name] = node
            case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
                found[name] = node
            case ast.ImportFrom(module=str(module)) if re.fullmatch(_KERNELS, module):
                found |= {alias.name: node for alias in node.names}
    return found


def _words(node: object) -> Iterator[str]:
    """The tree as words. Unlike ast.dump, they are the same in every Python version."""
    match node:
        case ast.Expr(value=ast.Constant(value=str())) | None:
            pass
        case ast.Name(id=name) if name == _WHERE:
            yield from _words(ast.parse("tl.where", mode="eval").body)
        case ast.AST():
            yield f"({type(node).__name__}"
            yield from _words([value for _, value in ast.iter_fields(node)])
            yield ")"
        case list():
            for item in node:
                yield from _words(item)
        case _:
            yield repr(node)
