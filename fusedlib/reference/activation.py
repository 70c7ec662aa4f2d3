"""SwiGLU's activation."""

import torch
from torch import Tensor


def silu_mul(x: Tensor, precision: torch.dtype = torch.float32) -> Tensor:
    """silu(gate) * up for x = gate | up, with the two roundings that eager PyTorch makes."""
    gate, up = x.to(precision).chunk(2, -1)
    return (torch.nn.functional.silu(gate).to(x.dtype).to(precision) * up).to(x.dtype)
