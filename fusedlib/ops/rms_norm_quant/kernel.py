"""Residual add + RMSNorm + quantisation."""

from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedlib.kernels.launch import bucket, launch, row_stride
from fusedlib.kernels.norm_blocks import norm_row
from fusedlib.kernels.quant_blocks import pad_shuffled, padding_programs
from fusedlib.kernels.row_blocks import RowPlan, row_plan
from fusedlib.kernels.target import prefetch, wait
from fusedlib.reference.formats import Format, Quantized, empty_quantized


@dataclass(frozen=True, eq=False)
class NormPlan(RowPlan):
    gemma: bool


@triton.jit(do_not_specialize=["scale_token_stride", "scale_group_stride", "tokens"])
def rms_norm_quant_kernel(
    x_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    limit_ptr: tl.tensor,
    values_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    summed_ptr: tl.tensor,
    normed_ptr: tl.tensor,
    x_stride: tl.tensor,
    residual_stride: tl.tensor,
    scale_token_stride: tl.int32,
    scale_group_stride: tl.int32,
    tokens: tl.int32,
    eps: tl.tensor,
    P: tl.constexpr,
) -> None:
    """P.parts programs per token. Reads x, residual and weight once; writes each output once."""
    token = (tl.program_id(0) // P.parts).to(tl.int64)  # token * stride can pass 2**31
    part = tl.program_id(0) % P.parts
    if P.shuffled_columns:  # noqa: SIM102
        if token >= tokens:
            wait(P)
            pad_shuffled(scales_ptr, tl.program_id(0) - tokens * P.parts, tokens, P)
            return

    x_ptr += token * x_stride
    prefetch(x_ptr, P.width, part == 0, P)
    if residual_ptr is not None:
        residual_ptr += token * residual_stride
        prefetch(residual_ptr, P.width, part == 0, P)
    prefetch(weight_ptr, P.width, tl.program_id(0) == 0, P)
    if limit_ptr is not None:
        prefetch(limit_ptr, 1, tl.program_id(0) == 0, P)
    wait(P)
    norm_row(
        x_ptr, residual_ptr, weight_ptr, limit_ptr, values_ptr, scales_ptr, summed_ptr, normed_ptr,
        token, part, scale_token_stride, scale_group_stride, eps, P.gemma, P,
    )  # fmt: skip


@cache
def plan(
    device: torch.device,
    tokens: int,
    width: int,
    format: Format | None,
    residual: bool,
    gemma: bool,
) -> NormPlan:
    """With no residual a row has half the bytes in flight, so mid sizes need more rows at once."""
    light = not residual and 256 < tokens <= 4096
    warps = 4 if light and tokens > 1024 and 2048 <= width <= 4096 else None
    row = row_plan(device, tokens, width, format, warps)
    if row.per_token and row.ordered and width <= 2**13:
        # Each part reads the whole row and weight, so a wide row is better in fewer parts.
        size = 2048 if width > 5120 else row.block
        tiles = triton.cdiv(width, size)
        row = replace(row, block=size, tiles=tiles, parts=tiles, ordered=False)
    return NormPlan(**vars(replace(row, prefetch=row.prefetch or light)), gemma=gemma)


def rms_norm_quant(
    x: Tensor,
    weight: Tensor,
    *,
    eps: float,
    residual: Tensor | None,
    quant: str,
    scale: Tensor | None,
    scale_ub: Tensor | None,
    gemma: bool,
    keep_normed: bool,
    **format_options: Any,
) -> Quantized:
    tokens, width = x.shape
    format = Format(quant, **format_options)
    out = empty_quantized(x, format, scale, residual is not None, keep_normed)
    p = plan(x.device, bucket(tokens), width, format, residual is not None, gemma)
    limit, scales = (scale_ub, out.scales) if scale is None else (scale, None)
    scale_strides = out.scales.stride() if p.group else (0, 0)
    launch(
        rms_norm_quant_kernel,
        tokens * p.parts + padding_programs(tokens, format),
        (x, residual, weight, limit, out.values, scales, out.residual, out.normed),
        (x.stride(0), row_stride(residual), *scale_strides, tokens, eps),
        p,
    )
    return out


def rms_norm(
    x: Tensor, weight: Tensor, *, eps: float, residual: Tensor | None, gemma: bool
) -> tuple[Tensor, Tensor | None]:
    tokens, width = x.shape
    normed, summed = x.new_empty(x.shape), None if residual is None else x.new_empty(x.shape)
    p = plan(x.device, bucket(tokens), width, None, residual is not None, gemma)
    launch(
        rms_norm_quant_kernel,
        tokens * p.parts,
        (x, residual, weight, None, None, None, summed, normed),
        (x.stride(0), row_stride(residual), 0, 0, tokens, eps),
        p,
    )
    return normed, summed
