"""The places in a layer where a fusion can be switched on, and the count of its launches."""

import inspect
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import partial, wraps
from typing import Any, TypeVar, cast

from torch import Tensor

from fusedlib import ops as public
from fusedlib.engine import best_peers as peers
from fusedlib.engine import unfused
from fusedlib.engine.cache import Batch, Cache
from fusedlib.engine.linear import Fp8Linear, Linear
from fusedlib.engine.weights import Norm
from fusedlib.errors import InputError
from fusedlib.evidence.model_records import CHAIN, DECODE_LAYER
from fusedlib.ops.fp8_linear import KERNEL_TOKENS
from fusedlib.reference.formats import Format, Quantized
from fusedlib.reference.quant import default_fp8

Ops = Mapping[str, Callable[..., Any]]
"""Fusion names, each with a callable that has that op's signature."""
Call = tuple[tuple[Any, ...], dict[str, Any]]
Method = TypeVar("Method", bound=Callable[..., Any])

PUBLIC_OPS = {
    "rms_norm_quant": "rms_norm_quant",
    "rope": "rope_",
    "grouped_topk": "grouped_topk",
    "qk_norm_rope": "qk_norm_rope_",
    "mla_norm_quant": "mla_norm_quant",
    "rope_cache": "rope_cache_",
    "silu_mul_quant": "silu_mul_quant",
    "fp8_linear": "fp8_linear",
}


def check_names(names: Iterable[str]) -> None:
    for name in names:
        if name not in PUBLIC_OPS:
            raise InputError(f"fusion {name!r} has no switch; choose from {', '.join(PUBLIC_OPS)}")


def fused_ops(fusions: str | Iterable[str], backend: str = "auto") -> Ops:
    """fusedlib's own op for each fusion, in its in-place form where it has one.

    "decode_layer" stands for the four fusions that together do all of a layer but its attention.
    """
    given = [fusions] if isinstance(fusions, str) else fusions
    names = [name for word in given for name in (CHAIN if word == DECODE_LAYER else [word])]
    check_names(names)
    return {name: partial(public.find(PUBLIC_OPS[name]), backend=backend) for name in names}


def recording(ops: Ops, limit: int = 8) -> tuple[Ops, dict[str, list[Call]]]:
    """Ops that also copy their first `limit` calls' arguments, and the dict of those copies."""
    calls: dict[str, list[Call]] = defaultdict(list)

    def copy(value: Any) -> Any:
        return value.clone() if isinstance(value, Tensor) else value

    def record(name: str, *args: Any, **kwargs: Any) -> Any:
        if len(calls[name]) < limit:
            calls[name].append((tuple(map(copy, args)), {k: copy(v) for k, v in kwargs.items()}))
        return ops[name](*args, **kwargs)

    return {name: wraps(op)(partial(record, name)) for name, op in ops.items()}, calls


def _site(*fusions: str) -> Callable[[Method], Method]:
    """Mark a method as the work that these fusions replace, so that it can be replayed alone."""

    def decorate(method: Method) -> Method:
        @wraps(method)
        def call(self: "Switches", *args: Any) -> Any:
            if self.traced.intersection(fusions):
                self.trace.append(partial(method, self, *args))
            return method(self, *args)

        return cast(Method, call)

    return decorate


