"""FlashInfer's kernels, each with its programmatic dependent launch (PDL) on."""

from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from fusedlib.peers.calls import (
    HALVES,
    Latent,
    NormQuant,
    Prepared,
    Rope,
    Routing,
    adapter,
    mla_in_turn,
    returning,
)
from fusedlib.peers.loading import loader, need, require_compiler, version_for_nvidia
from fusedlib.reference.formats import Quantized, round_up


@loader("FlashInfer")
def load() -> str:
    version = version_for_nvidia("flashinfer", "flashinfer-python")
    import_module("flashinfer.norm")
    return version


@loader("FlashInfer's CuTe-DSL back end")
def load_cute() -> str:
    version = load()
    import_module("flashinfer.norm.kernels")
    return version


def cuda_norm_quant(call: NormQuant) -> Prepared[Quantized]:
    """The CUDA back end, which the public functions choose only through the environment."""
    kernels = _cuda_norms()
    _need_plain(call, "fp8_static", "fp8_per_group")
    if call.format.quant == "fp8_static":
        return _static(call, kernels.rmsnorm_quant, kernels.fused_add_rmsnorm_quant, _pdl())
    need(call.format.group == 128, "FlashInfer has groups of 128 only")
    need(not call.format.ue8m0, "FlashInfer is not timed with power-of-two scales")
    return _norm_then_groups(call) if call.residual is None else _fused_groups(call)


def cute_norm_quant(call: NormQuant) -> Prepared[Quantized]:
    """The CuTe-DSL back end, which is FlashInfer's default."""
    load_cute()
    need(call.format.quant == "fp8_static", "FlashInfer's CuTe-DSL norms quantise statically only")
    _need_plain(call, "fp8_static")
    kernels = import_module("flashinfer.norm.kernels")
    weight_bias = 0.0
    return _static(
        call, kernels.rmsnorm_quant_cute, kernels.fused_add_rmsnorm_quant_cute, weight_bias, _pdl()
    )


def plain_norm(call: Latent, out: Tensor) -> Prepared[None]:
    return partial(_cuda_norms().rmsnorm, out, call.x, call.weight, call.eps, _pdl())


def rope(call: Rope) -> Prepared[tuple[Tensor, Tensor]]:
    rotate = _module("rope").apply_rope_with_cos_sin_cache_inplace
    q, k = call.need_pair("FlashInfer")
    need(q.dtype in HALVES, "FlashInfer needs bfloat16 or float16")
    need(call.table.dtype == torch.float32, "FlashInfer needs a float32 table")
    args = (call.positions, q, k, q.shape[2], call.table, call.style == "neox")
    return returning((q, k), partial(rotate, *args))


def grouped_topk(call: Routing) -> Prepared[tuple[Tensor, Tensor]]:
    routing = _module("fused_moe.fused_routing_dsv3")
    call.need_plain("FlashInfer")
    deepseek = call.scoring == "sigmoid" and call.bias is not None and call.renormalize
    need(deepseek, "FlashInfer has only the biased, renormalised sigmoid router")
    experts, groups, kept = call.logits.shape[1], call.num_groups, call.topk_groups
    fits = call.top_k <= min(8, kept * groups) and groups <= 8 and kept <= 4
    fits &= experts <= (384 if groups == 1 else 32 * groups)
    need(fits, f"FlashInfer refuses top {call.top_k} of {experts} experts in {groups} group(s)")
    out = call.outputs()
    args = (call.logits, call.bias, groups, kept, call.top_k, call.scale, *out, _pdl())
    return returning(out, partial(routing.fused_topk_deepseek, *args))


def _static(call: NormQuant, plain: Any, with_residual: Any, *options: Any) -> Prepared[Quantized]:
    need(not call.keep_normed, "FlashInfer's static kernels do not keep the unquantised output")
    out = call.outputs()
    if call.residual is None:
        step = partial(plain, out.values, call.x)
    else:
        step = partial(with_residual, out.values, call.x, call.residual)
    return returning(out, partial(step, call.weight, out.scales.view(1), call.eps, *options))


def _fused_groups(call: NormQuant) -> Prepared[Quantized]:
    """One kernel, which has a single scale layout and always writes the unquantised output too."""
    x = call.x
    tokens, width = x.shape
    fits = width <= 16384 and width % (256 if width <= 8192 else 512) == 0
    need(fits, f"FlashInfer's group kernel cannot take a width of {width}")
    normed = x.new_empty(x.shape)
    scales = x.new_empty(width // 128, round_up(tokens, 4), dtype=torch.float32)
    call = replace(call, format=call.format._replace(scale_layout="column_aligned"))
    out = call.outputs(normed)._replace(scales=scales.T[:tokens])
    args = (out.values, scales, normed, x, call.residual, call.weight, call.eps, _pdl())
    return returning(out, partial(_cuda_norms().fused_add_rmsnorm_fp8_block_quant, *args))


def _norm_then_groups(call: NormQuant) -> Prepared[Quantized]:
    """The fused group kernel needs a residual."""
    normed, layout = call.x.new_empty(call.x.shape), call.format.scale_layout
    norm = plain_norm(Latent(call.x, call.weight, call.eps), normed)
    quantize = partial(
        _module("quantization.fp8_quantization").per_token_group_quant_8bit, normed, 128,
        column_major_scales=layout != "row", scale_tma_aligned=layout == "column_aligned",
        backend="cuda",
    )  # fmt: skip

    def launch() -> Quantized:
        norm()
        values, scales = quantize()
        return Quantized(values, scales, None, normed if call.keep_normed else None, call.format)

    return launch


def _need_plain(call: NormQuant, *quants: str) -> None:
    call.need_plain("FlashInfer", *quants)
    need(call.x.dtype in HALVES, "FlashInfer needs bfloat16 or float16")


def _module(name: str) -> Any:
    load()
    require_compiler("FlashInfer")
    return import_module(f"flashinfer.{name}")


def _cuda_norms() -> Any:
    return _module("norm").get_norm_module()


def _pdl() -> bool:
    return torch.cuda.get_device_capability()[0] >= 9


ADAPTERS = {
    "rms_norm_quant": {
        "flashinfer": adapter(NormQuant.of, cuda_norm_quant),
        "flashinfer/cute": adapter(NormQuant.of, cute_norm_quant),
    },
    "mla_norm_quant": {"flashinfer": mla_in_turn(cuda_norm_quant, plain_norm)},
    "rope": {"flashinfer": adapter(Rope, rope)},
    "grouped_topk": {"flashinfer": adapter(Routing, grouped_topk)},
}
