"""Rotary position embedding."""

import torch
from torch import Tensor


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
