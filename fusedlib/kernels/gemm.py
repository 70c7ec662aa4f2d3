"""A GEMM for tens of tokens, which streams its weights through shared memory at memory speed."""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedlib.kernels.gemv_blocks import SCALE_BLOCK, scale_strides
from fusedlib.kernels.launch import (
    Plan,
    aligned,
    bucket,
    launch,
    optional_stride,
    row_stride,
    schedule,
)
from fusedlib.kernels.matrix_blocks import dot, glu, sigmoid, widen_fp8
from fusedlib.kernels.sum_parts import sum_parts
from fusedlib.kernels.target import block, narrow, prefetch, release, target, wait
from fusedlib.kernels.tiling import Matrix, matrix
from fusedlib.reference.formats import round_up
from fusedlib.reference.weights import Weight


class Streaming(NamedTuple):
    """What the launch rule chooses."""

    tile_rows: int
    share: int
    """Columns of the result per program. For a small N it is under a tile's, to use more SMs."""
    splits: int
    """Programs that share those columns, and split the depth (split-K)."""
    tile_depth: int
    stages: int
    lead: int
    """Bytes of each weight row that are prefetched while the previous kernel ends."""
    notice: int
    """How many tiles before its last a program lets the next kernel start."""
    warps: int = 4


@dataclass(frozen=True, eq=False)
class GemmPlan(Plan):
    outputs: int
    """Columns of the result. A gated weight has twice as many rows."""
    depth: int
    gated: bool
    activation: str | None
    blockwise: bool
    grouped: bool
    """The tokens' scales change along the depth."""
    native_fp8: bool
    fnuz: bool
    tile_tokens: int
    token_tiles: int
    """Adjacent programs that share their weights through L2, with tokens of their own."""
    tile_rows: int
    share: int
    splits: int
    tiles: int
    tile_depth: int
    step: int
    """The depth of one product: a tile's, or less where scales change within it."""
    token_group: int
    stages: int
    lead: int
    notice: int


@block
def load_operand(
    pointers: tl.tensor, mask: tl.tensor, W8A8: tl.constexpr, P: tl.constexpr
) -> tl.tensor:
    """Without FP8 matrix units, W8A8's codes become float16, exactly."""
    values = tl.load(pointers, mask, 0.0)
    if W8A8 and not P.native_fp8:
        is_nan = values == 0x80 if P.fnuz else (values & 0x7F) == 0x7F
        values = tl.where(is_nan, float("nan"), widen_fp8(values, tl.float16, P)).to(tl.float16)
    return values


