"""Rotary position embedding."""

from typing import Any

import torch
from torch import Tensor

from fusedlib.reference.rotary import rotate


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


def rope_(
    positions: Tensor, q: Tensor, k: Tensor | None, table: Tensor, **options: Any
) -> tuple[Tensor, Tensor | None]:
    new_q, new_k = rope(positions, q, k, table, **options)
    return q.copy_(new_q), None if k is None or new_k is None else k.copy_(new_k)
