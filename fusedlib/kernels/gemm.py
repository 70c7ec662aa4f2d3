"""A GEMM for tens of tokens, which streams its weights through shared memory at memory speed."""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedlib.kernels.gemv_blocks import SCALE_BLOCK, Matrix, matrix, scale_strides
from fusedlib.kernels.launch import Plan, aligned, bucket, launch, row_stride, schedule
from fusedlib.kernels.matrix_blocks import dot, silu_mul, widen_fp8
from fusedlib.kernels.sum_parts import sum_parts
from fusedlib.kernels.target import block, narrow, prefetch, release, target, wait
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
    blockwise: bool
    grouped: bool
    """The tokens' scales change along the depth."""
    native_fp8: bool
    fnuz: bool
    tile_tokens: int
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
    residual_ptr: tl.tensor,
    out_ptr: tl.tensor,
    x_stride: tl.tensor,
    weight_stride: tl.tensor,
    weight_scale_row_stride: tl.tensor,
    weight_scale_depth_stride: tl.tensor,
    scale_token_stride: tl.tensor,
    scale_group_stride: tl.int32,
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
    first_output, split = tl.program_id(0) // P.splits * P.share, tl.program_id(0) % P.splits
    start = split * (P.tiles * P.tile_depth)
    lane, token = tl.arange(0, P.tile_rows), tl.arange(0, P.tile_tokens)
    rows = first_output + lane % COLUMNS + lane // COLUMNS * P.outputs  # gate's, then up's
    own = tl.minimum(P.outputs - first_output, P.share)
    real = lane % COLUMNS < own
    row_ptr = (weight_ptr + rows.to(tl.int64) * weight_stride)[:, None]
    token_ptr = (x_ptr + token.to(tl.int64) * x_stride)[None, :]
    if weight_scales_ptr is not None:
        weight_scales_ptr += (
            rows // SCALE_BLOCK if P.blockwise else rows
        ) * weight_scale_row_stride
    if W8A8:
        x_scales_ptr += tl.minimum(token, tokens - 1) * scale_token_stride
    prefetch(row_ptr + start, P.lead, real[:, None], P)
    wait(P)

    if weight_scales_ptr is not None and not P.blockwise:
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
            if w.dtype == tl.uint8:
                w = widen_fp8(w, x.dtype, P)
            if W8A8 or P.blockwise:
                # Hopper's FP8 units keep about 14 bits of a sum, so each step's is added in
                # float32. Scales are loaded as vectors, since the pipeline leaves scalars out.
                at = tl.minimum(first, P.depth - 1) if RAGGED else first
                factor = 1.0
                if P.grouped:
                    factor = tl.load(x_scales_ptr + at // P.token_group * scale_group_stride)[
                        None, :
                    ]
                elif W8A8:
                    factor = token_scale[None, :]
                if P.blockwise:
                    block_ptr = weight_scales_ptr + at // SCALE_BLOCK * weight_scale_depth_stride
                    factor *= tl.load(block_ptr, real, 0.0)[:, None]
                total += dot(w, x, None) * factor
            else:
                total = dot(w, x, total)

    if weight_scales_ptr is not None and not P.blockwise:
        total *= row_scale[:, None]
    if bias_ptr is not None:
        total += tl.load(bias_ptr + rows, real & (split == 0), 0.0).to(tl.float32)[:, None]
    T: tl.constexpr = out_ptr.dtype.element_ty
    if P.gated:
        halves = tl.reshape(narrow(total, T), (2, COLUMNS, P.tile_tokens))
        gate, up = tl.split(tl.permute(halves, (1, 2, 0)))
        total = silu_mul(gate, up, P)
    column = first_output + tl.arange(0, COLUMNS)[:, None]
    live = (column < first_output + own) & (token < tokens)[None, :]
    if scale is not None:
        total *= scale
    if residual_ptr is not None:
        total += tl.load(residual_ptr + token[None, :] * residual_stride + column, live).to(
            tl.float32
        )
    tl.store(
        out_ptr + (token[None, :] * P.splits + split) * P.outputs + column, narrow(total, T), live
    )