@triton.jit(do_not_specialize=["tokens", "scale_group_stride"])
def gemm_kernel(
    x_ptr: tl.tensor,
    x_scales_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    weight_scales_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    out_ptr: tl.tensor,
    x_stride: tl.tensor,
    weight_stride: tl.tensor,
    weight_scale_row_stride: tl.tensor,
    weight_scale_depth_stride: tl.tensor,
    scale_token_stride: tl.tensor,
    scale_group_stride: tl.int32,
    gate_stride: tl.tensor,
    residual_stride: tl.tensor,
    tokens: tl.int32,
    scale: tl.tensor,
    P: tl.constexpr,
) -> None:
    """P.splits programs per P.share columns of the result. Every weight is read once.

    The weight is the matrix unit's tall operand and the tokens its narrow one.
    """
    W8A8: tl.constexpr = x_scales_ptr is not None
    if W8A8 and P.native_fp8:
        FP8: tl.constexpr = tl.pointer_type(tl.float8e4b8 if P.fnuz else tl.float8e4nv)
        x_ptr, weight_ptr = x_ptr.to(FP8), weight_ptr.to(FP8)
    COLUMNS: tl.constexpr = P.tile_rows // 2 if P.gated else P.tile_rows
    program = tl.program_id(0) // P.token_tiles
    first_output, split = program // P.splits * P.share, program % P.splits
    start = split * (P.tiles * P.tile_depth)
    lane, token = tl.arange(0, P.tile_rows), tl.arange(0, P.tile_tokens)
    if P.token_tiles > 1:
        token += (tl.program_id(0) % P.token_tiles).to(tl.int64) * P.tile_tokens
    rows = first_output + lane % COLUMNS + lane // COLUMNS * P.outputs  # gate's, then up's
    own = tl.minimum(P.outputs - first_output, P.share)
    real = lane % COLUMNS < own
    row_ptr = (weight_ptr + rows.to(tl.int64) * weight_stride)[:, None]
    token_ptr = (x_ptr + token.to(tl.int64) * x_stride)[None, :]
    if W8A8:
        weight_scales_ptr += (
            rows // SCALE_BLOCK if P.blockwise else rows
        ) * weight_scale_row_stride
        x_scales_ptr += tl.minimum(token, tokens - 1) * scale_token_stride
    prefetch(row_ptr + start, P.lead, real[:, None], P)
    wait(P)

    if W8A8 and not P.blockwise:
        row_scale = tl.load(weight_scales_ptr, real, 0.0)
    if W8A8 and not P.grouped:
        token_scale = tl.load(x_scales_ptr)
    total = tl.full((P.tile_rows, P.tile_tokens), 0.0, tl.float32)
    RAGGED: tl.constexpr = P.splits * P.tiles * P.tile_depth != P.depth
    for tile in tl.range(P.tiles, num_stages=P.stages):
        for offset in tl.static_range(0, tl.constexpr(P.tile_depth), tl.constexpr(P.step)):
            first = start + tile * P.tile_depth + offset
            columns = first + tl.arange(0, P.step)
            inside = columns < P.depth if RAGGED else tl.full((P.step,), 1, tl.int1)
            w = load_operand(row_ptr + columns[None, :], real[:, None] & inside[None, :], W8A8, P)
            live = inside[:, None] & (token < tokens)[None, :]
            x = load_operand(token_ptr + columns[:, None], live, W8A8, P)
            if offset == 0:  # noqa: SIM102
                if tile == max(P.tiles - P.notice, 0):
                    release(P)
            if W8A8:
                # Hopper's FP8 units keep about 14 bits of a sum, so each step's is added in
                # float32. Scales are loaded as vectors, since the pipeline leaves scalars out.
                at = tl.minimum(first, P.depth - 1) if RAGGED else first
                if P.grouped:
                    factor = tl.load(x_scales_ptr + at // P.token_group * scale_group_stride)[
                        None, :
                    ]
                else:
                    factor = token_scale[None, :]
                if P.blockwise:
                    block_ptr = weight_scales_ptr + at // SCALE_BLOCK * weight_scale_depth_stride
                    factor *= tl.load(block_ptr, real, 0.0)[:, None]
                total += dot(w, x, None) * factor
            else:
                total = dot(w, x, total)

    if W8A8 and not P.blockwise:
        total *= row_scale[:, None]
    if bias_ptr is not None:
        bias = tl.load(bias_ptr + rows, real, 0.0).to(tl.float32)[:, None]
        total += tl.where(split == 0, bias, 0.0)
    T: tl.constexpr = out_ptr.dtype.element_ty
    if P.gated:
        halves = tl.reshape(narrow(total, T), (2, COLUMNS, P.tile_tokens))
        gate, up = tl.split(tl.permute(halves, (1, 2, 0)))
        total = glu(gate, up, P)
    column = first_output + tl.arange(0, COLUMNS)[:, None]
    live = (column < first_output + own) & (token < tokens)[None, :]
    if scale is not None:
        total *= scale
    if gate_ptr is not None:
        logit = tl.load(gate_ptr + token.to(tl.int64) * gate_stride, token < tokens, 0.0)
        total *= sigmoid(logit, P)[None, :]
    if residual_ptr is not None:
        total += tl.load(residual_ptr + token[None, :] * residual_stride + column, live).to(
            tl.float32
        )
    tl.store(
        out_ptr + (token[None, :] * P.splits + split) * P.outputs + column, narrow(total, T), live
    )


