"""`gated_delta` as vLLM runs it for Qwen3.5 on an NVIDIA GPU."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fusedlib.ops.linear.peers import prepared
from fusedlib.peers import Adapter, vllm
from fusedlib.peers.calls import Prepared
from fusedlib.peers.loading import need, no_adapter
from fusedlib.reference.weights import Norm


def _with_vllm(
    qkvz: Tensor,
    x: Tensor,
    conv_cache: Tensor,
    state_cache: Tensor,
    slots: Tensor,
    *,
    conv_weight: Tensor,
    ba_weight: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    head_norm: Norm,
    norm: Norm | None = None,
    accepted: Tensor | None = None,
    constant: bool = False,
) -> Prepared[tuple[Tensor, ...]]:
    """vLLM hides the b and a projection on a second stream, so it and its norm are not timed."""
    conv = vllm.module("model_executor.layers.mamba.ops.causal_conv1d").causal_conv1d_update
    need((slots > 0).all(), "vLLM is not timed with padding rows")
    need(conv_cache.dtype == x.dtype == ba_weight.dtype, "vLLM is timed in one dtype")
    (_, heads, value_dim, key_dim), channels = state_cache.shape, len(conv_weight)
    qkv, z = qkvz[:, :channels], qkvz[:, channels:]
    b, a = functional.linear(prepared(x, norm, None), ba_weight).chunk(2, 1)
    mixed, out, each = x.new_empty(qkv.shape), x.new_empty(z.shape), len(x) // len(slots)
    convolve = partial(conv, qkv, conv_cache.mT, conv_weight, None, "silu", slots[:, 0], out=mixed)
    gates: dict[str, Any] = {"a": a, "b": b, "A_log": a_log, "dt_bias": dt_bias}
    gates |= {"mixed_qkv": mixed, "scale": key_dim**-0.5}

    def plain() -> tuple[Tensor, ...]:
        convolve()
        update(
            **gates, initial_state=state_cache, out=out.view(-1, 1, heads, value_dim),
            ssm_state_indices=slots[:, 0], use_qk_l2norm_in_kernel=True,
        )  # fmt: skip
        gate(out, z, head_norm.weight, out, head_norm.eps, heads, value_dim, True, "silu")
        return out, conv_cache, state_cache

    def verify() -> tuple[Tensor, ...]:
        convolve(accepted, starts, slots.shape[1], enable_pdl=True)
        update(
            **gates, state_indices=slots, cu_seqlens=starts, num_accepted_tokens=accepted,
            state=state_cache, output_gate=z.unflatten(1, (heads, -1)), enable_pdl=pdl,
            norm_weight=head_norm.weight, norm_eps=head_norm.eps, out=out.unflatten(1, (heads, -1)),
        )  # fmt: skip
        return out, conv_cache, state_cache

    if accepted is None:
        need(each == 1, "vLLM verifies drafts only with `accepted`")
        recurrent = vllm.module("third_party.flash_linear_attention.ops")
        update = recurrent.fused_recurrent_gated_delta_rule_packed_decode
        gate = vllm.module("models.qwen3_5.common.fused_gdn_gated_norm").fused_gdn_gated_rms_norm
        return plain
    served = x.dtype == torch.bfloat16 and key_dim == value_dim == 128
    need(served, "vLLM's verify kernel needs bfloat16 and heads of 128 channels")
    update = vllm.module("_custom_ops").fused_gdn_decode_post_conv_mtp
    starts = torch.arange(0, len(x) + 1, each, dtype=torch.int32, device=x.device)
    pdl = vllm.module("platforms").current_platform.is_arch_support_pdl()
    return verify


ADAPTERS: dict[str, Adapter] = {
    "vllm": _with_vllm,
    "flashinfer": no_adapter("FlashInfer's gated delta rule"),
    "aiter": no_adapter("aiter's Gated DeltaNet kernels"),
}
