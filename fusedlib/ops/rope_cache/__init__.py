"""RoPE together with the write into the KV cache."""

from typing import Any

import torch
from torch import Tensor

from fusedlib.arguments import (
    FLOATS,
    INDICES,
    as_writable_tokens,
    check_positive,
    check_rows,
    check_tensor,
    number,
)
from fusedlib.errors import InputError
from fusedlib.ops.declare import op
from fusedlib.ops.dispatch import SHAPES, implementation
from fusedlib.ops.overlap import check_apart
from fusedlib.ops.rope import check_rope
from fusedlib.reference.formats import FP8


@op(mutates=("q", "k", "key_cache", "value_cache"))
def rope_cache_(
    positions: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    table: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slots: Tensor,
    *,
    style: str = "neox",
    q_weight: Tensor | None = None,
    k_weight: Tensor | None = None,
    eps: float | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    backend: str = "auto",
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Rotate q and k [tokens, heads, head_dim] in place as `rope_` does, and cache k and v.

    v: its heads may be a multiple of head_dim wide. For MLA, it is the latent [tokens, 1, 512].
    key_cache, value_cache: [blocks, block_size, heads, width] or [slots, heads, width], with any
        strides between heads and slots. They have q's dtype, or are FP8.
    slots: each token's place in the caches, all different. A token with a negative slot, or past
        the end of `slots`, is padding: it is not cached, and its position may be anything.
        A slot past the caches' end is an error on the CPU, and writes nothing on a GPU.
    q_weight, k_weight, eps: first RMS-normalise each head of q and k.
    k_scale, v_scale: an FP8 cache holds x / scale. Each is float32: one number, or one a head.
        One that is not positive and finite is an error on the CPU, and caches NaN on a GPU.

    Returns q, k and the two caches.
    """
    _check_heads(q, k, v)
    check_rope(positions, q, k, table, None, style, SHAPES)
    key_cache = _paged("key_cache", key_cache, k, (q.dtype, *FP8))
    value_cache = _paged("value_cache", value_cache, v, (key_cache.dtype,))
    if value_cache.shape[:2] != key_cache.shape[:2]:
        raise InputError(
            f"value_cache must have key_cache's blocks and block size {list(key_cache.shape[:2])}; "
            f"got {list(value_cache.shape[:2])}"
        )
    check_tensor("slots", slots, INDICES, q.device)
    if slots.dim() != 1 or slots.shape[0] > q.shape[0]:
        raise InputError(f"slots must be [{q.shape[0]}] or shorter; got {list(slots.shape)}")
    eps = _check_norm(q, q_weight, k_weight, eps)
    head_dim = q.shape[2]
    _check_scale("k_scale", k_scale, key_cache, head_dim)
    _check_scale("v_scale", v_scale, value_cache, head_dim)
    q, k = as_writable_tokens("q", q, 2), as_writable_tokens("k", k, 2)
    v, value_cache = _as_heads("v", v, head_dim), _as_heads("value_cache", value_cache, head_dim)
    if backend == SHAPES:
        return q, k, key_cache, value_cache
    optional = {"q_weight": q_weight, "k_weight": k_weight, "k_scale": k_scale, "v_scale": v_scale}
    written = {"q": q, "k": k, "key_cache": key_cache, "value_cache": value_cache}
    check_apart(written, v=v, positions=positions, table=table, slots=slots, **optional)
    if q.is_cpu:
        _check_slots(slots, key_cache.shape[0] * key_cache.shape[1])
        check_positive(k_scale=k_scale, v_scale=v_scale)
        cached = (slots >= 0).nonzero()[:, 0]
        check_rope(positions[cached], q[cached], None, table, None, style, backend)
    return implementation("rope_cache_", backend, q.device)(
        positions, q, k, v, table, key_cache, value_cache, slots, style=style, eps=eps, **optional
    )


def _check_heads(q: Tensor, k: Tensor, v: Tensor) -> None:
    check_rows("q", q)
    for name, x in (("q", q), ("k", k), ("v", v)):
        check_rows(name, x, (q.dtype,), q.device)
        if x.dim() != 3:
            raise InputError(f"{name} must be [tokens, heads, width]; got {list(x.shape)}")
    if v.shape[:2] != k.shape[:2] or v.shape[2] % k.shape[2]:
        raise InputError(
            f"v must be like k {list(k.shape)}, or a multiple of it wide; got {list(v.shape)}"
        )


def _paged(name: str, cache: Tensor, x: Tensor, dtypes: tuple[torch.dtype, ...]) -> Tensor:
    """The cache of x as [blocks, block_size, heads, width]."""
    check_rows(name, cache, dtypes, x.device)
    if cache.dim() not in (3, 4) or cache.shape[-2:] != x.shape[1:] or not cache.numel():
        entry = f"{x.shape[1]}, {x.shape[2]}"
        raise InputError(
            f"{name} must be [blocks, block_size, {entry}] or [slots, {entry}], with at least "
            f"one slot; got {list(cache.shape)}"
        )
    return as_writable_tokens(name, cache if cache.dim() == 4 else cache.unsqueeze(1), 3)


def _as_heads(name: str, x: Tensor, head_dim: int) -> Tensor:
    """Wide heads as more heads of `head_dim`."""
    heads, width = x.shape[-2:]
    if width == head_dim:
        return x
    if heads > 1 and x.stride(-2) != width:
        raise InputError(f"{name} is wider than k, so its heads must be adjacent in memory")
    return x.view(*x.shape[:-2], heads * width // head_dim, head_dim)


def _check_norm(
    q: Tensor, q_weight: Tensor | None, k_weight: Tensor | None, eps: float | None
) -> float | None:
    if q_weight is None and k_weight is None and eps is None:
        return None
    if q_weight is None or k_weight is None or eps is None:
        raise InputError("q_weight, k_weight and eps go together: pass all three, or none")
    check_rows("q_weight", q_weight, FLOATS, q.device, q.shape[2:])
    check_rows("k_weight", k_weight, (q_weight.dtype,), q.device, q.shape[2:])
    return number("eps", eps, 0)


def _check_scale(name: str, scale: Any, cache: Tensor, head_dim: int) -> None:
    if cache.dtype not in FP8:
        if scale is not None:
            raise InputError(f"{name} applies to an FP8 cache only; got one of {cache.dtype}")
        return
    check_tensor(name, scale, (torch.float32,), cache.device)
    heads = cache.shape[2] if cache.shape[3] == head_dim else 1
    if scale.numel() != 1 and scale.shape != (heads,):
        each = f", or have shape [{heads}]" if heads > 1 else ""
        raise InputError(f"{name} must hold one element{each}; got shape {list(scale.shape)}")


def _check_slots(slots: Tensor, capacity: int) -> None:
    used, counts = slots[slots >= 0].unique(return_counts=True)
    if len(used) and used[-1] >= capacity:
        raise InputError(f"slots holds {used[-1]}, outside the cache's {capacity} slots")
    if len(repeated := used[counts > 1]):
        raise InputError(f"slots holds {repeated[0]} more than once")
