"""What both attention kernels need: who takes which keys, a head's norm and RoPE, and the cache."""

from dataclasses import dataclass

import triton.language as tl

from fusedlib.kernels.launch import Plan
from fusedlib.kernels.norm_blocks import norm_factors
from fusedlib.kernels.target import block

LOWEST = tl.constexpr(-1e30)
"""Stands in for a largest score while there is none. Minus infinity would give NaN."""


@dataclass(frozen=True, eq=False)
class HeadsPlan(Plan):
    key_heads: int
    group: int
    """Query heads that share a key head."""
    width: int
    tile_width: int
    rotary: int
    neox: bool
    page: int
    appends: bool
    """The last tokens of each sequence are not in the cache yet."""
    tokens: int
    """Queries per sequence."""
    window: int
    """Keys that a query sees, with its own; 0 for all."""
    gemma: bool
    constant: bool
    """Lengths, pages, positions and cached rows may be loaded before the wait."""
    sequences: int
    parts: int
    """Programs per key head of a sequence of mean length."""
    balanced: bool
    """Longer sequences get more of them."""
    least_keys: int
    """A part is worth merging only if it has so many."""
    qmax: float
    fnuz: bool
    native_fp8: bool


@block
def in_sight(length: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """How many of a sequence's last keys any of its queries sees."""
    return tl.minimum(length, P.window + P.tokens - 1) if P.window else length


@block
def worthwhile(parts: tl.tensor, length: tl.tensor, P: tl.constexpr) -> tl.tensor:
    return tl.maximum(tl.minimum(parts, in_sight(length, P) // P.least_keys), 1)


@block
def parts_by_length(lengths_ptr: tl.tensor, sequences: tl.tensor, P: tl.constexpr) -> tl.tuple:
    """Each sequence's first part, and how many it has. Rounding adds less than one to each."""
    index = tl.arange(0, P.sequences)
    lengths = tl.load(lengths_ptr + index, index < sequences, 0)
    sizes = tl.cdiv(in_sight(lengths, P), 16)  # which keeps the products below within 32 bits
    total = tl.maximum(tl.sum(sizes, 0), 1)
    counts = (sizes * (P.parts * sequences) + total // 2) // total
    counts = tl.where(lengths > 0, worthwhile(counts, lengths, P), 0)
    return tl.cumsum(counts, 0) - counts, counts


@block
def entry(values: tl.tensor, index: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(tl.arange(0, values.shape[0]) == index, values, 0), 0)


@block
def cache_row(pages_ptr: tl.tensor, key: tl.tensor, real: tl.tensor, P: tl.constexpr) -> tl.tuple:
    """The page of a sequence's key, and its row there.

    `tl.load` would read each page in one thread, and pass it on through shared memory.
    """
    pointers = pages_ptr + key // P.page
    if P.ptx:
        page = tl.inline_asm_elementwise(
            "{ .reg .pred p; setp.ne.b32 p, $2, 0; mov.b32 $0, 0; @p ld.global.b32 $0, [$1]; }",
            "=&r,l,r",
            [pointers, real.to(tl.int32)],
            tl.int32,
            is_pure=True,
            pack=1,
        )
    else:
        page = tl.load(pointers, real, 0)
    return page.to(tl.int64), key % P.page


@block
def partner_of(channel: tl.tensor, P: tl.constexpr) -> tl.tensor:
    return (channel + P.rotary // 2) % P.rotary if P.neox else channel ^ 1


@block
def head_factors(
    weight_ptr: tl.tensor,
    table_ptr: tl.tensor,
    table_row: tl.tensor,
    channel: tl.tensor,
    P: tl.constexpr,
) -> tl.tuple:
    """What a channel and its partner are multiplied by: the norm's weight, then the rotation.

    `channel` has the whole tile's shape, since a broadcast would move these between warps.
    """
    inside = channel < P.width
    own = tl.full(channel.shape, 1.0, tl.float32)
    other = own
    if weight_ptr is not None:
        own = norm_factors(weight_ptr + channel, inside, P.gemma)
    if table_ptr is not None:
        HALF: tl.constexpr = P.rotary // 2
        turned = channel < P.rotary
        angle_ptr = table_ptr + table_row + (channel % HALF if P.neox else channel // 2)
        if weight_ptr is not None:
            other = norm_factors(weight_ptr + partner_of(channel, P), turned, P.gemma)
        sine = tl.load(angle_ptr + HALF, turned, 0.0).to(tl.float32)
        own *= tl.load(angle_ptr, turned, 1.0).to(tl.float32)
        other *= tl.where(channel < HALF if P.neox else channel % 2 == 0, -sine, sine)
    return own, other


@block
def load_head(
    head_ptr: tl.tensor,
    channel: tl.tensor,
    real: tl.tensor,
    factors: tl.tuple,
    NORMED: tl.constexpr,
    eps: tl.tensor,
    P: tl.constexpr,
) -> tl.tensor:
    """Rows of q or k, normalised and rotated, in float32. L1 may hold an earlier layer's."""
    x = tl.load(head_ptr + channel, real & (channel < P.width), 0.0, cache_modifier=".cg")
    y = x.to(tl.float32) * factors[0]
    if P.rotary:
        turned = real & (channel < P.rotary)
        partner = tl.load(head_ptr + partner_of(channel, P), turned, 0.0, cache_modifier=".cg")
        y += partner.to(tl.float32) * factors[1]
    if NORMED:
        squares = tl.sum(x.to(tl.float32) * x.to(tl.float32), 1)[:, None]
        y *= tl.rsqrt(squares * (1.0 / P.width) + eps)
    return y
