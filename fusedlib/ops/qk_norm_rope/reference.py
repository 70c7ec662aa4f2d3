"""Per-head RMSNorm of q and k, then their rotation."""

from typing import Any

import torch
from torch import Tensor

from fusedlib.reference.norm import rms_norm
from fusedlib.reference.rotary import rotate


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


def qk_norm_rope_(positions: Tensor, qkv: Tensor, *args: Tensor, **options: Any) -> Tensor:
    return qkv.copy_(qk_norm_rope(positions, qkv, *args, **options))
