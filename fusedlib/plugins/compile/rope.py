"""The rule for NeoX-style RoPE of heads that an RMSNorm has just normalised.

q and k are separate sites. They often come from separate GEMMs, and packing them is a copy.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node, map_arg

from fusedlib.plugins.compile.editor import Editor
from fusedlib.plugins.compile.graph import (
    CASTS,
    aten,
    calls,
    equal,
    is_alias,
    is_last,
    operands,
    peel,
    same_shape,
    upstream,
    value,
    window,
)
from fusedlib.plugins.compile.norm import check_precision, find_norm
from fusedlib.plugins.sites import Left


class _Turn(NamedTuple):
    """The first 2 * half channels of `heads`, turned."""

    heads: Node
    half: Any
    cos: Node
    sin: Node


def norm_rope(editor: Editor, result: Node) -> bool:
    """Fuse the site whose last step is `result`."""
    turn = _turn(result)
    if not turn:
        return False
    width = value(turn.heads).shape[-1]
    if not equal(2 * turn.half, width):
        result = _with_tail(result, turn, width)
    y: Any = turn.heads
    order = list(range(value(result).dim()))
    if calls(y, aten.permute, aten.transpose):
        y, order = y.args[0], _order(y)
    norm = find_norm(y) if is_last(order[-1], result) else None
    if not norm or not equal(norm.shape[-1], width):
        raise Left("no RMSNorm over each head comes just before it")
    editor.seen.add(norm.root)
    x: Any = norm.x
    shape = value(y).shape
    transposed = calls(x, aten.permute, aten.transpose) and same_shape(value(x).shape, shape)
    if transposed and is_last(_order(x)[-1], x):  # Gemma-3 puts heads first, and norms after that
        x, order = x.args[0], [_order(x)[dim] for dim in order]
        shape = value(x).shape
    if len(shape) < 3 or not all(isinstance(editor.size(n), int) for n in shape[-2:]):
        raise Left("its heads are missing, or their number or size is dynamic")
    if norm.root in upstream([norm.weight, turn.cos, turn.sin]):
        raise Left("its angles are computed from the heads themselves")
    inputs = [norm.x, norm.weight, norm.eps, turn.cos, turn.sin]
    check_precision(result, inputs, value(norm.x).dtype)

    positions, table = _angles(editor, turn, shape, order, value(norm.x).dtype)
    x = editor.rows(x, [*shape[:-2], shape[-2] * width])
    weight = editor.rows(norm.weight, [width])
    arguments = (positions, x, table, weight, weight, int(shape[-2]), 0, "neox")
    out = editor.reshape(editor.fused("qk_norm_rope", *arguments, eps=norm.eps), shape)
    editor.replace({result: editor.call(aten.permute.default, out, order)})
    return True


def _turn(node: Node) -> _Turn | None:
    """x * cos + cat(-high, low) * sin, or cat(low * cos - high * sin, high * cos + low * sin)."""
    if calls(node, aten.add):
        for (x, cos), (swapped, sin) in _terms(node, aten.add):
            minus_high, low = _halves(swapped) or (None, None)
            if low and calls(peel(minus_high), aten.neg) and (base := window(low)[0]):
                half = value(low).shape[-1]
                parts = [(low, 0, half), (peel(minus_high).args[0], half, half), (x, 0, 2 * half)]
                if _cut_from(base, node, parts):
                    return _Turn(base, half, cos, sin)
    elif calls(node, aten.cat) and (halves := _halves(node, tail=True)):
        for (low, cos), (high, sin) in _terms(halves[0], aten.sub):
            base, half = window(low)[0], value(low).shape[-1]
            for (high2, cos2), (low2, sin2) in _terms(halves[1], aten.add):
                parts = [(low, 0, half), (low2, 0, half), (high, half, half), (high2, half, half)]
                if _cut_from(base, node, parts) and _key((cos, sin)) == _key((cos2, sin2)):
                    return _Turn(base, half, cos, sin)
    return None


def _terms(node: Node, op: Any) -> list[Any]:
    """Each way to read a node as a * b + c * d, or with `op` a difference, all of one shape."""
    node = window(node)[0] if calls(node, *CASTS) else node
    pairs = list(operands(node, op))[: 1 if op is aten.sub else 2] if calls(node, op) else []
    found = [
        (first, second)
        for a, b in pairs
        if all(isinstance(value(n), Tensor) for n in (a, b))
        if all(same_shape(value(peel(n)).shape, value(node).shape) for n in (a, b))
        for first in operands(a, aten.mul)
        for second in operands(b, aten.mul)
    ]
    return [f for f in found if all(getattr(value(n), "ndim", 0) for n in (*f[0], *f[1]))]


def _halves(node: Node, tail: bool = False) -> list[Node] | None:
    """The first two parts of a concatenation of channels. Only with `tail` may a third follow."""
    node = window(node)[0] if calls(node, *CASTS) else node
    if not calls(node, aten.cat) or len(node.args) < 2 or not is_last(node.args[1], node):
        return None
    parts: Any = node.args[0]
    return parts[:2] if len(parts) == 2 or (tail and len(parts) == 3) else None


def _cut_from(base: Node, result: Node, parts: list[tuple[Any, Any, Any]]) -> bool:
    """Whether each (node, start, width) is that window of base, whose rows are the result's."""
    found = [(window(node), start, width) for node, start, width in parts]
    return same_shape(value(base).shape[:-1], value(result).shape[:-1]) and all(
        whole is base and equal(low, start) and equal(high, start + width)
        for (whole, low, high), start, width in found
    )


