"""Loading, measuring and storing one row that a program holds in registers, tile by tile."""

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
from fusedlib.kernels.target import block, larger, narrow, peak, target
from fusedlib.reference.formats import Format


@dataclass(frozen=True, eq=False)
class RowPlan(QuantPlan):
    block: int
    tiles: int
    parts: int
    """Programs per row: 1, or one per tile. Each reads what it needs and writes its own share."""
    ordered: bool
    """Keep the loads in order. See `load_tiles`."""


def row_plan(
    device: torch.device,
    tokens: int,
    width: int,
    format: Format | None,
    warps: int | None = None,
    split: bool | None = None,
) -> RowPlan:
    """The launch rule. Equal tiles cover the row: 5120 is five of 1024, not 8192 with a mask.

    With few tokens, one SM's arithmetic sets the time, so idle SMs take a tile each.
    """
    processors, padded = target(device).processors, triton.next_power_of_2(width)
    grouped = bool(format and format.group)
    warps = warps or (min(max(padded // 512, 1), 8) if width <= 2**13 else 16)
    fine = tokens <= processors // 2 and width <= 2**13 and (width <= 2048 or not grouped)
    most_tiles = 32 if width <= 2**15 else 8  # compile time grows faster than their number
    size = max(warps * 32 * (4 if fine else 8), 256 * grouped, padded // most_tiles)
    tiles = triton.cdiv(width, size)
    if split is None:
        per_token = bool(format and format.quant.endswith("per_token"))
        split = tokens * tiles <= processors * (1 if per_token else 2)
    split = split or width > 2**16  # such a row would not fit in registers
    few = tokens * width <= 2**18
    return RowPlan(
        **schedule(device, warps, "at once" if few else "after the wait", tokens <= 256),
        **quant_fields(device, width, format),
        block=size,
        tiles=tiles,
        parts=tiles if split else 1,
        ordered=split and tokens <= 16 and 2048 < width <= 2**15 and target(device).ptx,
    )


@block
def tile_start(part: tl.tensor, TILE: tl.constexpr, P: tl.constexpr) -> tl.tensor:
    """A program counts the row's tiles from its own."""
    return TILE * P.block if P.parts == 1 else (part + TILE) % P.tiles * P.block


@block
def load_tiles(ptr: tl.tensor, part: tl.tensor, COUNT: tl.constexpr, P: tl.constexpr) -> tl.tuple:
    """This program's first COUNT tiles.

    ptxas may put a load off until after the first use of another, which costs a second trip to
    memory. It keeps volatile loads in order, so an ordered row loads its first tile last.
    """
    tiles: tl.tuple = ()
    for i in tl.static_range(COUNT):
        columns = tile_start(part, COUNT - 1 - i if P.ordered else i, P) + tl.arange(0, P.block)
        inside = columns < P.width if P.width % P.block else True
        tile = (tl.load(ptr + columns, inside, 0.0, volatile=P.ordered),)
        tiles = tile + tiles if P.ordered else tiles + tile
    return tiles


@block
def row_peaks(tiles: tl.tuple, P: tl.constexpr) -> tl.tuple:
    """Largest magnitudes: by group for each tile; or one tile of them, still to be reduced."""
    peaks: tl.tuple = ()
    for i in tl.static_range(len(tiles)):
        sizes = tl.abs(tiles[i])
        if P.group:
            peaks += (peak(tl.reshape(sizes, (P.block // P.group, P.group)), 1),)
        else:
            peaks = (sizes if i == 0 else larger(peaks[0], sizes),)
    return peaks


@block
def store_row(
    tiles: tl.tuple,
    peaks: tl.tuple,
    factor: tl.tensor,
    limit: tl.tensor,
    T: tl.constexpr,
    values_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    unquantized_ptr: tl.tensor,
    token: tl.tensor,
    part: tl.tensor,
    scale_token_stride: tl.tensor,
    scale_group_stride: tl.tensor,
    P: tl.constexpr,
) -> None:
    """Round tiles * factor to T, then quantise and store this program's share of them.

    Rounding is monotonic, so each amax follows from a peak that was taken before the factor was
    known. `limit` is the static scale, or the bound on a row's amax.
    """
    scale = limit
    if P.per_token:
        amax = narrow(peaks[0] * factor, T).to(tl.float32)
        if limit is not None:
            amax = tl.minimum(amax, limit, propagate_nan=tl.PropagateNan.ALL)
        scale = dynamic_scale(amax, P)
        tl.store(scales_ptr + token, scale, part == 0)

    for i in tl.static_range(tl.constexpr(P.tiles // P.parts)):
        first = tile_start(part, i, P)
        columns = first + tl.arange(0, P.block)
        y = narrow(tiles[i] * factor, T)
        if unquantized_ptr is not None:
            tl.store(unquantized_ptr + token * P.width + columns, y, columns < P.width)
        if P.group:
            row_ptr = values_ptr + token * (P.width // 2 if P.quant == "mxfp4" else P.width)
            store_groups(
                y.to(tl.float32), narrow(peaks[i] * factor, T).to(tl.float32), row_ptr, scales_ptr,
                token, first, scale_token_stride, scale_group_stride, P,
            )  # fmt: skip
        elif values_ptr is not None:
            row_ptr = values_ptr + token * P.width
            store_row_codes(y.to(tl.float32), scale, row_ptr, columns, limit is not None, P)
