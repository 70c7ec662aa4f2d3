"""Multiplying a few tokens by weights that go from memory straight into `mma`'s registers.

Each warp multiplies its own tile, so nothing passes through shared memory and no warp waits for
another until the last sum. Two facts make that possible:

- A dot product may take its terms in any order. Each lane loads 16 adjacent bytes, and the tile is
  declared to hold its columns in whatever order puts those bytes where `mma` wants them.
- `mma` has eight columns, which one token cannot fill. So a row is cut into slices that count as
  rows, a token into slices that count as columns, and only matching pairs are summed.
"""

from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedlib.kernels.launch import Plan, schedule
from fusedlib.kernels.matrix_blocks import add_pairs, dot, glu, keep_order, multiply, widen_fp8
from fusedlib.kernels.mxfp4_blocks import HEADROOM, hopper_offsets, widen_hopper, widen_plain
from fusedlib.kernels.target import INTERPRETED, block, narrow, prefetch, target
from fusedlib.kernels.tiling import Matrix, Tiling
from fusedlib.reference.activation import Glu
from fusedlib.reference.mxfp4 import HOPPER, LAYOUTS

SCALE_BLOCK = tl.constexpr(128)


@dataclass(frozen=True, eq=False)
class GemvPlan(Plan):
    outputs: int
    """Columns of the result. A gated weight has twice as many rows."""
    depth: int
    gated: bool
    activation: str
    limit: float | None
    interleaved: bool
    gemma: bool
    """The norm multiplies by 1 + weight."""
    scaling: str | None
    fnuz: bool
    mxfp4: bool
    hopper: bool
    """MXFP4 in the Hopper layout. The tokens' columns must be in `woven` order."""
    constant: bool
    """The weights may be loaded before the wait."""
    height: int
    width: int
    """Columns of a warp's tile of sums: tokens times slices."""
    slices: int
    across: int
    down: int
    held: int
    span: int
    """Adjacent columns of a row that one lane holds."""
    tile_depth: int
    stride: int
    """How far along a row the program's warps get with one tile each."""
    split: int
    """Warps that split the depth: a whole group, or fewer if it has several matrices."""
    tiles: int
    share: int
    """Columns of the result per group of warps."""


def gemv_fields(
    weight: Matrix, unit: Glu | None, constant: bool, t: Tiling, matrices: int = 1
) -> dict[str, Any]:
    device, dtype, rows, depth, scaling = weight
    gated, least_width = unit is not None, 8
    if not (target(device).ptx or INTERPRETED):  # AMD's matrix units take 16 columns, from LDS
        t, least_width = t._replace(height=16, runs=1, held=1), 16
        t = t._replace(height=32, slices=1) if scaling in LAYOUTS else t
    span = {"mxfp4": 32, HOPPER: 8}.get(str(scaling), 16 if dtype.itemsize == 1 else 8)
    tile_depth = 64 if scaling == HOPPER else 4 * span * t.runs
    stride = tile_depth * t.slices * t.across // matrices
    tiles = triton.cdiv(depth, stride)
    return schedule(device, t.across * t.down, t.release, True, t.registers) | {
        "outputs": rows // (1 + gated),
        "depth": depth,
        "gated": gated,
        **(unit or Glu())._asdict(),
        "scaling": scaling,
        "fnuz": dtype == torch.float8_e4m3fnuz,
        "mxfp4": scaling in LAYOUTS,
        "hopper": scaling == HOPPER,
        "constant": constant,
        "height": t.height,
        "width": max(t.tokens * t.slices, least_width),
        "slices": t.slices,
        "across": t.across,
        "down": t.down,
        "held": min(t.held, tiles),
        "span": span,
        "tile_depth": tile_depth,
        "stride": stride,
        "split": t.across // matrices,
        "tiles": tiles,
        "share": t.height // t.slices // (1 + gated),
    }


def scale_strides(scales: Tensor | None) -> tuple[int, ...]:
    """By expert, row and depth. One scale for all of a dimension has stride 0."""
    if scales is None:
        return 0, 0, 0
    steps = (step * (size > 1) for step, size in zip(scales.stride(), scales.shape, strict=True))
    return (0, *steps)[-3:]


