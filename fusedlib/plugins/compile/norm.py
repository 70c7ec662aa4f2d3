"""Recognising RMSNorm, however its casts and products are ordered."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from fusedlib.plugins.compile.graph import (
    aten,
    calls,
    constant,
    equal,
    operands,
    peel,
    per_row,
    reduced,
    scalings,
    source,
    upstream,
    value,
)
from fusedlib.plugins.sites import Left


class Norm(NamedTuple):
    x: Node
    weight: Node
    eps: Any
    shape: torch.Size
    root: Node
    """The square root, which identifies the norm."""


def find_norm(y: Node) -> Norm | None:
    """y as x * rsqrt(mean(x ** 2) + eps) * weight, with the two factors in either order."""
    for inner, *outer_factor in scalings(y):
        if _inverse_rms(inner, inner, *outer_factor):
            raise Left("the norm has no weight")
        for x, *inner_factor in scalings(inner):
            steps: list[Any] = [(inner, *outer_factor), (x, *inner_factor)]
            for rms, (weighted, weight, power) in (steps, steps[::-1]):
                found = _inverse_rms(x, *rms)
                if found and power == 1 and _per_channel(weight, weighted, x):
                    return Norm(source(x), source(weight), found[1], value(x).shape, found[0])
    return None


def statistic(root: Any) -> tuple[Node, Any] | None:
    """x and eps, if a node is the square root of mean(x ** 2) + eps, or its inverse."""
    if not _root_sign(root):
        return None
    for mean, eps in [*operands(root.args[0], aten.add), (root.args[0], 0.0)]:
        squares = peel(_averaged(peel(mean)))
        power = calls(squares, aten.pow) and squares.args[1] == 2
        if power or (
            calls(squares, aten.mul) and source(squares.args[0]) is source(squares.args[1])
        ):
            rows = value(_averaged(peel(mean))).shape[-1]
            return (squares.args[0], eps) if equal(rows, value(squares).shape[-1]) else None
    return None


def check_precision(result: Node, inputs: Iterable[Any], *dtypes: torch.dtype) -> None:
    """The ops work in float32 and round to their inputs' types. They would drop any other step."""
    for node in upstream([result], set(inputs)):
        found = getattr(value(node), "dtype", None)
        if found in (torch.bfloat16, torch.float16, torch.float64) and found not in dtypes:
            raise Left(f"it takes {dtypes[0]} input through {found}, and the op does not")


def _inverse_rms(x: Node, scaled: Node, factor: Any, power: int) -> tuple[Node, Any] | None:
    """The root and eps, if `factor ** power` divides each row of `scaled` by x's RMS."""
    root = peel(factor)
    if calls(root, aten.reciprocal):
        root, power = peel(root.args[0]), -power
    found = statistic(root)
    if not found or power != -_root_sign(root):
        return None
    measured, eps = found
    widths = [value(node).shape[-1] for node in (measured, scaled)]
    if source(measured) is not source(x) or not per_row(factor, scaled) or not equal(*widths):
        return None
    if (number := constant(eps)) is not None:
        return root, float(number)
    given = value(eps := peel(eps))
    if eps.op == "placeholder" and isinstance(given, Tensor) and given.is_cpu and not given.dim():
        return root, eps
    raise Left("eps is a tensor")


def _root_sign(node: Any) -> int:
    """1 for a square root, -1 for its inverse, and 0 for anything else."""
    if calls(node, aten.pow) and node.args[1] in (0.5, -0.5):
        return round(2 * node.args[1])
    return calls(node, aten.sqrt) - calls(node, aten.rsqrt)


def _averaged(node: Any) -> Node | None:
    if not calls(node, aten.div, aten.mul) or node.kwargs:
        return reduced(node, aten.mean)
    terms, count = reduced(peel(node.args[0]), aten.sum), constant(node.args[1])
    if not terms or not count or not isinstance(width := value(terms).shape[-1], int):
        return None
    return terms if math.isclose(count if calls(node, aten.div) else 1 / count, width) else None


def _per_channel(weight: Any, weighted: Node, x: Node) -> bool:
    given, width = value(weight), value(x).shape[-1]
    if not isinstance(given, Tensor) or not given.dim():
        return False
    return all(equal(n, width) for n in (given.numel(), given.shape[-1], value(weighted).shape[-1]))