def _with_tail(turned: Any, turn: _Turn, width: Any) -> Node:
    """The concatenation that puts the channels that do not turn behind those that do."""
    tail = (2 * turn.half, width - 2 * turn.half)
    if calls(turned, aten.cat) and len(parts := turned.args[0]) == 3:
        if _cut_from(turn.heads, turned, [(parts[2], *tail)]):
            return turned
        raise Left("other channels than the head's own follow those that turn")
    for user in turned.users:
        parts = _halves(user) if calls(user, aten.cat) else None
        if parts and parts[0] is turned and _cut_from(turn.heads, user, [(parts[1], *tail)]):
            return user
        if calls(user, *CASTS) and is_alias(user):
            return _with_tail(user, turn, width)
    raise Left("no RMSNorm over each head comes just before it")


def _order(node: Any) -> list[int]:
    order = list(range(value(node).dim()))
    if calls(node, aten.permute):
        return [order[dim] for dim in node.args[1]]
    a, b = node.args[1:]
    order[a], order[b] = order[b], order[a]
    return order


def _angles(
    editor: Editor, turn: _Turn, shape: Any, order: list[int], dtype: torch.dtype
) -> tuple[Node, Node]:
    """Positions and a table that give each token its cos and sin. Sites share them."""
    cos, sin, half = turn.cos, turn.sin, turn.half
    given = [*[1] * (len(order) - value(cos).dim()), *value(cos).shape]
    rows = [given[order.index(dim)] for dim in range(len(order) - 1)]
    if not same_shape(value(cos).shape, value(sin).shape):
        raise Left("its cos and sin have different shapes")
    if not equal(rows[-1], 1):
        raise Left("the op needs [tokens, heads, head_dim], with the same angles for every head")
    doubled = equal(given[-1], 2 * half) and _repeats(cos) and _repeats(sin)
    if not doubled and not equal(given[-1], half):
        raise Left("the graph does not show that cos and sin repeat in both halves of a head")
    key = _key((cos, sin)), str((given, rows, shape[:-2]))
    if key not in editor.made:
        gathered = equal(given[-1], half) and _gathered(editor, cos, sin, dtype)
        index, table = gathered or _tabulated(editor, cos, sin, half)
        index = editor.reshape(index, given[:-1])
        index = editor.call(aten.permute.default, index, list(map(order.index, range(len(rows)))))
        sizes = [editor.size(size) for size in shape[:-2]]
        index = editor.call(aten.expand.default, editor.reshape(index, rows[:-1]), sizes)
        if not same_shape(value(index).shape, shape[:-2]):
            raise Left("its angles are spread over a dynamic size that comes from no input")
        editor.made[key] = (
            editor.call(aten.clone.default, index, memory_format=torch.contiguous_format),
            table,
        )
    return editor.made[key]


