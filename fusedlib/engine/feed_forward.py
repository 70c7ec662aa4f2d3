"""Feed-forward blocks, built from transformers' modules: dense and mixture-of-experts."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fusedlib.arguments import count
from fusedlib.engine import unfused
from fusedlib.engine.switches import LayerSwitches
from fusedlib.engine.weights import Weights
from fusedlib.ops.experts.peers import grouped
from fusedlib.reference.formats import Quantized


class Mlp:
    """SwiGLU, with gate and up from one GEMM."""

    def __init__(self, module: Any, weights: Weights) -> None:
        self.input = weights.linear(module.gate_proj, module.up_proj)
        self.output = weights.linear(module.down_proj)

    def __call__(self, x: Tensor | Quantized, switches: LayerSwitches) -> Tensor:
        return switches.linear(self.output, switches.gate(self.input, x, self.output.format))


class Experts:
    """A router and its experts, as two grouped GEMMs that never read a size on the host."""

    def __init__(self, module: Any, config: Any, weights: Weights) -> None:
        router = module.router if hasattr(module, "router") else module.gate
        # Qwen and Granite score experts in the model's dtype, the others in float32.
        narrow = config.model_type in ("qwen3_moe", "granitemoe")
        gate = getattr(router, "wg", router).weight
        self.gate = weights.tensor(gate, None if narrow else torch.float32)
        self.routing = routing_options(router, weights)
        self.gate_up = weights.tensor(module.experts.gate_up_proj)
        self.down = weights.tensor(module.experts.down_proj)

    def __call__(self, x: Tensor, switches: LayerSwitches, *shared: Tensor) -> Tensor:
        logits = functional.linear(x.to(self.gate.dtype), self.gate)
        weights, ids = switches.route(logits, self.routing)
        outputs, places = grouped(x, self.gate_up, self.down, ids, unfused.silu_mul)
        return unfused.mix_experts(outputs, places, weights, *shared)


def routing_options(router: Any, weights: Weights) -> dict[str, Any]:
    """The keywords of grouped_topk that do what this transformers router does."""
    options = {
        "top_k": router.top_k,
        "scoring": "softmax",
        # DeepSeek-V2 is the one with a topk_method, and it never renormalises.
        "renormalize": bool(getattr(router, "norm_topk_prob", not hasattr(router, "topk_method"))),
        "scale": float(getattr(router, "routed_scaling_factor", 1)),
    }
    if hasattr(router, "num_group") and getattr(router, "topk_method", None) != "greedy":
        count("topk_group", router.topk_group, 1)
        options |= {"num_groups": router.num_group, "topk_groups": router.topk_group}
    if hasattr(router, "e_score_correction_bias"):
        bias = weights.tensor(router.e_score_correction_bias, torch.float32, std=0.01)
        options |= {"scoring": "sigmoid", "bias": bias}
    return options
