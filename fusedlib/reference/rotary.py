"""Rotary position embedding, alone and after a per-head RMSNorm."""

from typing import Any

import torch
from torch import Tensor

from fusedlib.reference.norm import rms_norm


def rotate(positions: Tensor, x: Tensor, table: Tensor, style: str) -> Tensor:
    """Turn the first table.shape[1] channels of x [tokens, heads, head_dim], in x's dtype.

    A position outside the table turns its token's rotary channels into NaN.
    """
    rows, rotary_dim = table.shape
    inside = (positions >= 0) & (positions < rows)
    angles = torch.where(inside[:, None], table[positions.clamp(0, rows - 1)], torch.nan)
    cos, sin = angles.to(x.dtype)[:, None].chunk(2, -1)
    turning, passing = x[..., :rotary_dim], x[..., rotary_dim:]
    a, b = turning.chunk(2, -1) if style == "neox" else (turning[..., 0::2], turning[..., 1::2])
    pair = [a * cos - b * sin, b * cos + a * sin]
    turned = pair if style == "neox" else [torch.stack(pair, -1).flatten(-2)]
    return torch.cat([*turned, passing], -1)


def rope(
    positions: Tensor,
    q: Tensor,
    k: Tensor | None,
    table: Tensor,
    *,
    style: str = "neox",
    offsets: Tensor | None = None,
    precision: torch.dtype = torch.float32,
) -> tuple[Tensor, Tensor | None]:
    """Rotate q and k by table row `positions + offsets`, rounding once."""
    rows = positions if offsets is None else positions.long() + offsets

    def turn(x: Tensor) -> Tensor:
        return rotate(rows, x.to(precision), table, style).to(x.dtype).contiguous()

    return turn(q), None if k is None else turn(k)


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
    style: str = "neox",
    precision: torch.dtype = torch.float32,
) -> Tensor:
    """Normalise and rotate each q and k head of packed qkv, rounding once. v passes through."""
    counts = [num_q_heads, num_kv_heads, num_kv_heads]
    q, k, v = qkv.view(qkv.shape[0], sum(counts), q_weight.shape[0]).split(counts, 1)

    def turn(x: Tensor, weight: Tensor) -> Tensor:
        normed = rms_norm(x.to(precision), weight, eps, precision=precision)
        return rotate(positions, normed, table, style).to(x.dtype)

    return torch.cat([turn(q, q_weight), turn(k, k_weight), v], 1).flatten(1)


def rope_(
    positions: Tensor, q: Tensor, k: Tensor | None, table: Tensor, **options: Any
) -> tuple[Tensor, Tensor | None]:
    new_q, new_k = rope(positions, q, k, table, **options)
    return q.copy_(new_q), None if k is None or new_k is None else k.copy_(new_k)


def qk_norm_rope_(positions: Tensor, qkv: Tensor, *args: Tensor, **options: Any) -> Tensor:
    return qkv.copy_(qk_norm_rope(positions, qkv, *args, **options))
