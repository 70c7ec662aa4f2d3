"""Paged decode attention in two launches: the cached keys, then the new token and the merge."""

import math
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedlib.kernels.launch import Release, bucket, launch, row_stride, schedule
from fusedlib.kernels.quant_blocks import fp8_fields
from fusedlib.kernels.target import target
from fusedlib.ops.decode_attention.cached import CachedPlan, cached_kernel
from fusedlib.ops.decode_attention.finish import FinishPlan, finish_kernel
from fusedlib.reference.formats import FP8, Format

_MOST_BALANCED = 256
"""Every program reads every length to find its share, which more sequences would make slow."""


class Split(NamedTuple):
    parts: int
    tile_keys: int
    stages: int
    warps: int
    release: Release
    finish_warps: int
    tile_parts: int
    least_keys: int


def split(device: torch.device, pairs: int, row_bytes: int) -> Split:
    """The launch rule, for so many pairs of a sequence and a key head: one wave of programs.

    With few pairs latency rules, and a part should be one large tile. With more, twelve warps on
    each SM hide each other's waits. A deeper pipeline would shrink the neighbouring kernels' L1.
    """
    gpu = target(device)
    if pairs <= 4:  # three stages take so much shared memory that each program has its own SM
        s = Split(64, 128, 3, 8, "after the wait", 2, 16, 112)
    elif pairs <= 8:
        s = Split(32, 128, 3, 8, "itself", 1, 16, 64)
    elif pairs <= 16:
        s = Split(24, 64, 1, 4, "after the wait", 2, 32, 32)
    else:
        parts = min(max(6 * gpu.processors // pairs, 1), 32)
        s = Split(parts, 32, 2, 2, "after the wait", 1 if parts <= 16 else 2, bucket(parts), 32)
    smaller = max(row_bytes // 256, 1) * (1 if gpu.shared_bytes > 2**17 else 2)
    return s._replace(tile_keys=max(s.tile_keys // smaller, 16), stages=s.stages if gpu.ptx else 1)


@cache
def plan(
    device: torch.device,
    sequences: int,
    heads: int,
    cache_shape: tuple[int, ...],
    dtype: torch.dtype,
    rotary: int,
    neox: bool,
    appends: bool,
    constant: bool,
) -> tuple[CachedPlan, FinishPlan]:
    page, key_heads, width = cache_shape
    tile_width = max(bucket(width), 16)
    s = split(device, sequences * key_heads, tile_width * max(dtype.itemsize, 2))
    format = Format("fp8_static", fp8_dtype=dtype) if dtype in FP8 else Format("fp8_static")
    common: dict[str, Any] = fp8_fields(device, format) | {
        "key_heads": key_heads,
        "group": heads // key_heads,
        "width": width,
        "tile_width": tile_width,
        "rotary": rotary,
        "neox": neox,
        "page": page,
        "appends": appends,
        "constant": constant,
        "sequences": max(sequences, 32),
        "parts": s.parts,
        "least_keys": s.least_keys,
        "balanced": 1 < sequences <= _MOST_BALANCED,
    }
    cached = CachedPlan(
        **schedule(device, s.warps, s.release, prefetch=False),
        **common,
        tile_heads=max(bucket(heads // key_heads), 16),
        tile_keys=s.tile_keys,
        stages=s.stages,
    )
    finish = schedule(device, s.finish_warps, "itself", prefetch=False)
    return cached, FinishPlan(**finish, **common, tile_parts=s.tile_parts)


def decode_attention(
    q: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor,
    lengths: Tensor,
    *,
    scale: float,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
    k: Tensor | None,
    v: Tensor | None,
    positions: Tensor | None,
    table: Tensor | None,
    style: str,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    eps: float,
    constant: bool,
) -> Tensor:
    sequences, heads, width = q.shape
    cached, finish = plan(
        q.device, bucket(sequences), heads, key_cache.shape[1:], key_cache.dtype,
        0 if table is None else table.shape[1], style == "neox", k is not None, constant,
    )  # fmt: skip
    places = sequences * (cached.parts + cached.balanced)
    means = q.new_empty(places, heads, width, dtype=torch.float32)
    log_sums, out = means.new_empty(places, heads), q.new_empty(q.shape)
    paged = (key_cache, value_cache, block_table, lengths, k_scale)
    strides = (key_cache.stride()[:3], value_cache.stride()[:3], block_table.stride(0))
    rest = (*strides, row_stride(table), sequences, eps, scale * math.log2(math.e))
    launch(
        cached_kernel,
        places * cached.key_heads,
        (q, *paged, positions, table, q_weight, means, log_sums),
        (q.stride()[:2], *rest),
        cached,
    )
    launch(
        finish_kernel,
        sequences * heads,
        (q, k, v, *paged, v_scale, positions, table, q_weight, k_weight, means, log_sums, out),
        (*((0, 0) if x is None else x.stride()[:2] for x in (q, k, v)), *rest),
        finish,
    )
    return out
