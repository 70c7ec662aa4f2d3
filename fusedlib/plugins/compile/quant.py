"""The rule for a quantiser that reads an RMSNorm, with or without a residual add before it."""

import math
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from fusedlib.plugins.compile.editor import Editor
from fusedlib.plugins.compile.graph import (
    CASTS,
    aten,
    calls,
    constant,
    covers,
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
from fusedlib.plugins.compile.norm import Norm, check_precision, find_norm
from fusedlib.plugins.sites import Left
from fusedlib.reference.formats import Format

_CODES = (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.int8)
_KEEP_NORMED = 7
"""Its place among the arguments of torch.ops.fusedlib.rms_norm_quant."""
_FLOOR = Format("fp8_per_token").min_scale * 1.001
"""A floor under a scale only keeps zeros finite. Up to the op's own, any one serves."""


class _Scale(NamedTuple):
    """factor * max(peak, floor) ** power, where `peak` holds each row's largest magnitude."""

    peak: Node
    factor: float = 1.0
    power: int = 1
    floor: float = 0.0


def norm_quant(editor: Editor, codes: Node) -> bool:
    """Fuse the site whose last step is the cast `codes`."""
    if not calls(codes, *CASTS) or value(codes).dtype not in _CODES:
        return False
    if not value(codes.args[0]).is_floating_point():
        return False
    product, steps = _unclamped(codes.args[0])
    for y, factor, power in scalings(product):
        if norm := editor.made.get(peel(y)) or find_norm(y):
            editor.seen.add(norm.root)
            format, static, scales = _format(codes, norm, y, factor, power, product)
            _check_steps(format, *steps)
            fuse_site(editor, norm, y, codes, format, static, scales)
            return True
    raise Left("it quantises something other than a scaled RMSNorm")


def fuse_site(
    editor: Editor,
    norm: Norm,
    y: Node,
    codes: Node,
    format: Format,
    static: Node | None,
    scales: list[Node],
) -> None:
    """Replace the codes and scales of the norm's output y. Equal quantisers share one call."""
    key = (norm.root, format, static)
    if key not in editor.made and peel(y) in editor.made:
        raise Left("another quantiser took the norm; this one reads its unquantised output")
    new = editor.made.get(key) or _fuse(editor, norm, y, codes, format, static)
    changes = {codes: new["codes"], **{node: new.get("scales") for node in scales}}
    if key not in editor.made:
        changes[peel(y)] = new["normed"]
        changes |= {peel(norm.x): new["sum"]} if "sum" in new else {}
    editor.replace(changes)
    editor.made |= {key: new, new["normed"]: norm, peel(y): norm}


def drop_unread_norms(editor: Editor) -> None:
    """Every call keeps its unquantised output until the graph shows that nothing reads it."""
    for new in editor.made.values():
        if isinstance(new, dict) and not new["normed"].users and new["call"].users:
            call, at = new["call"], 1 + ("sum" in new)
            call.update_arg(_KEEP_NORMED, False)
            call.meta["eager_input_vals"] = (torch.fx.map_arg(call.args, value), {})
            del value(call)[at]
            for user in list(call.users):
                user.update_arg(1, min(user.args[1], at))


def _fuse(
    editor: Editor, norm: Norm, y: Node, codes: Node, format: Format, static: Node | None
) -> dict[str, Any]:
    x, residual, weight, gemma = norm.x, None, norm.weight, False
    for a, b in operands(x, aten.add):
        if covers(a, peel(norm.x)) and covers(b, peel(norm.x)):
            stored = value(source(a)).dtype
            if value(source(b)).dtype == stored and value(norm.x).dtype in (stored, torch.float32):
                x, residual = source(a), source(b)
        break
    for offset, one in operands(weight, aten.add):
        if constant(one) == 1 and covers(offset, peel(norm.weight)):
            weight, gemma = source(offset), True
    if upstream([weight, static]) & {norm.root, peel(norm.x)}:
        raise Left(
            "its scale or weight is computed from the tensor itself, as a per-tensor scale is"
        )
    check_precision(codes, [x, residual, weight, static, norm.eps], value(x).dtype)
    x, residual = editor.rows(x, norm.shape), residual and editor.rows(residual, norm.shape)
    weight = editor.rows(weight, norm.shape[-1:])
    call = editor.fused(
        "rms_norm_quant", x, weight, residual, static, None, gemma, True, *format, eps=norm.eps
    )
    names = ["codes", *["scales"] * (not static), *["sum"] * bool(residual), "normed"]
    return {"call": call} | {n: editor.call(operator.getitem, call, i) for i, n in enumerate(names)}


def _unclamped(node: Any) -> tuple[Any, tuple[Any, Any, bool]]:
    """The product behind a cast, with its clamp's bounds and whether it is rounded."""
    low, high, rounded = -math.inf, math.inf, False
    while calls(node := peel(node), aten.clamp, aten.clamp_min, aten.clamp_max, aten.round):
        if calls(node, aten.round):
            if node.kwargs:
                break
            rounded = True
        elif bounds := _bounds(node):
            low, high = max(low, bounds[0]), min(high, bounds[1])
        else:
            break
        node = node.args[0]
    return node, (low, high, rounded)


def _bounds(clamp: Node) -> tuple[float, float] | None:
    low, high = (*[None] * calls(clamp, aten.clamp_max), *clamp.args[1:], None, None)[:2]
    least = -math.inf if low is None else constant(low)
    most = math.inf if high is None else constant(high)
    return None if least is None or most is None or clamp.kwargs else (least, most)


def _check_steps(format: Format, low: float, high: float, rounded: bool) -> None:
    limit = format.qmax
    if rounded != (format.dtype == torch.int8):
        raise Left("it rounds FP8 codes to whole numbers" if rounded else "it truncates its codes")
    exact = (low, high) == (-limit, limit)
    if low > -limit or high < limit or (format.quant == "fp8_static" and not exact):
        raise Left(f"its codes saturate at {low:g} and {high:g}, and the op's at ±{limit:g}")


def _format(
    codes: Node, norm: Norm, y: Node, factor: Any, power: int, product: Node
) -> tuple[Format, Node | None, list[Node]]:
    """The recipe, its static scale if it has one, and the nodes that hold its dynamic scales."""
    dtype, group = value(codes).dtype, value(y).shape[-1]
    format = Format("int8_per_token")
    if dtype != torch.int8:
        format = Format("fp8_per_token", fp8_dtype=dtype)
    scale = _scale(factor)
    if not scale or not _measures(scale.peak, y) or not per_row(factor, y):
        return format._replace(quant="fp8_static"), _static(factor, power, dtype), []
    if scale.power * power != -1 or not math.isclose(
        scale.factor**power, format.qmax, rel_tol=1e-6
    ):
        raise Left(f"its scale does not map the largest magnitude to {format.qmax:g}")
    if scale.floor / format.qmax > _FLOOR:
        raise Left(f"it keeps its scale above {scale.floor / format.qmax:g}, and the op does not")
    scales = list(_scales(scale.peak, format.qmax, product))
    if not equal(group, norm.shape[-1]):
        if dtype == torch.int8 or group not in (64, 128) or not equal(norm.shape[-1] % group, 0):
            raise Left(f"the op has no {dtype} groups of {group} for rows of {norm.shape[-1]}")
        turned = any(calls(user, aten.permute, aten.t) for node in scales for user in node.users)
        layout = "column" if turned else "row"
        format = format._replace(quant="fp8_per_group", group_size=int(group), scale_layout=layout)
    return format, None, scales


def _static(factor: Any, power: int, dtype: torch.dtype) -> Node:
    for inverse, one in [*operands(factor, aten.mul), (factor, 1)]:
        if constant(one) == 1 and calls(peel(inverse), aten.reciprocal):
            factor, power = peel(inverse).args[0], -power
            break
    given = value(factor)
    if not isinstance(given, Tensor) or not equal(given.numel(), 1) or power != -1:
        raise Left("it divides neither by one tensor's number nor by a multiple of the row maximum")
    if dtype == torch.int8:
        raise Left("the op has no static INT8")
    return source(factor)


def _measures(peak: Node, y: Node) -> bool:
    sizes = _maximised(peak)
    while _replaces_non_finite(sizes):
        sizes = peel(sizes).args[2]
    if not sizes or not calls(peel(sizes), aten.abs) or not covers(sizes, y):
        return False
    return peel(peel(sizes).args[0]) is peel(y)


def _replaces_non_finite(node: Any) -> bool:
    """Whether this is a step of `nan_to_num`, which vLLM's group quantiser applies on CUDA."""
    if not calls(peel(node), aten.where):
        return False
    test = peel(node).args[0]
    if calls(test, aten.eq):
        return test.args[1] in (math.inf, -math.inf)
    return calls(test, aten.isnan) or (calls(test, aten.ne) and test.args[0] is test.args[1])


def _maximised(node: Any) -> Node | None:
    if calls(node, operator.getitem) and node.args[1] == 0:
        return reduced(node.args[0], aten.max)
    return reduced(node, aten.amax)


def _scale(node: Any) -> _Scale | None:
    node = peel(node)
    if _maximised(node):
        return _Scale(node)
    if not calls(node, aten.mul, aten.div, aten.reciprocal, aten.clamp, aten.clamp_min):
        return None
    unary = not calls(node, aten.mul, aten.div)
    number = None if unary or node.kwargs else constant(node.args[1])
    if not (unary or number) or not (inner := _scale(node.args[0])):
        return None
    if not equal(value(node).numel(), value(inner.peak).numel()):
        return None
    if number:
        return inner._replace(factor=inner.factor * number ** (1 if calls(node, aten.mul) else -1))
    if calls(node, aten.reciprocal):
        return inner._replace(factor=1 / inner.factor, power=-inner.power)
    if not (bounds := _bounds(node)):
        raise Left("its scale is clamped to a number that is known only at run time")
    if bounds[1] < math.inf or inner.power != 1 or inner.factor < 0:
        return None
    return inner._replace(floor=max(inner.floor, bounds[0] / inner.factor))


def _scales(node: Node, qmax: float, product: Node, replaced: bool = False) -> Iterator[Node]:
    """The nodes from `node` on that hold the scale. Codes and scales must change together."""
    scale = _scale(node)
    assert scale
    if scale.power == 1 and math.isclose(scale.factor * qmax, 1, rel_tol=1e-6):
        replaced = scale.floor / qmax <= _FLOOR
        if replaced:
            yield node
    for user in node.users:
        if _scale(user) and not _maximised(user):
            yield from _scales(user, qmax, product, replaced)
        elif not replaced and user is not product and not calls(user, aten.sym_size):
            raise Left("something else reads the row maximum or the inverse scale")
