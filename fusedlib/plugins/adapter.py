"""What `decode_layer` needs from an engine, and the readers that the engines' modules share."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusedlib import layers
from fusedlib.plugins.layers import check_plain_norms
from fusedlib.plugins.sites import Left
from fusedlib.reference.weights import SCALINGS, Norm, Weight, scales_shape

ATTENTION, DELTA = "attention block", "Gated DeltaNet block"
MLP, MOE = "MLP block", "MoE block"
_ACTIVATIONS = {("SiluAndMul", None): "silu", ("GeluAndMul", "tanh"): "gelu_tanh"}


class Block(NamedTuple):
    """Half of a decoder layer."""

    kind: str
    where: str
    norm: nn.Module
    module: nn.Module
    multiplier: float
    after: nn.Module | None = None
    """A norm of the module's output."""
    ours: layers.Attention | layers.Delta | layers.Mlp | layers.Moe | None = None
    """None if the block is left to the engine."""


class Adapter(ABC):
    """How to read one engine's modules. A reader raises `Left` for what the chain cannot serve."""

    engine: str
    all_reduce: Callable[[Tensor], Tensor] | None = None

    @abstractmethod
    def weight(self, linear: Any) -> Weight: ...

    @abstractmethod
    def attention(self, module: Any, norm: Norm, multiplier: float) -> layers.Attention: ...

    @abstractmethod
    def moe(self, module: Any, norm: Norm, multiplier: float) -> layers.Moe: ...

    @abstractmethod
    def cache(self, module: Any) -> layers.PagedCache:
        """An attention module's cache, in the step that is running."""

    @abstractmethod
    def padding(self, tokens: int) -> Tensor | None:
        """Which of this step's rows only fill a CUDA graph's batch."""

    @abstractmethod
    def run(self, block: Block, normed: Tensor, positions: Tensor) -> Tensor:
        """The engine's own module, for a block that was left."""

    def delta(self, module: Any, norm: Norm, multiplier: float) -> layers.Delta:
        raise Left(f"the chain does not read {self.engine}'s recurrent state")

    def state(self, module: Any) -> layers.DeltaState:
        """The state of a module that `delta` has read, in the step that is running."""
        raise NotImplementedError

    def mlp(self, module: Any, norm: Norm, multiplier: float) -> layers.Mlp:
        if not hasattr(module, "gate_up_proj"):
            raise Left("it is not a gated MLP with merged gate and up weights")
        function = getattr(module.act_fn, "act", module.act_fn)
        kind = type(function).__name__, getattr(function, "approximate", None)
        if kind not in _ACTIVATIONS:
            raise Left(f"its activation is {kind[0]}")
        gate_up, down = self.weight(module.gate_up_proj), self.weight(module.down_proj)
        return layers.Mlp(norm, gate_up, down, multiplier, activation=_ACTIVATIONS[kind])

    def shared(self, module: Any, norm: Norm) -> dict[str, Any]:
        """The fields of `Moe` for its shared experts' MLP, if it has one."""
        if module is None:
            return {}
        mlp, gate = self.mlp(module, norm, 1.0), getattr(module, "expert_gate", None)
        if mlp.activation != "silu":
            raise Left(f"its shared experts' activation is {mlp.activation}")
        return {"shared": (mlp.gate_up, mlp.down), "shared_gate": gate and self.weight(gate)}


def adds_one(norm: Any) -> bool:
    """Whether a norm multiplies by 1 + its weight."""
    return type(norm).__name__ in ("GemmaRMSNorm", "Gemma3RMSNorm", "Qwen3_5RMSNorm")


def read_norm(module: Any) -> Norm:
    if not (gemma := adds_one(module) and hasattr(module, "variance_epsilon")):
        check_plain_norms(module)
    return Norm(module.weight.data, module.variance_epsilon, gemma)


def head_norms(attention: Any) -> tuple[Norm | None, Norm | None]:
    q, k = (getattr(attention, name, None) for name in ("q_norm", "k_norm"))
    return q and read_norm(q), k and read_norm(k)


def scales_of(module: Any, weight: str) -> Tensor | None:
    found = (getattr(module, f"{weight}_{name}", None) for name in ("scale_inv", "scale"))
    return next((scales.data for scales in found if scales is not None), None)


def bias_of(experts: Any, weight: str) -> Tensor | None:
    bias = getattr(experts, f"{weight}_bias", None)
    return None if bias is None else bias.data


def scaled(values: Tensor, scales: Tensor | None, block: Any, bias: Tensor | None = None) -> Weight:
    """An engine's [..., N, K] values and their scales, as views.

    block: the engine's block size for these scales, or None if they are per tensor or channel.
    """
    if values.stride(-1) != 1:
        raise Left("its weights are not stored row by row")
    if scales is None:
        return Weight(values, bias=bias)
    if values.dtype not in (torch.float8_e4m3fn, torch.float8_e4m3fnuz):
        raise Left(f"its weights are {values.dtype}")
    if scales.dtype == torch.float32:
        for scaling in SCALINGS:
            shape = torch.Size(scales_shape(values.shape, scaling))
            if scaling == "block" and list(block or ()) == [128, 128] and scales.shape == shape:
                return Weight(values, scales, scaling, bias)
            if scaling != "block" and not block and scales.numel() == shape.numel():
                return Weight(values, scales.view(shape), scaling, bias)
    raise Left(
        f"its weights {list(values.shape)} have {scales.dtype} scales {list(scales.shape)}"
        + (f" for blocks of {list(block)}" if block else "")
    )
