"""Reading a functional aten graph: seeing through casts and views to the arithmetic.

A view keeps the row-major order of elements. Two tensors that peel to one node therefore hold the
same elements in the same order, and only the shapes at a broadcast say which ones meet.
"""

import operator
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

aten = torch.ops.aten

CASTS = (torch.ops.prims.convert_element_type, aten._to_copy)
_VIEWS: tuple[Any, ...]
_VIEWS = (aten.reshape, aten.view, aten._unsafe_view, aten.unsqueeze, aten.squeeze, aten.expand)
_VIEWS += (aten.clone, aten.alias, aten.detach, aten.slice)


def value(node: Any) -> Any:
    """The fake tensor or symbolic size that a node gives. A literal stands for itself."""
    return node.meta.get("val") if isinstance(node, Node) else node


def calls(node: Any, *ops: Any) -> bool:
    target = getattr(node, "target", None)
    return getattr(target, "overloadpacket", target) in ops


def equal(a: Any, b: Any) -> bool:
    """Whether two sizes are equal whatever the input. This adds no guard."""
    return statically_known_true(a == b)


def same_shape(a: Sequence[Any], b: Sequence[Any]) -> bool:
    return len(a) == len(b) and all(map(equal, a, b))


def is_last(dim: Any, node: Node) -> bool:
    return dim in (-1, value(node).dim() - 1)


def is_alias(node: Any) -> bool:
    """Whether a node is a view of its whole input, or a cast between unquantised floats."""
    if not calls(node, *CASTS, *_VIEWS):
        return False
    old, new = value(node.args[0]), value(node)
    if not calls(node, *CASTS):
        return old.dtype == new.dtype and equal(old.numel(), new.numel())
    return old.device == new.device and all(
        t.is_floating_point() and t.itemsize > 1 for t in (old, new)
    )


def peel(node: Any) -> Any:
    """The node behind any views and casts."""
    while is_alias(node):
        node = node.args[0]
    return node


def source(node: Any) -> Any:
    """The node behind any views and casts that lose nothing."""
    while is_alias(node):
        old, new = value(node.args[0]).dtype, value(node).dtype
        if torch.promote_types(old, new) != new:
            break
        node = node.args[0]
    return node


def constant(node: Any) -> float | None:
    """The value of a literal, or of a tensor that is filled with one."""
    node = peel(node)
    if calls(node, aten.full, aten.scalar_tensor):
        node = node.args[-1]
    return node if isinstance(node, int | float) else None


def operands(node: Any, op: Any) -> Iterator[tuple[Any, Any]]:
    """Both orders of a sum's or product's operands; nothing if the node is something else."""
    node = peel(node)
    if calls(node, op) and len(node.args) == 2 and not node.kwargs:
        yield from (node.args, node.args[::-1])


def scalings(node: Any) -> Iterator[tuple[Node, Any, int]]:
    """Each way to read a node as tensor * factor ** power, where the tensor is not broadcast."""
    node = peel(node)
    found: list[Any] = [(*pair, 1) for pair in operands(node, aten.mul)]
    if calls(node, aten.div) and not node.kwargs:
        found = [(*node.args, -1)]
    for tensor, factor, power in found:
        if covers(tensor, node):
            yield tensor, factor, power


def covers(operand: Any, result: Node) -> bool:
    """Whether an operand meets the result's elements one to one, in rows of the same width."""
    a, b = value(operand), value(result)
    if not isinstance(a, Tensor) or not a.dim():
        return False
    return equal(a.numel(), b.numel()) and equal(a.shape[-1], b.shape[-1])


def per_row(factor: Any, tensor: Node) -> bool:
    """Whether a factor broadcasts as one number for each row of the tensor."""
    a, b = value(factor), value(tensor)
    if not isinstance(a, Tensor) or (a.dim() and not equal(a.shape[-1], 1)):
        return False
    return equal(a.numel() * b.shape[-1], b.numel())


def reduced(node: Any, op: Any) -> Node | None:
    """What a node reduces over the last dimension alone, if it is such a reduction."""
    if not calls(node, op) or len(node.args) < 2:
        return None
    dims = node.args[1] if isinstance(node.args[1], Sequence) else [node.args[1]]
    return node.args[0] if len(dims) == 1 and is_last(dims[0], node.args[0]) else None


def window(node: Node) -> tuple[Node, Any, Any]:
    """A node as channels start:stop of another that has the same leading shape."""
    width, start = value(node).shape[-1], 0
    while True:
        inner: Any = node.args[0] if node.args else None
        if is_alias(node) and same_shape(value(node).shape, value(inner).shape):
            node = inner
        elif calls(node, aten.slice) and len(node.args) > 2 and is_last(node.args[1], node):
            if node.args[4:] not in ((), (1,)):
                break
            start += _start(node.args[2], inner)
            node = inner
        elif calls(node, operator.getitem) and calls(inner, aten.split, aten.split_with_sizes):
            if len(inner.args) < 3 or not is_last(inner.args[2], node):
                break
            start += sum(part.shape[-1] for part in value(inner)[: node.args[1]])
            node = inner.args[0]
        else:
            break
    return node, start, start + width


def _start(index: Any, sliced: Node) -> Any:
    index = value(index) or 0
    if statically_known_true(index >= 0):
        return index
    return torch.sym_max(index + value(sliced).shape[-1], 0) if index < 0 else index


def upstream(roots: Iterable[Any], stop: Collection[Any] = ()) -> set[Node]:
    """The tensors that the roots are computed from, themselves included, short of `stop`."""
    found: set[Node] = set()
    pending = [root for root in roots if isinstance(root, Node)]
    while pending:
        node = pending.pop()
        if node not in found and node not in stop and not isinstance(value(node), torch.SymInt):
            found.add(node)
            pending += node.all_input_nodes
    return found
