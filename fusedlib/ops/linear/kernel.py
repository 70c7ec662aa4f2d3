"""Choosing a linear layer's kernels: a GEMV for a few tokens, and a GEMM for more."""

import torch
from torch import Tensor

from fusedlib.kernels.gemm import gemm
from fusedlib.kernels.gemv_blocks import Matrix, matrix
from fusedlib.ops.linear.gemv import gemv
from fusedlib.ops.rms_norm_quant import rms_norm_quant
from fusedlib.ops.silu_mul_quant import silu_mul_quant
from fusedlib.reference.weights import Norm, Weight


def method(weight: Matrix, tokens: int, gated: bool) -> str:
    return (
        "gemv"
        if tokens <= 16 or weight.rows <= 512 or weight.dtype == torch.float32
        else "w8a8"
        if weight.scaling
        else "gemm"
    )


def quantizes(tokens: int, weight: Weight) -> bool:
    """Whether so many tokens are quantised to FP8 first (W8A8)."""
    return method(matrix(weight), tokens, False) == "w8a8"


def normed(x: Tensor, norm: Norm | None) -> Tensor:
    if norm is None:
        return x
    return rms_norm_quant(x, norm.weight, eps=norm.eps, keep_normed=True, backend="triton").normed


def fusable(x: Tensor, norm: Norm | None) -> tuple[Tensor, Norm | None]:
    """x and the norm that a GEMV can apply itself. Squares would overflow float16."""
    if norm is None or (x.dtype == norm.weight.dtype and x.dtype != torch.float16):
        return x, norm
    return normed(x, norm), None


def linear(
    x: Tensor,
    weight: Weight,
    *,
    norm: Norm | None,
    gated: bool,
    scale: float,
    residual: Tensor | None,
    out_dtype: torch.dtype,
    constant: bool,
) -> Tensor:
    how, scales = method(matrix(weight), len(x), gated), None
    if how == "gemv":
        x, norm = fusable(x, norm)
        return gemv(x, weight, norm, gated, scale, residual, out_dtype, constant)
    if how == "w8a8":
        format = {"quant": "fp8_per_token", "fp8_dtype": weight.values.dtype, "backend": "triton"}
        if weight.scaling == "block":
            format |= {"quant": "fp8_per_group", "scale_layout": "column"}
        if norm:
            x, scales = rms_norm_quant(x, norm.weight, eps=norm.eps, **format)[:2]
        else:
            x, scales = silu_mul_quant(x, gated=False, **format)[:2]
    else:
        x = normed(x, norm)
    return gemm(x, scales, weight, gated=gated, out_dtype=out_dtype, scale=scale, residual=residual)
