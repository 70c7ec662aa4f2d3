"""RMSNorm."""

import torch
from torch import Tensor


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
