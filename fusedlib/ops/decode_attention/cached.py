"""Attention over the keys that are already cached, split between programs (split-KV)."""

from dataclasses import dataclass

import triton
import triton.language as tl

from fusedlib.kernels.matrix_blocks import dot, keep_order, together, widen_fp8
from fusedlib.kernels.target import block, loop_bound, narrow, release, wait
from fusedlib.ops.decode_attention.blocks import (
    LOWEST,
    HeadsPlan,
    cache_row,
    entry,
    head_factors,
    in_sight,
    load_head,
    parts_by_length,
    worthwhile,
)


@dataclass(frozen=True, eq=False)
class CachedPlan(HeadsPlan):
    tile_heads: int
    head_tiles: int
    """Adjacent programs that share their keys through L2, with queries of their own."""
    tile_keys: int
    stages: int


@block
def load_keys(
    caches: tl.tuple, pages_ptr: tl.tensor, key: tl.tensor, end: tl.tensor, P: tl.constexpr
) -> tl.tuple:
    """Tiles of keys and of values, with zeros from `end` on, which rows are real, and `key`."""
    channel, real = tl.arange(0, P.tile_width)[None, :], key < end
    page, row = cache_row(pages_ptr, key, real, P)
    mask = real[:, None] & (channel < P.width) if P.width < P.tile_width else real[:, None]
    tiles: tl.tuple = ()
    for i in tl.static_range(2):
        pointer, page_stride, row_stride = caches[i]
        tiles += (
            tl.load(
                pointer + (page * page_stride + row * row_stride)[:, None] + channel, mask, 0.0
            ),
        )
    return tiles + (real, key)  # noqa: RUF005


@block
def attend(
    state: tl.tuple, queries: tl.tuple, tiles: tl.tuple, log2_scale: tl.tensor, P: tl.constexpr
) -> tl.tuple:
    """A step of the online softmax, on the largest scores, the weights and the weighted values."""
    top, weight, total = state
    q, oldest = queries
    k, v, real, key = tiles
    if k.dtype == tl.uint8:
        k, v = widen_fp8(k, q.dtype, P), widen_fp8(v, q.dtype, P)
    scores = dot(q, tl.trans(k), tl.full((q.shape[0], k.shape[0]), 0.0, tl.float32))
    scores = tl.where(real[None, :], scores * log2_scale, float("-inf"))
    if P.window and P.tokens > 1:  # each token's window starts one key later
        scores = tl.where(key[None, :] >= oldest, scores, float("-inf"))
    new_top = tl.maximum(top, tl.max(scores, 1))
    weights, shrink = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)[:, None]
    total = dot(narrow(weights, v.dtype), v, total * shrink)
    return new_top, weight * shrink + weights, total