@block
def lanes(ROWS: tl.constexpr, pointer: tl.tensor, P: tl.constexpr) -> tl.tuple:
    """The warp, row and first column of each 16-byte load of a tile, as columns of indices.

    Triton deals consecutive loads to a warp's lanes, then to the warps, then to further registers.
    """
    WARPS: tl.constexpr = P.across * P.down
    VECTOR: tl.constexpr = 128 // pointer.dtype.element_ty.primitive_bitwidth
    RUNS: tl.constexpr = P.tile_depth // (4 * VECTOR)
    i = tl.arange(0, ROWS * RUNS * WARPS * 4)[:, None]
    run = i // (32 * WARPS) % RUNS * VECTOR
    column = (run // P.span * 4 + i % 4) * P.span + i // (32 * WARPS) % (P.span // VECTOR) * VECTOR
    return i // 32 % WARPS, i // (32 * WARPS * RUNS) * 8 + i // 4 % 8, column


@block
def weight_lanes(pointer: tl.tensor, P: tl.constexpr) -> tl.tuple:
    """`lanes` for a tile of weights. In the Hopper layout a load also holds the row 8 below."""
    if P.mxfp4:
        WARPS: tl.constexpr = P.across * P.down
        i = tl.arange(0, P.height * P.tile_depth // 32 * WARPS)[:, None]
        row = i // (32 * WARPS) * (16 if P.hopper else 8) + i // 4 % 8
        found = i // 32 % WARPS, row, i % 4 * 32
    else:
        found = lanes(P.height, pointer, P)
    return found


@block
def sums_at(P: tl.constexpr) -> tl.tuple:
    """The warp, row and column of each sum."""
    warp = tl.arange(0, P.across * P.down)[:, None, None]
    return warp, tl.arange(0, P.height)[None, :, None], tl.arange(0, P.width)[None, None, :]


@block
def weight_row(first: tl.tensor, warp: tl.tensor, row: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """The weight's row behind a tile's: gate's and up's in the weight's own order.

    Past the end, the last repeats.
    """
    PAIRED: tl.constexpr = 1 + P.interleaved
    output = first + warp // P.across * P.share + row // (P.slices * PAIRED) % P.share
    if P.outputs % (P.share * P.down):
        output = tl.minimum(output, P.outputs - 1)
    if P.interleaved:
        output = 2 * output + row // P.slices % 2
    elif P.gated:
        output += row // (P.slices * P.share) * P.outputs
    return output


@block
def slice_start(tile: tl.tensor, warp: tl.tensor, row: tl.tensor, P: tl.constexpr) -> tl.tensor:
    start = tile * P.stride
    if P.split > 1:
        start += warp % P.split * (P.slices * P.tile_depth)
    return start + row % P.slices * P.tile_depth if P.slices > 1 else start


@block
def load_tile(
    row_ptr: tl.tensor, tile: tl.tensor, ROWS: tl.constexpr, EVICT: tl.constexpr, P: tl.constexpr
) -> tl.tensor:
    """A row of 16 bytes for each of `lanes`, from pointers to the rows that it names."""
    warp, row, column = lanes(ROWS, row_ptr, P)
    element = tl.arange(0, 128 // row_ptr.dtype.element_ty.primitive_bitwidth)[None, :]
    columns = slice_start(tile, warp, row, P) + column + element
    if P.depth % P.stride:
        values = tl.load(row_ptr + columns, columns < P.depth, 0.0, eviction_policy=EVICT)
    else:
        values = tl.load(row_ptr + columns, eviction_policy=EVICT)
    return values


@block
def operand(loaded: tl.tensor, ADJACENT: tl.constexpr, P: tl.constexpr) -> tl.tensor:
    """A loaded tile as [warps, rows, P.tile_depth], its columns shuffled so that no value moves.

    Triton gives a lane ADJACENT neighbouring columns: as many as a word of the narrower load holds.
    """
    WARPS: tl.constexpr = P.across * P.down
    VECTOR: tl.constexpr = loaded.shape[1]
    ROWS: tl.constexpr = loaded.numel // (WARPS * P.tile_depth)
    RUNS: tl.constexpr = P.tile_depth // (4 * VECTOR)
    values = tl.reshape(loaded, (ROWS // 8, RUNS, WARPS, 8, 4, VECTOR // ADJACENT, ADJACENT))
    return tl.reshape(tl.permute(values, (2, 0, 3, 1, 5, 4, 6)), (WARPS, ROWS, P.tile_depth))


@block
def load_mxfp4(weight: tl.tuple, tile: tl.tensor, P: tl.constexpr) -> tl.tuple:
    """Four words of codes for each of `weight_lanes`, and their scales."""
    WORDS: tl.constexpr = tl.pointer_type(tl.int32)
    pointer, row_stride, first, scales_ptr, scale_stride = weight
    warp, row, column = weight_lanes(pointer, P)
    start = slice_start(tile, warp, row, P)
    if P.hopper:
        # Slices leave a load fewer than 8 pairs of rows, so several loads share a tile's 16.
        EACH: tl.constexpr = 8 // P.slices
        pair = row // 16 * EACH + row % 8 // P.slices
        row = weight_row(first, warp, (pair // 8 * 16 + pair % 8) * P.slices, P)
        codes_at, scales_at = hopper_offsets(row, start, row_stride, scale_stride)
        pointer, scales_ptr = pointer + codes_at + column // 2, (scales_ptr + scales_at).to(WORDS)
    else:
        row, start = weight_row(first, warp, row, P).to(tl.int64), start + column
        pointer += row * row_stride + start // 32 * 16
        scales_ptr += row * scale_stride + start // 32
    inside = start < P.depth if P.depth % P.stride else True
    words_ptr = pointer.to(WORDS) + tl.arange(0, 4)[None, :]
    return tl.load(words_ptr, inside, 0, eviction_policy="evict_first"), tl.load(
        scales_ptr, inside, 0
    )


@block
def load_weights(
    weight: tl.tuple, first_tile: tl.tensor, COUNT: tl.constexpr, P: tl.constexpr
) -> tl.tuple:
    """`weight` is its pointer, its row stride, and the program's first column of the result.

    For MXFP4, the pointer to its scales and their row stride follow.
    Each weight is used once, so it is the first thing that a cache may drop.
    """
    tiles: tl.tuple = ()
    if P.mxfp4:
        for i in tl.static_range(COUNT):
            tiles += (load_mxfp4(weight, first_tile + i, P),)
    else:
        pointer, row_stride, first = weight
        warp, row, _ = lanes(P.height, pointer, P)
        row_ptr = pointer + weight_row(first, warp, row, P).to(tl.int64) * row_stride
        for i in tl.static_range(COUNT):
            tiles += (load_tile(row_ptr, first_tile + i, P.height, "evict_first", P),)
    return tiles


@block
def prefetch_scales(scales: tl.tuple, first: tl.tensor, P: tl.constexpr) -> None:
    """`scales` is their pointer, the offset of this matrix's, and strides by row and by depth."""
    BLOCKS: tl.constexpr = P.scaling == "block"
    COUNT: tl.constexpr = (P.depth + SCALE_BLOCK - 1) // SCALE_BLOCK if BLOCKS else 1
    if P.scaling is not None and not P.mxfp4:
        for half in tl.static_range(tl.constexpr(1 + P.gated)):
            row = 2 * first + half if P.interleaved else first + half * P.outputs
            row //= SCALE_BLOCK if BLOCKS else 1
            prefetch(scales[0] + scales[1] + row * scales[2], COUNT, first >= 0, P)


@block
def block_scales(scales: tl.tuple, first: tl.tensor, tile: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """Only sums whose row and column are of one slice count, so the column can name the block."""
    pointer, offset, row_stride, depth_stride = scales
    warp, row, column = sums_at(P)
    start = slice_start(tile, warp, column, P)
    if P.depth % P.stride:
        start = tl.minimum(start, P.depth - 1)
    pointer += offset + start // SCALE_BLOCK * depth_stride
    HALVES: tl.constexpr = P.gated and not P.interleaved
    if HALVES and P.outputs % P.share:  # up's rows may lie in two blocks
        return tl.load(pointer + weight_row(first, warp, row, P) // SCALE_BLOCK * row_stride)
    else:  # noqa: RET505
        top = weight_row(first, warp, 0, P)
        factor = tl.load(pointer + top // SCALE_BLOCK * row_stride)
        if HALVES:
            up = tl.load(pointer + (top + P.outputs) // SCALE_BLOCK * row_stride)
            factor = tl.where(row < P.height // 2, factor, up)
        return factor


@block
def _times_each(w: tl.tensor, terms: tl.tuple, sums: tl.tensor) -> tl.tensor:
    """sums + w @ the sum of `terms`, which is never rounded."""
    total = dot(w, terms[0], sums)
    return dot(w, terms[1], total) if len(terms) > 1 else total


@block
def accumulate(
    sums: tl.tensor,
    squares: tl.tensor,
    tiles: tl.tuple,
    first_tile: tl.tensor,
    x_ptr: tl.tensor,
    norm_ptr: tl.tensor,
    scales: tl.tuple,
    first: tl.tensor,
    P: tl.constexpr,
) -> tl.tuple:
    """Add these tiles' products to `sums`, and under a norm the tokens' squares to `squares`."""
    ADJACENT: tl.constexpr = 2 if P.mxfp4 else P.span // 4
    xs: tl.tuple = ()
    norms: tl.tuple = ()
    factors: tl.tuple = ()
    for i in tl.static_range(len(tiles)):
        xs += (load_tile(x_ptr, first_tile + i, P.width, "", P),)
        if norm_ptr is not None:
            norms += (load_tile(norm_ptr, first_tile + i, P.width, "", P),)
        if P.scaling == "block":
            factors += (block_scales(scales, first, first_tile + i, P),)
    keep_order(P)
    for i in tl.static_range(len(tiles)):
        x = xs[i]
        if norm_ptr is not None:
            ones = tl.full((sums.shape[0], 16, P.tile_depth), 1.0, tl.float32).to(x.dtype)
            squares = dot(ones, tl.trans(operand(multiply(x, x), 2, P), 0, 2, 1), squares)
            x = multiply(x, norms[i])
        terms: tl.tuple = (tl.trans(operand(x, ADJACENT, P), 0, 2, 1),)
        if norm_ptr is not None and P.gemma:  # x + x * weight would round back to x
            terms += (tl.trans(operand(xs[i], ADJACENT, P), 0, 2, 1),)
        w = tiles[i]
        if P.mxfp4:
            w = widen_hopper(w[0], w[1], P) if P.hopper else widen_plain(w[0], w[1], P)
        w = operand(w, ADJACENT, P)
        if P.mxfp4:
            w = w if x.dtype == tl.bfloat16 else (w.to(tl.float32) * HEADROOM).to(x.dtype)
        elif P.scaling is not None:
            w = widen_fp8(w, x.dtype, P)
        elif w.dtype != x.dtype:  # a router in float32, as the sum of two narrow matrices
            rest = narrow(w - narrow(w, x.dtype).to(tl.float32), x.dtype)
            sums, w = _times_each(rest, terms, sums), narrow(w, x.dtype)
        if P.scaling == "block":
            sums += _times_each(w, terms, None) * factors[i]
        else:
            sums = _times_each(w, terms, sums)
    return sums, squares


@block
def _fold(sums: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """Add up each warp's matching slices: [P.down, P.across, rows, tokens]."""
    ROWS: tl.constexpr = P.height // P.slices
    TOKENS: tl.constexpr = P.width // P.slices
    if P.slices > 1:
        _, row, column = sums_at(P)
        sums = tl.where(row % P.slices == column % P.slices, sums, 0.0)
        sums = tl.reshape(sums, (P.across * P.down, ROWS, P.slices, TOKENS, P.slices))
        sums = tl.sum(tl.sum(sums, 4), 2)
    return tl.reshape(sums, (P.down, P.across, ROWS, TOKENS))


@block
def product(
    held: tl.tuple,
    weight: tl.tuple,
    x_ptr: tl.tensor,
    norm_ptr: tl.tensor,
    scales: tl.tuple,
    eps: tl.tensor,
    P: tl.constexpr,
) -> tl.tensor:
    """rms_norm(x) times the program's rows of the weight, as float32 [P.down, rows, tokens].

    `held` are the first tiles, which the caller loaded as early as it could. The norm's factor
    is applied to the finished sums, so nothing waits for it.
    """
    first = weight[2]
    HELD: tl.constexpr = P.held
    WARPS: tl.constexpr = P.across * P.down
    BY_ROW: tl.constexpr = P.scaling == "tensor" or P.scaling == "channel"
    if BY_ROW:
        warp, row, _ = sums_at(P)
        row_scales = tl.load(scales[0] + scales[1] + weight_row(first, warp, row, P) * scales[2])
    sums = tl.full((WARPS, P.height, P.width), 0.0, tl.float32)
    squares = tl.full((WARPS, 16, P.width), 0.0, tl.float32)
    sums, squares = accumulate(sums, squares, held, 0, x_ptr, norm_ptr, scales, first, P)
    WHOLE: tl.constexpr = P.tiles // HELD * HELD
    for tile in tl.range(HELD, WHOLE, HELD, num_stages=1):
        tiles = load_weights(weight, tile, HELD, P)
        sums, squares = accumulate(sums, squares, tiles, tile, x_ptr, norm_ptr, scales, first, P)
    if P.tiles > WHOLE:
        tiles = load_weights(weight, WHOLE, P.tiles - WHOLE, P)
        sums, squares = accumulate(sums, squares, tiles, WHOLE, x_ptr, norm_ptr, scales, first, P)
    if BY_ROW:
        sums *= row_scales
    if norm_ptr is None:
        total = tl.sum(_fold(sums, P), 1)
    else:
        squares = tl.broadcast_to(tl.sum(squares, 1)[:, None, :], sums.shape)  # of 16 equal rows
        total, squares = add_pairs(_fold(sums, P), _fold(squares, P), 1)
        total *= tl.rsqrt(squares * (1.0 / 16 / P.depth) + eps)
    if P.mxfp4 and x_ptr.dtype.element_ty == tl.bfloat16:
        total *= HEADROOM
    if P.hopper and P.slices > 1:  # from `load_mxfp4`'s order of rows
        loads = tl.reshape(
            total, (P.down, total.shape[1] // 16, P.slices, 2, 8 // P.slices, total.shape[2])
        )
        total = tl.reshape(tl.permute(loads, (0, 1, 3, 2, 4, 5)), total.shape)
    return total


@block
def bias_of(bias_ptr: tl.tensor, first: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """The bias of each row of `product`'s result."""
    group = tl.arange(0, P.down)[:, None, None] * P.across
    row = tl.arange(0, P.height // P.slices)[None, :, None] * P.slices
    return tl.load(bias_ptr + weight_row(first, group, row, P))


@block
def activated(y: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """The gated linear unit of `product`'s result."""
    if P.interleaved:
        pairs = tl.permute(tl.reshape(y, (P.down, P.share, 2, y.shape[2])), (0, 1, 3, 2))
    else:
        pairs = tl.permute(tl.reshape(y, (P.down, 2, P.share, y.shape[2])), (0, 2, 3, 1))
    gate, up = tl.split(pairs)
    return glu(gate, up, P)


@block
def result_at(first: tl.tensor, P: tl.constexpr) -> tl.tuple:
    """The column of the result, and the program's token, for each finished output."""
    group = tl.arange(0, P.down)[:, None, None] * P.share
    column = first + group + tl.arange(0, P.share)[None, :, None]
    return column, tl.arange(0, P.width // P.slices)[None, None, :]
