"""MLA's two latent norms, and the query's quantisation, in one launch."""

from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedlib.kernels.launch import bucket, launch
from fusedlib.kernels.norm_blocks import norm_row
from fusedlib.kernels.quant_blocks import pad_shuffled, padding_programs
from fusedlib.kernels.row_blocks import RowPlan, row_plan
from fusedlib.kernels.target import prefetch, prefetch_now, wait
from fusedlib.reference.formats import Format, Quantized, empty_quantized


@dataclass(frozen=True, eq=False)
class MlaPlan(RowPlan):
    """The query latent's plan, with the key-value latent's inside it."""

    kv: RowPlan
    ahead: int
    """Each program prefetches the row this many tokens on."""
    programs: int
    """Per token. The last one normalises kv, on its own or after its share of q."""


@triton.jit(do_not_specialize=["scale_token_stride", "scale_group_stride", "tokens"])
def mla_norm_quant_kernel(
    q_ptr: tl.tensor,
    kv_ptr: tl.tensor,
    q_weight_ptr: tl.tensor,
    kv_weight_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    values_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    q_normed_ptr: tl.tensor,
    kv_normed_ptr: tl.tensor,
    q_stride: tl.tensor,
    kv_stride: tl.tensor,
    scale_token_stride: tl.int32,
    scale_group_stride: tl.int32,
    tokens: tl.int32,
    eps: tl.tensor,
    kv_eps: tl.tensor,
    P: tl.constexpr,
) -> None:
    """P.programs programs per token. Reads both straight from their slices."""
    KV: tl.constexpr = P.kv
    token = (tl.program_id(0) // P.programs).to(tl.int64)
    part = tl.program_id(0) % P.programs
    if P.shuffled_columns:  # noqa: SIM102
        if token >= tokens:
            wait(P)
            pad_shuffled(scales_ptr, tl.program_id(0) - tokens * P.programs, tokens, P)
            return

    if P.ahead:  # rows this short keep too few bytes in flight, so ask for a later one as well
        prefetch_now(q_ptr + (token + P.ahead) * q_stride, P.width, token + P.ahead < tokens, P)
        prefetch_now(kv_ptr + (token + P.ahead) * kv_stride, KV.width, token + P.ahead < tokens, P)
    prefetch(q_ptr + token * q_stride, P.width, part == 0, P)
    prefetch(kv_ptr + token * kv_stride, KV.width, part == P.programs - 1, P)
    prefetch(q_weight_ptr, P.width, tl.program_id(0) == 0, P)
    prefetch(kv_weight_ptr, KV.width, tl.program_id(0) == 0, P)
    wait(P)
    if part < P.parts:
        norm_row(
            q_ptr + token * q_stride, None, q_weight_ptr, scale_ptr, values_ptr, scales_ptr, None,
            q_normed_ptr, token, part, scale_token_stride, scale_group_stride, eps, False, P,
        )  # fmt: skip
    if part == P.programs - 1:
        norm_row(
            kv_ptr + token * kv_stride, None, kv_weight_ptr, None, None, None, None,
            kv_normed_ptr, token, 0, 0, 0, kv_eps, False, KV,
        )  # fmt: skip


@cache
def plan(device: torch.device, tokens: int, width: int, kv_width: int, format: Format) -> MlaPlan:
    """The launch rule. Many tokens take few warps each, to get more rows onto an SM."""
    many = tokens > 256
    warps = min(max(triton.next_power_of_2(max(width, kv_width)) // (1024 if many else 512), 1), 16)
    q = row_plan(
        device, tokens, width, format, warps, split=tokens <= (256 if format.group else 64)
    )
    kv = replace(row_plan(device, tokens, kv_width, None, warps, split=False), parts=1)
    q = replace(q, release=None) if tokens > 2048 else q
    # MXFP4 spends the most instructions per byte, so only it gains from fewer, longer programs.
    joined = many and format.quant == "mxfp4"
    ahead = 1024 if joined and tokens > 2048 and q.ptx else 0
    return MlaPlan(**vars(q), kv=kv, ahead=ahead, programs=q.parts + (not joined))


def mla_norm_quant(
    q: Tensor,
    kv: Tensor,
    q_weight: Tensor,
    kv_weight: Tensor,
    *,
    eps: float,
    kv_eps: float,
    quant: str,
    scale: Tensor | None,
    keep_normed: bool,
    **format_options: Any,
) -> tuple[Quantized, Tensor]:
    tokens, width = q.shape
    format = Format(quant, **format_options)
    out = empty_quantized(q, format, scale, False, keep_normed)
    kv_out = torch.empty_like(kv, memory_format=torch.contiguous_format)
    p = plan(q.device, bucket(tokens), width, kv.shape[1], format)
    scales = out.scales if scale is None else None
    scale_strides = out.scales.stride() if p.group else (0, 0)
    launch(
        mla_norm_quant_kernel,
        tokens * p.programs + padding_programs(tokens, format),
        (q, kv, q_weight, kv_weight, scale, out.values, scales, out.normed, kv_out),
        (q.stride(0), kv.stride(0), *scale_strides, tokens, eps, kv_eps),
        p,
    )
    return out, kv_out
