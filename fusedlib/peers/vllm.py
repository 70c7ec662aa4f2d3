"""vLLM's released CUDA kernels, loaded without vLLM's Python or the torch that it pins."""

from functools import cache, partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from fusedlib.errors import Unavailable
from fusedlib.peers.calls import (
    Activation,
    Latent,
    Matmul,
    NormQuant,
    NormRope,
    Prepared,
    Rope,
    RopeCache,
    Routing,
    adapter,
    mla_in_turn,
    returning,
)
from fusedlib.peers.loading import loader, locate, need, version_for_nvidia
from fusedlib.peers.pytorch import need_gemm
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


def module(name: str) -> Any:
    """One of vLLM's Python modules. `make peers` leaves out the packages that they import."""
    load()
    try:
        return import_module(f"vllm.{name}")
    except Exception as error:  # its imports probe the machine, and raise anything
        raise Unavailable(f"this peer needs a full install of vLLM: {error!r}") from error


def available() -> bool:
    try:
        return bool(load())
    except Unavailable:
        return False


def fused_norm_quant(call: NormQuant) -> Prepared[Quantized]:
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


def unfused_norm_quant(call: NormQuant) -> Prepared[Quantized]:
    load()
    call.need_plain("vLLM", *_QUANTS)
    x = call.x
    if call.residual is None:
        y = x.new_empty(x.shape)
        norm = partial(_kernels.rms_norm, y, x, call.weight, call.eps)
    else:
        need(x.is_contiguous(), "vLLM normalises x in place, and quantises contiguous rows")
        y = x
        norm = partial(_kernels.fused_add_rms_norm, x, call.residual, call.weight, call.eps)
    out = call.outputs(y)
    return returning(out, norm, _quantize(y, out, call.scale_ub))


def _quantize(y: Tensor, out: Quantized, scale_ub: Tensor | None) -> Prepared[None]:
    args, format = (out.values, y, out.scales), out.format
    if format.quant == "fp8_static":
        return partial(_kernels.static_scaled_fp8_quant, *args)
    if format.quant == "fp8_per_token":
        return partial(_kernels.dynamic_per_token_scaled_fp8_quant, *args, scale_ub)
    if format.quant == "int8_per_token":
        return partial(_kernels.dynamic_scaled_int8_quant, *args, None)
    return partial(
        _kernels.per_token_group_fp8_quant, y, out.values, out.scales, format.group, 1e-10,
        -format.qmax, format.qmax, format.ue8m0, format.scale_layout != "row",
        format.scale_layout == "column_aligned",
    )  # fmt: skip


def plain_norm(call: Latent, out: Tensor) -> Prepared[None]:
    return partial(_kernels.rms_norm, out, call.x, call.weight, call.eps)


def rope(call: Rope) -> Prepared[tuple[Tensor, Tensor]]:
    load()
    q, k = call.need_pair("vLLM")
    need(call.positions.dtype == torch.int64, "vLLM needs int64 positions")
    need(call.table.dtype in (q.dtype, torch.float32), "vLLM needs a float32 table or one like q")
    need(k.shape[1] == 1 or k.stride(1) == q.stride(1), "vLLM steps through k by q's head stride")
    need(q.shape[1] % k.shape[1] == 0, "vLLM needs k's heads to divide q's")
    args = (call.positions, q, k, q.shape[2], call.table, call.style == "neox")
    return returning((q, k), partial(_kernels.rotary_embedding, *args))


def qk_norm_rope(call: NormRope) -> Prepared[Tensor]:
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


def grouped_topk(call: Routing) -> Prepared[tuple[Tensor, Tensor]]:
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


def write_cache(call: RopeCache) -> Prepared[None]:
    load()
    keys, values, kind = _caches(call)
    adjacent = all(x.shape[1] == 1 or x.stride(1) == x.shape[2] for x in (call.k, call.v))
    need(adjacent, "vLLM needs a token's heads adjacent")
    scales = (_one(keys.device) if s is None else s for s in (call.k_scale, call.v_scale))
    write = torch.ops._C_cache_ops.reshape_and_cache_flash
    return partial(write, call.k, call.v, keys, values, call.slots, kind, *scales)


def unfused_rope_cache(call: RopeCache) -> Prepared[tuple[Tensor, ...]]:
    write = write_cache(call)
    turn: Prepared[object]
    if call.q_weight is None:
        turn = rope(Rope(call.positions, call.q, call.k, call.table, call.style))
    else:
        turn = qk_norm_rope(call.need_packed("vLLM"))
    return returning((call.q, call.k, call.key_cache, call.value_cache), turn, write)


