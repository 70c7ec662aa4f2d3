"""Hooks for norms that feed an FP8 linear layer, which takes (codes, scales, dtype) as input."""

from typing import Any

import torch
from sglang.srt.environ import envs
from sglang.srt.layers import deep_gemm_wrapper
from sglang.srt.layers.layer_boundary import get_attn_tp_context
from sglang.srt.utils import is_hip
from torch import Tensor

from fusedlib.ops.rms_norm_quant import rms_norm_quant as fused_rms_norm_quant
from fusedlib.plugins.layers import Slot, around, check_plain_norms, definer, hook_latent_norms
from fusedlib.plugins.sites import Left
from fusedlib.reference.formats import Quantized

FP8_LINEARS = ("Fp8LinearMethod", "CompressedTensorsW8A8Fp8")
_FAMILIES = ("Llama", "Qwen2", "Qwen3", "Qwen3Moe", "Glm4Moe", "DeepseekV2")
"""Their decoder layers do not change a norm's output in place on its way to the linear layer."""
_CONSUMERS = {
    "input_layernorm": "self_attn.qkv_proj",
    "post_attention_layernorm": "mlp.gate_up_proj",
}
_SCALE_LAYOUTS = {
    "triton_w8a8_block_fp8_linear": "row",
    "deepgemm_w8a8_block_fp8_linear_with_fallback": "column_aligned",
}
_latest = Slot()
"""The last norm's result. One slot serves all layers, so an unread result costs little memory."""


def rms_norm_quant(layer: Any, backend: str) -> bool:
    if not hasattr(layer, "input_layernorm"):
        return False
    if type(layer).__name__.removesuffix("DecoderLayer") not in _FAMILIES:
        raise Left(f"{type(layer).__name__} is not a decoder layer of {', '.join(_FAMILIES)}")
    modules = dict(layer.named_modules())
    pairs = [(modules[a], modules[b]) for a, b in _CONSUMERS.items() if b in modules]
    if not pairs:
        raise Left("neither of its norms feeds qkv_proj or gate_up_proj")
    check_plain_norms(*(norm for norm, _ in pairs))
    for pair, format in zip(pairs, [_format(linear) for _, linear in pairs], strict=True):
        _hook_norm(*pair, dict(format, backend=backend))
    return True


def _hook_norm(norm: Any, linear: Any, options: dict[str, Any]) -> None:
    def forward(
        x: Tensor,
        residual: Tensor | None = None,
        post_residual_addition: Tensor | None = None,
        quant_linear: Any = None,
    ) -> Any:
        if residual is not None and post_residual_addition is not None:
            residual = residual + post_residual_addition
        out = fused_rms_norm_quant(
            x, norm.weight, eps=norm.variance_epsilon, residual=residual, keep_normed=True,
            **_with_scale(options, linear),
        )  # fmt: skip
        _latest.value = linear, out
        return out.normed if residual is None else (out.normed, out.residual)

    norm.forward = forward
    _take_quantised(linear)


def mla_norm_quant(layer: Any, backend: str) -> bool:
    """The gate: one launch for an FP8 `q_b_proj` in the absorbed path, else SGLang's two norms."""
    if not definer(layer, "forward_absorb_prepare"):
        return False
    if layer.q_lora_rank is None:
        raise Left("it has no query latent")
    linear, absorbing = layer.q_b_proj, Slot()
    options = dict(_format(linear), backend=backend)

    def prepare(original: Any, *args: Any, **kwargs: Any) -> Any:
        absorbing.value = True  # other paths call one norm without the other
        return original(*args, **kwargs)

    def latents() -> Tensor | None:
        return get_attn_tp_context().fetch_qkv_latent() if absorbing.take() else None

    def deliver(out: Quantized) -> None:
        _latest.value = linear, out

    hook_latent_norms(layer, latents, lambda: _with_scale(options, linear), deliver)
    around(layer, "forward_absorb_prepare", prepare)
    _take_quantised(linear)
    return True


def _take_quantised(linear: Any) -> None:
    """Swap in the codes only for the very tensor that they stand for: it may have been gathered."""

    def forward(original: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
        consumer, out = _latest.take() or (None, None)
        if out and consumer is linear and out.normed is x:
            x = out.values, out.scales, x.dtype
        return original(x, *args, **kwargs)

    around(linear, "forward", forward)


def _with_scale(options: dict[str, Any], linear: Any) -> dict[str, Any]:
    return dict(options, scale=linear.input_scale if options["quant"] == "fp8_static" else None)


def use_aiter() -> bool:
    return bool(is_hip() and envs.SGLANG_USE_AITER.get())


def quant_method(layer: Any) -> Any:
    return getattr(layer, "scheme", None) or getattr(layer, "quant_method", None)


def _format(linear: Any) -> dict[str, Any]:
    method = quant_method(linear)
    if type(method).__name__ not in FP8_LINEARS:
        raise Left("the linear layer after it is not FP8")
    others = ("use_marlin", "use_mxfp8", "block_fp8_as_mxfp8")
    if use_aiter() or any(getattr(method, name, False) for name in others):
        raise Left("its GEMM is aiter's, Marlin or MXFP8, and prepares its own input")
    if method.weight_block_size is None:
        static = getattr(linear, "input_scale", None) is not None
        return {"quant": "fp8_static" if static else "fp8_per_token"}
    gemm = method.w8a8_block_fp8_linear  # a partial, if the checkpoint's scale_fmt is "ue8m0"
    ue8m0 = getattr(gemm, "keywords", {}).get("act_scale_ue8m0", False)
    name = getattr(gemm, "func", gemm).__name__
    if method.weight_block_size[1] != 128:
        raise Left(f"its weights are in blocks of {method.weight_block_size}, not of 128")
    if name not in _SCALE_LAYOUTS:
        raise Left(f"its block GEMM is {name}, neither Triton's nor DeepGEMM's")
    if deep_gemm_wrapper.DEEPGEMM_SCALE_UE8M0:
        raise Left("on this GPU, DeepGEMM takes packed UE8M0 scales")
    if linear.params_dtype != torch.bfloat16:
        raise Left("its block GEMM gives bfloat16 for quantised input, and the model is not")
    return {"quant": "fp8_per_group", "scale_layout": _SCALE_LAYOUTS[name], "ue8m0": ue8m0}
