"""A linear layer for a few tokens in one launch, with its norm, activation and residual."""

from functools import cache

import torch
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
)
from fusedlib.kernels.launch import bucket, launch, optional_stride, row_stride
from fusedlib.kernels.matrix_blocks import sigmoid
from fusedlib.kernels.target import narrow, prefetch, wait
from fusedlib.kernels.tiling import Matrix, Tiling, is_small, matrix, tiling
from fusedlib.reference.activation import Glu
from fusedlib.reference.weights import Norm, Weight

NARROW = 512
"""Rows of a weight that is small enough to read again for every few tokens."""


@triton.jit(do_not_specialize=["tokens"])
def gemv_kernel(
    x_ptr: tl.tensor,
    norm_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    out_ptr: tl.tensor,
    x_stride: tl.tensor,
    weight_stride: tl.tensor,
    scale_row_stride: tl.tensor,
    scale_depth_stride: tl.tensor,
    gate_stride: tl.tensor,
    residual_stride: tl.tensor,
    tokens: tl.int32,
    eps: tl.tensor,
    scale: tl.tensor,
    P: tl.constexpr,
) -> None:
    """One program per P.down * P.share columns of the result and per tile of tokens.

    No sum is split between programs, so results repeat bit for bit.
    """
    TOKENS: tl.constexpr = P.width // P.slices
    PROGRAMS: tl.constexpr = (P.outputs + P.down * P.share - 1) // (P.down * P.share)
    first = tl.program_id(0) % PROGRAMS * (P.down * P.share)
    first_token = (tl.program_id(0) // PROGRAMS * TOKENS).to(tl.int64)
    weight = (weight_ptr, weight_stride, first)
    scales = (scales_ptr, 0, scale_row_stride, scale_depth_stride)
    if P.constant:
        held = load_weights(weight, 0, P.held, P)
    prefetch_scales(scales, first, P)
    if norm_ptr is not None:
        prefetch(norm_ptr, P.depth, first == 0, P)
    wait(P)
    if not P.constant:
        held = load_weights(weight, 0, P.held, P)

    column, token = result_at(first, P)
    token += first_token
    live = (column < P.outputs) & (token < tokens)
    if residual_ptr is not None:
        residual = tl.load(residual_ptr + token * residual_stride + column, live)
    if gate_ptr is not None:
        gate = tl.load(gate_ptr + token * gate_stride, token < tokens, 0.0)
    x_ptr += (
        tl.minimum(first_token + lanes(P.width, x_ptr, P)[1] // P.slices, tokens - 1) * x_stride
    )
    y = product(held, weight, x_ptr, norm_ptr, scales, eps, P)
    if bias_ptr is not None:
        y += bias_of(bias_ptr, first, P).to(tl.float32)
    y = (activated(y, P) if P.gated else y) * scale
    if gate_ptr is not None:
        y *= sigmoid(gate, P)
    if residual_ptr is not None:
        y += residual.to(tl.float32)
    tl.store(out_ptr + token * P.outputs + column, narrow(y, out_ptr.dtype.element_ty), live)


def linear_tiling(weight: Matrix, tokens: int, normed: bool) -> Tiling:
    """A router has too few rows to fill the GPU, so its tokens go to more programs."""
    each = min(tokens, 8 if weight.rows > NARROW else 2 if tokens <= 8 else 4)
    return tiling(weight, each, normed, tokens // each)


@cache
def plan(
    weight: Matrix, tokens: int, normed: bool, gemma: bool, glu: Glu | None, constant: bool
) -> GemvPlan:
    t = linear_tiling(weight, tokens, normed)
    return GemvPlan(**gemv_fields(weight, glu, constant, t), gemma=gemma)


def gemv(
    x: Tensor,
    weight: Weight,
    norm: Norm | None,
    glu: Glu | None,
    scale: float,
    gate: Tensor | None,
    residual: Tensor | None,
    out_dtype: torch.dtype,
    constant: bool,
) -> Tensor:
    norm_weight, eps, gemma = norm or (None, 0.0, False)
    p = plan(matrix(weight), bucket(len(x)), norm is not None, gemma, glu, constant)
    out = x.new_empty(len(x), p.outputs, dtype=out_dtype)
    launch(
        gemv_kernel,
        triton.cdiv(p.outputs, p.down * p.share) * triton.cdiv(len(x), p.width // p.slices),
        (x, norm_weight, weight.values, weight.scales, weight.bias, gate, residual, out),
        (
            x.stride(0),
            weight.values.stride(0),
            *scale_strides(weight.scales)[1:],
            optional_stride(gate),
            row_stride(residual),
            len(x),
            eps,
            scale,
        ),
        p,
        "L1" if glu and len(x) > 1 and not is_small(matrix(weight)) else None,
    )
    return out