def fused_rope_cache(call: RopeCache) -> Prepared[tuple[Tensor, ...]]:
    """It writes q, k and v to new tensors."""
    load()
    need(call.q_weight is not None, "vLLM fuses the cache write only with a QK-norm")
    need(call.style == "neox", "vLLM's fused kernel has only the NeoX style")
    need(call.positions.dtype == torch.int64, "vLLM needs int64 positions")
    packed, (keys, values, kind) = call.need_packed("vLLM"), _caches(call)
    packed.need_warp_per_head("vLLM")
    need(call.k_scale is None or call.k_scale.numel() == 1, "vLLM's fused kernel has one k_scale")
    q, k, v = (x.new_empty(x.shape) for x in (call.q, call.k, call.v))
    cos, sin = call.table.chunk(2, -1)
    step = partial(
        _kernels.fused_qknorm_rope_cache, q.flatten(1), k.flatten(1), v.flatten(1), packed.qkv,
        call.q_weight, call.k_weight, cos, sin, call.positions, call.slots, keys, values,
        packed.head_dim, packed.num_q_heads, packed.num_kv_heads, cos.shape[1], call.eps, 0.0,
        kind, 1.0, call.k_scale, call.v_scale,
    )  # fmt: skip
    return returning((q, k, call.key_cache, call.value_cache), step)


def _caches(call: RopeCache) -> tuple[Tensor, Tensor, str]:
    """The caches as pages, and vLLM's name for their dtype."""
    keys, values = (x if x.dim() == 4 else x[:, None] for x in (call.key_cache, call.value_cache))
    alike = (keys.shape, keys.stride()) == (values.shape, values.stride())
    need(alike, "vLLM needs key and value caches of one shape and layout")
    need(call.slots.dtype == torch.int64, "vLLM needs int64 slots")
    need(keys.dtype != torch.float8_e4m3fnuz, "vLLM writes e4m3fn only")
    return keys, values, "auto" if call.k_scale is None else "fp8"


@cache
def _one(device: torch.device) -> Tensor:
    return torch.ones(1, device=device)


def fused_silu_mul_quant(call: Activation) -> Prepared[Quantized]:
    load()
    out, format = call.need_plain("vLLM"), call.format
    need(call.gated and format.quant != "fp8_per_token", "vLLM has no fused kernel for this")
    args = (out.values, call.x, out.scales)
    if format.quant == "fp8_static":
        return returning(out, partial(_kernels.silu_and_mul_quant, *args))
    plain = not format.ue8m0 and format.scale_layout != "column_aligned"
    need(plain, "vLLM's fused kernel neither rounds nor aligns its scales")
    layout = (format.group, None, format.scale_layout == "column")
    return returning(out, partial(_kernels.silu_and_mul_per_block_quant, *args, *layout))


def unfused_silu_mul_quant(call: Activation) -> Prepared[Quantized]:
    load()
    out, x = call.need_plain("vLLM"), call.x
    y = x.new_empty(out.values.shape) if call.gated else x
    activate = [partial(_kernels.silu_and_mul, y, x)] if call.gated else []
    return returning(out, *activate, _quantize(y, out, call.scale_ub))


def cutlass(call: Matmul) -> Tensor:
    """A packed call's product, before any activation."""
    y = call.values.new_empty(len(call.values), len(call.weight), dtype=call.out_dtype)
    operands = (call.values, call.weight.t(), call.scales, call.weight_scales.t())
    _kernels.cutlass_scaled_mm(y, *operands, call.bias)
    return y


def fp8_linear(call: Matmul) -> Prepared[Tensor]:
    load()
    need_gemm(call)
    need(not call.blockwise or call.bias is None, "vLLM's blockwise GEMM takes no bias")
    multiply = partial(cutlass, call.packed())
    if not call.gated:
        return multiply
    y = call.values.new_empty(len(call.values), len(call.weight) // 2, dtype=call.out_dtype)
    return returning(y, lambda: _kernels.silu_and_mul(y, multiply()))


ADAPTERS = {
    "rms_norm_quant": {
        "vllm/fused": adapter(NormQuant.of, fused_norm_quant),
        "vllm/unfused": adapter(NormQuant.of, unfused_norm_quant),
    },
    "mla_norm_quant": {
        "vllm/fused": mla_in_turn(fused_norm_quant, plain_norm),
        "vllm/unfused": mla_in_turn(unfused_norm_quant, plain_norm),
    },
    "rope": {"vllm/fused": adapter(Rope, rope)},
    "qk_norm_rope": {"vllm/fused": adapter(NormRope, qk_norm_rope)},
    "grouped_topk": {"vllm/fused": adapter(Routing, grouped_topk)},
    "rope_cache": {
        "vllm/fused": adapter(RopeCache, fused_rope_cache),
        "vllm/unfused": adapter(RopeCache, unfused_rope_cache),
    },
    "silu_mul_quant": {
        "vllm/fused": adapter(Activation.of, fused_silu_mul_quant),
        "vllm/unfused": adapter(Activation.of, unfused_silu_mul_quant),
    },
    "fp8_linear": {"vllm/cutlass": adapter(Matmul, fp8_linear)},
}