def _gathered(editor: Editor, cos: Node, sin: Node, dtype: torch.dtype) -> tuple[Node, Node] | None:
    """The model's own positions and table, if cos and sin are the halves of table[positions]."""
    half = value(cos).shape[-1]
    given, cos, sin = (cos, sin), _same_rows(cos), _same_rows(sin)
    whole = window(cos)[0]
    rows = _same_rows(whole)
    if not calls(rows, aten.index) or len(rows.args[1]) != 1:
        return None
    table, (positions,) = rows.args
    if value(table).dim() != 2 or not equal(value(table).shape[1], 2 * half):
        return None
    if not _cut_from(whole, cos, [(cos, 0, half), (sin, half, half)]):
        return None
    length = editor.size(value(table).shape[0])
    if length == -1 or value(positions).dtype not in (torch.int32, torch.int64):
        return None
    for node in given:
        check_precision(node, [rows], dtype, value(table).dtype)
    # Indexing counts a negative position from the end, where the op would give NaN.
    from_end = editor.call(aten.add.Tensor, positions, length)
    negative = editor.call(aten.lt.Scalar, positions, 0)
    positions = editor.call(aten.where.self, negative, from_end, positions)
    return positions, editor.rows(table, value(table).shape)


def _tabulated(editor: Editor, cos: Node, sin: Node, half: Any) -> tuple[Node, Node]:
    """A table with one row for each token."""
    halves = [editor.call(aten.slice.Tensor, node, -1, 0, int(half)) for node in (cos, sin)]
    table = editor.call(aten.cat.default, halves, -1)
    table = editor.call(aten.reshape.default, table, [-1, 2 * int(half)])
    count = value(table).shape[0]
    if not isinstance(count, int):  # Inductor takes no node whose value is a plain number
        count = editor.call(aten.sym_size.int, table, 0)
    options = {"dtype": torch.int64, "device": value(table).device, "requires_grad": False}
    return editor.call(torch.ops.prims.iota.default, count, start=0, step=1, **options), table


def _same_rows(node: Any) -> Any:
    """The node behind views and casts that keep the width."""
    while is_alias(node) and value(node.args[0]).dim():
        if not equal(value(node).shape[-1], value(node.args[0]).shape[-1]):
            break
        node = node.args[0]
    return node


def _repeats(node: Any) -> bool:
    """Whether the graph proves that each row's second half equals its first."""
    if not isinstance(value(node), Tensor) or equal(value(node).numel(), 1):
        return True
    node = _same_rows(node)
    if calls(node, aten.cos, aten.sin, aten.mul):
        return all(map(_repeats, node.args))
    if halves := _halves(node):
        return halves[0] is halves[1]
    twice = peel(node)  # Inductor writes cat([x, x]) as an expansion
    if not calls(twice, aten.expand) or value(twice).dim() < 2:
        return False
    copies, half = value(twice).shape[-2:]
    spread = equal(value(twice).stride(-2), 0)
    return spread and equal(copies, 2) and equal(2 * half, value(node).shape[-1])


def _key(nodes: Any, depth: int = 8) -> Any:
    """Equal for nodes that are computed alike: each layer slices and casts the angles afresh."""

    def describe(node: Node) -> Any:
        target: Any = node.target
        pure = calls(node, aten.slice, aten.split, aten.index) or is_alias(node)
        if not depth or not (pure or getattr(target, "__name__", "") == "getitem"):
            return node.name
        return str(target), _key((node.args, node.kwargs), depth - 1)

    return str(map_arg(nodes, describe))
