"""SGLang's JIT-compiled CUDA kernels and its Triton ones. They turn PDL on by themselves."""

from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from fusedlib.peers.calls import (
    HALVES,
    Latent,
    NormQuant,
    NormRope,
    Prepared,
    Rope,
    Routing,
    adapter,
    aligned,
    mla_in_turn,
    returning,
)
from fusedlib.peers.loading import loader, need, require_compiler, version_for_nvidia
from fusedlib.reference.formats import Quantized


@loader("SGLang")
def load() -> str:
    version = version_for_nvidia("sglang", "sglang")
    import_module("sglang.kernels.ops.layernorm.norm")
    return version


def norm_quant(call: NormQuant) -> Prepared[Quantized]:
    """One kernel for a static scale; for a dynamic one, the norm and then a quantiser."""
    norms = _ops("layernorm.norm")
    call.need_plain("SGLang", "fp8_static", "fp8_per_token", "fp8_per_group")
    x, residual, format = call.x, call.residual, call.format
    need(x.dtype in HALVES, "SGLang needs bfloat16 or float16")
    need(32 <= x.shape[1] <= 16384, "SGLang normalises widths from 32 to 16,384")
    need(call.scale_ub is None, "SGLang takes no scale_ub")
    if format.quant == "fp8_static":
        need(not call.keep_normed, "SGLang's static kernels do not keep the unquantised output")
        out = call.outputs()
        if residual is None:
            step = partial(norms.rmsnorm_quant, x)
        else:
            step = partial(norms.fused_add_rmsnorm_quant, x, residual)
        return returning(out, partial(step, call.weight, out.scales.view(1), out.values, call.eps))

    if residual is None:
        y = x.new_empty(x.shape)
        norm = plain_norm(Latent(x, call.weight, call.eps), y)
    else:
        need(x.is_contiguous(), "SGLang normalises x in place, and quantises contiguous rows")
        y = x
        norm = partial(norms.fused_add_rmsnorm, x, residual, call.weight, call.eps)
    out = call.outputs(y)
    if format.quant == "fp8_per_token":
        quantize = _ops("quantization.per_token_quant_fp8").per_token_quant_fp8
        return returning(out, norm, partial(quantize, y, out.values, out.scales))
    quantize = _ops("quantization.per_token_group_quant").per_token_group_quant
    quant = partial(quantize, y, out.values, out.scales, format.group, format.ue8m0)
    return returning(out, norm, quant)


def plain_norm(call: Latent, out: Tensor) -> Prepared[None]:
    return partial(_ops("layernorm.norm").rmsnorm, call.x, call.weight, out, call.eps)


def rope(call: Rope) -> Prepared[tuple[Tensor, Tensor]]:
    rotate = _ops("attention.rope").apply_rope_inplace
    q, k = call.need_pair("SGLang")
    need(q.dtype in HALVES, "SGLang needs bfloat16 or float16")
    need(call.table.dtype == torch.float32, "SGLang needs a float32 table")
    need(aligned(q) and aligned(k), "SGLang needs heads that start on 16-byte boundaries")
    rotary_dim = call.table.shape[1]
    q_turning, k_turning = q[..., :rotary_dim], k[..., :rotary_dim]
    if k.shape[1] == 1:  # it asks for one head stride, even where k has nothing to step over
        k_turning = k_turning.as_strided(k_turning.shape, (k.stride(0), q.stride(1), 1))
    need(k_turning.stride(1) == q.stride(1), "SGLang needs one head stride for q and k")
    args = (q_turning, k_turning, call.table, call.positions)
    return returning((q, k), partial(rotate, *args, is_neox=call.style == "neox"))


