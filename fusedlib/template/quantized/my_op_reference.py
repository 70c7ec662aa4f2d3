"""What my_op computes, and how it is judged. The example is SwiGLU with per-token FP8 output."""

from collections.abc import Iterator

import torch
from torch import Tensor

from fusedlib.fusions import judges


def unquantised(gate: Tensor, up: Tensor, precision: torch.dtype) -> Tensor:
    return (torch.nn.functional.silu(gate.to(precision)) * up.to(precision)).to(gate.dtype)


def reference(gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    """FP8 codes and their scales, which map each row's largest magnitude to 448."""
    y = unquantised(gate, up, torch.float32).float()
    scales = (y.abs().amax(-1, keepdim=True) / 448).clamp(min=1 / (512 * 448))
    return (y / scales).to(torch.float8_e4m3fn), scales


def judge(result: tuple[Tensor, Tensor], gate: Tensor, up: Tensor) -> Iterator[judges.Finding]:
    """Scales and codes are judged together, against the unquantised result in float64."""
    yield from judges.scaled(result, unquantised(gate, up, torch.float64), "fp8_per_token")
