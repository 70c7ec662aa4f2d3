"""RMSNorm, alone and followed by quantisation."""

from typing import Any

import torch
from torch import Tensor

from fusedlib.reference.formats import Quantized
from fusedlib.reference.quant import format_for, quantize


def rms_norm(
    x: Tensor,
    weight: Tensor,
    eps: float,
    gemma: bool = False,
    precision: torch.dtype = torch.float32,
) -> Tensor:
    """Normalise the last dimension and round once, to x's dtype."""
    h, w = x.to(precision), weight.to(precision)
    inverse_rms = torch.rsqrt(h.square().mean(-1, keepdim=True) + eps)
    return (h * (1 + w if gemma else w) * inverse_rms).to(x.dtype)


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
    h = x if residual is None else (x.to(precision) + residual.to(precision)).to(x.dtype)
    y = rms_norm(h, weight, eps, gemma, precision)
    out = quantize(y, format_for(x, quant, **format_options), scale, scale_ub, precision)
    summed = None if residual is None else h
    return Quantized(out.values, out.scales, summed, y if keep_normed else None, out.format)


def mla_norm_quant(
    q: Tensor,
    kv: Tensor,
    q_weight: Tensor,
    kv_weight: Tensor,
    *,
    eps: float,
    kv_eps: float,
    quant: str = "fp8_per_group",
    precision: torch.dtype = torch.float32,
    **options: Any,
) -> tuple[Quantized, Tensor]:
    """Normalise both of MLA's latents, and quantise the query's."""
    q_out = rms_norm_quant(q, q_weight, eps=eps, quant=quant, precision=precision, **options)
    return q_out, rms_norm(kv, kv_weight, kv_eps, precision=precision)
