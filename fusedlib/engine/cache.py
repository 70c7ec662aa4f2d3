"""The paged KV cache, and attention over it."""

import math
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from fusedlib.engine import unfused
from fusedlib.layers import PagedCache
from fusedlib.limits import HEAD_DIMS
from fusedlib.ops.decode_attention import decode_attention

ATTENTIONS = ("triton", "flash")


def entry_shape(attention: Any) -> tuple[int, int]:
    """The heads that a transformers attention module caches, and a key's plus a value's width."""
    if hasattr(attention, "kv_b_proj"):
        return attention.num_heads, attention.qk_head_dim + attention.v_head_dim
    return attention.k_proj.out_features // attention.head_dim, 2 * attention.head_dim


class Pages:
    """Which pages of the cache each slot owns. They are adjacent, as prefill's attention needs.

    The rows that pad a batch belong to a spare slot after the last, which has one page.
    """

    def __init__(self, slots: int, slot_rows: int, device: torch.device) -> None:
        self.slots, self.slot_rows, self.size = slots, slot_rows, math.gcd(slot_rows, 16)
        self.rows, each = slots * slot_rows + self.size, slot_rows // self.size
        numbers = torch.arange((slots + 1) * each, dtype=torch.int32, device=device)
        self.table = numbers.clamp(max=slots * each).view(-1, each)


class Cache(NamedTuple):
    """A layer's keys and values, [rows, heads, width]. Each head's rows are adjacent in memory."""

    keys: Tensor
    values: Tensor

    @property
    def suits_triton(self) -> bool:
        """MLA's keys and values share their rows, and go to FlashAttention."""
        return self.keys.stride(0) == self.keys.shape[2] in HEAD_DIMS


