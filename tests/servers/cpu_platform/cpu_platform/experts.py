"""vLLM's GPU routers and Triton experts, in plain PyTorch on the same weight layout."""

from types import SimpleNamespace

import torch
from torch.nn.functional import linear, silu
from vllm.model_executor.layers.fused_moe.experts import cpu_moe
from vllm.model_executor.layers.fused_moe.router import fused_topk_router, router_factory


class TritonExperts(cpu_moe.CPUUnquantizedExperts):
    def process_weights_after_loading(self, layer):
        pass

    def apply(self, output, hidden_states, w1, w2, topk_weights, topk_ids, **_):
        output.copy_(experts(hidden_states, w1, w2, topk_weights, topk_ids))


@torch.library.custom_op("cpu_platform::experts", mutates_args=())
def experts(
    x: torch.Tensor, w1: torch.Tensor, w2: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor
) -> torch.Tensor:
    total = torch.zeros_like(x, dtype=torch.float32)
    for expert in range(len(w1)):
        gate, up = linear(x, w1[expert]).chunk(2, -1)
        total += linear(silu(gate) * up, w2[expert]) * (weights * (ids == expert)).sum(1, True)
    return total.to(x.dtype)


@experts.register_fake
def _(x, *_):
    return torch.empty_like(x)


def fused_topk(gating_output, topk, renormalize, **_):
    weights, ids = gating_output.float().softmax(-1).topk(topk)
    return weights / weights.sum(-1, True) if renormalize else weights, ids.int(), None


def install(patch):
    patch.setattr(cpu_moe, "X86CPUUnquantizedExperts", TritonExperts)
    patch.setattr(fused_topk_router, "fused_topk", fused_topk)
    patch.setattr(router_factory, "current_platform", SimpleNamespace(is_cpu=bool))