def streaming(weight: Matrix, tokens: int, gated: bool, x_bytes: int, pipelined: bool) -> Streaming:
    """The launch rule: the deepest pipeline that leaves every program room on an SM."""
    gpu, tile_rows, size = target(weight.device), 64, weight.dtype.itemsize
    tile_depth = (256 if pipelined else 128) // size
    share = tile_rows // 2 if gated else tile_rows
    share = min(
        share, max(round_up(triton.cdiv(weight.rows // (1 + gated), gpu.processors), 8), 32)
    )
    per_processor = triton.cdiv(weight.rows, tile_rows * gpu.processors)
    stage = (tile_rows * size + tokens * x_bytes) * tile_depth + 1024
    stages = min(max(gpu.shared_bytes // per_processor // stage, 3), 7) if pipelined else 2
    lead = min(1024 if per_processor <= 2 else 256, weight.depth * size)
    return Streaming(tile_rows, share, 1, tile_depth, stages, lead, 1536 // size // tile_depth)


@cache
def plan(
    weight: Matrix, tokens: int, gated: bool, x_dtype: torch.dtype, group: int, whole_vectors: bool
) -> GemmPlan:
    gpu, tile_tokens, blockwise = target(weight.device), max(tokens, 16), weight.scaling == "block"
    # Rows that do not start on 16 bytes are loaded bytewise, and a large tile of them would spill.
    fast = x_dtype == gpu.fp8 or x_dtype.itemsize == 2
    pipelined = fast and gpu.ptx and (whole_vectors or tokens <= 16)
    s = streaming(weight, tile_tokens, gated, x_dtype.itemsize, pipelined)
    return GemmPlan(
        **schedule(weight.device, s.warps, "itself", prefetch=True),
        outputs=weight.rows // (1 + gated),
        depth=weight.depth,
        gated=gated,
        blockwise=blockwise,
        grouped=bool(group),
        native_fp8=weight.dtype == gpu.fp8,
        fnuz=weight.dtype == torch.float8_e4m3fnuz,
        tile_tokens=tile_tokens,
        tile_rows=s.tile_rows,
        share=s.share,
        splits=s.splits,
        tiles=triton.cdiv(weight.depth, s.splits * s.tile_depth),
        tile_depth=s.tile_depth,
        step=min(s.tile_depth, group or (128 if blockwise else s.tile_depth)),
        token_group=group,
        stages=s.stages,
        lead=s.lead // weight.dtype.itemsize,
        notice=s.notice,
    )


def gemm(
    x: Tensor,
    x_scales: Tensor | None,
    weight: Weight,
    *,
    gated: bool,
    out_dtype: torch.dtype,
    scale: float = 1.0,
    residual: Tensor | None = None,
) -> Tensor:
    """x is FP8 with scales [tokens, 1] or by groups of 64 or 128; or unquantised, with none."""
    (tokens, depth), values = x.shape, weight.values
    groups = 1 if x_scales is None else x_scales.shape[1]
    group = 0 if groups == 1 else 128 if groups == triton.cdiv(depth, 128) else 64
    vectors = aligned(x, values) and not (x.stride(0) | values.stride(0) | depth) % 16
    p = plan(matrix(weight), bucket(tokens), gated, x.dtype, group, vectors)
    whole = p.splits == 1
    out = x.new_empty(tokens, p.splits, p.outputs, dtype=out_dtype if whole else torch.float32)
    launch(
        gemm_kernel,
        triton.cdiv(p.outputs, p.share) * p.splits if tokens else 0,
        (x, x_scales, values, weight.scales, weight.bias, residual if whole else None, out),
        (
            x.stride(0),
            values.stride(0),
            *scale_strides(weight.scales)[1:],
            *scale_strides(x_scales)[1:],
            row_stride(residual),
            tokens,
            scale if whole and scale != 1 else None,
        ),
        p,
    )
    return out[:, 0] if whole else sum_parts(out, scale, residual, out_dtype)
