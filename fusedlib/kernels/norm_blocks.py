"""Normalising one row that a program holds in registers, tile by tile."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from fusedlib.kernels.launch import schedule
from fusedlib.kernels.quant_blocks import (
    QuantPlan,
    dynamic_scale,
    quant_fields,
    store_groups,
    store_row_codes,
)
from fusedlib.kernels.target import add, block, larger, late, narrow, peak, prefetch, sum_and_peak
from fusedlib.reference.formats import Format


@dataclass(frozen=True, eq=False)
class NormPlan(QuantPlan):
    gemma: bool
    block: int
    tiles: int
    parts: int
    """Programs per row: 1, or one per tile. Each reads the whole row and writes its own share."""


def norm_plan(
    device: torch.device,
    width: int,
    format: Format | None,
    *,
    warps: int,
    per_thread: int,
    split: bool,
    overlap: bool,
    gemma: bool = False,
) -> NormPlan:
    """Cover the row with equal tiles: 5120 is five of 1024, where one of 8192 would idle lanes."""
    whole_groups = 256 if format and format.group else 1
    size = max(warps * 32 * per_thread, whole_groups, triton.next_power_of_2(width) // 16)
    tiles = triton.cdiv(width, size)
    return NormPlan(
        **schedule(device, warps, overlap),
        **quant_fields(device, width, format),
        gemma=gemma,
        block=size,
        tiles=tiles,
        parts=tiles if split else 1,
    )


@block
def tile_start(part: tl.tensor, TILE: tl.constexpr, P: tl.constexpr) -> tl.tensor:
    """A program counts the row's tiles from its own."""
    return TILE * P.block if P.parts == 1 else (part + TILE) % P.tiles * P.block


@block
def load_tiles(ptr: tl.tensor, part: tl.tensor, COUNT: tl.constexpr, P: tl.constexpr) -> tl.tuple:
    tiles: tl.tuple = ()
    for i in tl.static_range(COUNT):
        columns = tile_start(part, i, P) + tl.arange(0, P.block)
        if P.width % P.block:
            tiles += (tl.load(ptr + columns, columns < P.width, 0.0),)
        else:
            tiles += (tl.load(ptr + columns),)
    return tiles


@block
def prefetch_row(
    ptr: tl.tensor, stride: tl.tensor, token: tl.tensor, part: tl.tensor, tokens: tl.tensor, P: tl.constexpr
) -> None:
    if ptr is not None:
        prefetch(ptr + (token + P.ahead) * stride, P.width, (part == 0) & (token + P.ahead < tokens), P)


@block
def norm_row(
    x_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    limit_ptr: tl.tensor,
    values_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    summed_ptr: tl.tensor,
    normed_ptr: tl.tensor,
    token: tl.tensor,
    part: tl.tensor,
    scale_token_stride: tl.tensor,
    scale_group_stride: tl.tensor,
    eps: tl.tensor,
    P: tl.constexpr,
) -> None:
    """Add, normalise and quantise one row in a single pass. Absent tensors are None.

    x_ptr and residual_ptr point at the row. limit_ptr is the static scale or the bound on amax.
    Rounding is monotonic, so amax follows from max |h * w|, which is reduced with the squares.
    """
    T: tl.constexpr = x_ptr.dtype.element_ty
    TILES: tl.constexpr = P.tiles
    OWN: tl.constexpr = TILES // P.parts
    WEIGHED: tl.constexpr = TILES if P.per_token else OWN
    row = token * P.width

    # Every load is issued before the first use, so that they all wait on memory together.
    xs = load_tiles(x_ptr, part, TILES, P)
    if residual_ptr is not None:
        residuals = load_tiles(residual_ptr, part, TILES, P)
    weights = load_tiles(weight_ptr, part, WEIGHED, P)
    if limit_ptr is not None:
        limit = tl.load(limit_ptr)

    products: tl.tuple = ()
    group_peaks: tl.tuple = ()
    for i in tl.static_range(TILES):
        stored = xs[i]
        if residual_ptr is not None:
            stored = add(stored, residuals[i])
            if i < OWN:
                columns = tile_start(part, i, P) + tl.arange(0, P.block)
                tl.store(summed_ptr + row + columns, stored, columns < P.width)
        h = stored.to(tl.float32)
        squares = h * h if i == 0 else squares + h * h  # type: ignore[has-type]  # noqa: F821
        if i < WEIGHED:
            w = weights[i].to(tl.float32)
            product = h * (1.0 + w if P.gemma else w)
            products += (product,)
            size = tl.abs(product)
            if P.group:
                group_peaks += (peak(tl.reshape(size, (P.block // P.group, P.group)), 1),)
            sizes = size if i == 0 else larger(sizes, size)  # type: ignore[has-type]  # noqa: F821

    if P.per_token:
        total, largest = sum_and_peak(squares, sizes)
    else:
        total = tl.sum(squares, 0)
    inverse_rms = tl.rsqrt(total * (1.0 / P.width) + eps)

    late(P)
    if P.per_token:
        amax = narrow(largest * inverse_rms, T).to(tl.float32)
        if limit_ptr is not None:
            amax = tl.minimum(amax, limit, propagate_nan=tl.PropagateNan.ALL)
        scale = dynamic_scale(amax, P)
        tl.store(scales_ptr + token, scale, part == 0)
    elif P.quant == "fp8_static":
        scale = limit

    for i in tl.static_range(OWN):
        first = tile_start(part, i, P)
        columns = first + tl.arange(0, P.block)
        y = narrow(products[i] * inverse_rms, T)
        if normed_ptr is not None:
            tl.store(normed_ptr + row + columns, y, columns < P.width)
        if P.group:
            store_groups(
                y.to(tl.float32),
                narrow(group_peaks[i] * inverse_rms, T).to(tl.float32),
                values_ptr + token * (P.width // 2 if P.quant == "mxfp4" else P.width),
                scales_ptr,
                token,
                first,
                scale_token_stride,
                scale_group_stride,
                P,
            )
        elif values_ptr is not None:
            store_row_codes(y.to(tl.float32), scale, values_ptr + row, columns, P)
