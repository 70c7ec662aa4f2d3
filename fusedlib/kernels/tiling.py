"""The GEMV's launch rule, fitted in a chain of layers on an H200.

Memory is kept busiest by warps that seldom meet at a barrier, with 4 to 8 KiB in flight each. So
warps share rows only where there are too few rows to fill the GPU.
"""

from typing import NamedTuple

import torch
from triton import cdiv

from fusedlib.kernels.launch import Release, bucket
from fusedlib.kernels.target import target
from fusedlib.reference.mxfp4 import HOPPER
from fusedlib.reference.weights import Weight

_MXFP4_ROOM = {1: (2, 128), 8: (2, 128), 16: (2, 168), 32: (1, None)}
"""By the tokens of a tile: how many tiles are held, and in how many registers."""


class Matrix(NamedTuple):
    """All that a launch rule may know of a weight."""

    device: torch.device
    dtype: torch.dtype
    rows: int
    depth: int
    scaling: str | None


def matrix(weight: Weight) -> Matrix:
    values, (*_, rows, depth) = weight.values, weight.shape
    return Matrix(values.device, values.dtype, rows, depth, weight.scaling)


class Tiling(NamedTuple):
    """What a launch rule chooses."""

    tokens: int
    """Per program."""
    height: int
    """Rows of a warp's tile, from 16: weight rows times slices."""
    slices: int
    across: int
    """Warps that share rows, and split the depth."""
    down: int = 1
    """Groups of such warps in a program, each with rows of its own."""
    runs: int = 1
    """Spans that a lane holds of each row of a tile."""
    held: int = 1
    """Tiles whose loads are in flight together."""
    release: Release = "at once"
    registers: int | None = None


def is_small(weight: Matrix, copies: int = 1) -> bool:
    """Whether the weights can wait in registers while the kernel before still runs."""
    return copies * weight.rows * weight.depth * weight.dtype.itemsize <= 2**24


def tiling(weight: Matrix, tokens: int, normed: bool, copies: int = 1) -> Tiling:
    """For `copies` products of this size, of `tokens` tokens each.

    Under a norm each token costs twice the loads, which taller tiles share among more rows.
    """
    small = is_small(weight, copies)
    height = 32 if normed else 16
    if tokens == 1 or (small and tokens < 8):
        return _sliced(weight, tokens, height, copies, small)
    return _whole(weight, max(tokens, 8), height, normed, copies, small)


def _across(groups: int, wanted: int, tiles: int) -> int:
    return min(bucket(cdiv(wanted, groups)), bucket(tiles), 8)


def _sliced(weight: Matrix, tokens: int, height: int, copies: int, small: bool) -> Tiling:
    """Slices fill the matrix unit's columns. A warp then has few rows, and there are many warps."""
    processors, size, slices = target(weight.device).processors, weight.dtype.itemsize, 8 // tokens
    groups = copies * cdiv(weight.rows * slices, height)
    several = height == 32 and groups > 32 * processors
    runs = 2 if several and size == 1 else 1
    tiles = cdiv(weight.depth * size, 64 * runs * slices)
    warps = 13 if not small else 18 if tokens == 1 else 9
    across = _across(groups, processors * warps, tiles)
    if height == 16:  # with so few sums to add up, short programs are cheap
        across = min(max(across, bucket(cdiv(tiles, 10))), 8)
    if small:
        loads = 2 if tokens == 1 else 8
    else:
        loads = 8 if size == 1 else 24 if several else 16 if height == 32 else 8
        loads = 6 if size == 1 and height == 16 else loads
    held = max(loads // (height // 8 * runs), 1)
    return Tiling(tokens, height, slices, across, 2 if across <= 2 else 1, runs, held)


def _whole(
    weight: Matrix, tokens: int, height: int, normed: bool, copies: int, small: bool
) -> Tiling:
    """A warp has 16 rows or more, so there are either several waves of warps, or just one.

    One wave must fill every SM's registers. Programs that start early go wherever there is room,
    and with room to spare they crowd onto a few SMs, which takes up to three times as long.
    """
    processors, size = target(weight.device).processors, weight.dtype.itemsize
    tiles, groups = cdiv(weight.depth * size, 128), copies * cdiv(weight.rows, height)
    long = tiles > 8 and not small
    if long and height == 16 and 20 * processors < groups <= 36 * processors:
        height, groups = 32, cdiv(groups, 2)
    several = groups > 20 * processors
    across = _across(groups, processors * (100 if several and long else 9), tiles)
    t = Tiling(tokens, height, 1, across, 2 if across == 1 else 1, runs=2, held=32 // height)
    if several or not long:
        return t
    warps = cdiv(cdiv(groups, t.down), processors) * t.down * across
    registers = min(512 // cdiv(warps, 4), 255) // 8 * 8  # of a quarter SM's 512 a lane
    per_tile = height + tokens * 2 // size * (1 + normed) + 4 * (weight.scaling == "block")
    fixed = height * tokens // 16 + (16 if across == 1 or registers > 128 else 28)
    room = (registers - fixed) // per_tile
    most = 4 if size == 1 else 2 if across == 1 else 3
    return t._replace(held=min(room, most), registers=registers) if room else t._replace(held=1)


def mxfp4_tiling(weight: Matrix, tokens: int, copies: int, rows: int, matrices: int = 1) -> Tiling:
    """For at least `rows` rows a warp. This rule comes from instruction counts, not from timing.

    Decoding the weights takes over half of the instructions that an SM can issue while they
    arrive. So tiles are tall, to share the tokens' loads, and a warp has at least six of them, to
    share its last sums. A group of warps takes `matrices` matrices.
    """
    hopper = weight.scaling == HOPPER
    height, tile_depth = (64, 64) if hopper else (32, 128)
    slices = 1 if tokens > 1 else 64 // rows if hopper else 4
    groups = copies * cdiv(weight.rows * slices, height)
    steps = cdiv(weight.depth, tile_depth * slices * 6)
    wanted = target(weight.device).processors * (9 if tokens == 1 else 48)  # one wave, or several
    split = min(_across(groups, wanted, steps), 4, 16 // matrices)
    held, registers = (3, 168) if tokens == matrices == 1 else _MXFP4_ROOM[tokens]
    if not hopper:  # its tiles are twice as deep, and hold twice as much of the tokens
        held, registers = 2 if tokens == 8 else 1, None
    return Tiling(tokens, height, slices, split * matrices, 1, 1, held, "after the wait", registers)
