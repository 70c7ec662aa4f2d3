"""The callables that an arm switches on, by fusion name, and the count of their launches."""

import inspect
import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import partial, wraps
from typing import Any

from torch import Tensor

from fusedlib.errors import InputError
from fusedlib.evidence.model_records import DECODE_LAYER
from fusedlib.ops import OPS, calls, find

Ops = Mapping[str, Callable[..., Any]]
"""Fusion names, each with a callable that has that op's signature."""
Call = tuple[tuple[Any, ...], dict[str, Any]]

GLUE = ("rms_norm_quant", "rope_cache", "silu_mul_quant", "fp8_linear")
"""What "decode_layer" also switches on, for the work that its blocks leave, such as prompts."""
SITES = (*GLUE, "rope", "qk_norm_rope", "mla_norm_quant", "grouped_topk")


def check_names(names: Iterable[str]) -> None:
    for name in names:
        if name not in (known := (*SITES, DECODE_LAYER)):
            raise InputError(f"fusion {name!r} has no switch; choose from {', '.join(known)}")


def fused_ops(fusions: str | Iterable[str], backend: str = "auto") -> Ops:
    """fusedlib's own op for each fusion, in its in-place form where it has one.

    The callable of "decode_layer" gets a block of `fusedlib.layers`, then that block's arguments.
    """
    names = [fusions] if isinstance(fusions, str) else list(fusions)
    check_names(names)
    ops = {name: find(_forms(name)[-1]) for name in names if name != DECODE_LAYER}
    if DECODE_LAYER in names:
        ops |= {**fused_ops(GLUE), DECODE_LAYER: operator.call}
    return {name: partial(op, backend=backend) for name, op in ops.items()}


def recording(ops: Ops, limit: int = 8) -> tuple[Ops, dict[str, list[Call]]]:
    """Ops that also copy their first `limit` calls' arguments, and the dict of those copies."""
    seen: dict[str, list[Call]] = defaultdict(list)

    def copy(value: Any) -> Any:
        return value.clone() if isinstance(value, Tensor) else value

    def record(name: str, *args: Any, **kwargs: Any) -> Any:
        if len(seen[name]) < limit:
            seen[name].append((tuple(map(copy, args)), {k: copy(v) for k, v in kwargs.items()}))
        return ops[name](*args, **kwargs)

    return {name: wraps(op)(partial(record, name)) for name, op in ops.items()}, seen


def counting(ops: Ops, launches: Counter[str]) -> Ops:
    """Ops that add each call to `launches`, unless it was the PyTorch reference that ran."""

    def count(name: str, *args: Any, **kwargs: Any) -> Any:
        key = "linear" if name == DECODE_LAYER else name, "reference"  # every block has a linear
        before, out = calls[key], ops[name](*args, **kwargs)
        launches[name] += calls[key] == before
        return out

    return {name: op if _is_reference(op) else partial(count, name) for name, op in ops.items()}


def _forms(name: str) -> list[str]:
    """A fusion's public function, then its in-place form if it has one."""
    return [function for function in (name, f"{name}_") if function in OPS[name]]


def _is_reference(op: Callable[..., Any]) -> bool:
    op = inspect.unwrap(op)
    if isinstance(op, partial):
        return _is_reference(op.func)
    return any(op is find(function, "reference") for name in SITES for function in _forms(name))
