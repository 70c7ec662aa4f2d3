"""Rotating a tile of heads, held as the first and the second member of each channel pair."""

from dataclasses import dataclass, replace
from typing import Any

import torch
import triton
import triton.language as tl

from fusedlib.kernels.launch import Plan, schedule
from fusedlib.kernels.target import block, narrow, peek, pick, prefetch


@dataclass(frozen=True, eq=False)
class RotaryPlan(Plan):
    q_heads: int
    k_heads: int
    heads: int
    """Heads per token that the kernel visits."""
    channels: int
    """Channels per head that it visits. Those past the rotary ones form pairs that never turn."""
    half: int
    """Pairs that turn."""
    neox: bool
    rows: int
    """Heads per program. They run on from one token to the next, so no head count wastes lanes."""
    pairs: int
    guess: bool
    """Prefetch each token's table row too."""
    aligned: bool
    """The tensors that `choose` picks between start on 16 bytes."""


def rotary_plan(
    device: torch.device,
    tokens: int,
    counts: tuple[int, int, int],
    channels: int,
    rotary_dim: int,
    style: str,
    aligned: bool,
) -> RotaryPlan:
    """The launch rule, for `counts` heads of q, k and v a token."""
    pairs = triton.next_power_of_2(channels // 2)
    work = tokens * sum(counts) * pairs
    per_thread = 4 if work <= 2**16 or style != "neox" else 8
    # Prefetching pays while the GPU is not full, and for rows of a single cache line.
    return RotaryPlan(
        **schedule(device, 4, "at once", prefetch=work <= 2**20 or channels <= 64),
        q_heads=counts[0],
        k_heads=counts[1],
        heads=sum(counts),
        channels=channels,
        half=rotary_dim // 2,
        neox=style == "neox",
        rows=max(128 * per_thread // pairs, 2),
        pairs=pairs,
        aligned=aligned,
        guess=work <= 2**17,
    )


def whole_head_plan(device: torch.device, *shape: Any) -> RotaryPlan:
    """The rule for kernels that visit a head's unrotated channels too.

    If the halves are odd, Triton sees no adjacent channels and spreads a warp over the heads.
    With two heads a program, its lanes still read neighbours.
    """
    p = rotary_plan(device, *shape)
    scattered = p.neox and p.channels > 2 * p.half and (p.half | p.channels // 2) % 2
    return replace(p, rows=2, warps=max(p.pairs // 64, 1)) if scattered else p


@block
def my_heads(tokens: tl.tensor, P: tl.constexpr) -> tl.tuple:
    """This program's tokens and heads as columns, and which of its rows exist."""
    rows = tl.program_id(0) * P.rows + tl.arange(0, P.rows)[:, None]
    # Spare rows point at the last token, so that only stores need a mask for them.
    token = tl.minimum(rows // P.heads, tokens - 1).to(tl.int64)
    return token, rows % P.heads, rows < tokens * P.heads


@block
def neox_channels(P: tl.constexpr) -> tl.tuple:
    """Pair i is channels i and i + half. The rest of the head is paired up the same way."""
    pair = tl.arange(0, P.pairs)[None, :]
    if P.channels == 2 * P.half:
        first, second = pair, pair + P.half
    else:
        first = pair + pick(pair < P.half, 0, P.half)
        second = pair + pick(pair < P.half, P.half, P.channels // 2)
    return first, second, pair < P.channels // 2


@block
def load_pairs(head_ptr: tl.tensor, P: tl.constexpr) -> tl.tuple:
    """Both members of each pair as float32 [rows, pairs], from a column of head pointers."""
    if P.neox:
        first, second, real = neox_channels(P)
        a, b = tl.load(head_ptr + first, real, 0.0), tl.load(head_ptr + second, real, 0.0)
    else:
        channel = tl.arange(0, 2 * P.pairs)[None, :]
        both = tl.load(head_ptr + channel, channel < P.channels, 0.0)
        a, b = tl.split(tl.reshape(both, (P.rows, P.pairs, 2)))
    return a.to(tl.float32), b.to(tl.float32)


@block
def store_pairs(
    head_ptr: tl.tensor, a: tl.tensor, b: tl.tensor, live: tl.tensor, P: tl.constexpr
) -> None:
    """The inverse of `load_pairs`. It rounds float32 to the stored type."""
    T: tl.constexpr = head_ptr.dtype.element_ty
    if a.dtype != T:
        a, b = narrow(a, T), narrow(b, T)
    if P.neox:
        first, second, real = neox_channels(P)
        tl.store(head_ptr + first, a, live & real)
        tl.store(head_ptr + second, b, live & real)
    else:
        channel = tl.arange(0, 2 * P.pairs)[None, :]
        both = tl.reshape(tl.join(a, b), (P.rows, 2 * P.pairs))
        tl.store(head_ptr + channel, both, live & (channel < P.channels))


@block
def prefetch_angles(
    table_ptr: tl.tensor,
    position_ptr: tl.tensor,
    first_head: tl.tensor,
    table_stride: tl.tensor,
    table_rows: tl.tensor,
    P: tl.constexpr,
) -> None:
    """Prefetch the table row that each token will probably need. A stale guess only costs time."""
    if P.early and P.guess:
        guess = tl.minimum(tl.maximum(peek(position_ptr), 0), table_rows - 1)
        prefetch(table_ptr + guess.to(tl.int64) * table_stride, 2 * P.half, first_head, P)
    else:
        prefetch(position_ptr, 1, first_head, P)


@block
def load_angles(
    table_ptr: tl.tensor,
    position: tl.tensor,
    table_stride: tl.tensor,
    table_rows: tl.tensor,
    P: tl.constexpr,
) -> tl.tuple:
    """cos and sin at the full tile shape. A position outside the table reads nothing: it is NaN."""
    pair = tl.arange(0, P.pairs)[None, :]
    found = (position >= 0) & (position < table_rows) & (pair < P.half)
    cos_ptr = table_ptr + position * table_stride + pair
    cos = tl.load(cos_ptr, found, float("nan"))
    sin = tl.load(cos_ptr + P.half, found, float("nan"))
    return cos.to(tl.float32), sin.to(tl.float32)


@block
def normalize(
    a: tl.tensor, b: tl.tensor, weights: tl.tuple, eps: tl.tensor, P: tl.constexpr
) -> tl.tuple:
    """RMSNorm of each head, left in float32."""
    inverse_rms = tl.rsqrt(tl.sum(a * a + b * b, 1)[:, None] * (1.0 / P.channels) + eps)
    return a * weights[0] * inverse_rms, b * weights[1] * inverse_rms


@block
def rotate(a: tl.tensor, b: tl.tensor, cos: tl.tensor, sin: tl.tensor, P: tl.constexpr) -> tl.tuple:
    turned_a, turned_b = a * cos - b * sin, b * cos + a * sin
    if P.channels > 2 * P.half:
        turns = tl.arange(0, P.pairs)[None, :] < P.half
        turned_a, turned_b = tl.where(turns, turned_a, a), tl.where(turns, turned_b, b)
    return turned_a, turned_b
