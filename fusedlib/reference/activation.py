"""The activations of gated linear units."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

ACTIVATIONS = ("silu", "gelu_tanh", "swiglu_oai")
OAI_ALPHA = 1.702


class Glu(NamedTuple):
    """How the gate and up halves of a product become one result."""

    activation: str = "silu"
    limit: float | None = None
    """Where "swiglu_oai" clamps both."""
    interleaved: bool = False
    """Gate and up alternate. Otherwise all of gate comes first."""

    def halves(self, y: Tensor) -> tuple[Tensor, ...]:
        return (y[..., ::2], y[..., 1::2]) if self.interleaved else y.chunk(2, -1)

    def of_gate(self, gate: Tensor) -> Tensor:
        if self.activation == "gelu_tanh":
            return functional.gelu(gate, approximate="tanh")
        if self.limit is None:
            return functional.silu(gate)
        return functional.silu(OAI_ALPHA * gate.clamp(max=self.limit)) / OAI_ALPHA

    def of_up(self, up: Tensor) -> Tensor:
        return up if self.limit is None else up.clamp(-self.limit, self.limit) + 1

    def apply(self, y: Tensor) -> Tensor:
        gate, up = self.halves(y)
        return self.of_gate(gate) * self.of_up(up)


GPT_OSS = Glu("swiglu_oai", limit=7.0, interleaved=True)


def silu_mul(x: Tensor, precision: torch.dtype = torch.float32) -> Tensor:
    """silu(gate) * up for x = gate | up, with the two roundings that eager PyTorch makes."""
    gate, up = x.to(precision).chunk(2, -1)
    return (functional.silu(gate).to(x.dtype).to(precision) * up).to(x.dtype)
