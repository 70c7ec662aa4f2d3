"""MLA's query and key-value latent norms, straight from slices of one projection."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from fusedlib import peers
from fusedlib.fusions import judges
from fusedlib.fusions.fusion import Case, Fusion, Inputs, nbytes, norm_weight
from fusedlib.models import Model
from fusedlib.ops.mla_norm_quant import mla_norm_quant, reference


def make_inputs(
    tokens: int,
    dtype: torch.dtype,
    device: torch.device,
    *,
    q_width: int = 1536,
    kv_width: int = 512,
    rotary_dim: int = 64,
    kv_eps: float = 1e-6,
    **options: Any,
) -> Inputs:
    if options["quant"] == "mxfp4":
        q_width += -q_width % 32
    projection = torch.randn(tokens, q_width + kv_width + rotary_dim, dtype=dtype, device=device)
    return {
        "q": projection[:, :q_width],
        "kv": projection[:, q_width:-rotary_dim],
        "q_weight": norm_weight(q_width, dtype, device),
        "kv_weight": norm_weight(kv_width, dtype, device),
        "eps": 1e-6,
        "kv_eps": kv_eps,
        **options,
    }


def least_bytes(**inputs: Any) -> int:
    q, kv = reference.mla_norm_quant(**inputs)
    read = [inputs[name] for name in ("q", "kv", "q_weight", "kv_weight")]
    return nbytes(*read, q.values, q.scales, q.normed, kv)


def judge(result: Any, **inputs: Any) -> Iterator[judges.Finding]:
    with_normed: Inputs = {**inputs, "keep_normed": True}
    q, kv = reference.mla_norm_quant(**with_normed, precision=torch.float64)
    yield from judges.quantized(result[0], q, inputs, "q.")
    yield judges.close("kv", result[1], kv, judges.ROUNDINGS)


def _case(quant: str, note: str = "", **params: Any) -> Case:
    return Case("DeepSeek-R1", {"quant": quant, **params}, f"{quant} {note}".strip())


def cases_for(model: Model) -> dict[str, dict[str, Any]]:
    if not (latents := model.latents):
        raise model.lacks("MLA", "its config has no kv_lora_rank")
    if not model.get("q_lora_rank"):
        raise model.lacks("query latent", "its config has no q_lora_rank")
    widths = {"q_width": model.size("q_lora_rank"), "kv_width": latents.key_value}
    widths["rotary_dim"] = latents.rotary
    return {case.label: widths | dict(case.params) for case in FUSION.cases}


FUSION = Fusion(
    name="mla_norm_quant",
    title="MLA norm + quant",
    op=mla_norm_quant,
    reference=reference.mla_norm_quant,
    make_inputs=make_inputs,
    cases=[_case("fp8_per_group", scale_layout="column"), _case("mxfp4")],
    variants=[
        _case("mxfp4", "shuffled", scale_layout="shuffled"),
        _case("fp8_per_token", "two epsilons", kv_eps=1e-4, keep_normed=True),
    ],
    cases_for=cases_for,
    activations=["q", "kv"],
    weights=["q_weight", "kv_weight"],
    odd_sizes={"q_width": 769, "kv_width": 99},
    least_bytes=least_bytes,
    judge=judge,
    peers=partial(peers.adapters, "mla_norm_quant"),
    speed_model="DeepSeek-R1",
    accuracy_model="tiny-DeepSeek-V3",
    workload="mla_norm_quant",
)
