"""What my_op computes, and how it is judged. The example is SwiGLU's activation."""

from collections.abc import Iterator

import torch
from torch import Tensor

from fusedlib.fusions import judges


def reference(gate: Tensor, up: Tensor, precision: torch.dtype = torch.float32) -> Tensor:
    """silu(gate) * up, rounded once. With `precision=torch.float64` this is the oracle."""
    return (torch.nn.functional.silu(gate.to(precision)) * up.to(precision)).to(gate.dtype)


def judge(result: Tensor, gate: Tensor, up: Tensor) -> Iterator[judges.Finding]:
    """One finding per output. An honest kernel may round the activation and the product."""
    yield judges.close("out", result, reference(gate, up, torch.float64), roundings=3)
