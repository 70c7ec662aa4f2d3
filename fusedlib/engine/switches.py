"""The places in a layer where a fusion can be switched on."""

from typing import Any

from torch import Tensor

from fusedlib.engine import best_peers as peers
from fusedlib.engine import unfused
from fusedlib.engine.cache import Batch, Cache
from fusedlib.engine.linear import Linear
from fusedlib.engine.ops import Ops
from fusedlib.ops.fp8_linear import KERNEL_TOKENS
from fusedlib.reference.formats import Format, Quantized
from fusedlib.reference.quant import default_fp8
from fusedlib.reference.weights import Norm


class LayerSwitches:
    """Sends each site to its fused op if `ops` has one, and else down the unfused path.

    With `best_peers`, that path is the module of that name.
    """

    def __init__(self, ops: Ops, best_peers: bool = False) -> None:
        self.ops, self.best_peers = ops, best_peers
        self._plain = peers if best_peers else unfused

    def add_norm_quant(
        self, x: Tensor, residual: Tensor, norm: Norm, format: Format, keep_normed: bool
    ) -> Quantized:
        options = {"eps": norm.eps, "keep_normed": keep_normed, **_keywords(format, x)}
        if "rms_norm_quant" in self.ops:
            return self.ops["rms_norm_quant"](x, norm.weight, residual=residual, **options)
        return self._plain.add_norm_quant(x, residual, weight=norm.weight, **options)

    def linear(self, layer: Linear, x: Tensor | Quantized) -> Tensor:
        if not layer.format:
            return layer(x)
        codes = x if isinstance(x, Quantized) else self.quantize(x, layer.format, False)
        return self.multiply(layer, codes, False)

    def gate(self, layer: Linear, x: Tensor | Quantized, format: Format | None) -> Any:
        """SwiGLU's first half. If the second takes a `format`, the result is in it."""
        if not format:
            return unfused.silu_mul(self.linear(layer, x))
        if isinstance(x, Quantized) and self._streams(x):
            return self.quantize(self.multiply(layer, x, True), format, False)
        return self.quantize(self.linear(layer, x), format, True)

    def _streams(self, x: Quantized) -> bool:
        return "fp8_linear" in self.ops and len(x.values) <= KERNEL_TOKENS

    def multiply(self, layer: Linear, x: Quantized, gated: bool) -> Tensor:
        if not self._streams(x):
            return layer(x)
        options = {"bias": layer.weight.bias, "out_dtype": layer.dtype, "gated": gated}
        return self.ops["fp8_linear"](x.values, x.scales, *layer.weight[:2], **options)

    def quantize(self, x: Tensor, format: Format, gated: bool) -> Quantized:
        if "silu_mul_quant" in self.ops:
            return self.ops["silu_mul_quant"](x.flatten(1), gated=gated, **_keywords(format, x))
        return (self._plain.silu_mul if gated else self._plain.quant)(x, format=format)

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
            return self.ops["rope_cache"](batch.positions, q, k, v, **options)[0]
        if self.best_peers:
            return peers.rope_cache(batch.positions, qkv, batch.rows, **options)
        q, k = self.rotate(batch.positions, qkv, table, q.shape[1], norm)
        batch.write(cache, v, k)
        return q

    def rotate(
        self, positions: Tensor, qkv: Tensor, table: Tensor, q_heads: int, norm: Norm | None
    ) -> tuple[Tensor, ...]:
        """q and k of qkv [tokens, heads, head_dim], normalised if there is a norm, then rotated."""
        kv_heads = (qkv.shape[1] - q_heads) // 2
        if norm and "qk_norm_rope" in self.ops:
            tensors = (positions, qkv.flatten(1), table, norm.weight[0], norm.weight[-1])
            options = {"num_q_heads": q_heads, "num_kv_heads": kv_heads, "eps": norm.eps}
            out = self.ops["qk_norm_rope"](*tensors, **options, style="neox")
            return out.view_as(qkv).split([q_heads, kv_heads, kv_heads], 1)[:2]
        qk, sizes = qkv[:, :-kv_heads], [q_heads, kv_heads]
        if "rope" in self.ops:
            qk = unfused.norm(qk, **norm._asdict()) if norm else qk
            return self.ops["rope"](positions, *qk.split(sizes, 1), table, style="neox")
        if norm:
            qk = unfused.norm_rope(positions, qk, table=table, weight=norm.weight, eps=norm.eps)
            return qk.split(sizes, 1)
        return unfused.rope(positions, qk, table=table).split(sizes, 1)

    def rotate_tail(
        self, positions: Tensor, q: Tensor, k: Tensor, table: Tensor, style: str
    ) -> tuple[Tensor, Tensor]:
        """MLA's RoPE: the last channels of each q head, and the one k head that all share."""
        if "rope" not in self.ops:
            return unfused.rope_tail(positions, q, k, table=table, style=style)
        tail = q[..., -table.shape[1] :]
        turned, k = self.ops["rope"](positions, tail, k, table, style=style)
        if turned.data_ptr() != tail.data_ptr():
            tail.copy_(turned)
        return q, k

    def norm_latents(
        self, q: Tensor, kv: Tensor, q_norm: Norm, kv_norm: Norm, format: Format
    ) -> tuple[Quantized, Tensor]:
        options = {"eps": q_norm.eps, "kv_eps": kv_norm.eps, **_keywords(format, q)}
        if "mla_norm_quant" in self.ops:
            return self.ops["mla_norm_quant"](q, kv, q_norm.weight, kv_norm.weight, **options)
        weights = {"q_weight": q_norm.weight, "kv_weight": kv_norm.weight}
        return unfused.mla_norm_quant(q, kv, **weights, **options)

    def route(self, logits: Tensor, options: dict[str, Any]) -> tuple[Tensor, Tensor]:
        if "grouped_topk" in self.ops:
            return self.ops["grouped_topk"](logits, **options)
        return unfused.grouped_topk(logits, **options)


def _keywords(format: Format, x: Tensor) -> dict[str, Any]:
    grouped = {"group_size": format.group_size, "scale_layout": format.scale_layout}
    unusual = {} if format.fp8_dtype == default_fp8(x) else {"fp8_dtype": format.fp8_dtype}
    return {"quant": format.quant, **(grouped if format.group else {}), **unusual}
