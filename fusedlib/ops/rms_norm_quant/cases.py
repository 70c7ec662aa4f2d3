"""Residual add + RMSNorm + quantisation: what feeds each FP8 GEMM of a decoder layer."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from fusedlib import peers
from fusedlib.fusions import judges
from fusedlib.fusions.fusion import (
    Fusion,
    Inputs,
    fp8_formats,
    nbytes,
    norm_weight,
    quant_case,
    quant_scales,
)
from fusedlib.models import Model
from fusedlib.ops.rms_norm_quant import reference, rms_norm_quant
from fusedlib.paths import DATA


def make_inputs(
    tokens: int,
    dtype: torch.dtype,
    device: torch.device,
    *,
    width: int,
    quant: str,
    eps: float = 1e-6,
    add: bool = True,
    bound: float | None = None,
    captured: bool = False,
    **options: Any,
) -> Inputs:
    if quant == "mxfp4":
        width += -width % 32
    inputs: Inputs = {"eps": eps, "quant": quant, **options}
    if captured:
        real = load_file(DATA / "activations" / "rms_norm_quant.safetensors")
        rows = torch.arange(tokens) % len(real["x"])
        real = {name: t[rows] if t.dim() == 2 else t for name, t in real.items()}
        return inputs | {
            name: t[..., :width].to(device, dtype).contiguous() for name, t in real.items()
        }
    inputs["x"] = torch.randn(tokens, width, dtype=dtype, device=device)
    inputs["weight"] = norm_weight(width, dtype, device)
    if add:
        inputs["residual"] = torch.randn_like(inputs["x"])
    return inputs | quant_scales(quant, bound, device)


def least_bytes(x: Tensor, weight: Tensor, **options: Any) -> int:
    out = reference.rms_norm_quant(x, weight, **options)
    return nbytes(
        x, weight, options.get("residual"), out.values, out.scales, out.residual, out.normed
    )


def judge(result: Any, **inputs: Any) -> Iterator[judges.Finding]:
    with_normed: Inputs = {**inputs, "keep_normed": True}
    want = reference.rms_norm_quant(**with_normed, precision=torch.float64)
    return judges.quantized(result, want, inputs)


def cases_for(model: Model) -> dict[str, dict[str, Any]]:
    return fp8_formats(width=model.hidden, eps=model.eps)


FUSION = Fusion(
    name="rms_norm_quant",
    title="RMSNorm + quant",
    op=rms_norm_quant,
    reference=reference.rms_norm_quant,
    make_inputs=make_inputs,
    cases=[
        quant_case("Qwen3-14B", 5120, "fp8_per_token"),
        quant_case("Qwen3-14B", 5120, "fp8_static"),
        quant_case("Qwen3-14B", 5120, "fp8_per_group", scale_layout="column"),
        quant_case("Llama-3-8B", 4096, "fp8_static", "no residual", eps=1e-5, add=False),
        quant_case("Qwen3-Coder-480B", 6144, "fp8_per_token"),
        quant_case("DeepSeek-V3", 7168, "fp8_per_group", scale_layout="column"),
    ],
    variants=[
        quant_case("SmolLM2-135M", 576, "fp8_per_token", "captured", eps=1e-5, captured=True),
        quant_case(
            "SmolLM2-135M", 576, "fp8_per_group", "captured", eps=1e-5, captured=True, group_size=64
        ),
        quant_case("Llama-3-8B", 4096, "int8_per_token", eps=1e-5),
        quant_case("Llama-3-8B", 4096, "fp8_per_token", "bounded", eps=1e-5, add=False, bound=2.0),
        quant_case("Gemma-2-2B", 2304, "fp8_per_token", "1 + w", gemma=True, keep_normed=True),
        quant_case("DeepSeek-V2-Lite", 2048, "fp8_per_group", "row scales"),
        quant_case(
            "DeepSeek-V2-Lite",
            2048,
            "fp8_per_group",
            "ue8m0",
            ue8m0=True,
            scale_layout="column_aligned",
        ),
        quant_case(
            "DeepSeek-V2-Lite", 2048, "fp8_per_token", "fnuz", fp8_dtype=torch.float8_e4m3fnuz
        ),
        quant_case("DeepSeek-V2-Lite", 2048, "mxfp4", "shuffled", scale_layout="shuffled"),
    ],
    cases_for=cases_for,
    activations=["x", "residual"],
    weights=["weight"],
    odd_sizes={"width": 769},
    least_bytes=least_bytes,
    judge=judge,
    peers=partial(peers.adapters, "rms_norm_quant"),
    speed_model="Qwen3-14B",
    accuracy_model="HuggingFaceTB/SmolLM2-135M-Instruct",
    workload="rms_norm_quant",
)
