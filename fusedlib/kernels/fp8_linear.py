"""An FP8 linear layer for a few tokens, which streams its weights at memory speed."""

from dataclasses import dataclass
from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedlib.kernels.launch import TUNE, Plan, bucket, launch, schedule
from fusedlib.kernels.silu_mul_quant import silu_mul
from fusedlib.kernels.target import block, narrow, prefetch_lines, target


@dataclass(frozen=True, eq=False)
class LinearPlan(Plan):
    outputs: int
    depth: int
    blockwise: bool
    native_fp8: bool
    fnuz: bool
    tile_tokens: int
    tile_rows: int
    tile_depth: int
    stages: int
    splits: int
    gated: bool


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


@triton.jit(do_not_specialize=["tokens", "lead", "roll", "trigger", "scale_token_stride", "scale_group_stride"])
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
    scale_token_stride: tl.int32,
    scale_group_stride: tl.int32,
    tokens: tl.int32,
    lead: tl.int32,
    roll: tl.int32,
    trigger: tl.int32,
    P: tl.constexpr,
) -> None:
    """One program per P.tile_rows rows of the weight, which is the matrix unit's tall operand."""
    if P.native_fp8:
        FP8: tl.constexpr = tl.pointer_type(tl.float8e4b8 if P.fnuz else tl.float8e4nv)
        values_ptr, weight_ptr = values_ptr.to(FP8), weight_ptr.to(FP8)
    SPAN: tl.constexpr = P.depth // P.splits
    split = tl.program_id(0) % P.splits
    tile = tl.program_id(0) // P.splits
    lane = tl.arange(0, P.tile_rows)
    if P.gated:
        HALF: tl.constexpr = P.tile_rows // 2
        wanted = tile * HALF + lane % HALF + lane // HALF * (P.outputs // 2)
    else:
        wanted = tile * P.tile_rows + lane
    rows = tl.minimum(wanted, P.outputs - 1) if P.outputs % P.tile_rows else wanted
    token = tl.arange(0, P.tile_tokens)
    row_ptr = (weight_ptr + split * SPAN + rows.to(tl.int64) * weight_stride)[:, None]
    token_ptr = (values_ptr + split * SPAN + token.to(tl.int64) * values_stride)[None, :]

    if P.early:
        if roll == 1:
            tl.inline_asm_elementwise(
                "{ .reg .pred p; setp.ne.b32 p, $3, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2; }",
                "=r,l,r,r", [row_ptr.to(tl.int64), lead, (tl.arange(0, 2)[None, :] == 0).to(tl.int32)], tl.int32, is_pure=False, pack=1,
            )
        else:
            for first in tl.range(0, lead, 256, num_stages=1):
                prefetch_lines(row_ptr, first, 256, SPAN)
        tl.extra.cuda.gdc_wait()
    if P.chains:  # noqa: SIM102
        if trigger == 2:
            tl.extra.cuda.gdc_launch_dependents()

    if not P.blockwise:
        row_scale = tl.load(weight_scales_ptr + rows * weight_scale_row_stride)
        token_scale = tl.load(scales_ptr + token * scale_token_stride, token < tokens, 0.0)
    total = tl.full((P.tile_rows, P.tile_tokens), 0.0, tl.float32)
    for first in tl.range(0, SPAN, P.tile_depth, num_stages=P.stages):
        columns = first + tl.arange(0, P.tile_depth)
        inside = columns < SPAN if SPAN % P.tile_depth else columns >= 0
        w = load_fp8(row_ptr + columns[None, :], inside[None, :] if SPAN % P.tile_depth else True, P)
        x = load_fp8(token_ptr + columns[:, None], inside[:, None] & (token < tokens)[None, :], P)
        if P.chains:
            prefetch_lines(row_ptr, first + tl.where(roll == 1, SPAN, roll), P.tile_depth, SPAN)
            if first == SPAN + trigger * P.tile_depth:
                tl.extra.cuda.gdc_launch_dependents()
        if P.blockwise:
            group = (split * SPAN + first) // 128
            weight_scale = tl.load(
                weight_scales_ptr + tile * P.tile_rows // 128 * weight_scale_row_stride + group * weight_scale_group_stride
            )
            scale_ptr = scales_ptr + token * scale_token_stride + group * scale_group_stride
            total += tl.dot(w, x) * (tl.load(scale_ptr, token < tokens, 0.0) * weight_scale)[None, :]
        else:
            # Hopper's FP8 units keep about 14 bits of a sum, so each tile's is added in float32.
            total += tl.dot(w, x) * token_scale[None, :]
    if P.chains:  # noqa: SIM102
        if trigger != 0:
            tl.extra.cuda.gdc_launch_dependents()

    if not P.blockwise:
        total *= row_scale[:, None]
    if bias_ptr is not None:
        total += tl.load(bias_ptr + rows).to(tl.float32)[:, None]
    T: tl.constexpr = out_ptr.dtype.element_ty
    y = narrow(total, T)
    if P.gated:
        gate, up = tl.split(tl.permute(tl.reshape(y, (2, HALF, P.tile_tokens)), (1, 2, 0)))
        places = token[None, :] * (P.outputs // 2) + (tile * HALF + tl.arange(0, HALF))[:, None]
        tl.store(out_ptr + places, narrow(silu_mul(gate, up, P), T), (token < tokens)[None, :])
    else:
        places = (split * tokens + token[None, :]) * P.outputs + wanted[:, None]
        tl.store(out_ptr + places, y, (token < tokens)[None, :] & (wanted < P.outputs)[:, None])


LINEAR: dict = {}


@cache
def plan(
    device: torch.device, tokens: int, outputs: int, depth: int, blockwise: bool, dtype: torch.dtype
) -> LinearPlan:
    """The launch rule."""
    t = LINEAR.get((outputs, depth), {})
    return LinearPlan(
        **schedule(device, t.get("warps", 4), chains=True, prefetch=True),
        outputs=outputs,
        depth=depth,
        blockwise=blockwise,
        native_fp8=dtype == target(device).fp8,
        fnuz=dtype == torch.float8_e4m3fnuz,
        tile_tokens=max(tokens, 16),
        tile_rows=t.get("rows", 64),
        tile_depth=128 if blockwise else t.get("depth", 256),
        stages=t.get("stages", 3),
        splits=t.get("splits", 1),
        gated=t.get("gated", False),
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
    tokens, (outputs, depth) = len(values), weight.shape
    blockwise = weight_scales.shape != (outputs, 1)
    p = plan(values.device, bucket(tokens), outputs, depth, blockwise, weight.dtype)
    t = LINEAR.get((outputs, depth), {})
    out = values.new_empty(tokens * p.splits, outputs // (1 + p.gated), dtype=out_dtype)
    launch(
        fp8_linear_kernel,
        triton.cdiv(outputs, p.tile_rows) * p.splits * bool(tokens),
        (values, scales, weight, weight_scales, bias, out),
        (values.stride(0), weight.stride(0), *weight_scales.stride(), *scales.stride(), tokens,
         t.get("lead", 512), t.get("roll", 0) or depth, t.get("trigger", 4)),
        p,
    )
    return out[:tokens] if p.splits > 1 else out
