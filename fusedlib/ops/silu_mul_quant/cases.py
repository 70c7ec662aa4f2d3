"""SiLU(gate) * up + quantisation: what feeds an MLP's second FP8 GEMM."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fusedlib import peers
from fusedlib.fusions import judges
from fusedlib.fusions.fusion import Fusion, Inputs, fp8_formats, nbytes, quant_case, quant_scales
from fusedlib.models import Model
from fusedlib.ops.silu_mul_quant import reference, silu_mul_quant


def make_inputs(
    tokens: int,
    dtype: torch.dtype,
    device: torch.device,
    *,
    width: int,
    quant: str,
    gated: bool = True,
    bound: float | None = None,
    **options: Any,
) -> Inputs:
    x = torch.randn(tokens, width * (1 + gated), dtype=dtype, device=device)
    inputs: Inputs = {"x": x, "quant": quant, "gated": gated, **options}
    return inputs | quant_scales(quant, bound, device)


def least_bytes(x: Tensor, **options: Any) -> int:
    out = reference.silu_mul_quant(x, **options)
    return nbytes(x, out.values, out.scales, out.normed)


def judge(result: Any, **inputs: Any) -> Iterator[judges.Finding]:
    with_normed: Inputs = {**inputs, "keep_normed": True}
    want = reference.silu_mul_quant(**with_normed, precision=torch.float64)
    return judges.quantized(result, want, inputs)


def cases_for(model: Model) -> dict[str, dict[str, Any]]:
    model.trait("swiglu")
    formats = (fp8_formats(kind, width=width) for kind, width in model.mlp_widths.items())
    return {label: params for cases in formats for label, params in cases.items()}


FUSION = Fusion(
    name="silu_mul_quant",
    title="SiLU-mul + quant",
    op=silu_mul_quant,
    reference=reference.silu_mul_quant,
    make_inputs=make_inputs,
    cases=[
        quant_case("Qwen3-14B", 17408, "fp8_per_token"),
        quant_case("Qwen3-14B", 17408, "fp8_per_group", scale_layout="column"),
        quant_case("Llama-3-8B", 14336, "fp8_static"),
    ],
    variants=[
        quant_case("SmolLM2-135M", 1536, "fp8_per_token", "bounded", bound=2.0, keep_normed=True),
        quant_case("SmolLM2-135M", 576, "fp8_per_token", "no gate", gated=False),
        quant_case("SmolLM2-135M", 576, "fp8_per_group", "no gate", gated=False, group_size=64),
        quant_case("DeepSeek-V2-Lite", 1408, "fp8_per_group", "ue8m0", ue8m0=True),
        quant_case(
            "DeepSeek-V2-Lite", 1408, "fp8_per_token", "fnuz", fp8_dtype=torch.float8_e4m3fnuz
        ),
    ],
    cases_for=cases_for,
    activations=["x"],
    odd_sizes={"width": 769},
    tokens=(1, 16, 64, 1024, 8192),
    least_bytes=least_bytes,
    judge=judge,
    peers=partial(peers.adapters, "silu_mul_quant"),
    speed_model="Qwen3-14B",
    accuracy_model="HuggingFaceTB/SmolLM2-135M-Instruct",
    workload="rms_norm_quant",
)
