"""Paged decode attention in two launches: the cached keys, then the new token and the merge."""

from functools import cache
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from fusedlib.kernels.launch import Release, bucket, launch, row_stride, schedule
from fusedlib.kernels.quant_blocks import fp8_fields
from fusedlib.kernels.target import target
from fusedlib.ops.decode_attention.cached import CachedPlan, cached_kernel
from fusedlib.ops.decode_attention.finish import LOG2_E, FinishPlan, finish_kernel
from fusedlib.reference.formats import FP8, Format

_MOST_BALANCED = 256
"""Every program reads every length to find its share, which more sequences would make slow."""
_QUERY_TILE = 4096
"""The most queries times channels that a verify step's program holds in its registers."""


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
        s = Split(gpu.processors // 4, 128, 3, 8, "after the wait", 2, 32, 112)
    elif pairs <= 8:
        s = Split(gpu.processors // 8, 128, 3, 8, "itself", 1, 16, 64)
    elif pairs <= 16:
        s = Split(24, 64, 1, 4, "after the wait", 2, 32, 32)
    elif pairs < 128:
        parts = min(max(4 * gpu.processors // pairs, 1), 16)
        s = Split(parts, 64, 1, 4, "after the wait", 1, bucket(parts), 32)
    else:
        parts = max(6 * gpu.processors // pairs, 1)
        s = Split(parts, 32, 2, 2, "after the wait", 1, bucket(parts), 32)
    smaller = max(row_bytes // 256, 1) * (1 if gpu.shared_bytes > 2**17 else 2)
    keys = max(s.tile_keys // smaller, 16)
    least = min(s.least_keys, keys * 7 // 8)  # so that few parts need a second tile
    return s._replace(tile_keys=keys, least_keys=least, stages=s.stages if gpu.ptx else 1)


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
    tokens: int,
    window: int,
    gemma: bool,
) -> tuple[CachedPlan, FinishPlan]:
    page, key_heads, width = cache_shape
    tile_width = max(bucket(width), 16)
    queries = tokens * heads // key_heads
    tile_heads = max(bucket(queries), 16)
    if tokens > 1:
        tile_heads = min(tile_heads, _QUERY_TILE // tile_width, 32)
    head_tiles = triton.cdiv(queries, tile_heads)
    s = split(device, sequences * key_heads * head_tiles, tile_width * max(dtype.itemsize, 2))
    if tile_heads * tile_width >= _QUERY_TILE:
        s = s._replace(warps=max(s.warps, 4))
    if window:
        s = s._replace(parts=min(s.parts, triton.cdiv(window, s.least_keys)))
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
        "tokens": tokens,
        "window": window,
        "gemma": gemma,
        "constant": constant,
        "sequences": max(sequences, 32),
        "parts": s.parts,
        "least_keys": s.least_keys,
        "balanced": 1 < sequences <= _MOST_BALANCED,
    }
    cached = CachedPlan(
        **schedule(device, s.warps, s.release, prefetch=False),
        **common,
        tile_heads=tile_heads,
        head_tiles=head_tiles,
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
    gemma: bool,
    tokens_each: int,
    window: int | None,
    sinks: Tensor | None,
    gate: Tensor | None,
    constant: bool,
) -> Tensor:
    sequences, (_, heads, width) = len(lengths), q.shape
    cached, finish = plan(
        q.device, bucket(sequences), heads, key_cache.shape[1:], key_cache.dtype,
        0 if table is None else table.shape[1], style == "neox", k is not None, constant,
        tokens_each, window or 0, gemma,
    )  # fmt: skip
    places = sequences * (cached.parts + cached.balanced)
    means = q.new_empty(places, tokens_each * heads, width, dtype=torch.float32)
    log_sums, out = means.new_empty(means.shape[:2]), q.new_empty(q.shape)
    factors = (positions, table, q_weight)
    paged = (key_cache, value_cache, block_table, lengths, k_scale)
    strides = (key_cache.stride()[:3], value_cache.stride()[:3], block_table.stride(0))
    rest = (*strides, row_stride(table), sequences, eps, scale * LOG2_E.value)
    launch(
        cached_kernel,
        places * cached.key_heads * cached.head_tiles,
        (q, *paged, *factors, means, log_sums),
        (q.stride()[:2], *rest),
        cached,
        "shared",
    )
    launch(
        finish_kernel,
        len(q) * heads,
        (q, k, v, *paged, v_scale, *factors, k_weight, sinks, gate, means, log_sums, out),
        (*((0, 0) if x is None else x.stride()[:2] for x in (q, k, v, gate)), *rest),
        finish,
    )
    return out
