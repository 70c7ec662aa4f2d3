"""An FP8 linear layer for a few tokens, which streams its weights at memory speed."""

from dataclasses import dataclass
from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedlib.kernels.launch import Plan, aligned, bucket, launch, schedule
from fusedlib.kernels.target import block, narrow, prefetch, release, target, wait
from fusedlib.ops.silu_mul_quant.kernel import silu_mul
from fusedlib.reference.formats import round_up

SCALE_BLOCK = tl.constexpr(128)


@dataclass(frozen=True, eq=False)
class LinearPlan(Plan):
    outputs: int
    """Columns of the result. A gated weight has twice as many rows."""
    depth: int
    gated: bool
    blockwise: bool
    native_fp8: bool
    fnuz: bool
    tile_tokens: int
    tile_rows: int
    share: int
    """Columns of the result per program. A narrow layer half fills its tiles, to use more SMs."""
    tile_depth: int
    stages: int
    lead: int
    """Bytes of each weight row that are prefetched while the previous kernel ends."""
    notice: int
    """How many tiles before its last a program lets the next kernel start."""


@block
def load_fp8(pointers: tl.tensor, mask: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """FP8 codes as `tl.dot` takes them. Without FP8 matrix units that is float16, exactly."""
    if P.native_fp8:
        codes = tl.load(pointers, mask, 0.0)
    else:
        byte = tl.load(pointers, mask, 0).to(tl.int16)
        moved = (((byte & 0x80) << 8) | ((byte & 0x7F) << 7)).to(tl.float16, bitcast=True)
        is_nan = byte == 0x80 if P.fnuz else (byte & 0x7F) == 0x7F
        codes = tl.where(is_nan, float("nan"), moved * (128.0 if P.fnuz else 256.0)).to(tl.float16)
    return codes


@triton.jit(do_not_specialize=["tokens", "scale_group_stride"])
def fp8_linear_kernel(
    values_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    weight_scales_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    values_stride: tl.tensor,
    weight_stride: tl.tensor,
    weight_scale_row_stride: tl.tensor,
    weight_scale_group_stride: tl.tensor,
    scale_token_stride: tl.tensor,
    scale_group_stride: tl.int32,
    tokens: tl.int32,
    P: tl.constexpr,
) -> None:
    """One program per P.share columns of the result, for all tokens. Every weight is read once.

    The weight is the matrix unit's tall operand and the tokens its narrow one. No sum is split
    between programs, so results repeat bit for bit.
    """
    if P.native_fp8:
        FP8: tl.constexpr = tl.pointer_type(tl.float8e4b8 if P.fnuz else tl.float8e4nv)
        values_ptr, weight_ptr = values_ptr.to(FP8), weight_ptr.to(FP8)
    COLUMNS: tl.constexpr = P.tile_rows // 2 if P.gated else P.tile_rows
    first_output = tl.program_id(0) * P.share
    lane, token = tl.arange(0, P.tile_rows), tl.arange(0, P.tile_tokens)
    rows = first_output + lane % COLUMNS + lane // COLUMNS * P.outputs  # gate's, then up's
    own = tl.minimum(P.outputs - first_output, P.share)
    real = lane % COLUMNS < own
    row_ptr = (weight_ptr + rows.to(tl.int64) * weight_stride)[:, None]
    token_ptr = (values_ptr + token.to(tl.int64) * values_stride)[None, :]
    # Unless it is gated, a tile lies within one block of the weight, and needs one scale a step.
    scaled_rows = rows if P.gated or not P.blockwise else first_output
    scale_rows = scaled_rows // SCALE_BLOCK if P.blockwise else scaled_rows
    row_scale_ptr = weight_scales_ptr + scale_rows * weight_scale_row_stride
    token_offsets = tl.minimum(token, tokens - 1) * scale_token_stride
    prefetch(row_ptr, P.lead, real[:, None], P)
    wait(P)

    if not P.blockwise:
        row_scale = tl.load(row_scale_ptr, real, 0.0)
        token_scale = tl.load(scales_ptr + token_offsets)
    total = tl.full((P.tile_rows, P.tile_tokens), 0.0, tl.float32)
    TILES: tl.constexpr = (P.depth + P.tile_depth - 1) // P.tile_depth
    for tile in tl.range(TILES, num_stages=P.stages):
        columns = tile * P.tile_depth + tl.arange(0, P.tile_depth)
        inside = (
            columns < P.depth if P.depth % P.tile_depth else tl.full((P.tile_depth,), 1, tl.int1)
        )
        w = load_fp8(row_ptr + columns[None, :], real[:, None] & inside[None, :], P)
        x = load_fp8(token_ptr + columns[:, None], inside[:, None] & (token < tokens)[None, :], P)
        if tile == max(TILES - P.notice, 0):
            release(P)
        # Hopper's FP8 units keep about 14 bits of a sum, so each tile's is added in float32.
        if P.blockwise:
            block_ptr = row_scale_ptr + tile * weight_scale_group_stride
            row_scale = tl.load(block_ptr, real, 0.0)[:, None] if P.gated else tl.load(block_ptr)
            token_scale = tl.load(scales_ptr + tile * scale_group_stride + token_offsets)
            total += tl.dot(w, x) * (row_scale * token_scale[None, :])
        else:
            total += tl.dot(w, x) * token_scale[None, :]

    if not P.blockwise:
        total *= row_scale[:, None]
    if bias_ptr is not None:
        total += tl.load(bias_ptr + rows, real, 0.0).to(tl.float32)[:, None]
    y = narrow(total, out_ptr.dtype.element_ty)
    if P.gated:
        gate, up = tl.split(tl.permute(tl.reshape(y, (2, COLUMNS, P.tile_tokens)), (1, 2, 0)))
        y = narrow(silu_mul(gate, up, P), y.dtype)
    column = tl.arange(0, COLUMNS)[:, None]
    live = (column < own) & (token < tokens)[None, :]
    tl.store(out_ptr + token[None, :] * P.outputs + first_output + column, y, live)


@cache
def plan(
    device: torch.device,
    tokens: int,
    outputs: int,
    depth: int,
    gated: bool,
    blockwise: bool,
    dtype: torch.dtype,
    whole_vectors: bool,
) -> LinearPlan:
    """The launch rule: the deepest pipeline that leaves every program room on an SM."""
    gpu, tile_tokens, tile_rows = target(device), max(tokens, 16), 64
    # Rows that do not start on 16 bytes are loaded bytewise, and a large tile of them would spill.
    pipelined = dtype == gpu.fp8 and gpu.ptx and (whole_vectors or tokens <= 16)
    tile_depth = 256 if pipelined and not blockwise else 128
    share = tile_rows // 2 if gated else tile_rows
    if not blockwise:
        share = min(share, max(round_up(triton.cdiv(outputs, gpu.processors), 8), 32))
    per_processor = triton.cdiv(outputs * (1 + gated), tile_rows * gpu.processors)
    room = gpu.shared_bytes // per_processor // ((tile_rows + tile_tokens) * tile_depth + 1024)
    return LinearPlan(
        **schedule(device, 4, "itself", prefetch=True),
        outputs=outputs,
        depth=depth,
        gated=gated,
        blockwise=blockwise,
        native_fp8=dtype == gpu.fp8,
        fnuz=dtype == torch.float8_e4m3fnuz,
        tile_tokens=tile_tokens,
        tile_rows=tile_rows,
        share=share,
        tile_depth=tile_depth,
        stages=min(max(room, 768 // tile_depth), 8 if blockwise else 7) if pipelined else 2,
        lead=min(1024 if per_processor <= 2 else 256, depth),
        notice=1536 // tile_depth,
    )


def fp8_linear(
    values: Tensor,
    scales: Tensor,
    weight: Tensor,
    weight_scales: Tensor,
    *,
    bias: Tensor | None,
    out_dtype: torch.dtype,
    gated: bool = False,
) -> Tensor:
    tokens, (rows, depth) = len(values), weight.shape
    outputs, blockwise = rows // (1 + gated), weight_scales.shape != (rows, 1)
    vectors = aligned(values, weight) and not (values.stride(0) | weight.stride(0) | depth) % 16
    sizes = (bucket(tokens), outputs, depth)
    p = plan(values.device, *sizes, gated, blockwise, weight.dtype, vectors)
    out = values.new_empty(tokens, outputs, dtype=out_dtype)
    launch(
        fp8_linear_kernel,
        triton.cdiv(outputs, p.share) if tokens else 0,
        (values, scales, weight, weight_scales, bias, out),
        (values.stride(0), weight.stride(0), *weight_scales.stride(), *scales.stride(), tokens),
        p,
    )
    return out