def streaming(weight: Matrix, tokens: int, gated: bool, pipelined: bool) -> Streaming:
    """The launch rule: the deepest pipeline that leaves every program room on an SM.

    Every program reads all the tokens. From 32 on that rivals the weights' bytes, so tiles are
    taller, and the depth is split to keep every SM busy.
    """
    gpu, size = target(weight.device), weight.dtype.itemsize
    outputs, tall = weight.rows // (1 + gated), pipelined and tokens >= 32
    tall &= gpu.shared_bytes > 2**17 and outputs > gpu.processors * (96 if gated else 8)
    tall &= tokens == 32 if gated else tokens > 32 or outputs <= gpu.processors * 48
    rows, tile_bytes = 128 if tall else 64, 256 if pipelined and not (tall and gated) else 128
    splits = max(min(gpu.processors // triton.cdiv(outputs, rows), 4), 1) if tall else 1
    even = triton.cdiv(outputs * splits, gpu.processors * (3 if tall and gated else 1))
    share = min(rows // (1 + gated), max(round_up(even, 4 if gated else 8), 32))
    per_processor = triton.cdiv(triton.cdiv(outputs, share) * splits, gpu.processors)
    room = gpu.shared_bytes // per_processor // ((rows + tokens) * tile_bytes + 1024)
    stages = min(max(room, 3), 4 if tall else 7) if pipelined else 2
    lead = 1024 if per_processor <= 2 and not tall else 256
    warps = 8 if tall and not gated else 4
    return Streaming(
        rows, share, splits, tile_bytes // size, stages, lead, 1536 // tile_bytes, warps
    )


@cache
def plan(
    weight: Matrix, tokens: int, activation: str | None, group: int, whole_vectors: bool
) -> GemmPlan:
    gated = activation is not None
    gpu, blockwise = target(weight.device), weight.scaling == "block"
    tile_tokens = min(max(tokens, 16), 64)
    # Rows that do not start on 16 bytes are loaded bytewise, and a large tile of them would spill.
    native = weight.dtype == gpu.fp8 or weight.scaling is None
    s = streaming(
        weight, tile_tokens, gated, native and gpu.ptx and (whole_vectors or tokens <= 16)
    )
    return GemmPlan(
        **schedule(weight.device, s.warps, "itself", prefetch=True),
        outputs=weight.rows // (1 + gated),
        depth=weight.depth,
        gated=gated,
        activation=activation,
        blockwise=blockwise,
        grouped=bool(group),
        native_fp8=weight.dtype == gpu.fp8,
        fnuz=weight.dtype == torch.float8_e4m3fnuz,
        tile_tokens=tile_tokens,
        token_tiles=triton.cdiv(tokens, tile_tokens),
        tile_rows=s.tile_rows,
        share=s.share,
        splits=s.splits,
        tiles=triton.cdiv(weight.depth, s.splits * s.tile_depth),
        tile_depth=s.tile_depth,
        step=min(s.tile_depth, group or (128 if blockwise else s.tile_depth)),
        token_group=group,
        stages=s.stages,
        lead=min(s.lead // weight.dtype.itemsize, weight.depth),
        notice=s.notice,
    )


def gemm(
    x: Tensor,
    x_scales: Tensor | None,
    weight: Weight,
    *,
    activation: str | None,
    out_dtype: torch.dtype,
    scale: float = 1.0,
    gate: Tensor | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """x is FP8 with scales [tokens, 1] or by groups of 64 or 128; or unquantised, with none.

    With an `activation`, the weight is gated.
    """
    (tokens, depth), values = x.shape, weight.values
    groups = 1 if x_scales is None else x_scales.shape[1]
    group = 0 if groups == 1 else 128 if groups == triton.cdiv(depth, 128) else 64
    vectors = aligned(x, values) and not (x.stride(0) | values.stride(0) | depth) % 16
    p = plan(matrix(weight), bucket(tokens), activation, group, vectors)
    whole = p.splits == 1
    out = x.new_empty(tokens, p.splits, p.outputs, dtype=out_dtype if whole else torch.float32)
    launch(
        gemm_kernel,
        triton.cdiv(p.outputs, p.share) * p.splits * p.token_tiles if tokens else 0,
        (x, x_scales, values, weight.scales, weight.bias, gate, residual if whole else None, out),
        (
            x.stride(0),
            values.stride(0),
            *scale_strides(weight.scales)[1:],
            *scale_strides(x_scales)[1:],
            optional_stride(gate),
            row_stride(residual),
            tokens,
            scale if whole and scale != 1 else None,
        ),
        p,
        "shared",
    )
    return out[:, 0] if whole else sum_parts(out, scale, residual, out_dtype)
