"""Per-head RMSNorm of q and k and their rotation, on packed QKV."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fusedlib import peers
from fusedlib.fusions import judges
from fusedlib.fusions.fusion import Case, Fusion, Inputs, nbytes, norm_weight
from fusedlib.models import Model
from fusedlib.ops.qk_norm_rope import qk_norm_rope, qk_norm_rope_, reference
from fusedlib.ops.rope.cases import angle_bytes, angles, judge_heads


def make_inputs(
    tokens: int,
    dtype: torch.dtype,
    device: torch.device,
    *,
    q_heads: int,
    kv_heads: int,
    head_dim: int = 128,
    rotary_dim: int = 128,
    style: str = "neox",
    eps: float = 1e-6,
) -> Inputs:
    return angles(tokens, device, rotary_dim, 1e6) | {
        "qkv": torch.randn(tokens, (q_heads + 2 * kv_heads) * head_dim, dtype=dtype, device=device),
        "q_weight": norm_weight(head_dim, dtype, device),
        "k_weight": norm_weight(head_dim, dtype, device),
        "num_q_heads": q_heads,
        "num_kv_heads": kv_heads,
        "eps": eps,
        "style": style,
    }


def least_bytes(qkv: Tensor, q_weight: Tensor, k_weight: Tensor, **inputs: Any) -> int:
    qk = qkv[:, : -inputs["num_kv_heads"] * len(k_weight)]
    return nbytes(qk, qk, q_weight, k_weight) + angle_bytes(inputs["positions"], inputs["table"])


def judge(result: Any, **inputs: Any) -> Iterator[judges.Finding]:
    want = reference.qk_norm_rope(**inputs, precision=torch.float64)
    if finding := judges.misshapen("qkv", result, want):
        yield finding
        return
    counts = [inputs["num_q_heads"], inputs["num_kv_heads"], inputs["num_kv_heads"]]
    got, wanted = (x.unflatten(1, (sum(counts), -1)).split(counts, 1) for x in (result, want))
    for i, name in enumerate("qk"):
        yield judge_heads(name, got[i], wanted[i], inputs["table"].shape[1], inputs["style"])
    yield judges.within("v", got[2], wanted[2], 0.0)


def _case(model: str, q_heads: int, kv_heads: int, label: str = "", **params: Any) -> Case:
    return Case(model, {"q_heads": q_heads, "kv_heads": kv_heads, **params}, label)


def cases_for(model: Model) -> dict[str, dict[str, Any]]:
    if not model.qk_norm:
        raise model.lacks("QK-norm", "no RMSNorm of each query and key head comes before its RoPE")
    heads = {"q_heads": model.heads.query, "kv_heads": model.heads.key}
    return {"": heads | model.rotary | {"eps": model.eps}}


FUSION = Fusion(
    name="qk_norm_rope",
    title="QK-norm + RoPE",
    op=qk_norm_rope,
    in_place=qk_norm_rope_,
    reference=reference.qk_norm_rope,
    make_inputs=make_inputs,
    cases=[
        _case("GLM-4.6", 12, 1, "TP 8", rotary_dim=64, eps=1e-5),
        _case("GLM-4.6", 96, 8, "TP 1", rotary_dim=64, eps=1e-5),
        _case("Qwen3-14B", 40, 8),
        _case("Qwen3-235B", 64, 4),
    ],
    variants=[
        _case("Heads of 64", 9, 3, "gptj", head_dim=64, rotary_dim=64, style="gptj"),
        _case("Heads of 192", 4, 2, "partial gptj", head_dim=192, rotary_dim=48, style="gptj"),
        _case("Heads of 256", 4, 1, "partial", head_dim=256, rotary_dim=64),
    ],
    cases_for=cases_for,
    activations=["qkv"],
    weights=["q_weight", "k_weight"],
    odd_sizes={"q_heads": 7, "kv_heads": 3, "head_dim": 82, "rotary_dim": 38},
    least_bytes=least_bytes,
    judge=judge,
    peers=partial(peers.adapters, "qk_norm_rope"),
    speed_model="GLM-4.6",
    accuracy_model="tiny-Qwen3",
    workload="qk_norm_rope",
)
