"""The new tokens' own keys and values: cached, attended to, and merged with the other parts."""

import math
from dataclasses import dataclass

import triton
import triton.language as tl

from fusedlib.kernels.matrix_blocks import keep_order, widen_fp8
from fusedlib.kernels.target import block, e4m3_bits, loop_bound, narrow, release, wait
from fusedlib.ops.decode_attention.blocks import (
    LOWEST,
    HeadsPlan,
    cache_row,
    entry,
    head_factors,
    load_head,
    parts_by_length,
    worthwhile,
)

LOG2_E = tl.constexpr(math.log2(math.e))


@dataclass(frozen=True, eq=False)
class FinishPlan(HeadsPlan):
    tile_parts: int


@block
def as_cached(x: tl.tensor, scale: tl.tensor, dtype: tl.constexpr, P: tl.constexpr) -> tl.tuple:
    """What a cache of `dtype` stores for x, and the same in float32, still to be scaled."""
    if dtype == tl.uint8:
        scaled = x.to(tl.float32) / scale
        stored = e4m3_bits(scaled, P)
        wide = tl.where(scaled == scaled, widen_fp8(stored, tl.float32, P), float("nan"))
    else:
        stored, wide = x, x.to(tl.float32)
    return stored, wide


@block
def merged(state: tl.tuple, log_sums: tl.tensor, means: tl.tensor) -> tl.tuple:
    """The largest score, the weight and the weighted values, after some more rows of keys."""
    top, weight, total = state
    new_top = tl.maximum(top, tl.max(log_sums, 0))
    weights, shrink = tl.exp2(log_sums - new_top), tl.exp2(top - new_top)
    total = total * shrink + tl.sum(means * weights, 0)[None, :]
    return new_top, weight * shrink + tl.sum(weights, 0), total


@triton.jit(do_not_specialize=["pages_stride", "sequences"])
def finish_kernel(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    pages_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    k_scale_ptr: tl.tensor,
    v_scale_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    table_ptr: tl.tensor,
    q_weight_ptr: tl.tensor,
    k_weight_ptr: tl.tensor,
    sinks_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    means_ptr: tl.tensor,
    log_sums_ptr: tl.tensor,
    out_ptr: tl.tensor,
    q_strides: tl.tuple,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    gate_strides: tl.tuple,
    key_strides: tl.tuple,
    value_strides: tl.tuple,
    pages_stride: tl.int32,
    table_stride: tl.tensor,
    sequences: tl.int32,
    eps: tl.tensor,
    log2_scale: tl.tensor,
    P: tl.constexpr,
) -> None:
    """One program per query head of a token, which weighs its parts in a fixed order.

    The new tokens are dealt with while the kernel before is still reading the cache.
    """
    HEADS: tl.constexpr = P.key_heads * P.group
    T: tl.constexpr = q_ptr.dtype.element_ty
    program = tl.program_id(0).to(tl.int64)
    own, query = program // HEADS, program % HEADS
    sequence, token = own // P.tokens, (own % P.tokens).to(tl.int32)
    head, channel = query // P.group, tl.arange(0, P.tile_width)[None, :]
    inside = channel < P.width
    release(P)
    if not P.constant:
        wait(P)
    length = tl.load(lengths_ptr + sequence)
    if P.balanced:
        firsts, counts = parts_by_length(lengths_ptr, sequences, P)
        first, parts = entry(firsts, sequence), entry(counts, sequence)
    else:
        first, parts = sequence * P.parts, worthwhile(P.parts, length, P)
    v_scale = 1.0 if v_scale_ptr is None else tl.load(v_scale_ptr)
    top, weight = tl.full((1,), LOWEST, tl.float32), tl.full((1,), 0.0, tl.float32)
    total = tl.full((1, P.tile_width), 0.0, tl.float32)

    real = length >= P.tokens  # vLLM may capture a verify step with lengths of 1
    if k_ptr is not None:
        slot = length - P.tokens + token
        page, row = cache_row(pages_ptr + sequence * pages_stride, slot, real, P)
        k_scale = 1.0 if k_scale_ptr is None else tl.load(k_scale_ptr)
        for back in tl.static_range(tl.constexpr(min(P.tokens, P.window or P.tokens))):
            new, position = own - tl.minimum(back, token), 0
            if positions_ptr is not None:
                position = tl.where(real, tl.load(positions_ptr + new), 0).to(tl.int64)
            angles = position * table_stride
            if back == 0:
                q_factors = head_factors(q_weight_ptr, table_ptr, angles, channel, P)
            k_factors = head_factors(k_weight_ptr, table_ptr, angles, channel, P)
            value_ptr = v_ptr + (new * v_strides[0] + head * v_strides[1])
            v = tl.load(value_ptr + channel, real & inside, 0.0, cache_modifier=".cg")
            if back == 0:
                q_ptr += own * q_strides[0] + query * q_strides[1]
                q = load_head(q_ptr, channel, real, q_factors, q_weight_ptr is not None, eps, P)
            key_ptr = k_ptr + (new * k_strides[0] + head * k_strides[1])
            k = load_head(key_ptr, channel, real, k_factors, k_weight_ptr is not None, eps, P)
            stored_key, k = as_cached(narrow(k, T), k_scale, keys_ptr.dtype.element_ty, P)
            stored_value, v = as_cached(v, v_scale, values_ptr.dtype.element_ty, P)
            score = tl.sum(narrow(q, T).to(tl.float32) * k, 1) * (log2_scale * k_scale)
            if back == 0:
                new_key, new_value = stored_key, stored_value
                top, weight, total = score, weight + 1.0, v
            else:
                score = tl.where(back <= token, score, float("-inf"))
                top, weight, total = merged((top, weight, total), score[:, None], v)
    if sinks_ptr is not None:  # a key whose value is zero
        sink = tl.load(sinks_ptr + query + tl.full((1, 1), 0, tl.int32)).to(tl.float32)
        top, weight, total = merged((top, weight, total), sink * LOG2_E, 0.0)
    if gate_ptr is not None:
        gate_ptr += own * gate_strides[0] + query * gate_strides[1]
        gate = tl.load(gate_ptr + channel, real & inside, 0.0, cache_modifier=".cg")
    if P.constant:
        keep_order(P)
        wait(P)

    for start in tl.range(0, loop_bound(parts), P.tile_parts, num_stages=1):
        part = start + tl.arange(0, P.tile_parts)[:, None]
        rows = (first + part) * (HEADS * P.tokens) + query
        if P.tokens > 1:  # a key head's queries are stored token by token
            rows += (head * (P.tokens - 1) + token) * P.group
        log_sums = tl.load(log_sums_ptr + rows, part < parts, float("-inf"))
        means = tl.load(means_ptr + rows * P.width + channel, (part < parts) & inside, 0.0)
        keep_order(P)
        top, weight, total = merged((top, weight, total), log_sums, means)
    mean = total * (v_scale / tl.maximum(weight, 1.0))
    if gate_ptr is not None:
        mean *= tl.sigmoid(gate.to(tl.float32))
    tl.store(out_ptr + program * P.width + channel, narrow(mean, T), inside)
    if k_ptr is not None:
        writes = inside & real & (query % P.group == 0)
        keys_ptr += page * key_strides[0] + row * key_strides[1] + head * key_strides[2]
        values_ptr += page * value_strides[0] + row * value_strides[1] + head * value_strides[2]
        tl.store(keys_ptr + channel, new_key, writes)
        tl.store(values_ptr + channel, new_value, writes)
