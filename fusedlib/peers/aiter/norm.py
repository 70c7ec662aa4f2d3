"""aiter's RMSNorm + quant entries. None of them writes to its inputs."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fusedlib.peers.aiter.library import entry, fp8_dtype, need_reachable, on_rocm
from fusedlib.peers.calls import HALVES, Latent, NormQuant, Prepared, aligned, returning
from fusedlib.peers.loading import need
from fusedlib.reference.formats import Quantized

Pair = tuple[Quantized, Any]
"""The quantised output, and the second latent's if there is one."""


def prepare(call: NormQuant, kv: Latent | None = None) -> Prepared[Pair]:
    """The launch for a call. Aligned column-major scales come back unaligned, and say so."""
    format = call.format
    need_reachable(call.x, call.residual, kv.x if kv else None)
    need(format.quant != "int8_per_token", "aiter truncates INT8 codes instead of rounding them")
    need(not format.ue8m0, "aiter has no float32 scales rounded to powers of two")
    need(call.scale_ub is None, "aiter's fused kernels take no scale_ub")
    # It casts a negative exponent to uint8, which wraps on AMD GPUs but saturates on NVIDIA's.
    need(format.quant != "mxfp4" or on_rocm(), "aiter's MXFP4 scales below 1 are wrong off ROCm")
    native = format.quant == "mxfp4" or format.fp8_dtype == fp8_dtype()
    need(native, f"aiter writes {fp8_dtype()} on this GPU, not {format.fp8_dtype}")
    if format.scale_layout == "column_aligned":
        call = replace(call, format=format._replace(scale_layout="column"))

    # No HIP entry takes a static scale, and those for MXFP4 round its scales by another rule.
    if on_rocm() and format.quant in ("fp8_per_token", "fp8_per_group"):
        return _hip(call, kv)
    if call.gemma:
        call = replace(call, weight=1 + call.weight.float(), gemma=False)
    if format.quant == "fp8_per_token":
        need(kv is None, "aiter's Triton per-token kernel takes no second latent")
        return _triton_per_token(call)
    return _triton_fused(call, kv)


def _hip(call: NormQuant, kv: Latent | None) -> Prepared[Pair]:
    x, format = call.x, call.format
    inputs: list[NormQuant | Latent] = [call, kv] if kv else [call]
    for one in inputs:
        width = one.x.shape[1]
        need(one.x.dtype in HALVES, "aiter's HIP norms need bfloat16 or float16")
        need(one.weight.dtype == one.x.dtype, "aiter's HIP norms need weights of x's dtype")
        # Stores are whole 32-bit words, so a ragged row would run into the next one.
        need(width <= 8192 and width % 4 == 0, f"aiter's HIP norms cannot take a width of {width}")
        need(aligned(one.x), "aiter's HIP norms need rows that start on 16-byte boundaries")
        need(one.x.stride(0) >= width, "aiter's HIP norms need rows that do not overlap")
    need(x.shape[1] % (format.group or 1) == 0, "aiter's HIP kernel has no short last group")
    summed = None if call.residual is None else x.new_empty(x.shape)
    normed = x.new_empty(x.shape) if call.keep_normed else None
    out = call.outputs(normed)._replace(residual=summed)

    if not (format.group or kv or call.keep_normed):
        if summed is None:
            step = partial(entry("rmsnorm.rmsnorm_quant"), out.values, x)
        else:
            step = partial(entry("rmsnorm.add_rmsnorm_quant"), out.values, x, call.residual, summed)
        step = partial(step, out.scales, call.weight, call.eps, gemma_norm=call.gemma)
        return returning((out, None), step)

    # Groups go here even with no second latent: add_rmsnorm_quant aborts on them at widths from
    # 4,097 to 6,144, where a thread holds 24 elements.
    options: dict[str, Any] = {"q_residual": call.residual, "gemma_norm": call.gemma}
    kv_out = kv.x.new_empty(kv.x.shape) if kv else None
    if kv:
        options |= {"k": kv.x, "k_weight": kv.weight, "k_epsilon": kv.eps}
    if format.group:
        options |= {"group_size": format.group, "transpose_scale": format.scale_layout != "row"}
    kind = "group" if format.group else "per_token"
    fused = entry(f"fused_qk_rmsnorm_group_quant.fused_qk_rmsnorm_{kind}_quant")
    args = (out.values, out.scales, x, call.weight, call.eps, normed, kv_out, summed)
    return returning((out, kv_out), partial(fused, *args, **options))


def _triton_per_token(call: NormQuant) -> Prepared[Pair]:
    x, residual = call.x, call.residual
    need(not call.keep_normed, "aiter's Triton per-token kernel keeps no unquantised output")
    whole = aligned(x) and x.shape[1] % 16 == 0
    need(whole, "aiter's Triton per-token kernel assumes rows on 16-byte boundaries")
    out, name = call.outputs(), "triton.normalization.rmsnorm.rmsnorm2d_fwd_with_"
    if residual is None:
        step = partial(entry(name + "dynamicquant"), out.values, x)
    else:
        dense = x.is_contiguous() and residual.is_contiguous() and aligned(residual)
        need(dense, "aiter steps through both residuals by x's stride, so all must be contiguous")
        out = out._replace(residual=torch.empty_like(x))
        step = partial(entry(name + "add_dynamicquant"), out.values, x, residual, out.residual)
    return returning((out, None), partial(step, out.scales, call.weight, call.eps))


def _triton_fused(call: NormQuant, kv: Latent | None) -> Prepared[Pair]:
    """The entries that allocate their own outputs, and hold a whole row in one block."""
    format, first = call.format, (call.x, call.weight, call.eps)
    second = (kv.x, kv.weight, kv.eps) if kv else ()
    width = max(call.x.shape[1], kv.x.shape[1] if kv else 0)
    need(width <= 2**15, f"aiter holds a row in one block, and is not run at a width of {width}")
    if format.quant == "fp8_static":
        need(kv is None, "aiter's static kernel sizes its block by the second latent alone")
        fused = entry("triton.quant.fused_fp8_quant.fused_rms_fp8_per_tensor_static_quant")
        step = partial(
            fused, *first, call.scale, dtype_quant=format.dtype, rmsnorm_convert_to_inp1_type=True
        )
    elif format.quant == "mxfp4":
        fused = entry("triton.quant.fused_mxfp4_quant.fused_rms_mxfp4_quant")
        step = partial(fused, *first, *second, shuffle=format.scale_layout == "shuffled")
    else:
        step = partial(
            entry("triton.quant.fused_fp8_quant.fused_rms_fp8_group_quant"), *first, *second,
            group_size=format.group, dtype_quant=format.dtype,
            transpose_scale=format.scale_layout != "row", is_x_scale_strided=True,
        )  # fmt: skip

    def launch() -> tuple[Quantized, Tensor | None]:
        codes, normed, kv_out, summed = step(
            res1=call.residual, output_unquantized_inp1=call.keep_normed
        )
        values, scales = codes if call.scale is None else (codes, call.scale)
        return Quantized(values, scales, summed, normed, format), kv_out

    return launch
