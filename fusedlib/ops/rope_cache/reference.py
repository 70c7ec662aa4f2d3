"""Rotating q and k, and writing k and v into the KV cache."""

import torch
from torch import Tensor

from fusedlib.reference.formats import Format
from fusedlib.reference.norm import rms_norm
from fusedlib.reference.rotary import rotate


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
    style: str = "neox",
    q_weight: Tensor | None = None,
    k_weight: Tensor | None = None,
    eps: float | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    precision: torch.dtype = torch.float32,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Normalise q and k if there are weights, rotate them in place, and cache k and v.

    Caches are [blocks, block_size, heads, head_dim]. Token i goes to slot `slots[i]`; one with a
    slot outside the cache, or past the end of `slots`, is rotated but not cached.
    """
    for x, weight in ((q, q_weight), (k, k_weight)):
        wide = x.to(precision)
        if weight is not None and eps is not None:
            wide = rms_norm(wide, weight, eps, precision=precision)
        x.copy_(rotate(positions, wide, table, style))
    write_cache(key_cache, k, slots, k_scale, precision)
    write_cache(value_cache, v, slots, v_scale, precision)
    return q, k, key_cache, value_cache


def write_cache(
    cache: Tensor, x: Tensor, slots: Tensor, scale: Tensor | None, precision: torch.dtype
) -> None:
    """An FP8 cache holds x / scale, saturated. The scale is one number, or one a head."""
    blocks, block_size = cache.shape[:2]
    inside = (slots >= 0) & (slots < blocks * block_size)
    x, slots = x[: len(slots)][inside], slots[inside].long()
    if scale is not None:
        qmax = Format("fp8_static", fp8_dtype=cache.dtype).qmax
        scale = scale.where(scale.isfinite() & (scale > 0), torch.nan)
        codes = (x.to(precision) / scale.view(-1, 1)).clamp(-qmax, qmax).to(cache.dtype)
        cache, x = cache.view(torch.uint8), codes.view(torch.uint8)
    cache[slots // block_size, slots % block_size] = x