@triton.jit(do_not_specialize=["pages_stride", "sequences"])
def cached_kernel(
    q_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    pages_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    k_scale_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    table_ptr: tl.tensor,
    q_weight_ptr: tl.tensor,
    means_ptr: tl.tensor,
    log_sums_ptr: tl.tensor,
    q_strides: tl.tuple,
    key_strides: tl.tuple,
    value_strides: tl.tuple,
    pages_stride: tl.int32,
    table_stride: tl.tensor,
    sequences: tl.int32,
    eps: tl.tensor,
    log2_scale: tl.tensor,
    P: tl.constexpr,
) -> None:
    """One program per key head and part of a sequence. Every key and value is read once.

    Each writes the softmax-weighted mean of its values, and log2 of its weights' sum. The next
    kernel starts only after this one's wait, so it may read q, k and v before its own.
    """
    QUERIES: tl.constexpr = P.tokens * P.group
    program = tl.program_id(0) // P.head_tiles
    place, head = program // P.key_heads, (program % P.key_heads).to(tl.int64)
    query = tl.arange(0, P.tile_heads)[:, None] + tl.program_id(0) % P.head_tiles * P.tile_heads
    token, member = 0, query
    if P.tokens > 1:
        token, member = tl.minimum(query // P.group, P.tokens - 1), query % P.group
    if not P.constant:
        wait(P)
    if P.balanced:
        firsts, counts = parts_by_length(lengths_ptr, sequences, P)
        sequence = tl.sum((firsts + counts <= place).to(tl.int32), 0)
        part, parts = place - entry(firsts, sequence), entry(counts, sequence)
    else:
        sequence, part = place // P.parts, place % P.parts
    sequence = sequence.to(tl.int64)
    length = tl.load(lengths_ptr + sequence, sequence < sequences, 0)
    position = 0
    if positions_ptr is not None:
        position = tl.load(positions_ptr + sequence * P.tokens + token, sequence < sequences, 0)
        position = tl.where(length >= P.tokens, position.to(tl.int64), 0)
    if not P.balanced:
        parts = worthwhile(P.parts, length, P)
    if part >= parts:
        if P.constant:  # noqa: SIM102
            if tl.program_id(0) == 0:  # were none to wait, the next kernel could overtake
                wait(P)
        return
    cached = tl.maximum(length - (P.tokens if P.appends else 0), 0)
    passed = length - in_sight(length, P)  # the engine may have freed these keys' blocks
    span = tl.cdiv(cached - passed, parts * 8) * 8
    start = passed + part * span
    end = tl.minimum(start + span, cached)
    pages_ptr += sequence * pages_stride
    caches = (
        (keys_ptr + head * key_strides[2], key_strides[0], key_strides[1]),
        (values_ptr + head * value_strides[2], value_strides[0], value_strides[1]),
    )
    key = tl.arange(0, P.tile_keys)
    channel = tl.broadcast_to(tl.arange(0, P.tile_width)[None, :], (P.tile_heads, P.tile_width))
    k, v, real, keys = load_keys(caches, pages_ptr, start + key, end, P)
    factors = head_factors(q_weight_ptr, table_ptr, position * table_stride, channel, P)
    keep_order(P)
    k, v = together(k, v, P)
    if k_scale_ptr is not None:
        log2_scale *= tl.load(k_scale_ptr)
    if P.constant:
        wait(P)

    q_ptr += (sequence * P.tokens + token) * q_strides[0] + (head * P.group + member) * q_strides[1]
    q = load_head(q_ptr, channel, query < QUERIES, factors, q_weight_ptr is not None, eps, P)
    queries = narrow(q, q_ptr.dtype.element_ty), length - P.tokens + token + 1 - P.window
    state = (
        tl.full((P.tile_heads,), LOWEST, tl.float32),
        tl.full((P.tile_heads, P.tile_keys), 0.0, tl.float32),
        tl.full((P.tile_heads, P.tile_width), 0.0, tl.float32),
    )
    top, weights, total = attend(state, queries, (k, v, real, keys), log2_scale, P)
    if start + P.tile_keys < end:  # spares a short part the pipeline's start
        for first in tl.range(
            loop_bound(start + P.tile_keys), loop_bound(end), P.tile_keys, num_stages=P.stages
        ):
            tiles = load_keys(caches, pages_ptr, first + key, end, P)
            top, weights, total = attend((top, weights, total), queries, tiles, log2_scale, P)
    if P.release == "itself":
        release(P)

    weight = tl.sum(weights, 1)[:, None]  # 0 in a part with no keys; else the top key adds 1
    rows = program.to(tl.int64) * QUERIES + query
    inside = (query < QUERIES) & (channel < P.width)
    tl.store(means_ptr + rows * P.width + channel, total / tl.maximum(weight, 1.0), inside)
    log_sum = tl.where(weight > 0, top[:, None] + tl.log2(tl.maximum(weight, 1.0)), float("-inf"))
    tl.store(log_sums_ptr + rows, log_sum, query < QUERIES)
