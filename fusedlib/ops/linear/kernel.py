"""Choosing a linear layer's kernels: a GEMV for a few tokens, and a GEMM for more."""

from typing import Any

import torch
from torch import Tensor

from fusedlib.kernels.gemm import gemm
from fusedlib.limits import GEMV_TOKENS
from fusedlib.ops.linear.gemv import NARROW, gemv
from fusedlib.ops.norms import normed
from fusedlib.ops.rms_norm_quant import rms_norm_quant
from fusedlib.ops.silu_mul_quant import quantize
from fusedlib.reference.activation import Glu
from fusedlib.reference.weights import Norm, Weight

_WIDE = 2**14
"""With more rows than this, repeating a norm in every program costs more than a launch."""
_WIDE_GEMMA = 2**12
"""A 1 + weight norm takes a second product, for which a larger weight leaves no registers."""


def takes_gemv(tokens: int, weight: Weight) -> bool:
    """The GEMM has no float32 weights."""
    rows = len(weight.values)
    return tokens <= GEMV_TOKENS or rows <= NARROW or weight.values.dtype == torch.float32


def quantizes(tokens: int, weight: Weight) -> bool:
    """Whether so many tokens are quantised to FP8 first (W8A8)."""
    return weight.scaling is not None and not takes_gemv(tokens, weight)


def fusable(x: Tensor, norm: Norm | None) -> tuple[Tensor, Norm | None]:
    """x and the norm that a GEMV can apply itself. Squares would overflow float16."""
    if norm is None or (x.dtype == norm.weight.dtype and x.dtype != torch.float16):
        return x, norm
    return normed(x, norm), None


def quantized(x: Tensor, weight: Weight, norm: Norm | None) -> tuple[Tensor, Tensor]:
    """FP8 codes and scales: by groups for a weight with block scales, else by token."""
    options: dict[str, Any] = {"fp8_dtype": weight.values.dtype, "backend": "triton"}
    options["quant"] = "fp8_per_token"
    if weight.scaling == "block":
        options |= {"quant": "fp8_per_group", "scale_layout": "column"}
    if norm is None:
        return quantize(x, **options)[:2]
    return rms_norm_quant(x, norm.weight, eps=norm.eps, gemma=norm.gemma, **options)[:2]


def linear(
    x: Tensor,
    weight: Weight,
    *,
    norm: Norm | None,
    gated: bool,
    activation: str,
    scale: float,
    gate: Tensor | None,
    residual: Tensor | None,
    out_dtype: torch.dtype,
    constant: bool,
) -> Tensor:
    glu = Glu(activation) if gated else None
    if takes_gemv(len(x), weight):
        widest = _WIDE_GEMMA if norm is not None and norm.gemma else _WIDE
        apart = len(x) > 1 and len(weight.values) > widest
        x, norm = (normed(x, norm), None) if apart else fusable(x, norm)
        return gemv(x, weight, norm, glu, scale, gate, residual, out_dtype, constant)
    x, scales = quantized(x, weight, norm) if weight.scaling else (normed(x, norm), None)
    return gemm(
        x,
        scales,
        weight,
        activation=glu and activation,
        out_dtype=out_dtype,
        scale=scale,
        gate=gate,
        residual=residual,
    )
