"""Rotary position embedding of q and k in one launch."""

from functools import cache, partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedlib.kernels.launch import aligned, bucket, launch, row_stride
from fusedlib.kernels.rotary_blocks import (
    load_angles,
    load_pairs,
    my_heads,
    prefetch_angles,
    rotary_plan,
    rotate,
    store_pairs,
)
from fusedlib.kernels.target import choose, pick, prefetch, wait


@triton.jit(do_not_specialize=["tokens", "table_rows"])
def rope_kernel(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    q_out_ptr: tl.tensor,
    k_out_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    table_ptr: tl.tensor,
    q_token_stride: tl.tensor,
    q_head_stride: tl.tensor,
    k_token_stride: tl.tensor,
    k_head_stride: tl.tensor,
    position_stride: tl.tensor,
    offset_stride: tl.tensor,
    table_stride: tl.tensor,
    tokens: tl.int32,
    table_rows: tl.int32,
    P: tl.constexpr,
) -> None:
    """P.rows heads per program. In place, channels past the rotary ones are never touched."""
    token, head, live = my_heads(tokens, P)
    is_q, k_head = head < P.q_heads, head - P.q_heads
    source, read = q_ptr, token * q_token_stride + head.to(tl.int64) * q_head_stride
    result, write = q_out_ptr, (token * P.q_heads + head) * P.channels
    if k_ptr is not None:
        source = choose(is_q, q_ptr, k_ptr, P)
        read = pick(is_q, read, token * k_token_stride + k_head.to(tl.int64) * k_head_stride)
    if k_out_ptr is not None:
        result = choose(is_q, q_out_ptr, k_out_ptr, P)
        write = pick(is_q, write, (token * P.k_heads + k_head) * P.channels)
    source += read

    position_ptr = positions_ptr + token * position_stride
    prefetch(source, P.channels, live, P)
    prefetch_angles(table_ptr, position_ptr, head == 0, table_stride, table_rows, P)
    wait(P)
    position = tl.load(position_ptr).to(tl.int64)
    if offsets_ptr is not None:
        position += tl.load(offsets_ptr + token * offset_stride)
    a, b = load_pairs(source, P)
    cos, sin = load_angles(table_ptr, position, table_stride, table_rows, P)
    a, b = rotate(a, b, cos, sin, P)
    store_pairs(source if q_out_ptr is None else result + write, a, b, live, P)


plan = cache(rotary_plan)


def rope(
    positions: Tensor,
    q: Tensor,
    k: Tensor | None,
    table: Tensor,
    *,
    style: str,
    offsets: Tensor | None,
    in_place: bool = False,
) -> tuple[Tensor, Tensor | None]:
    tokens, q_heads, head_dim = q.shape
    table_rows, rotary_dim = table.shape
    q_out = k_out = None
    if not in_place:
        q_out = torch.empty_like(q, memory_format=torch.contiguous_format)
        k_out = None if k is None else torch.empty_like(k, memory_format=torch.contiguous_format)
    counts = (q_heads, 0 if k is None else k.shape[1], 0)
    channels = rotary_dim if in_place else head_dim
    p = plan(q.device, bucket(tokens), counts, channels, rotary_dim, style, aligned(q, k))
    strides = (*q.stride()[:2], *((0, 0) if k is None else k.stride()[:2]))
    launch(
        rope_kernel,
        -(-tokens * p.heads // p.rows),
        (q, k, q_out, k_out, positions, offsets, table),
        (*strides, *map(row_stride, (positions, offsets, table)), tokens, table_rows),
        p,
    )
    return (q, k) if q_out is None else (q_out, k_out)


rope_ = partial(rope, in_place=True)
