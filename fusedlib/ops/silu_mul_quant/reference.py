"""SwiGLU's activation, and the quantisation that feeds the next GEMM."""

from typing import Any

import torch
from torch import Tensor

from fusedlib.reference.activation import silu_mul
from fusedlib.reference.formats import Quantized
from fusedlib.reference.quant import format_for, quantize


def silu_mul_quant(
    x: Tensor,
    *,
    quant: str = "fp8_per_token",
    scale: Tensor | None = None,
    scale_ub: Tensor | None = None,
    gated: bool = True,
    keep_normed: bool = False,
    precision: torch.dtype = torch.float32,
    **format_options: Any,
) -> Quantized:
    """Quantise silu(gate) * up; or, if not `gated`, x itself. `normed` is what was quantised."""
    y = silu_mul(x, precision) if gated else x
    out = quantize(y, format_for(x, quant, **format_options), scale, scale_ub, precision)
    normed = y.clone(memory_format=torch.contiguous_format) if keep_normed else None
    return Quantized(out.values, out.scales, None, normed, out.format)
