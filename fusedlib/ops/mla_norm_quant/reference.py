"""MLA's two latent norms, and the query's quantisation."""

from typing import Any

import torch
from torch import Tensor

from fusedlib.ops.rms_norm_quant.reference import rms_norm_quant
from fusedlib.reference.formats import Quantized
from fusedlib.reference.norm import rms_norm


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
