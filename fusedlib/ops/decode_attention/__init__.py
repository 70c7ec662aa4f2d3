"""Attention of each sequence's newest tokens over a paged KV cache."""

from typing import Any

import torch
from torch import Tensor

from fusedlib.arguments import (
    FLOATS,
    INDICES,
    as_writable_tokens,
    check_positive,
    check_rows,
    check_scalar_tensor,
    check_tensor,
    count,
    flag,
    number,
)
from fusedlib.errors import InputError
from fusedlib.limits import HEAD_DIMS, MOST_TOKENS_EACH
from fusedlib.ops.declare import op
from fusedlib.ops.dispatch import SHAPES, implementation
from fusedlib.ops.overlap import check_apart
from fusedlib.ops.rope import check_table
from fusedlib.reference.formats import FP8


@op(mutates=("key_cache", "value_cache"))
def decode_attention(
    q: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor,
    lengths: Tensor,
    *,
    scale: float | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    k: Tensor | None = None,
    v: Tensor | None = None,
    positions: Tensor | None = None,
    table: Tensor | None = None,
    style: str = "neox",
    q_weight: Tensor | None = None,
    k_weight: Tensor | None = None,
    eps: float = 1e-6,
    gemma: bool = False,
    tokens_each: int = 1,
    window: int | None = None,
    sinks: Tensor | None = None,
    gate: Tensor | None = None,
    constant: bool = False,
    backend: str = "auto",
) -> Tensor:
    """Attend from q [sequences, heads, head_dim] to the first `lengths` tokens of each sequence.

    key_cache, value_cache: [blocks, block_size, kv_heads, head_dim], with any strides between
        heads, slots and blocks. They have q's dtype, or are FP8 and hold x / k_scale, x / v_scale.
    block_table, lengths: int32 [sequences, max_blocks] and [sequences]. A row of length 0 is
        padding: it gives zeros and writes nothing.
    scale: multiplies the scores. The default is head_dim ** -0.5.
    k, v: [sequences, kv_heads, head_dim]. They are first cached as token `lengths - 1`.
    positions, table, style: first rotate q and k, as `rope` does.
    q_weight, k_weight, eps, gemma: before that, RMS-normalise each head of q and k.
    tokens_each: up to 8 for a speculative verify step. q, k, v, positions and gate then have so
        many adjacent rows for each sequence, which are its last tokens. None sees a later one.
    window: a query sees only so many tokens, counting its own. Earlier blocks are never read.
    sinks: [heads]. A further score in each softmax, which has no value.
    gate: shaped like q. The output is multiplied by its sigmoid.
    constant: a promise that no kernel of this step writes the block table, lengths, positions or
        earlier tokens. The kernel then loads them while the one before it is still running.

    Only the caches are changed. On the CPU, a length, block or position out of range is an error.
    """
    _check_caches(q, key_cache, value_cache, k_scale=k_scale, v_scale=v_scale)
    rows, _, head_dim = q.shape
    sequences = _sequences(rows, tokens_each, k)
    check_rows("block_table", block_table, (torch.int32,), q.device)
    if block_table.dim() != 2 or block_table.shape[0] != sequences:
        got = list(block_table.shape)
        raise InputError(f"block_table must be [{sequences}, max_blocks]; got {got}")
    _check_vector("lengths", lengths, (torch.int32,), block_table)
    if _together(k=k, v=v):
        for name, new, cache in (("k", k, key_cache), ("v", v, value_cache)):
            check_rows(name, new, (q.dtype,), q.device, (rows, *cache.shape[2:]))
        as_writable_tokens("key_cache", key_cache, 3)
        as_writable_tokens("value_cache", value_cache, 3)
    if _together(positions=positions, table=table):
        _check_vector("positions", positions, INDICES, q)
        check_table(table, style, head_dim, q.device)
    if k is None and k_weight is not None:
        raise InputError("k_weight applies to this step's k only, and k is None")
    if q_weight is not None if k is None else _together(q_weight=q_weight, k_weight=k_weight):
        for name, weight in (("q_weight", q_weight), ("k_weight", k_weight)):
            if weight is not None:
                check_rows(name, weight, FLOATS, q.device, (head_dim,))
    if sinks is not None:
        check_rows("sinks", sinks, FLOATS, q.device, q.shape[1:2])
    if gate is not None:
        check_rows("gate", gate, (q.dtype,), q.device, q.shape)
    if window is not None:
        count("window", window, 1)

    tensors: dict[str, Any] = {
        "k_scale": k_scale, "v_scale": v_scale, "k": k, "v": v, "positions": positions,
        "table": table, "q_weight": q_weight, "k_weight": k_weight, "sinks": sinks, "gate": gate,
    }  # fmt: skip
    if backend == SHAPES:
        return q.new_empty(q.shape)
    if k is not None:
        caches = {"key_cache": key_cache, "value_cache": value_cache}
        check_apart(caches, q=q, block_table=block_table, lengths=lengths, **tensors)
    if q.is_cpu:
        check_positive(k_scale=k_scale, v_scale=v_scale)
        _check_ranges(key_cache, block_table, lengths, positions, table, tokens_each, window)
    return implementation("decode_attention", backend, q.device)(
        q, key_cache, value_cache, block_table, lengths,
        scale=head_dim**-0.5 if scale is None else number("scale", scale), style=style,
        eps=number("eps", eps, 0), gemma=flag("gemma", gemma), tokens_each=tokens_each,
        window=window, constant=flag("constant", constant), **tensors,
    )  # fmt: skip


