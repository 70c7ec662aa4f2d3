"""The new token's own key and value: cached, attended to, and merged with the other parts."""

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


@dataclass(frozen=True, eq=False)
class FinishPlan(HeadsPlan):
    tile_parts: int


@block
def as_cached(x: tl.tensor, scale: tl.tensor, dtype: tl.constexpr, P: tl.constexpr) -> tl.tuple:
    """What a cache of `dtype` stores for x, and the same in float32, still to be scaled."""
    if dtype == tl.uint8:
        stored = e4m3_bits(x.to(tl.float32) / scale, P)
        wide = widen_fp8(stored, tl.float32, P)
    else:
        stored, wide = x, x.to(tl.float32)
    return stored, wide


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
    means_ptr: tl.tensor,
    log_sums_ptr: tl.tensor,
    out_ptr: tl.tensor,
    q_strides: tl.tuple,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    key_strides: tl.tuple,
    value_strides: tl.tuple,
    pages_stride: tl.int32,
    table_stride: tl.tensor,
    sequences: tl.int32,
    eps: tl.tensor,
    log2_scale: tl.tensor,
    P: tl.constexpr,
) -> None:
    """One program per query head of a sequence, which weighs its parts in a fixed order.

    The new token is dealt with while the kernel before is still reading the cache.
    """
    HEADS: tl.constexpr = P.key_heads * P.group
    T: tl.constexpr = q_ptr.dtype.element_ty
    program = tl.program_id(0).to(tl.int64)
    sequence, query = program // HEADS, program % HEADS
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

    if k_ptr is not None:
        real, position = length > 0, 0
        if positions_ptr is not None:
            position = tl.where(real, tl.load(positions_ptr + sequence), 0).to(tl.int64)
        page, row = cache_row(pages_ptr + sequence * pages_stride, length - 1, real, P)
        k_scale = 1.0 if k_scale_ptr is None else tl.load(k_scale_ptr)
        q_ptr += sequence * q_strides[0] + query * q_strides[1]
        k_ptr += sequence * k_strides[0] + head * k_strides[1]
        v_ptr += sequence * v_strides[0] + head * v_strides[1]
        q_factors = head_factors(q_weight_ptr, table_ptr, position * table_stride, channel, P)
        k_factors = head_factors(k_weight_ptr, table_ptr, position * table_stride, channel, P)
        v = tl.load(v_ptr + channel, real & inside, 0.0, cache_modifier=".cg")
        q = load_head(q_ptr, channel, real, q_factors, q_weight_ptr is not None, eps, P)
        k = load_head(k_ptr, channel, real, k_factors, k_weight_ptr is not None, eps, P)
        new_key, k = as_cached(narrow(k, T), k_scale, keys_ptr.dtype.element_ty, P)
        new_value, total = as_cached(v, v_scale, values_ptr.dtype.element_ty, P)
        top = tl.sum(narrow(q, T).to(tl.float32) * k, 1) * (log2_scale * k_scale)
        weight += 1.0
    if P.constant:
        keep_order(P)
        wait(P)

    for start in tl.range(0, loop_bound(parts), P.tile_parts, num_stages=1):
        part = start + tl.arange(0, P.tile_parts)[:, None]
        rows = (first + part) * HEADS + query
        log_sums = tl.load(log_sums_ptr + rows, part < parts, float("-inf"))
        means = tl.load(means_ptr + rows * P.width + channel, (part < parts) & inside, 0.0)
        keep_order(P)
        new_top = tl.maximum(top, tl.max(log_sums, 0))
        weights, shrink = tl.exp2(log_sums - new_top), tl.exp2(top - new_top)
        total = total * shrink + tl.sum(means * weights, 0)[None, :]
        top, weight = new_top, weight * shrink + tl.sum(weights, 0)
    mean = total * (v_scale / tl.maximum(weight, 1.0))
    tl.store(out_ptr + program * P.width + channel, narrow(mean, T), inside)
    if k_ptr is not None:
        writes = inside & real & (query % P.group == 0)
        keys_ptr += page * key_strides[0] + row * key_strides[1] + head * key_strides[2]
        values_ptr += page * value_strides[0] + row * value_strides[1] + head * value_strides[2]
        tl.store(keys_ptr + channel, new_key, writes)
        tl.store(values_ptr + channel, new_value, writes)