def empty_cache(attention: Any, rows: int, dtype: torch.dtype, device: torch.device) -> Cache:
    heads, width = entry_shape(attention)

    def zeros(width: int) -> Tensor:
        strides = (width, rows * width, 1)
        return torch.empty_strided(
            (rows, heads, width), strides, dtype=dtype, device=device
        ).zero_()

    if not hasattr(attention, "kv_b_proj"):
        return Cache(zeros(width // 2), zeros(width // 2))
    # Fused attention wants values as wide as keys. MLA's are narrower, so they are read with the
    # end of the key in front.
    entries, key_width = zeros(width), attention.qk_head_dim
    return Cache(entries[..., :key_width], entries[..., -key_width:])


def has_flash(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether PyTorch has an attention here that reads each sequence's length on the device."""
    nvidia = device.type == "cuda" and not torch.version.hip
    return nvidia and dtype != torch.float32 and torch.cuda.get_device_capability(device) >= (8, 0)


class Spans(NamedTuple):
    """Where each sequence's queries and keys start, with one entry more, and its keys' count."""

    queries: Tensor
    keys: Tensor
    lengths: Tensor


class Batch:
    """The tokens of one step: the next of each of many sequences, or a chunk of one.

    All that a block reads is made here, before the step's first kernel, as the blocks require.
    """

    def __init__(
        self, positions: Tensor, slots: Tensor, pages: Pages, decode: bool, attention: str
    ) -> None:
        """`attention` is one of ATTENTIONS, and chooses for decoding."""
        # A copy is aligned whatever it was sliced from, so kernels are compiled for one alignment.
        self.positions, self.slot_rows, self.decode = positions.clone(), pages.slot_rows, decode
        starts = slots * pages.slot_rows
        self.rows = starts + positions
        last = slice(None) if decode else slice(-1, None)
        self.key_starts, self.lengths = starts[last].int(), positions[last].int() + 1
        self.queries = 1 if decode else len(positions)
        self.in_triton = attention == "triton" and self.queries == 1
        self.padding = slots == pages.slots if decode else None
        if self.in_triton:
            self._page_size, self._block_table = pages.size, pages.table[slots]
        self._made: dict[tuple[int, ...], Spans] = {}

    def paged(self, cache: Cache) -> PagedCache:
        keys, values = (x.unflatten(0, (-1, self._page_size)) for x in cache)
        return PagedCache(keys, values, self._block_table, self.lengths)

    def write(self, cache: Cache, value: Tensor, *key: Tensor) -> None:
        """Cache each token's value, and the parts of its key side by side."""
        places = cache.keys.split([part.shape[-1] for part in key], -1)
        for place, part in zip(places, key, strict=True):
            place[self.rows] = part
        cache.values[..., -value.shape[-1] :][self.rows] = value

    def attend(self, cache: Cache, q: Tensor, scale: float) -> Tensor:
        """q is [tokens, heads, width]."""
        if not has_flash(q.device, q.dtype):
            return self._one_by_one(q, *cache, scale)
        if self.in_triton and cache.suits_triton:
            return decode_attention(q, *self.paged(cache)[:4], scale=scale, backend="triton")
        grouped = self.queries == 1 and q.shape[1] > cache.keys.shape[1]
        return (self._by_key_head if grouped else self._by_sequence)(q, *cache, scale)

    def _by_sequence(self, q: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        spans = self._spans(1, 0, self.queries, 0)
        return _flash(q, keys, values, spans, self.queries, self.slot_rows, True, scale)

    def _by_key_head(self, q: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        """A decode step in which each key head of each sequence is a sequence of its own.

        Given several key heads, FlashAttention regroups q and its output in three copies.
        """
        (tokens, heads, width), (rows, key_heads, _) = q.shape, keys.shape
        group = heads // key_heads
        keys, values = (x.transpose(0, 1).view(-1, 1, width) for x in (keys, values))
        if tokens * key_heads < _split_below(q.device):  # it splits keys only for packed queries
            spans = self._spans(key_heads, rows, key_heads, 1)
            packed = (q if q.is_contiguous() else unfused.dense(q)).view(-1, group, width)
            out = _flash(packed, keys, values, spans, 1, self.slot_rows, False, scale)
            return out.reshape(q.shape)
        # A group's heads are its queries. Any k and v between tokens ride along with the last.
        step = q.stride(0) // width
        queries = q.as_strided(((tokens - 1) * step + heads, 1, width), (width, width, 1))
        spans, most = self._spans(key_heads, rows, step, group), group + step - heads
        out = _flash(queries, keys, values, spans, most, self.slot_rows, False, scale)
        return out.as_strided(q.shape, (step * width, width, 1))

    def _spans(self, heads: int, head_rows: int, step: int, head_step: int) -> Spans:
        """Queries lie `step` apart by sequence and `head_step` by head. Layers share the result."""
        key = heads, head_rows, step, head_step
        if key not in self._made:
            count = partial(torch.arange, dtype=torch.int32, device=self.lengths.device)
            sequences, head = len(self.lengths), count(heads)
            queries = (count(sequences)[:, None] * step + head * head_step).flatten()
            end = (sequences - 1) * step + (heads * head_step or step)
            keys = (self.key_starts[:, None] + head * head_rows).flatten()
            self._made[key] = Spans(
                functional.pad(queries, (0, 1), value=end),
                functional.pad(keys, (0, 1)),
                self.lengths[:, None].expand(-1, heads).contiguous().flatten(),
            )
        return self._made[key]

    def _one_by_one(self, q: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        spans = zip(self.key_starts.tolist(), self.lengths.tolist(), strict=True)
        outputs = []
        for chunk, (start, length) in zip(q.split(self.queries), spans, strict=True):
            k, v = (x[None, start : start + length].transpose(1, 2) for x in (keys, values))
            outputs.append(_attend_one(chunk, k, v, scale))
        return torch.cat(outputs)


def _split_below(device: torch.device) -> float:
    """FlashAttention shares each sequence's keys among programs if it has fewer sequences."""
    return 1.6 * torch.cuda.get_device_properties(device).multi_processor_count


def _flash(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    spans: Spans,
    most_queries: int,
    most_keys: int,
    causal: bool,
    scale: float,
) -> Tensor:
    """Lengths are read on the device, so one captured launch serves every step."""
    dropout, debug = 0.0, False
    return torch.ops.aten._flash_attention_forward(
        *(q, keys, values, *spans[:2], most_queries, most_keys, dropout, causal, debug),
        scale=scale,
        seqused_k=spans.lengths,
    )[0]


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
