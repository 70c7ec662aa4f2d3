"""The slot KV cache, and attention over it."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def entry_shape(attention: Any) -> tuple[int, int]:
    """The heads that a transformers attention module caches, and a key's plus a value's width."""
    if hasattr(attention, "kv_b_proj"):
        return attention.num_heads, attention.qk_head_dim + attention.v_head_dim
    return attention.k_proj.out_features // attention.head_dim, 2 * attention.head_dim


def has_flash(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether PyTorch has an attention here that reads each sequence's length on the device."""
    nvidia = device.type == "cuda" and not torch.version.hip
    return nvidia and dtype != torch.float32 and torch.cuda.get_device_capability(device) >= (8, 0)


class Batch:
    """The tokens of one step: the next of each of many sequences, or a chunk of one.

    A layer's cache is [rows, heads, key | value], and a sequence owns `slot_rows` adjacent rows.
    """

    def __init__(self, positions: Tensor, slots: Tensor, slot_rows: int, decode: bool) -> None:
        # A copy is aligned whatever it was sliced from, so kernels are compiled for one alignment.
        self.positions, self.slot_rows = positions.clone(), slot_rows
        starts = slots * slot_rows
        self.rows = starts + positions
        last = slice(None) if decode else slice(-1, None)
        starts, self.lengths = starts[last].int(), positions[last].int() + 1
        self.queries = 1 if decode else len(positions)
        self.key_starts = functional.pad(starts, (0, 1))
        self.query_starts = self.queries * torch.arange(
            len(starts) + 1, dtype=torch.int32, device=starts.device
        )

    def attend(self, cache: Tensor, q: Tensor, entry: tuple[Tensor, ...], scale: float) -> Tensor:
        """Cache the parts of `entry` side by side, then attend. q is [tokens, heads, width]."""
        places = cache.split([part.shape[-1] for part in entry], -1)
        for place, part in zip(places, entry, strict=True):
            place[self.rows] = part
        # Fused attention wants values as wide as keys. MLA's are narrower, so they are read with
        # the end of the key in front, and that part of the output is dropped.
        width = q.shape[-1]
        keys, values = cache[..., :width], cache[..., -width:]
        attention = self._flash if has_flash(q.device, q.dtype) else self._one_by_one
        return attention(q, keys, values, scale)[..., width - cache.shape[-1] :]

    def _flash(self, q: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        """Lengths are read on the device, so one captured launch serves every step."""
        starts = (self.query_starts, self.key_starts)
        dropout, causal, debug = 0.0, True, False
        return torch.ops.aten._flash_attention_forward(
            *(q, keys, values, *starts, self.queries, self.slot_rows, dropout, causal, debug),
            scale=scale,
            seqused_k=self.lengths,
        )[0]

    def _one_by_one(self, q: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        spans = zip(self.key_starts.tolist(), self.lengths.tolist(), strict=False)
        outputs = []
        for chunk, (start, length) in zip(q.split(self.queries), spans, strict=True):
            k, v = (x[None, start : start + length].transpose(1, 2) for x in (keys, values))
            outputs.append(_attend_one(chunk, k, v, scale))
        return torch.cat(outputs)


def _attend_one(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    """The last len(q) tokens of a sequence against its k and v [1, heads, length, width]."""
    attention = functional.scaled_dot_product_attention
    tokens, length = len(q), k.shape[2]
    if tokens == 1:  # the q heads of one key head go in as its rows, which reads the cache once
        return attention(q.unflatten(1, (k.shape[1], -1)), k, v, scale=scale).flatten(1, 2)
    whole = tokens == length
    mask = None if whole else q.new_ones(tokens, length, dtype=torch.bool).tril(length - tokens)
    q = q[None].transpose(1, 2)
    out = attention(q, k, v, mask, is_causal=whole, scale=scale, enable_gqa=True)
    return out[0].transpose(0, 1)
