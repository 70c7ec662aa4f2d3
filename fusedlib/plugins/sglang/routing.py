"""Routing as SGLang's custom routing function, which keeps its remapping, padding and records."""

from dataclasses import replace
from typing import Any

from sglang.srt.layers.moe import topk
from torch import Tensor

from fusedlib.ops.grouped_topk import grouped_topk as fused_grouped_topk
from fusedlib.plugins.sites import Left


def routing(config: Any) -> dict[str, Any]:
    """The keywords of the op that choose the routed experts, from a `TopKConfig`."""
    grouped, bias = config.use_grouped_topk, config.correction_bias
    scoring = "sigmoid" if grouped and bias is not None else config.scoring_func
    if config.custom_routing_function is not None or scoring not in ("softmax", "sigmoid"):
        raise Left("it has a routing rule of its own")
    if config.num_shared_topk_slots and not grouped:
        raise Left("it has shared experts but no groups")
    return {
        "top_k": config.top_k - config.num_shared_topk_slots,
        "scoring": scoring,
        "bias": bias if bias is None else bias.data,
        "num_groups": config.num_expert_group if grouped else 1,
        "topk_groups": config.topk_group if grouped else 1,
        "renormalize": config.renormalize,
    }


def grouped_topk(layer: Any, backend: str) -> bool:
    if not isinstance(layer, topk.TopK):
        return False
    config = layer.topk_config
    factor, runner = config.routed_scaling_factor, config.runner_backend
    if config.output_format == topk.TopKOutputFormat.BYPASSED or (
        runner is not None and runner.is_flashinfer_trtllm_routed()
    ):
        raise Left("its MoE kernel has routing of its own; choose another --moe-runner-backend")
    keywords, scaled = routing(config), topk.is_routed_scaling_factor_fused_in_topk(config)
    shared_weight = topk.fused_shared_expert_weight(
        routed_scaling_factor=factor, fused_in_topk=scaled
    )

    def route(hidden_states: Tensor, gating_output: Tensor, topk: int, renormalize: bool) -> Any:
        return fused_grouped_topk(
            gating_output, **keywords, scale=factor if scaled and factor else 1.0,
            num_shared=topk - keywords["top_k"], shared_weight=shared_weight, backend=backend,
        )  # fmt: skip

    # A copy, since the experts read the original to learn whether the factor is still to apply.
    config.fusedlib = replace(
        config, use_grouped_topk=False, custom_routing_function=route,
        apply_routed_scaling_factor_on_output=False,
        routed_scaling_factor=None if scaled else factor,
    )  # fmt: skip
    return True


def select_experts(
    original: Any, hidden_states: Tensor, router_logits: Tensor, topk_config: Any, **options: Any
) -> Any:
    if options.get("dynamic_expert_bias") is None:  # the op takes one bias for all tokens
        topk_config = getattr(topk_config, "fusedlib", topk_config)
    return original(hidden_states, router_logits, topk_config, **options)
