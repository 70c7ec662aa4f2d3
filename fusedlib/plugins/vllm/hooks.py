"""Hooks for vLLM's RoPE layers, routers and MLA."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.router.base_router import get_moe_padding_mask
from vllm.model_executor.layers.quantization.utils.quant_utils import GroupShape
from vllm.model_executor.layers.rotary_embedding.mrope import apply_interleaved_rope
from vllm.utils.deep_gemm import DeepGemmQuantScaleFMT

from fusedlib.ops.grouped_topk import MAX_EXPERTS
from fusedlib.ops.grouped_topk import grouped_topk as fused_grouped_topk
from fusedlib.ops.rope import rope as fused_rope
from fusedlib.ops.rope import rope_
from fusedlib.plugins.layers import (
    Slot,
    around,
    definer,
    hook_latent_norms,
    is_rotary,
    rope_inputs,
    rotate,
)
from fusedlib.plugins.sites import Left, Site
from fusedlib.reference.formats import Quantized

_MROPE = "MRotaryEmbedding"


def rope(layer: Any, backend: str) -> bool:
    if not is_rotary(layer):
        return False
    read_table, style = rope_inputs(layer, _MROPE)
    axes = _axes(layer) if definer(layer, "forward_native") == _MROPE else None
    # Eager callers may count on q and k changing in place; compiled ones only if the class says so.
    in_place = hasattr(layer, "rope_is_inplace")
    in_place_compiled = in_place and layer.rope_is_inplace and layer.enabled()

    def forward(
        positions: Tensor, query: Tensor, key: Tensor | None = None, offsets: Tensor | None = None
    ) -> Any:
        mutate = in_place_compiled if torch.compiler.is_compiling() else in_place
        table = read_table()
        if axes is not None and positions.dim() == 2:
            table = table.gather(0, positions[axes].T).contiguous()  # a row for each token
            positions = torch.arange(len(table), device=table.device)
        return rotate(
            rope_ if mutate else fused_rope, positions, query, key, table, layer.head_size,
            offsets, style=style, backend=backend,
        )  # fmt: skip

    layer.forward = forward
    return True


def _axes(layer: Any) -> Tensor:
    """For each column of an M-RoPE table, which of time, height and width picks its row."""
    sections, axes = layer.mrope_section, torch.arange(3, device=layer.cos_sin_cache.device)
    if layer.mrope_interleaved:
        return apply_interleaved_rope(axes[:, None].expand(3, sum(sections)), sections).repeat(2)
    return torch.cat([axes.new_full((size,), axis) for axis, size in enumerate(sections)] * 2)


def grouped_topk(runner: Any, backend: str) -> bool:
    router: Any = getattr(runner, "router", None)
    if not definer(router, "_compute_routing"):
        return False
    if getattr(runner, "is_monolithic", False):
        raise Left("its MoE kernel routes by itself; choose another --moe-backend")
    rule = routing(router)

    def route(hidden_states: Tensor, router_logits: Tensor, *_: Any, **__: Any) -> Any:
        padding = get_moe_padding_mask(len(router_logits)) if router.masks_padding else None
        return fused_grouped_topk(router_logits, **rule, padding=padding, backend=backend)

    router._compute_routing = route
    return True


def routing(router: Any) -> dict[str, Any]:
    """A router's rule, as the keywords of `grouped_topk`."""
    kind = definer(router, "_compute_routing")
    if kind not in ("GroupedTopKRouter", "FusedTopKRouter", "FusedTopKBiasRouter"):
        raise Left(f"{kind} has a routing rule of its own")
    if router.scoring_func not in ("softmax", "sigmoid"):
        raise Left(f"it scores with {router.scoring_func}")
    if getattr(router, "_hash_indices_table", None) is not None or router.bias_vl is not None:
        raise Left("it routes by token id")
    experts, groups = router.global_num_experts, getattr(router, "num_expert_group", 1)
    if experts > MAX_EXPERTS or experts <= groups or experts % groups:
        raise Left(f"the op cannot route {experts} experts in {groups} groups")
    shared = getattr(router, "num_fused_shared_experts", 0)
    if shared and kind == "GroupedTopKRouter":
        raise Left("aiter fills in its shared experts")
    bias = getattr(router, "e_score_correction_bias", None)
    return {
        "top_k": router.top_k,
        "scoring": router.scoring_func,
        "num_groups": groups,
        "topk_groups": getattr(router, "topk_group", 1),
        "renormalize": router.renormalize,
        "bias": None if bias is None else bias.data,
        "scale": getattr(router, "routed_scaling_factor", 1.0),
        "num_shared": shared,
        "shared_weight": getattr(router, "shared_expert_weight", 1.0),
    }