def qk_norm_rope(call: NormRope) -> Prepared[Tensor]:
    """The kernel that computes its own angles from the base, and reads no table."""
    fused = _ops("attention.fused_qknorm_rope").fused_qk_norm_rope
    call.need_warp_per_head("SGLang")
    need(call.qkv.dtype == torch.bfloat16, "SGLang needs bfloat16")
    need(call.qkv.is_contiguous(), "SGLang needs contiguous qkv")
    no_yarn = (1.0, 0.0, 0.0, 1.0)
    step = partial(
        fused, call.qkv, call.num_q_heads, call.num_kv_heads, call.num_kv_heads, call.head_dim,
        call.eps, call.q_weight, call.k_weight, base_of(call.table), call.style == "neox",
        call.positions.int(), *no_yarn, call.table.shape[1],
    )  # fmt: skip
    return returning(call.qkv, step)


def triton_qk_norm_rope(call: NormRope) -> Prepared[Tensor]:
    """The Triton kernel that reads the table, in the mode with the tuned launch shapes."""
    fused = _ops("attention.table_qk_norm_rope").table_qk_norm_rope_
    call.need_warp_per_head("SGLang")
    need(call.qkv.dtype == torch.bfloat16, "SGLang needs bfloat16")
    whole = call.style == "neox" and call.table.shape[1] == call.head_dim
    need(whole, "SGLang's Triton kernel rotates whole heads in NeoX style only")
    step = partial(
        fused, call.qkv, call.positions, call.q_weight, call.k_weight, call.table,
        call.num_q_heads, call.num_kv_heads, call.head_dim, call.eps, match_cuda=True,
    )  # fmt: skip
    return returning(call.qkv, step)


def unfused_qk_norm_rope(call: NormRope) -> Prepared[Tensor]:
    norm = _ops("layernorm.norm").fused_inplace_qknorm
    call.need_warp_per_head("SGLang")
    q, k, _ = call.heads()
    rotate = rope(Rope(call.positions, q, k, call.table, call.style))
    return returning(call.qkv, partial(norm, q, k, call.q_weight, call.k_weight, call.eps), rotate)


def grouped_topk(call: Routing) -> Prepared[tuple[Tensor, Tensor]]:
    gate = _ops("moe.moe_fused_gate").moe_fused_gate
    call.need_plain("SGLang")
    biased = call.bias is not None
    need(biased == (call.scoring == "sigmoid"), "SGLang pairs sigmoid, and only it, with a bias")
    grouped = call.topk_groups < call.num_groups
    need(biased or not grouped, "SGLang's gate ranks groups by their best two, even with no bias")
    return partial(
        gate, call.logits, call.bias, call.top_k, call.scoring, renormalize=call.renormalize,
        routed_scaling_factor=call.scale, apply_routed_scaling_factor_on_output=True,
        num_expert_group=call.num_groups, topk_group=call.topk_groups,
    )  # fmt: skip


def base_of(table: Tensor) -> float:
    """The base of an unscaled RoPE table. Row 1 holds the frequencies, base ** (-i / pairs)."""
    need(len(table) > 1 and table.shape[1] > 2, "the table is too small to show its base")
    cos, sin = table[1].cpu().double().chunk(2)
    pairs = len(cos)
    base = float(torch.atan2(sin[-1], cos[-1]) ** (-pairs / (pairs - 1)))
    frequencies = base ** (-torch.arange(pairs, dtype=torch.float64) / pairs)
    unscaled = torch.allclose(sin, frequencies.sin(), rtol=1e-5, atol=0)
    need(unscaled, "SGLang computes its own angles, and is timed only with an unscaled table")
    return float(f"{base:.6g}")


def _ops(name: str) -> Any:
    load()
    require_compiler("SGLang")
    return import_module(f"sglang.kernels.ops.{name}")


ADAPTERS = {
    "rms_norm_quant": {"sglang": adapter(NormQuant.of, norm_quant)},
    "mla_norm_quant": {"sglang": mla_in_turn(norm_quant, plain_norm)},
    "rope": {"sglang": adapter(Rope, rope)},
    "qk_norm_rope": {
        "sglang": adapter(NormRope, qk_norm_rope),
        "sglang/triton": adapter(NormRope, triton_qk_norm_rope),
        "sglang/unfused": adapter(NormRope, unfused_qk_norm_rope),
    },
    "grouped_topk": {"sglang": adapter(Routing, grouped_topk)},
}
