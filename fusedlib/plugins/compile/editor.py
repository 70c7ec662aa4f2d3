"""Writing to a graph, so that each new node carries what Inductor needs to lower it."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._guards import detect_fake_mode
from torch.fx import Graph, Node, map_arg

from fusedlib.errors import InputError
from fusedlib.ops import find
from fusedlib.plugins.compile.graph import aten, equal, is_alias, same_shape, value
from fusedlib.plugins.sites import Left

_library = torch.library.Library("fusedlib", "FRAGMENT")


class Editor:
    """One pass over one graph. Only `replace` rewires, so a rule that gives up does no harm."""

    def __init__(self, graph: Graph, backend: str) -> None:
        self.graph, self.backend = graph, backend
        self.made: dict[Any, Any] = {}
        """What the rules have built, for later sites to share."""
        self.seen: set[Node] = set()
        """The inverse-RMS node of each norm that a site accounts for."""
        self._inputs = graph.find_nodes(op="placeholder")
        self._mode: Any = detect_fake_mode([value(node) for node in self._inputs])
        names = {str(node.target) for node in graph.nodes}
        self._reads_strides = any("as_strided" in n or "auto_functionalized" in n for n in names)

    def call(self, target: Any, *args: Any, **kwargs: Any) -> Node:
        fakes: Any = map_arg((args, kwargs), value)
        try:
            with self._mode:
                result = target(*fakes[0], **fakes[1])
        except InputError as error:
            raise Left(f"the op refuses it: {error}") from None
        node = self.graph.call_function(target, args, kwargs)
        node.meta["val"] = result
        if torch.Tag.needs_exact_strides in getattr(target, "tags", ()):
            node.meta["eager_input_vals"] = fakes  # without it, Inductor may pass any layout
        return node

    def fused(self, name: str, *args: Any, eps: float | Node) -> Node:
        """Call one of fusedlib's ops. `args` are its arguments less eps and the back end."""
        op, with_tensor_eps, at = register(name)
        op = with_tensor_eps if isinstance(eps, Node) else op
        return self.call(op, *args[:at], eps, *args[at:], self.backend)

    def reshape(self, node: Node, shape: Sequence[Any]) -> Node:
        if same_shape(value(node).shape, shape):
            return node
        sizes = [self.size(size) for size in shape]
        if sizes.count(-1) > 1:
            raise Left("two of its sizes are dynamic, and come from no input")
        return self.call(aten.reshape.default, node, sizes)

    def rows(self, node: Node, shape: Sequence[Any]) -> Node:
        """A node in this shape, with the adjacent channels that the ops need."""
        node = self.reshape(node, shape)
        if equal(value(node).stride(-1), 1):
            return node
        return self.call(aten.clone.default, node, memory_format=torch.contiguous_format)

    def size(self, size: Any) -> int | Node:
        """A size as an argument: a literal, one of the inputs' sizes, or else -1."""
        if isinstance(size, int) or size.node.expr.is_number:
            return int(size)
        for node in self._inputs:
            given = value(node)
            if isinstance(given, torch.SymInt) and equal(given, size):
                return node
            for dim, extent in enumerate(given.shape if isinstance(given, Tensor) else ()):
                if equal(extent, size):
                    return self.call(aten.sym_size.int, node, dim)
        return -1

    def replace(self, changes: Mapping[Node, Node]) -> None:
        """Give each old node's readers the new one's elements, in the shape that they expect.

        A reader of more precision than the new node has keeps the old arithmetic.
        """
        pending, swaps = list(changes.items()), []
        while pending:
            old, new = pending.pop()
            want, have = value(old), value(new)
            if want.dtype != have.dtype:
                pending += [(user, new) for user in old.users if is_alias(user)]
            if want.dtype == have.dtype or want.itemsize < have.itemsize:
                swaps.append((old, self._like(old, new)))
        for old, new in swaps:
            old.replace_all_uses_with(new)

    def _like(self, old: Node, new: Node) -> Node:
        want = value(old)
        new = self.reshape(new, want.shape)
        if value(new).dtype != want.dtype:
            new = self.call(torch.ops.prims.convert_element_type.default, new, want.dtype)
        strides = zip(want.shape, want.stride(), value(new).stride(), strict=True)
        if self._reads_strides and not all(equal(n, 1) or equal(a, b) for n, a, b in strides):
            raise Left("the op's result has other strides, and the graph reads raw memory")
        return new


@cache
def register(name: str) -> tuple[Any, Any, int]:
    """One of fusedlib's torch ops, its form for an eps that is a tensor, and the place of eps."""
    find(name)  # importing an op registers it
    op = getattr(torch.ops.fusedlib, name).default
    at = [argument.name for argument in op._schema.arguments].index("eps")
    return op, _with_tensor_eps(op, at), at


def _with_tensor_eps(op: Any, at: int) -> Any:
    """The op for dynamic=True, under which a module's eps enters the graph as a CPU tensor."""
    name = f"{op._opname}_tensor_eps"
    signature = str(op._schema).removeprefix(op._schema.name).replace("float eps", "Tensor eps")
    _library.define(name + signature, tags=op.tags)

    def run(*args: Any) -> Any:
        return op(*args[:at], args[at].item(), *args[at + 1 :])

    def trace(*args: Any) -> Any:
        return op(*args[:at], 0.0, *args[at + 1 :])

    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"fusedlib::{name}", trace, lib=_library)
    return getattr(torch.ops.fusedlib, name).default