class Switches:
    """Sends each site to its fused op if `ops` has one, and else down the unfused path.

    With `best_peers`, that path is the module of that name.
    """

    def __init__(
        self,
        ops: Ops,
        traced: Iterable[str] = (),
        best_peers: bool = False,
        attention: str = "triton",
    ) -> None:
        self.ops, self.best_peers, self.attention = dict(ops), best_peers, attention
        self._plain = peers if best_peers else unfused
        self.launches: Counter[str] = Counter()
        self.traced = set(traced)
        self.trace: list[Callable[[], Any]] = []
        """The calls made at the sites of the `traced` fusions."""

    @_site("rms_norm_quant")
    def add_norm_quant(
        self, x: Tensor, residual: Tensor, norm: Norm, format: Format, keep_normed: bool
    ) -> Quantized:
        options = {"eps": norm.eps, "keep_normed": keep_normed, **_keywords(format, x)}
        if "rms_norm_quant" in self.ops:
            return self._fused("rms_norm_quant", x, norm.weight, residual=residual, **options)
        return self._plain.add_norm_quant(x, residual, weight=norm.weight, **options)

    def linear(self, layer: Linear, x: Tensor | Quantized) -> Tensor:
        if not isinstance(layer, Fp8Linear):
            return layer(x)
        codes = x if isinstance(x, Quantized) else self._quantize(x, layer.format, False)
        return self._multiply(layer, codes, False)

    def gate(self, layer: Linear, x: Tensor | Quantized, format: Format | None) -> Any:
        """SwiGLU's first half. If the second takes a `format`, the result is in it."""
        if not format:
            return unfused.silu_mul(self.linear(layer, x))
        if isinstance(layer, Fp8Linear) and isinstance(x, Quantized) and self._streams(x):
            return self._quantize(self._multiply(layer, x, True), format, False)
        return self._quantize(self.linear(layer, x), format, True)

    def _streams(self, x: Quantized) -> bool:
        return "fp8_linear" in self.ops and len(x.values) <= KERNEL_TOKENS

    @_site("fp8_linear")
    def _multiply(self, layer: Fp8Linear, x: Quantized, gated: bool) -> Tensor:
        if not self._streams(x):
            return layer(x)
        options = {"bias": layer.bias, "out_dtype": layer.dtype, "gated": gated}
        return self._fused("fp8_linear", x.values, x.scales, *layer.stored, **options)

    @_site("silu_mul_quant", "fp8_linear")  # the linear's epilogue takes SiLU-mul from here
    def _quantize(self, x: Tensor, format: Format, gated: bool) -> Quantized:
        if "silu_mul_quant" in self.ops:
            return self._fused("silu_mul_quant", x.flatten(1), gated=gated, **_keywords(format, x))
        return (self._plain.silu_mul if gated else self._plain.quant)(x, format=format)

    @_site("rope_cache")
    def rotate_and_cache(
        self, batch: Batch, qkv: Tensor, table: Tensor, norm: Norm | None, cache: Cache
    ) -> Tensor:
        """As `rotate`, but k goes into the cache with v, and only q is returned."""
        kv_heads = cache.keys.shape[1]
        q, k, v = qkv.split([qkv.shape[1] - 2 * kv_heads, kv_heads, kv_heads], 1)
        options: dict[str, Any] = {"style": "neox", "table": table}
        options |= {"key_cache": cache.keys, "value_cache": cache.values}
        if norm:
            options |= {"q_weight": norm.weight[0], "k_weight": norm.weight[-1], "eps": norm.eps}
        if "rope_cache" in self.ops:
            options["slots"] = batch.rows
            return self._fused("rope_cache", batch.positions, q, k, v, **options)[0]
        if self.best_peers:
            return peers.rope_cache(batch.positions, qkv, batch.rows, **options)
        q, k = self.rotate(batch.positions, qkv, table, q.shape[1], norm)
        batch.write(cache, v, k)
        return q

    @_site("rope", "qk_norm_rope")
    def rotate(
        self, positions: Tensor, qkv: Tensor, table: Tensor, q_heads: int, norm: Norm | None
    ) -> tuple[Tensor, ...]:
        """q and k of qkv [tokens, heads, head_dim], normalised if there is a norm, then rotated."""
        kv_heads = (qkv.shape[1] - q_heads) // 2
        if norm and "qk_norm_rope" in self.ops:
            tensors = (positions, qkv.flatten(1), table, norm.weight[0], norm.weight[-1])
            options = {"num_q_heads": q_heads, "num_kv_heads": kv_heads, "eps": norm.eps}
            out = self._fused("qk_norm_rope", *tensors, **options, style="neox")
            return out.view_as(qkv).split([q_heads, kv_heads, kv_heads], 1)[:2]
        qk, sizes = qkv[:, :-kv_heads], [q_heads, kv_heads]
        if "rope" in self.ops:
            qk = unfused.norm(qk, **norm._asdict()) if norm else qk
            return self._fused("rope", positions, *qk.split(sizes, 1), table, style="neox")
        if norm:
            return unfused.norm_rope(positions, qk, table=table, **norm._asdict()).split(sizes, 1)
        return unfused.rope(positions, qk, table=table).split(sizes, 1)

    @_site("rope")
    def rotate_tail(
        self, positions: Tensor, q: Tensor, k: Tensor, table: Tensor, style: str
    ) -> tuple[Tensor, Tensor]:
        """MLA's RoPE: the last channels of each q head, and the one k head that all share."""
        if "rope" not in self.ops:
            return unfused.rope_tail(positions, q, k, table=table, style=style)
        tail = q[..., -table.shape[1] :]
        turned, k = self._fused("rope", positions, tail, k, table, style=style)
        if turned.data_ptr() != tail.data_ptr():
            tail.copy_(turned)
        return q, k

    @_site("mla_norm_quant")
    def norm_latents(
        self, q: Tensor, kv: Tensor, q_norm: Norm, kv_norm: Norm, format: Format
    ) -> tuple[Quantized, Tensor]:
        options = {"eps": q_norm.eps, "kv_eps": kv_norm.eps, **_keywords(format, q)}
        if "mla_norm_quant" in self.ops:
            return self._fused("mla_norm_quant", q, kv, q_norm.weight, kv_norm.weight, **options)
        weights = {"q_weight": q_norm.weight, "kv_weight": kv_norm.weight}
        return unfused.mla_norm_quant(q, kv, **weights, **options)

    @_site("grouped_topk")
    def route(self, logits: Tensor, options: dict[str, Any]) -> tuple[Tensor, Tensor]:
        if "grouped_topk" in self.ops:
            return self._fused("grouped_topk", logits, **options)
        return unfused.grouped_topk(logits, **options)

    def _fused(self, name: str, *args: Any, **kwargs: Any) -> Any:
        """Call an op, and count a launch unless it was the PyTorch reference that ran."""
        op, before = self.ops[name], public.calls[name, "reference"]
        out = op(*args, **kwargs)
        if public.calls[name, "reference"] == before and not _is_reference(op):
            self.launches[name] += 1
        return out


def _is_reference(op: Callable[..., Any]) -> bool:
    op = inspect.unwrap(op)
    if isinstance(op, partial):
        return _is_reference(op.func)
    names = {*PUBLIC_OPS.values(), "rope", "qk_norm_rope"}
    return any(op is public.find(name, "reference") for name in names)


def _keywords(format: Format, x: Tensor) -> dict[str, Any]:
    grouped = {"group_size": format.group_size, "scale_layout": format.scale_layout}
    unusual = {} if format.fp8_dtype == default_fp8(x) else {"fp8_dtype": format.fp8_dtype}
    return {"quant": format.quant, **(grouped if format.group else {}), **unusual}
