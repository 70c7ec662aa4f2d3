"""Attention of one new token a sequence over a paged KV cache."""

import torch
from torch import Tensor

from fusedlib.ops.rope_cache.reference import write_cache
from fusedlib.reference.norm import rms_norm
from fusedlib.reference.rotary import rotate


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
    constant: bool = False,
    precision: torch.dtype = torch.float32,
) -> Tensor:
    """Normalise and rotate q and k, cache k and v, and attend to what the cache then holds.

    q and k are rounded to their dtype once, after RoPE. A row of length 0 gives zeros.
    """
    block_size, kv_heads, head_dim = key_cache.shape[1:]
    if k is not None and v is not None:
        slots = last_slots(block_table, lengths, block_size)
        k = prepare(k, k_weight, eps, positions, table, style, precision)
        write_cache(key_cache, k, slots, k_scale, precision)
        write_cache(value_cache, v, slots, v_scale, precision)

    q = prepare(q, q_weight, eps, positions, table, style, precision)
    queries = q.to(precision).unflatten(1, (kv_heads, -1))
    queries = queries * (head_dim**-0.5 if scale is None else scale)
    out = q.new_zeros(q.shape)
    for row, length in enumerate(lengths.tolist()):
        if length > 0:
            keys = read_cache(key_cache, block_table[row], length, k_scale, precision)
            values = read_cache(value_cache, block_table[row], length, v_scale, precision)
            out[row] = ((queries[row] @ keys.mT).softmax(-1) @ values).flatten(0, 1)
    return out


def prepare(
    x: Tensor,
    weight: Tensor | None,
    eps: float,
    positions: Tensor | None,
    table: Tensor | None,
    style: str,
    precision: torch.dtype,
) -> Tensor:
    """q or k after any per-head norm and any rotation, rounded once."""
    wide = x.to(precision)
    if weight is not None:
        wide = rms_norm(wide, weight, eps, precision=precision)
    if positions is not None and table is not None:
        wide = rotate(positions, wide, table, style)
    return wide.to(x.dtype)


def last_slots(block_table: Tensor, lengths: Tensor, block_size: int) -> Tensor:
    """The cache slot of each sequence's last token; -1 for a row of length 0."""
    last = (lengths.long() - 1).clamp(min=0)
    blocks = block_table.gather(1, (last // block_size)[:, None])[:, 0].long()
    return torch.where(lengths > 0, blocks * block_size + last % block_size, -1)


def read_cache(
    cache: Tensor, blocks: Tensor, length: int, scale: Tensor | None, precision: torch.dtype
) -> Tensor:
    """A sequence's first `length` entries, dequantised, as [heads, length, head_dim]."""
    used = blocks[: -(-length // cache.shape[1])].long()
    entries = cache[used].flatten(0, 1)[:length].to(precision).transpose(0, 1)
    return entries if scale is None else entries * scale.reshape(())
