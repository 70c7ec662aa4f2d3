"""An optional QK-norm, RoPE, and the write of k and v into the KV cache, in one launch."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedlib.kernels.launch import aligned, bucket, launch
from fusedlib.kernels.quant_blocks import divide_saturating, fp8_fields, reciprocal
from fusedlib.kernels.rotary_blocks import (
    RotaryPlan,
    load_angles,
    load_pairs,
    my_heads,
    normalize,
    prefetch_angles,
    rotate,
    store_pairs,
    whole_head_plan,
)
from fusedlib.kernels.target import block, choose, e4m3_bits, narrow, pick, prefetch, wait
from fusedlib.reference.formats import Format


@dataclass(frozen=True, eq=False)
class CachePlan(RotaryPlan):
    block_size: int
    qmax: float
    fnuz: bool
    native_fp8: bool


@block
def locate(first: tl.tensor, head: tl.tensor, strides: tl.tuple) -> tl.tensor:
    return first * strides[0] + head.to(tl.int64) * strides[1]


@triton.jit(do_not_specialize=["tokens", "table_rows", "slot_count", "capacity"])
def rope_cache_kernel(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    key_cache_ptr: tl.tensor,
    value_cache_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    table_ptr: tl.tensor,
    q_weight_ptr: tl.tensor,
    k_weight_ptr: tl.tensor,
    k_scale_ptr: tl.tensor,
    v_scale_ptr: tl.tensor,
    q_strides: tl.tuple,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    key_cache_strides: tl.tuple,
    value_cache_strides: tl.tuple,
    scale_strides: tl.tuple,
    position_stride: tl.tensor,
    slot_stride: tl.tensor,
    table_stride: tl.tensor,
    tokens: tl.int32,
    table_rows: tl.int32,
    slot_count: tl.int32,
    capacity: tl.int64,
    eps: tl.tensor,
    P: tl.constexpr,
) -> None:
    """P.rows heads of q, k and v per program. q and k change in place; k and v go to the cache."""
    token, head, live = my_heads(tokens, P)
    is_q, is_v = head < P.q_heads, head >= P.q_heads + P.k_heads
    kv_head = head - tl.where(is_v, P.q_heads + P.k_heads, P.q_heads)
    kv_offset = pick(is_v, locate(token, kv_head, v_strides), locate(token, kv_head, k_strides))
    source = choose(is_q, q_ptr, choose(is_v, v_ptr, k_ptr, P), P)
    source += pick(is_q, locate(token, head, q_strides), kv_offset)
    position_ptr, slot_ptr = (
        positions_ptr + token * position_stride,
        slots_ptr + token * slot_stride,
    )

    prefetch(source, P.channels, live, P)
    prefetch(slot_ptr, 1, (head == 0) & (token < slot_count), P)
    if q_weight_ptr is not None:
        prefetch(q_weight_ptr, P.channels, tl.program_id(0) == 0, P)
        prefetch(k_weight_ptr, P.channels, tl.program_id(0) == 0, P)
    prefetch_angles(table_ptr, position_ptr, head == 0, table_stride, table_rows, P)
    wait(P)
    position = tl.load(position_ptr).to(tl.int64)
    slot = tl.load(slot_ptr, token < slot_count, -1).to(tl.int64)
    a, b = load_pairs(source, P)
    if q_weight_ptr is not None:
        weights = load_pairs(choose(is_q, q_weight_ptr, k_weight_ptr, P), P)
    if k_scale_ptr is not None:
        scale = tl.load(k_scale_ptr + kv_head * scale_strides[0], ~is_q & ~is_v, 1.0)
        scale *= tl.load(v_scale_ptr + kv_head * scale_strides[1], is_v, 1.0)
    cos, sin = load_angles(table_ptr, position, table_stride, table_rows, P)

    new_a, new_b = (a, b) if q_weight_ptr is None else normalize(a, b, weights, eps, P)
    new_a, new_b = rotate(new_a, new_b, cos, sin, P)
    T: tl.constexpr = q_ptr.dtype.element_ty
    a, b = narrow(tl.where(is_v, a, new_a), T), narrow(tl.where(is_v, b, new_b), T)
    store_pairs(source, a, b, live & ~is_v, P)

    if k_scale_ptr is not None:  # from the rounded k, as the unfused path has it
        scale = tl.where((scale > 0) & (scale < float("inf")), scale, float("nan"))
        inverse = reciprocal(scale, P)
        a = e4m3_bits(divide_saturating(a.to(tl.float32), scale, inverse), P)
        b = e4m3_bits(divide_saturating(b.to(tl.float32), scale, inverse), P)
    page, row = slot // P.block_size, slot % P.block_size
    in_keys = page * key_cache_strides[2] + locate(row, kv_head, key_cache_strides)
    in_values = page * value_cache_strides[2] + locate(row, kv_head, value_cache_strides)
    entry = choose(is_v, value_cache_ptr, key_cache_ptr, P) + pick(is_v, in_values, in_keys)
    store_pairs(entry, a, b, live & ~is_q & (slot >= 0) & (slot < capacity), P)


@cache
def plan(block_size: int, dtype: torch.dtype, device: torch.device, *shape: Any) -> CachePlan:
    fp8 = Format("fp8_static", fp8_dtype=dtype if dtype.itemsize == 1 else torch.float8_e4m3fn)
    rotary = vars(whole_head_plan(device, *shape))
    return CachePlan(**rotary, **fp8_fields(device, fp8), block_size=block_size)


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
    style: str,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    eps: float | None,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    tokens, _, head_dim = q.shape
    blocks, block_size = key_cache.shape[:2]
    chosen = (q, k, v, key_cache, value_cache)
    p = plan(
        block_size, key_cache.dtype, q.device, bucket(tokens), (q.shape[1], k.shape[1], v.shape[1]),
        head_dim, table.shape[1], style, aligned(*chosen, q_weight, k_weight),
    )  # fmt: skip
    launch(
        rope_cache_kernel,
        triton.cdiv(tokens * p.heads, p.rows),
        (*chosen, positions, slots, table, q_weight, k_weight, k_scale, v_scale),
        (
            *(x.stride()[:2] for x in (q, k, v)),
            *((x.stride(1), x.stride(2), x.stride(0)) for x in (key_cache, value_cache)),
            tuple(0 if s is None or s.numel() == 1 else s.stride(0) for s in (k_scale, v_scale)),
            *(x.stride(0) for x in (positions, slots, table)),
            *(tokens, len(table), len(slots), blocks * block_size, eps or 0.0),
        ),
        p,
    )
    return q, k, key_cache, value_cache
