"""Residual add, RMSNorm and quantisation."""

from typing import Any

import torch
from torch import Tensor

from fusedlib.reference import norm
from fusedlib.reference.formats import Quantized
from fusedlib.reference.quant import format_for, quantize


def rms_norm(
    x: Tensor,
    weight: Tensor,
    *,
    eps: float,
    residual: Tensor | None = None,
    gemma: bool = False,
    precision: torch.dtype = torch.float32,
) -> tuple[Tensor, Tensor | None]:
    """The norm of x + residual, and that sum if there is a residual."""
    h = x if residual is None else (x.to(precision) + residual.to(precision)).to(x.dtype)
    return norm.rms_norm(h, weight, eps, gemma, precision), None if residual is None else h


def rms_norm_quant(
    x: Tensor,
    weight: Tensor,
    *,
    eps: float,
    residual: Tensor | None = None,
    quant: str = "fp8_per_token",
    scale: Tensor | None = None,
    scale_ub: Tensor | None = None,
    gemma: bool = False,
    keep_normed: bool = False,
    precision: torch.dtype = torch.float32,
    **format_options: Any,
) -> Quantized:
    """Add, normalise, quantise. Each step reads what the unfused step before it would store."""
    y, summed = rms_norm(x, weight, eps=eps, residual=residual, gemma=gemma, precision=precision)
    out = quantize(y, format_for(x, quant, **format_options), scale, scale_ub, precision)
    return Quantized(out.values, out.scales, summed, y if keep_normed else None, out.format)
