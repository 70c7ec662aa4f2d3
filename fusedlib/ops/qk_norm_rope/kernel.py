"""Per-head RMSNorm of q and k, then their rotation, on packed QKV."""

from functools import cache, partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedlib.kernels.launch import aligned, bucket, launch
from fusedlib.kernels.rotary_blocks import (
    load_angles,
    load_pairs,
    my_heads,
    normalize,
    prefetch_angles,
    rotate,
    store_pairs,
    whole_head_plan,
)
from fusedlib.kernels.target import choose, prefetch, wait


@triton.jit(do_not_specialize=["tokens", "table_rows"])
def qk_norm_rope_kernel(
    qkv_ptr: tl.tensor,
    out_ptr: tl.tensor,
    q_weight_ptr: tl.tensor,
    k_weight_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    table_ptr: tl.tensor,
    token_stride: tl.tensor,
    position_stride: tl.tensor,
    table_stride: tl.tensor,
    tokens: tl.int32,
    table_rows: tl.int32,
    eps: tl.tensor,
    P: tl.constexpr,
) -> None:
    """P.rows heads per program, in float32 from load to store. In place, v is never touched."""
    token, head, live = my_heads(tokens, P)
    source = qkv_ptr + token * token_stride + head * P.channels
    is_q = head < P.q_heads
    weight_ptr = (
        choose(is_q, q_weight_ptr, k_weight_ptr, P) if P.k_heads else q_weight_ptr + 0 * head
    )

    position_ptr = positions_ptr + token * position_stride
    prefetch(source, P.channels, live, P)
    prefetch(q_weight_ptr, P.channels, tl.program_id(0) == 0, P)
    prefetch(k_weight_ptr, P.channels, tl.program_id(0) == 0, P)
    prefetch_angles(table_ptr, position_ptr, head == 0, table_stride, table_rows, P)
    wait(P)
    position = tl.load(position_ptr).to(tl.int64)
    a, b = load_pairs(source, P)
    weights = load_pairs(weight_ptr, P)
    cos, sin = load_angles(table_ptr, position, table_stride, table_rows, P)

    new_a, new_b = normalize(a, b, weights, eps, P)
    new_a, new_b = rotate(new_a, new_b, cos, sin, P)
    if out_ptr is None:
        store_pairs(source, new_a, new_b, live, P)
    else:
        is_v = head >= P.q_heads + P.k_heads
        result = out_ptr + (token * P.heads + head) * P.channels
        store_pairs(result, tl.where(is_v, a, new_a), tl.where(is_v, b, new_b), live, P)


plan = cache(whole_head_plan)


def qk_norm_rope(
    positions: Tensor,
    qkv: Tensor,
    table: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    *,
    num_q_heads: int,
    num_kv_heads: int,
    eps: float,
    style: str,
    in_place: bool = False,
) -> Tensor:
    tokens = qkv.shape[0]
    table_rows, rotary_dim = table.shape
    out = None if in_place else torch.empty_like(qkv, memory_format=torch.contiguous_format)
    counts = (num_q_heads, num_kv_heads, 0 if in_place else num_kv_heads)
    sizes = (bucket(tokens), counts, q_weight.shape[0], rotary_dim)
    p = plan(qkv.device, *sizes, style, aligned(q_weight, k_weight))
    launch(
        qk_norm_rope_kernel,
        -(-tokens * p.heads // p.rows),
        (qkv, out, q_weight, k_weight, positions, table),
        (qkv.stride(0), positions.stride(0), table.stride(0), tokens, table_rows, eps),
        p,
    )
    return qkv if out is None else out


qk_norm_rope_ = partial(qk_norm_rope, in_place=True)
