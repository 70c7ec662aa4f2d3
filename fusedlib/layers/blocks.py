"""The attention, MLP and MoE blocks of a decode step."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fusedlib.errors import InputError
from fusedlib.layers.weights import Attention, Mlp, Moe, PagedCache
from fusedlib.ops.decode_attention import decode_attention
from fusedlib.ops.experts import experts
from fusedlib.ops.grouped_topk import grouped_topk
from fusedlib.ops.linear import linear
from fusedlib.reference.weights import Weight

AllReduce = Callable[[Tensor], Tensor]


def attention_block(
    x: Tensor,
    attention: Attention,
    cache: PagedCache,
    positions: Tensor,
    *,
    all_reduce: AllReduce | None = None,
    backend: str = "auto",
) -> Tensor:
    """Norm and QKV projection; QK-norm, RoPE, cache write and attention; output projection."""
    a, chained = attention, _chained(backend)
    qkv = linear(x, a.qkv, norm=a.norm, **chained).unflatten(1, (a.heads + 2 * a.kv_heads, -1))
    q, k, v = qkv.split([a.heads, a.kv_heads, a.kv_heads], 1)
    heads = decode_attention(
        q, cache.keys, cache.values, cache.block_table, cache.lengths, scale=a.scale,
        k_scale=cache.k_scale, v_scale=cache.v_scale, k=k, v=v, positions=positions,
        table=a.table, style=a.style, **_head_norms(a), **chained,
    ).flatten(1)  # fmt: skip
    y = linear(heads, a.output, scale=a.multiplier, residual=None if all_reduce else x, **chained)
    return x + all_reduce(y) if all_reduce else y


def mlp_block(
    x: Tensor, mlp: Mlp, *, all_reduce: AllReduce | None = None, backend: str = "auto"
) -> Tensor:
    """Norm, gate, up and SwiGLU; down projection."""
    y = _mlp(x, mlp, mlp.gate_up, mlp.down, None if all_reduce else x, backend)
    return x + all_reduce(y) if all_reduce else y


def moe_block(
    x: Tensor,
    moe: Moe,
    *,
    padding: Tensor | None = None,
    all_reduce: AllReduce | None = None,
    backend: str = "auto",
) -> Tensor:
    """The shared experts, if any; norm and router; top-k; the routed experts.

    padding: bool [tokens]. These rows go to no routed expert, so they read no weights.
    """
    y, chained = None if all_reduce else x, _chained(backend)
    if moe.shared:
        y = _mlp(x, moe, *moe.shared, y, backend)
    logits = linear(x, moe.router, norm=moe.norm, out_dtype=torch.float32, **chained)
    weights, ids = grouped_topk(logits, **moe.routing, padding=padding, backend=backend)
    y = experts(
        x, moe.gate_up, moe.down, weights, ids, norm=moe.norm, scale=moe.multiplier, residual=y,
        **chained,
    )  # fmt: skip
    return x + all_reduce(y) if all_reduce else y


def _mlp(
    x: Tensor, of: Mlp | Moe, gate_up: Weight, down: Weight, residual: Tensor | None, backend: str
) -> Tensor:
    inner = linear(x, gate_up, norm=of.norm, gated=True, **_chained(backend))
    return linear(inner, down, scale=of.multiplier, residual=residual, **_chained(backend))


def _chained(backend: str) -> dict[str, Any]:
    return {"constant": True, "backend": backend}


def _head_norms(attention: Attention) -> dict[str, Any]:
    q, k = attention.q_norm, attention.k_norm
    if q is None and k is None:
        return {}
    if q is None or k is None or q.eps != k.eps:
        raise InputError("attention: q_norm and k_norm go together, with the same eps")
    return {"q_weight": q.weight, "k_weight": k.weight, "eps": q.eps}
