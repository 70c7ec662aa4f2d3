"""vLLM's released CUDA kernels, loaded without vLLM's Python or the torch that it pins."""

from functools import partial

import torch
from torch import Tensor

from fusedlib.peers.calls import (
    Latent,
    Launch,
    Norm,
    NormRope,
    Rope,
    Routing,
    adapter,
    mla_in_turn,
    returning,
)
from fusedlib.peers.loading import loader, locate, need, version_for_nvidia
from fusedlib.reference.formats import Quantized

_QUANTS = ("fp8_static", "fp8_per_token", "fp8_per_group", "int8_per_token")
_kernels, _moe_kernels = torch.ops._C, torch.ops._moe_C


@loader("vLLM")
def load() -> str:
    """Fill torch.ops._C, _moe_C and _C_cache_ops, and return vLLM's version."""
    version = version_for_nvidia("vllm", "vllm")
    for name in ("_C", "_moe_C"):
        torch.ops.load_library(str(locate("vllm") / f"{name}_stable_libtorch.abi3.so"))
    return version


def fused_norm_quant(call: Norm) -> Launch[Quantized]:
    load()
    call.need_plain("vLLM", *_QUANTS)
    need(not call.keep_normed, "vLLM's fused kernels do not keep the unquantised output")
    need(not call.format.ue8m0, "vLLM's fused kernel cannot round scales to powers of two")
    out, x, weight, residual = call.outputs(), call.x, call.weight, call.residual
    if call.format.quant == "fp8_static":
        if residual is None:
            step = partial(_kernels.rms_norm_static_fp8_quant, out.values, x)
        else:
            step = partial(_kernels.fused_add_rms_norm_static_fp8_quant, out.values, x, residual)
        return returning(out, partial(step, weight, out.scales, call.eps))
    args = (out.values, x, weight, out.scales, call.eps, call.scale_ub, residual)
    if call.format.quant == "fp8_per_group":
        layout = (call.format.group, call.format.scale_layout != "row")
        return returning(out, partial(_kernels.rms_norm_per_block_quant, *args, *layout))
    return returning(out, partial(_kernels.rms_norm_dynamic_per_token_quant, *args))


def unfused_norm_quant(call: Norm) -> Launch[Quantized]:
    load()
    call.need_plain("vLLM", *_QUANTS)
    x, format = call.x, call.format
    if call.residual is None:
        y = x.new_empty(x.shape)
        norm = partial(_kernels.rms_norm, y, x, call.weight, call.eps)
    else:
        need(x.is_contiguous(), "vLLM normalises x in place, and quantises contiguous rows")
        y = x
        norm = partial(_kernels.fused_add_rms_norm, x, call.residual, call.weight, call.eps)
    out = call.outputs(y)
    args = (out.values, y, out.scales)
    if format.quant == "fp8_static":
        quant = partial(_kernels.static_scaled_fp8_quant, *args)
    elif format.quant == "fp8_per_token":
        quant = partial(_kernels.dynamic_per_token_scaled_fp8_quant, *args, call.scale_ub)
    elif format.quant == "int8_per_token":
        quant = partial(_kernels.dynamic_scaled_int8_quant, *args, None)
    else:
        quant = partial(
            _kernels.per_token_group_fp8_quant, y, out.values, out.scales, format.group, 1e-10,
            -format.qmax, format.qmax, format.ue8m0, format.scale_layout != "row",
            format.scale_layout == "column_aligned",
        )  # fmt: skip
    return returning(out, norm, quant)


def plain_norm(call: Latent, out: Tensor) -> Launch[None]:
    return partial(_kernels.rms_norm, out, call.x, call.weight, call.eps)


def rope(call: Rope) -> Launch[tuple[Tensor, Tensor]]:
    load()
    q, k = call.need_pair("vLLM")
    need(call.positions.dtype == torch.int64, "vLLM needs int64 positions")
    need(call.table.dtype in (q.dtype, torch.float32), "vLLM needs a float32 table or one like q")
    need(k.shape[1] == 1 or k.stride(1) == q.stride(1), "vLLM steps through k by q's head stride")
    need(q.shape[1] % k.shape[1] == 0, "vLLM needs k's heads to divide q's")
    args = (call.positions, q, k, q.shape[2], call.table, call.style == "neox")
    return returning((q, k), partial(_kernels.rotary_embedding, *args))


def qk_norm_rope(call: NormRope) -> Launch[Tensor]:
    load()
    call.need_warp_per_head("vLLM")
    need(call.qkv.is_contiguous(), "vLLM needs contiguous qkv")
    need(call.positions.dtype == torch.int64, "vLLM needs int64 positions")
    step = partial(
        _kernels.fused_qk_norm_rope, call.qkv, call.num_q_heads, call.num_kv_heads,
        call.num_kv_heads, call.head_dim, call.eps, call.q_weight, call.k_weight, call.table,
        call.style == "neox", call.positions,
    )  # fmt: skip
    return returning(call.qkv, step)


def grouped_topk(call: Routing) -> Launch[tuple[Tensor, Tensor]]:
    load()
    call.need_plain("vLLM")
    if call.scoring == "sigmoid" and call.bias is not None:
        need(max(call.num_groups, call.top_k) <= 32, "vLLM takes at most 32 groups and experts")
        return partial(
            _moe_kernels.grouped_topk, call.logits, call.num_groups, call.topk_groups, call.top_k,
            call.renormalize, call.scale, call.bias, 1,
        )  # fmt: skip
    ungrouped = call.topk_groups == call.num_groups
    need(ungrouped, "vLLM's grouped kernel needs a bias; without one it compiles PyTorch")
    weights, ids = call.outputs()
    args = (weights, ids, torch.empty_like(ids), call.logits, call.renormalize, call.bias)
    if call.scoring == "sigmoid":
        return returning(
            (weights, ids), partial(_moe_kernels.topk_sigmoid, *args, call.scale, None)
        )
    need(call.scale == 1, "vLLM's softmax router applies no scale")
    return returning((weights, ids), partial(_moe_kernels.topk_softmax, *args, None))


ADAPTERS = {
    "rms_norm_quant": {
        "vllm/fused": adapter(Norm.of, fused_norm_quant),
        "vllm/unfused": adapter(Norm.of, unfused_norm_quant),
    },
    "mla_norm_quant": {
        "vllm/fused": mla_in_turn(fused_norm_quant, plain_norm),
        "vllm/unfused": mla_in_turn(unfused_norm_quant, plain_norm),
    },
    "rope": {"vllm/fused": adapter(Rope, rope)},
    "qk_norm_rope": {"vllm/fused": adapter(NormRope, qk_norm_rope)},
    "grouped_topk": {"vllm/fused": adapter(Routing, grouped_topk)},
}
