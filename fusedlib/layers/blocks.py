"""The attention, MLP and MoE blocks of a decode step."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fusedlib.errors import InputError
from fusedlib.kernels.capture import side_by_side
from fusedlib.layers.weights import Attention, Mlp, Moe, PagedCache
from fusedlib.ops.decode_attention import decode_attention
from fusedlib.ops.experts import experts
from fusedlib.ops.grouped_topk import grouped_topk
from fusedlib.ops.linear import linear
from fusedlib.ops.norms import normed
from fusedlib.reference.weights import Norm, Weight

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
    a, chained = attention, chain_options(backend)
    heads = [a.heads * (1 + a.gated), a.kv_heads, a.kv_heads]
    qkv = linear(x, a.qkv, norm=a.norm, **chained)
    q, k, v = qkv.unflatten(1, (sum(heads), -1)).split(heads, 1)
    q, gate = (q[:, 0::2], q[:, 1::2]) if a.gated else (q, None)
    inner = decode_attention(
        q, cache.keys, cache.values, cache.block_table, cache.lengths, scale=a.scale,
        k_scale=cache.k_scale, v_scale=cache.v_scale, k=k, v=v, positions=positions,
        table=a.table, style=a.style, window=a.window, sinks=a.sinks, gate=gate,
        tokens_each=len(x) // len(cache.lengths) if len(x) else 1, **_head_norms(a), **chained,
    ).flatten(1)  # fmt: skip
    return add_output(x, inner, a.output, a.multiplier, a.after, all_reduce, backend)


def mlp_block(
    x: Tensor, mlp: Mlp, *, all_reduce: AllReduce | None = None, backend: str = "auto"
) -> Tensor:
    """Norm, gate, up and activation; down projection."""
    gated: dict[str, Any] = {"gated": True, "activation": mlp.activation}
    inner = linear(x, mlp.gate_up, norm=mlp.norm, **gated, **chain_options(backend))
    return add_output(x, inner, mlp.down, mlp.multiplier, mlp.after, all_reduce, backend)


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
    y, chained = None if all_reduce else x, chain_options(backend)
    project: Callable[..., Tensor] = partial(linear, x, norm=moe.norm, **chained)

    def routed(residual: Tensor | None) -> Tensor:
        logits = project(moe.router, out_dtype=torch.float32)
        weights, ids = grouped_topk(logits, **moe.routing, padding=padding, backend=backend)
        return experts(
            x, moe.gate_up, moe.down, weights, ids, norm=moe.norm, scale=moe.multiplier,
            residual=residual, **moe.activation or {}, **chained,
        )  # fmt: skip

    def shared(gate_up: Weight) -> tuple[Tensor, Tensor | None]:
        gate = moe.shared_gate and project(moe.shared_gate, out_dtype=torch.float32)
        return project(gate_up, gated=True), gate

    if moe.shared:
        begun, y = side_by_side(x, partial(shared, moe.shared[0]), partial(routed, y))
        inner, gate = begun
        y = linear(inner, moe.shared[1], gate=gate, scale=moe.multiplier, residual=y, **chained)
    else:
        y = routed(y)
    return x + all_reduce(y) if all_reduce else y


def add_output(
    x: Tensor,
    inner: Tensor,
    weight: Weight,
    multiplier: float,
    after: Norm | None,
    all_reduce: AllReduce | None,
    backend: str,
) -> Tensor:
    """A block's last projection, added to the stream: in one launch if nothing comes between."""
    if not (all_reduce or after):
        return linear(inner, weight, scale=multiplier, residual=x, **chain_options(backend))
    y = linear(inner, weight, **chain_options(backend))
    y = all_reduce(y) if all_reduce else y
    return torch.add(x, normed(y, after, backend), alpha=multiplier)


def chain_options(backend: str) -> dict[str, Any]:
    """The keywords of an op in the step, whose weights no kernel writes."""
    return {"constant": True, "backend": backend}


def _head_norms(attention: Attention) -> dict[str, Any]:
    q, k = attention.q_norm, attention.k_norm
    if q is None and k is None:
        return {}
    if q is None or k is None or (q.eps, q.gemma) != (k.eps, k.gemma):
        raise InputError("attention: q_norm and k_norm go together, with the same eps and gemma")
    return {"q_weight": q.weight, "k_weight": k.weight, "eps": q.eps, "gemma": q.gemma}
