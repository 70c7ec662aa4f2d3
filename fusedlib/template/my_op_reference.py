"""What my_op computes, in plain PyTorch. The example is SwiGLU's activation."""

import torch
from torch import Tensor


def reference(gate: Tensor, up: Tensor, precision: torch.dtype = torch.float32) -> Tensor:
    """silu(gate) * up, rounded once. With `precision=torch.float64` this is the oracle."""
    return (torch.nn.functional.silu(gate.to(precision)) * up.to(precision)).to(gate.dtype)
