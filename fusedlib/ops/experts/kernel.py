"""Routed experts for a decode step: gate and up, then down, with no float atomics.

One or two tokens take two launches. More are first grouped by expert, and their parts summed last.
"""

from dataclasses import dataclass
from functools import cache

import triton
import triton.language as tl
from torch import Tensor

from fusedlib.kernels.gemv_blocks import (
    GemvPlan,
    activated,
    bias_of,
    gemv_fields,
    lanes,
    load_weights,
    prefetch_scales,
    product,
    result_at,
    scale_strides,
    sums_at,
    weight_lanes,
)
from fusedlib.kernels.launch import bucket, launch, optional_stride, row_stride
from fusedlib.kernels.mxfp4_blocks import woven
from fusedlib.kernels.sum_parts import sum_parts
from fusedlib.kernels.target import block, narrow, prefetch, wait
from fusedlib.kernels.tiling import Matrix, Tiling, matrix, mxfp4_tiling, tiling
from fusedlib.ops.experts.grouping import group_pairs
from fusedlib.ops.experts.weaving import weave
from fusedlib.ops.linear.kernel import fusable
from fusedlib.ops.norms import normed
from fusedlib.reference.activation import Glu
from fusedlib.reference.mxfp4 import HOPPER, LAYOUTS
from fusedlib.reference.weights import Norm, Weight


@dataclass(frozen=True, eq=False)
class ExpertsPlan(GemvPlan):
    experts: int
    top_k: int
    size: int
    """Pairs per job."""
    slots: int
    """Rows of the inner activation per token: top_k, or more to give every warp one."""
    programs: int
    """Per job."""


