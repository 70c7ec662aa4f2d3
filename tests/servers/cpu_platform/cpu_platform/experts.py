"""vLLM's GPU routers and Triton experts, in plain PyTorch on the same weight layout."""

from types import SimpleNamespace

import torch
from torch.nn.functional import linear
from vllm.model_executor.layers.activation import SiluAndMul, SwigluOAIAndMul
from vllm.model_executor.layers.fused_moe.experts import cpu_moe, gpt_oss_triton_kernels_moe
from vllm.model_executor.layers.fused_moe.router import fused_topk_router, router_factory
from vllm.model_executor.layers.quantization.utils import mxfp4_utils

OAI = SimpleNamespace(alpha=1.702, limit=7.0)
HOPPER = SimpleNamespace(is_cuda=lambda: True, is_rocm=bool, is_device_capability=lambda c: c == 90)


class TritonExperts(cpu_moe.CPUUnquantizedExperts):
    def process_weights_after_loading(self, layer):
        pass

    def apply(self, output, hidden_states, w1, w2, topk_weights, topk_ids, activation, **_):
        options = self.w1_bias, self.w2_bias, activation.value == "swigluoai"
        output.copy_(experts(hidden_states, w1, w2, topk_weights, topk_ids, *options))


def mxfp4_moe(hidden_states, w1, w2, gating_output, topk, renormalize, quant_config, **_):
    """It reads the Hopper layout with vLLM's own inverse of it."""
    q, routes = quant_config, fused_topk(gating_output, topk, renormalize)[:2]
    w1, w2 = unswizzled(w1, q.w1_precision), unswizzled(w2, q.w2_precision)
    return experts(hidden_states.float(), w1, w2, *routes, q.w1_bias, q.w2_bias, True).to(
        hidden_states.dtype
    )


def unswizzled(values, precision):
    _, depth, rows = values.shape
    codes, scales = (
        t.storage.layout.unswizzle_data(t.storage.data).mT[:, :rows].contiguous()
        for t in (values, precision.weight_scale)
    )
    return mxfp4_utils.dequantize_mxfp4_e8m0(codes, scales[..., : depth // 32], torch.float32)


@torch.library.custom_op("cpu_platform::experts", mutates_args=())
def experts(
    x: torch.Tensor,
    w1: torch.Tensor,
    w2: torch.Tensor,
    weights: torch.Tensor,
    ids: torch.Tensor,
    bias1: torch.Tensor | None,
    bias2: torch.Tensor | None,
    clamped: bool,
) -> torch.Tensor:
    total = torch.zeros_like(x, dtype=torch.float32)
    for expert in range(len(w1)):
        y = linear(x, w1[expert], None if bias1 is None else bias1[expert])
        y = SwigluOAIAndMul.forward_native(OAI, y) if clamped else SiluAndMul.forward_native(y)
        y = linear(y, w2[expert], None if bias2 is None else bias2[expert])
        total += y * (weights * (ids == expert)).sum(1, True)
    return total.to(x.dtype)


@experts.register_fake
def _(x, *_):
    return torch.empty_like(x)


def fused_topk(gating_output, topk, renormalize, **_):
    weights, ids = gating_output.float().softmax(-1).topk(topk)
    return weights / weights.sum(-1, True) if renormalize else weights, ids.int(), None


def install(patch):
    from triton_kernels.tensor_details import layout  # the imports above give it this name

    patch.setattr(layout, "cuda_capability_geq", lambda major: major <= 9)
    patch.setattr(layout, "is_hip_cdna4", bool)
    patch.setattr(mxfp4_utils, "current_platform", HOPPER)
    oss = gpt_oss_triton_kernels_moe
    patch.setattr(oss, "_triton_kernel_moe_supports_current_device", lambda: True)
    patch.setattr(oss, "triton_kernel_moe_forward", mxfp4_moe)
    patch.setattr(cpu_moe, "X86CPUUnquantizedExperts", TritonExperts)
    patch.setattr(fused_topk_router, "fused_topk", fused_topk)
    patch.setattr(router_factory, "current_platform", SimpleNamespace(is_cpu=bool))
