"""Quantising a tile of one row: scales, codes, and where both are stored."""

from dataclasses import dataclass
from typing import Any

import torch
import triton.language as tl

from fusedlib.kernels.launch import Plan
from fusedlib.kernels.target import block, divide, e4m3_bits, fast_inverse, larger, scatter, target
from fusedlib.reference.formats import Format, round_up

# Adding 1.5 * 2**23 leaves a small float's nearest integer, ties to even, in its low bits.
ROUND = tl.constexpr(12582912.0)


@dataclass(frozen=True, eq=False)
class QuantPlan(Plan):
    width: int
    quant: str | None
    per_token: bool
    group: int
    groups: int
    qmax: float
    min_scale: float
    ue8m0: bool
    fnuz: bool
    native_fp8: bool
    shuffled_columns: int


def fp8_fields(device: torch.device, format: Format) -> dict[str, Any]:
    """What `e4m3_bits` reads from a plan."""
    fnuz, native = format.dtype == torch.float8_e4m3fnuz, format.dtype == target(device).fp8
    return {"qmax": format.qmax, "fnuz": fnuz, "native_fp8": native}


def quant_fields(device: torch.device, width: int, format: Format | None) -> dict[str, Any]:
    """QuantPlan's fields. With no format the row stays unquantised."""
    f = format or Format("")
    groups = -(-width // f.group) if f.group else 1
    return fp8_fields(device, f) | {
        "width": width,
        "quant": f.quant or None,
        "per_token": f.quant.endswith("per_token"),
        "group": f.group,
        "groups": groups,
        "min_scale": f.min_scale,
        "ue8m0": f.ue8m0,
        "shuffled_columns": round_up(groups, 8) if f.scale_layout == "shuffled" else 0,
    }


@block
def reciprocal(x: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """1 / x, correctly rounded, without the slow branch of a full division."""
    return divide(1.0, x, fast_inverse(x, P))


@block
def divide_saturating(x: tl.tensor, scale: tl.tensor, inverse: tl.tensor) -> tl.tensor:
    """x / scale for an x that the scale may not cover. `divide` would turn infinity into NaN."""
    return divide(tl.clamp(x, -512 * scale, 512 * scale, tl.PropagateNan.ALL), scale, inverse)


@block
def dynamic_scale(amax: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """The FP8 or INT8 scale for values whose largest magnitude is `amax`. NaN stays NaN."""
    scale = larger(divide(amax, P.qmax, 1.0 / P.qmax), P.min_scale)
    if P.ue8m0:
        power = (scale.to(tl.int32, bitcast=True) + 0x7FFFFF) & 0x7F800000
        scale = tl.where(scale == scale, power.to(tl.float32, bitcast=True), scale)
    return scale


@block
def store_row_codes(
    y: tl.tensor,
    scale: tl.tensor,
    values_ptr: tl.tensor,
    columns: tl.tensor,
    BOUNDED: tl.constexpr,
    P: tl.constexpr,
) -> None:
    """Store y / scale as FP8 or INT8, for one scale that serves the whole row."""
    inverse = reciprocal(scale, P)
    if not P.per_token:
        scaled = y * inverse
    else:
        scaled = divide_saturating(y, scale, inverse) if BOUNDED else divide(y, scale, inverse)
    if P.quant == "int8_per_token":
        codes = (tl.where(scaled == scaled, scaled, 0.0) + ROUND).to(tl.int32, bitcast=True)
    else:
        codes = e4m3_bits(scaled, P)
    tl.store(values_ptr + columns, codes, columns < P.width)


@block
def store_groups(
    y: tl.tensor,
    amax: tl.tensor,
    values_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    token: tl.tensor,
    first: tl.tensor,
    token_stride: tl.tensor,
    group_stride: tl.tensor,
    P: tl.constexpr,
) -> None:
    """Quantise and store the tile y, which starts at column `first`; amax is one per group."""
    BLOCK: tl.constexpr = y.shape[0]
    grouped = tl.reshape(y, (BLOCK // P.group, P.group))
    groups = first // P.group + tl.arange(0, BLOCK // P.group)
    if P.quant == "mxfp4":
        bits = amax.to(tl.int32, bitcast=True)
        exponent = tl.maximum(((bits + 0x200000) >> 23) - 2, 0)
        inverse = ((254 - exponent) << 23).to(tl.float32, bitcast=True)
        scales = tl.where(bits < 0x7F800000, exponent, 255)
        nibbles = e2m1_bits(grouped, inverse[:, None])
        low, high = tl.split(tl.reshape(nibbles, (BLOCK // 2, 2)))
        columns = tl.multiple_of(first // 2, BLOCK // 2) + tl.arange(0, BLOCK // 2)
        tl.store(values_ptr + columns, (low & 15) | (high << 4), columns < P.width // 2)
    else:
        scales = dynamic_scale(amax, P)
        codes = tl.reshape(e4m3_bits(grouped * reciprocal(scales, P)[:, None], P), (BLOCK,))
        columns = first + tl.arange(0, BLOCK)
        tl.store(values_ptr + columns, codes, columns < P.width)

    if P.shuffled_columns:
        scales = tl.where(groups < P.groups, scales, 127)
        offsets = shuffled_offset(token, groups, P)
        scatter(scales_ptr + offsets, scales, groups < P.shuffled_columns, P)
    else:
        offsets = token * token_stride + groups.to(tl.int64) * group_stride
        scatter(scales_ptr + offsets, scales, groups < P.groups, P)


@block
def e2m1_bits(y: tl.tensor, inverse: tl.tensor) -> tl.tensor:
    """The E2M1 code of y * inverse in the low four bits, ties to even, saturating at 6.

    The code of a size s is the least of 2s, s + 2, s / 2 + 4 and 7, rounded.
    """
    size = tl.abs(y)
    fine = (size * inverse + ROUND / 2).to(tl.int32, bitcast=True) + (1 << 23)  # counts halves
    middle = (size * inverse + (ROUND + 2)).to(tl.int32, bitcast=True)
    coarse = (size * (inverse * 0.5) + (ROUND + 4)).to(tl.int32, bitcast=True)
    code = tl.minimum(tl.minimum(tl.minimum(fine, middle), coarse), 0x4B400007)  # ROUND + 7
    return code | ((y.to(tl.int32, bitcast=True) >> 28) & 8)


@block
def shuffled_offset(token: tl.tensor, group: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """Where aiter's preshuffled GEMMs look for a scale: tiles of 32 tokens by 8 groups."""
    tile = (token >> 5) * (32 * P.shuffled_columns) + (group >> 3) * 256
    return tile + (group & 3) * 64 + (token & 15) * 4 + (group & 4) // 2 + (token & 16) // 16


@block
def pad_shuffled(
    scales_ptr: tl.tensor, band: tl.tensor, tokens: tl.tensor, P: tl.constexpr
) -> None:
    """Give scale 1 to the rows past `tokens` in the band of 32 rows that is `band` after theirs."""
    first = (tokens // 32 + band).to(tl.int64) * 32
    entries = tl.arange(0, 256)
    past = first + (entries >> 2) % 16 + (entries & 1) * 16 >= tokens
    for tile in tl.static_range(tl.constexpr(P.shuffled_columns // 8)):
        tl.store(scales_ptr + first * P.shuffled_columns + tile * 256 + entries, 127, past)


def padding_programs(tokens: int, format: Format) -> int:
    """How many programs beyond the rows' own must call `pad_shuffled`."""
    return round_up(tokens, 256) // 32 - tokens // 32 if format.scale_layout == "shuffled" else 0