def mla_norm_quant(layer: Any, backend: str) -> bool:
    if definer(layer, "forward") != "MultiHeadLatentAttentionWrapper":
        return False
    if layer.q_lora_rank is None:
        raise Left("it has no query latent")
    linear, latents, quantised = layer.q_b_proj, Slot(), Slot()
    quantiser = _quantiser(linear)
    format = _format(quantiser)

    def project(original: Any, hidden_states: Tensor) -> Any:
        out = original(hidden_states)
        latents.value = out[0]
        return out

    def options() -> dict[str, Any]:
        return dict(format, scale=linear.input_scale if quantiser.static else None, backend=backend)

    def deliver(out: Quantized) -> None:
        quantised.value = out.values, out.scales

    def quantise(original: Any, *args: Any, **kwargs: Any) -> Any:
        return quantised.take() or original(*args, **kwargs)

    hook_latent_norms(layer, latents.take, options, deliver)
    around(layer.fused_qkv_a_proj, "forward", project)
    around(quantiser, "forward", quantise)
    layer.fuse_qkv_rmsnorm = False
    return True


def fp8_kernel(linear: Any) -> Any:
    """The object that multiplies for an FP8 linear layer; None for any other module."""
    method = getattr(linear, "scheme", None) or getattr(linear, "quant_method", None)
    return getattr(method, "fp8_linear", None)


def hidden_quantisers(model: Any) -> list[Site]:
    """Why `rms_norm_quant` has no place, if every FP8 GEMM quantises its input by itself."""
    kernels = {where: k for where, module in model.named_modules() if (k := fp8_kernel(module))}
    if any(getattr(kernel, "apply_input_quant", True) for kernel in kernels.values()):
        return []
    reason = "{} quantises inside its GEMM, so there is no quantiser to fuse with the norm"
    return [
        Site("rms_norm_quant", where, reason.format(type(kernel).__name__))
        for where, kernel in kernels.items()
    ]


def _quantiser(linear: Any) -> Any:
    """The QuantFP8 that a linear layer passes its input through."""
    kernel = fp8_kernel(linear)
    if kernel is None:
        raise Left("q_b_proj is not an FP8 layer")
    usual = definer(kernel, "apply_weights") in ("Fp8LinearKernel", "Fp8BlockLinearKernel")
    if not usual or not getattr(kernel, "apply_input_quant", True):
        raise Left(f"{type(kernel).__name__} takes unquantised input; choose another kernel")
    if getattr(linear, "input_scale_ub", None) is not None:
        raise Left("q_b_proj bounds its input's scale")
    return kernel.quant_fp8


def _format(quantiser: Any) -> dict[str, Any]:
    shape = quantiser.group_shape
    if quantiser.static and shape == GroupShape.PER_TENSOR:
        return {"quant": "fp8_static"}
    if not quantiser.static and shape == GroupShape.PER_TOKEN:
        return {"quant": "fp8_per_token"}
    if quantiser.static or shape not in (GroupShape(1, 64), GroupShape(1, 128)):
        raise Left(f"the op has no FP8 scales of {shape}")
    ue8m0 = quantiser.use_ue8m0
    deep_gemm = ue8m0 and quantiser.use_deep_gemm_supported
    if deep_gemm and DeepGemmQuantScaleFMT.from_oracle() == DeepGemmQuantScaleFMT.UE8M0:
        raise Left("DeepGEMM wants packed UE8M0 scales")
    layout = scale_layout(quantiser.column_major_scales, quantiser.tma_aligned_scales)
    return {
        "quant": "fp8_per_group",
        "group_size": shape.col,
        "scale_layout": layout,
        "ue8m0": ue8m0,
    }


def scale_layout(column_major: bool, tma_aligned: bool) -> str:
    return ("column_aligned" if tma_aligned else "column") if column_major else "row"


HOOKS = {"rope": rope, "grouped_topk": grouped_topk, "mla_norm_quant": mla_norm_quant}