@block
def chosen(ids_ptr: tl.tensor, slot: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """The expert in a token's slot, or -1. L1 is bypassed, as this may come before the wait."""
    expert = tl.load(ids_ptr + slot, slot < P.top_k, -1, cache_modifier=".cg")
    return tl.where(expert < P.experts, expert, -1).to(tl.int64)


@block
def slot_of(warp: tl.tensor, P: tl.constexpr) -> tl.tensor:
    return warp % P.across // P.split if P.split > 1 else warp % P.across


@block
def member(members_ptr: tl.tensor, job: tl.tensor, place: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """The pair at this place of a job, or -1. With no list, each pair is a job."""
    if members_ptr is None:
        pair = tl.where(place == 0, job, -1)
    else:
        pair = tl.load(members_ptr + job * P.size + place, place < P.size, -1, cache_modifier=".cg")
    return pair.to(tl.int64)


@triton.jit
def gate_up_kernel(
    x_ptr: tl.tensor,
    norm_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    owners_ptr: tl.tensor,
    members_ptr: tl.tensor,
    shares_ptr: tl.tensor,
    inner_ptr: tl.tensor,
    x_stride: tl.tensor,
    expert_stride: tl.tensor,
    weight_stride: tl.tensor,
    scale_expert_stride: tl.tensor,
    scale_row_stride: tl.tensor,
    scale_depth_stride: tl.tensor,
    bias_stride: tl.tensor,
    ids_stride: tl.tensor,
    shares_stride: tl.tensor,
    eps: tl.tensor,
    P: tl.constexpr,
) -> None:
    """P.programs programs per job write the activation, already times the router's weight.

    The next kernel starts only after this one's wait, so it may read the routing before its own.
    """
    job = tl.program_id(0) // P.programs
    first = tl.program_id(0) % P.programs * (P.down * P.share)
    if norm_ptr is not None:
        prefetch(norm_ptr, P.depth, tl.program_id(0) == 0, P)
    wait(P)
    column, place = result_at(first, P)
    if members_ptr is None:
        expert = chosen(owners_ptr + job // P.slots * ids_stride, job % P.slots, P)
        x_ptr += (job // P.slots).to(tl.int64) * x_stride
    else:
        expert = tl.load(owners_ptr + job).to(tl.int64)
        pairs = member(members_ptr, job, lanes(P.width, inner_ptr, P)[1] // P.slices, P)
        x_ptr += tl.maximum(pairs, 0) // P.slots * x_stride
    pair = member(members_ptr, job, place, P)
    out_ptr = inner_ptr + pair * P.outputs + (woven(column) if P.hopper else column)
    live = (column < P.outputs) & (pair >= 0)
    if expert >= 0:
        weight: tl.tuple = (weight_ptr + expert * expert_stride, weight_stride, first)
        if P.mxfp4:
            weight += (scales_ptr + expert * scale_expert_stride, scale_row_stride)
        held = load_weights(weight, 0, P.held, P)
        share = tl.load(shares_ptr + pair // P.slots * shares_stride + pair % P.slots, pair >= 0)
        scales = (scales_ptr, expert * scale_expert_stride, scale_row_stride, scale_depth_stride)
        prefetch_scales(scales, first, P)
        if bias_ptr is not None:
            bias = bias_of(bias_ptr + expert * bias_stride, first, P)
        y = product(held, weight, x_ptr, norm_ptr, scales, eps, P)
        y = activated(y if bias_ptr is None else y + bias.to(tl.float32), P)
        tl.store(out_ptr, narrow(y * share, inner_ptr.dtype.element_ty), live)
    elif members_ptr is None:  # the next kernel reads every slot
        tl.store(out_ptr, 0.0, live)


@triton.jit
def down_kernel(
    inner_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    owners_ptr: tl.tensor,
    members_ptr: tl.tensor,
    shares_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    out_ptr: tl.tensor,
    expert_stride: tl.tensor,
    weight_stride: tl.tensor,
    scale_expert_stride: tl.tensor,
    scale_row_stride: tl.tensor,
    scale_depth_stride: tl.tensor,
    bias_stride: tl.tensor,
    ids_stride: tl.tensor,
    shares_stride: tl.tensor,
    residual_stride: tl.tensor,
    scale: tl.tensor,
    P: tl.constexpr,
) -> None:
    """P.programs programs per job write its pairs' outputs.

    With no list a job is a token, P.split warps take each of its experts, and they are summed.
    """
    job = (tl.program_id(0) // P.programs).to(tl.int64)
    first = tl.program_id(0) % P.programs * (P.down * P.share)
    if not P.constant:
        wait(P)
    column, place = result_at(first, P)
    if members_ptr is None:
        owners_ptr += job * ids_stride
        expert = tl.maximum(chosen(owners_ptr, slot_of(weight_lanes(weight_ptr, P)[0], P), P), 0)
        scaled = tl.maximum(chosen(owners_ptr, slot_of(sums_at(P)[0], P), P), 0)
        inner_ptr += (job * P.slots + slot_of(lanes(P.width, inner_ptr, P)[0], P)) * P.depth
        used = True
    else:
        expert = tl.load(owners_ptr + job, cache_modifier=".cg").to(tl.int64)
        scaled = expert
        pairs = member(members_ptr, job, lanes(P.width, inner_ptr, P)[1] // P.slices, P)
        inner_ptr += tl.maximum(pairs, 0) * P.depth
        used = expert >= 0
    pair = member(members_ptr, job, place, P)
    if used:
        weight: tl.tuple = (weight_ptr + expert * expert_stride, weight_stride, first)
        if P.mxfp4:
            weight += (scales_ptr + expert * scale_expert_stride, scale_row_stride)
        held = load_weights(weight, 0, P.held, P)
        scales = (scales_ptr, scaled * scale_expert_stride, scale_row_stride, scale_depth_stride)
        if P.constant:
            prefetch_scales(scales, first, P)
            wait(P)
        live = (column < P.outputs) & (pair >= 0)
        if residual_ptr is not None and not P.mxfp4:
            residual = tl.load(residual_ptr + pair * residual_stride + column, live)
        if bias_ptr is not None:  # the activation carries the router's weight, but a bias does not
            if members_ptr is None:
                slot = tl.arange(0, P.slots)[None, None, :]
                token, owner = job, chosen(owners_ptr, slot, P)
                counted = owner >= 0
            else:
                token, slot, owner, counted = pair // P.slots, pair % P.slots, expert, pair >= 0
            share = tl.load(shares_ptr + token * shares_stride + slot, counted, 0.0)
            inside = (column < P.outputs) & (owner >= 0)
            bias = tl.load(bias_ptr + owner * bias_stride + column, inside, 0.0)
        y = product(held, weight, inner_ptr, None, scales, 0.0, P)
        if residual_ptr is not None and P.mxfp4:  # whose product leaves no registers for it
            residual = tl.load(residual_ptr + pair * residual_stride + column, live)
        if bias_ptr is not None:
            terms = share * bias.to(tl.float32)
            y += tl.sum(terms, 2, keep_dims=True) if members_ptr is None else terms
        y *= scale
        if residual_ptr is not None:
            y += residual.to(tl.float32)
        tl.store(out_ptr + pair * P.outputs + column, narrow(y, out_ptr.dtype.element_ty), live)
    elif P.constant:  # were no program to wait, the next kernel could overtake the one before
        wait(P)


def gate_up_tiling(weight: Matrix, size: int, jobs: int, interleaved: bool) -> Tiling:
    if weight.scaling in LAYOUTS:
        return mxfp4_tiling(weight, size, jobs, 16 if interleaved else 32)
    t = tiling(weight, size, size == 1, jobs)._replace(release="after the wait")
    if size != 8 or jobs <= 32:
        return t
    if weight.scaling:  # taller tiles, for fewer loads of the tokens
        return t._replace(height=32, across=2, down=1, held=1 if t.registers else 2, registers=None)
    return t if t.registers else t._replace(across=1, down=2, held=4)


def down_tiling(weight: Matrix, size: int, jobs: int, slots: int) -> Tiling:
    """With a warp for each expert, rows are cut into the most slices that leave none ragged."""
    if weight.scaling in LAYOUTS:
        return mxfp4_tiling(weight, size, jobs, 16, slots if size == 1 else 1)
    row_bytes = weight.depth * weight.dtype.itemsize
    if size > 1:
        t = tiling(weight, size, False, jobs)
        if t.registers or size > 8:
            return t
        return t._replace(across=1, down=4, held=min(triton.cdiv(row_bytes, 256), 4))
    slices = min((8, 4, 2, 1), key=lambda count: -row_bytes % (64 * count))
    return Tiling(1, 32, slices, slots, 1, 1, 2 if row_bytes <= 1024 else 3, "after the wait")


def job_size(tokens: int, experts: int, top_k: int) -> int:
    """Pairs per job: twice an expert's mean, so that few need a second job.

    For one or two tokens a list costs more than it saves, and each pair is a job.
    """
    if tokens <= 2 and top_k <= 16:
        return 1
    return min(max(bucket(min(2 * tokens * top_k // experts, tokens)), 8), 32)


@cache
def plan(
    gate_up: Matrix,
    down: Matrix,
    tokens: int,
    experts: int,
    top_k: int,
    gemma: bool,
    glu: Glu,
    constant: bool,
) -> tuple[ExpertsPlan, ...]:
    size = job_size(tokens, experts, top_k)
    slots = bucket(top_k) if size == 1 else top_k
    jobs = tokens * top_k if size == 1 else min(tokens * top_k, experts)
    both = (
        gemv_fields(gate_up, glu, False, gate_up_tiling(gate_up, size, jobs, glu.interleaved)),
        gemv_fields(
            down, None, constant, down_tiling(down, size, jobs, slots), slots if size == 1 else 1
        ),
    )
    return tuple(
        ExpertsPlan(
            **f,
            gemma=gemma,
            experts=experts,
            top_k=top_k,
            size=size,
            slots=slots,
            programs=triton.cdiv(f["outputs"], f["down"] * f["share"]),
        )
        for f in both
    )


def experts(
    x: Tensor,
    gate_up: Weight,
    down: Weight,
    weights: Tensor,
    ids: Tensor,
    *,
    norm: Norm | None,
    activation: str,
    limit: float | None,
    interleaved: bool,
    scale: float,
    residual: Tensor | None,
    constant: bool,
) -> Tensor:
    (tokens, top_k), count = ids.shape, len(gate_up.values)
    if not tokens:
        return x.new_empty(x.shape)
    grouped = job_size(bucket(tokens), count, top_k) > 1
    if gate_up.scaling == HOPPER:
        x, norm = weave(x, norm), None
    x, norm = (normed(x, norm), None) if grouped else fusable(x, norm)
    norm_weight, eps, gemma = norm or (None, 0.0, False)
    glu = Glu(activation, limit, interleaved)
    first, second = plan(
        matrix(gate_up), matrix(down), bucket(tokens), count, top_k, gemma, glu, constant
    )
    jobs = group_pairs(ids, count, first.size) if grouped else (ids, None)
    inner = x.new_empty(tokens * first.slots, first.outputs)
    launch(
        gate_up_kernel,
        len(jobs[0] if grouped else inner) * first.programs,
        (x, norm_weight, gate_up.values, gate_up.scales, gate_up.bias, *jobs, weights, inner),
        (x.stride(0), *_strides(gate_up), ids.stride(0), weights.stride(0), eps),
        first,
        "L1",
    )
    shares = None if down.bias is None else weights
    parts = weights.new_empty(tokens, top_k, second.outputs) if grouped else x.new_empty(x.shape)
    launch(
        down_kernel,
        len(jobs[0]) * second.programs,
        (
            inner,
            down.values,
            down.scales,
            down.bias,
            *jobs,
            shares,
            None if grouped else residual,
            parts,
        ),
        (*_strides(down), ids.stride(0), optional_stride(shares), row_stride(residual), scale),
        second,
    )
    return sum_parts(parts, 1.0, residual, x.dtype, ids, count) if grouped else parts


def _strides(weight: Weight) -> tuple[int | None, ...]:
    return *weight.values.stride()[:2], *scale_strides(weight.scales), optional_stride(weight.bias)