def _sequences(rows: int, tokens_each: int, k: Tensor | None) -> int:
    if count("tokens_each", tokens_each, 1) > MOST_TOKENS_EACH or rows % tokens_each:
        raise InputError(
            f"tokens_each must be at most {MOST_TOKENS_EACH} and divide q's {rows} rows; "
            f"got {tokens_each}"
        )
    if tokens_each > 1 and k is None:
        raise InputError("tokens_each above 1 needs this step's k and v")
    return rows // tokens_each


def _check_caches(q: Tensor, key_cache: Tensor, value_cache: Tensor, **scales: Any) -> None:
    check_rows("q", q)
    if q.dim() != 3 or not q.shape[1] or q.shape[2] not in HEAD_DIMS:
        raise InputError(
            "q must be [sequences, heads, head_dim], with an even head_dim from "
            f"{HEAD_DIMS[0]} to {HEAD_DIMS[-1]}; got {list(q.shape)}"
        )
    check_rows("key_cache", key_cache, (q.dtype, *FP8), q.device)
    if key_cache.dim() != 4 or key_cache.shape[3] != q.shape[2] or not key_cache.numel():
        raise InputError(
            f"key_cache must be [blocks, block_size, kv_heads, {q.shape[2]}], not empty; "
            f"got {list(key_cache.shape)}"
        )
    if q.shape[1] % key_cache.shape[2]:
        raise InputError(
            f"key_cache has {key_cache.shape[2]} heads, which must divide q's {q.shape[1]}"
        )
    check_rows("value_cache", value_cache, (key_cache.dtype,), q.device, key_cache.shape)
    for name, scale in scales.items():
        if key_cache.dtype in FP8:
            check_scalar_tensor(name, scale, q.device)
        elif scale is not None:
            raise InputError(f"{name} applies to an FP8 cache only; got one of {key_cache.dtype}")


def _check_vector(name: str, value: Any, dtypes: tuple[torch.dtype, ...], rows: Tensor) -> None:
    """One entry for each of `rows`, adjacent in memory."""
    check_tensor(name, value, dtypes, rows.device, rows.shape[:1])
    if rows.shape[0]:
        check_rows(name, value, dtypes)


def _together(**pair: Tensor | None) -> bool:
    """Whether both arguments are given. One alone is an error."""
    given = {value is not None for value in pair.values()}
    if len(given) > 1:
        raise InputError(f"{' and '.join(pair)} go together: pass both, or neither")
    return given.pop()


def _check_ranges(
    cache: Tensor,
    block_table: Tensor,
    lengths: Tensor,
    positions: Tensor | None,
    table: Tensor | None,
    tokens_each: int,
    window: int | None,
) -> None:
    """Padding rows, and blocks past a sequence's end or before its window, may hold anything."""
    blocks, block_size = cache.shape[:2]
    starts = torch.arange(block_table.shape[1]) * block_size
    in_use = starts < lengths[:, None]
    if window is not None:
        in_use &= starts + block_size > lengths[:, None] - tokens_each + 1 - window
    if len(short := lengths[(lengths > 0) & (lengths < tokens_each)]):
        raise InputError(f"lengths holds {short[0]}, but counts the {tokens_each} new tokens too")
    limits = [
        ("lengths", lengths, block_table.shape[1] * block_size),
        ("block_table", block_table[in_use], blocks - 1),
    ]
    if positions is not None and table is not None:
        limits.append(("positions", positions.view(-1, tokens_each)[lengths > 0], len(table) - 1))
    for name, values, most in limits:
        if len(outside := values[(values < 0) | (values > most)]):
            raise InputError(f"{name} holds {outside[0]}, outside 0 to {most}")
