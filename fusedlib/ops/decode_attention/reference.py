"""Attention of each sequence's newest tokens over a paged KV cache."""

from collections.abc import Iterator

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
    gemma: bool = False,
    tokens_each: int = 1,
    window: int | None = None,
    sinks: Tensor | None = None,
    gate: Tensor | None = None,
    constant: bool = False,
    precision: torch.dtype = torch.float32,
) -> Tensor:
    """Normalise and rotate q and k, cache k and v, and attend to what the cache then holds.

    q and k are rounded to their dtype once, after RoPE. A row of length 0 gives zeros.
    """
    block_size, kv_heads, head_dim = key_cache.shape[1:]
    turn = (eps, gemma, positions, table, style, precision)
    if k is not None and v is not None:
        slots = last_slots(block_table, lengths, block_size, tokens_each)
        write_cache(key_cache, prepare(k, k_weight, *turn), slots, k_scale, precision)
        write_cache(value_cache, v, slots, v_scale, precision)

    queries = prepare(q, q_weight, *turn).to(precision).unflatten(1, (kv_heads, -1))
    queries = queries * (head_dim**-0.5 if scale is None else scale)
    out = q.new_zeros(q.shape)
    for row, blocks, seen in sights(block_table, lengths, tokens_each, window):
        keys = read_cache(key_cache, blocks, seen, k_scale, precision)
        values = read_cache(value_cache, blocks, seen, v_scale, precision)
        mean = (log_weights(queries[row] @ keys.mT, sinks).exp() @ values).flatten(0, 1)
        out[row] = mean if gate is None else mean * gate[row].to(precision).sigmoid()
    return out


def prepare(
    x: Tensor,
    weight: Tensor | None,
    eps: float,
    gemma: bool,
    positions: Tensor | None,
    table: Tensor | None,
    style: str,
    precision: torch.dtype,
) -> Tensor:
    """q or k after any per-head norm and any rotation, rounded once."""
    wide = x.to(precision)
    if weight is not None:
        wide = rms_norm(wide, weight, eps, gemma, precision)
    if positions is not None and table is not None:
        wide = rotate(positions, wide, table, style)
    return wide.to(x.dtype)


def log_weights(scores: Tensor, sinks: Tensor | None) -> Tensor:
    """The log-softmax of scores [kv_heads, group, keys]. A sink takes a share, and is dropped."""
    if sinks is None:
        return scores.log_softmax(-1)
    sinks = sinks.to(scores.dtype).view(*scores.shape[:2], 1)
    return torch.cat([scores, sinks], -1).log_softmax(-1)[..., :-1]


def last_slots(
    block_table: Tensor, lengths: Tensor, block_size: int, tokens_each: int = 1
) -> Tensor:
    """The cache slots of each sequence's last tokens; -1 for a row of length 0."""
    back = torch.arange(-tokens_each, 0, device=lengths.device)
    last = (lengths[:, None] + back).clamp(min=0)
    slots = block_table.gather(1, last // block_size).long() * block_size + last % block_size
    return slots.where(lengths[:, None] > 0, -1).flatten()


def sights(
    block_table: Tensor, lengths: Tensor, tokens_each: int, window: int | None
) -> Iterator[tuple[int, Tensor, Tensor]]:
    """For each row of q that is no padding: its sequence's blocks, and the tokens that it sees."""
    for sequence, length in enumerate(lengths.tolist()):
        for token in range(tokens_each if length > 0 else 0):
            end = length - tokens_each + token + 1
            seen = torch.arange(max(end - (window or end), 0), end, device=lengths.device)
            yield sequence * tokens_each + token, block_table[sequence], seen


def read_cache(
    cache: Tensor, blocks: Tensor, tokens: Tensor, scale: Tensor | None, precision: torch.dtype
) -> Tensor:
    """These tokens' entries, dequantised, as [heads, tokens, head_dim]."""
    size = cache.shape[1]
    entries = cache[blocks[tokens // size].long(), tokens % size].to(precision).transpose(0, 1)
    return entries if scale is None else entries * scale.reshape(())
