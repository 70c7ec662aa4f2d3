"""MoE routing: each token's experts, from the best groups of experts."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fusedlib import peers
from fusedlib.fusions import judges
from fusedlib.fusions.fusion import Case, Fusion, Inputs, nbytes
from fusedlib.fusions.judges import Finding
from fusedlib.models import Model
from fusedlib.ops.grouped_topk import grouped_topk, reference
from fusedlib.ops.grouped_topk.reference import expert_scores, group_scores

NEAR = 2.0**-11
"""Scores this close may rank either way. It is the error of a GPU's approximate tanh."""


def make_inputs(
    tokens: int,
    dtype: torch.dtype,
    device: torch.device,
    *,
    experts: int,
    bias_mean: float | None = None,
    padded: bool = False,
    float32: bool = True,
    **options: Any,
) -> Inputs:
    """Logits are float32, as GLM's and DeepSeek's gates make them, unless the case says not."""
    logits = torch.randn(tokens, experts, dtype=torch.float32 if float32 else dtype, device=device)
    inputs = {"logits": logits, **options}
    if bias_mean is not None:
        inputs["bias"] = torch.empty(experts, device=device).normal_(bias_mean, 0.05)
    if padded:
        inputs["padding"] = torch.arange(tokens, device=device) % 3 == 2
    return inputs


def least_bytes(logits: Tensor, **options: Any) -> int:
    read = (logits, options.get("bias"), options.get("padding"))
    return nbytes(*read, *reference.grouped_topk(logits, **options))


def judge(result: Any, **inputs: Any) -> Iterator[Finding]:
    """Judge the set of experts, allowing near ties, then the weights of those that were chosen."""
    weights, ids = result
    right_weights, right_ids = reference.grouped_topk(**inputs, precision=torch.float64)
    if finding := judges.misshapen("weights", weights, right_weights) or judges.misshapen(
        "ids", ids, right_ids
    ):
        yield finding
        return
    logits, top_k = inputs["logits"], inputs["top_k"]
    fixed = right_ids.lt(0) | right_ids.ge(logits.shape[1])  # padding rows and shared experts
    yield judges.within("fixed ids", ids * fixed, right_ids * fixed, 0.0)
    yield judges.within(
        "fixed weights", weights.where(fixed, 0), right_weights.where(fixed, 0), 0.0
    )

    def rows(wrong: Tensor, fault: str) -> Finding:
        if not len(found := (wrong & ~fixed[:, 0]).nonzero()):
            return Finding(0.0, "")
        row = int(found[0])
        got, want = ids[row].tolist(), right_ids[row].tolist()
        return Finding(torch.inf, f"ids[{row}] is {got}, not {want}: {fault} ({len(found)} rows)")

    ranked = ids[:, :top_k].sort().values.long()
    outside = (ranked[:, 0] < 0) | (ranked[:, -1] >= logits.shape[1])
    yield rows(outside | (ranked.diff() == 0).any(1), "an id is repeated or out of range")

    chosen = ids[:, :top_k].long().clamp(0, logits.shape[1] - 1)
    scores, choice = expert_scores(logits, inputs["scoring"], inputs.get("bias"), torch.float64)
    finite = scores.isfinite().all(1)
    near = NEAR * (scores.amax(1, keepdim=True) if inputs["scoring"] == "softmax" else 1)
    wrong_group, open_to_all = _groups(choice, chosen, near, inputs)
    yield rows(wrong_group & finite, "an expert comes from a group that should be dropped")
    passed_over = choice.masked_fill(~open_to_all, -torch.inf).scatter(1, chosen, -torch.inf)
    beaten = passed_over > choice.gather(1, chosen).amin(1, keepdim=True) + near
    ties = f"ids: the oracle's experts, but for swaps of scores within {NEAR:.2g}"
    yield rows(beaten.any(1) & finite, "a better expert was passed over")._replace(allowed=ties)

    defined = reference.grouped_topk(**inputs)[1][:, :top_k].long().clamp(min=0)
    level = (choice.gather(1, chosen).sort().values == choice.gather(1, defined).sort().values).all(
        1
    )
    other = (ranked != defined.sort().values).any(1)
    other &= (ranked != right_ids[:, :top_k].sort().values).any(1)
    yield rows(level & other & finite, "a tie did not go to the lower index")

    want, scale = scores.gather(1, chosen), inputs.get("scale", 1.0)
    allowed = NEAR * (want + 2.0**-100) if inputs["scoring"] == "softmax" else NEAR + 0 * want
    if inputs.get("renormalize", True):
        total = want.sum(1, keepdim=True) + 1e-20
        want, allowed = (
            want / total,
            (allowed + want / total * allowed.sum(1, keepdim=True)) / total,
        )
    judged = (finite & ~fixed[:, 0])[:, None]
    got = weights[:, :top_k].where(judged, 0)
    yield judges.within("weights", got, (want * scale).where(judged, 0), allowed * abs(scale))


def _groups(choice: Tensor, chosen: Tensor, near: Any, inputs: Inputs) -> tuple[Tensor, Tensor]:
    """Rows that used a group that they should not, and the experts that they had to consider."""
    groups, kept = inputs.get("num_groups", 1), inputs.get("topk_groups", 1)
    if kept == groups:
        return torch.zeros_like(choice[:, 0], dtype=torch.bool), torch.ones_like(choice).bool()
    size = choice.shape[1] // groups
    scores = group_scores(choice, groups, inputs.get("bias") is not None)
    last_in, first_out = scores.topk(kept + 1).values[:, -2:].split(1, 1)
    used = torch.zeros_like(scores, dtype=torch.bool).scatter(1, chosen // size, True)
    considered = used | (scores > first_out + 2 * near)
    wrong = (used & (scores < last_in - 2 * near)).any(1) | (considered.sum(1) > kept)
    return wrong, considered.repeat_interleave(size, 1)


def _case(
    model: str, experts: int, top_k: int, scoring: str, label: str = "", **params: Any
) -> Case:
    return Case(model, {"experts": experts, "top_k": top_k, "scoring": scoring, **params}, label)


_V3: dict[str, Any] = {"num_groups": 8, "topk_groups": 4, "scale": 2.5}


def cases_for(model: Model) -> dict[str, dict[str, Any]]:
    params = model.routing
    if params.pop("biased"):
        params["bias_mean"] = 0.0
    return {"": params}


FUSION = Fusion(
    name="grouped_topk",
    title="Grouped top-k routing",
    op=grouped_topk,
    reference=reference.grouped_topk,
    make_inputs=make_inputs,
    cases=[
        _case("DeepSeek-V3", 256, 8, "sigmoid", bias_mean=0.0, **_V3),
        _case("DeepSeek-V2-Lite", 64, 6, "softmax", renormalize=False),
        _case(
            "DeepSeek-V2",
            160,
            6,
            "softmax",
            num_groups=8,
            topk_groups=3,
            renormalize=False,
            scale=16.0,
        ),
        _case("GLM-4.6", 160, 8, "sigmoid", bias_mean=0.0, scale=2.5),
        _case("Qwen3-235B", 128, 8, "softmax"),
    ],
    variants=[
        _case(
            "256 experts",
            256,
            8,
            "sigmoid",
            "negative bias, shared, padded",
            bias_mean=-2.0,
            num_shared=1,
            padded=True,
            **_V3,
        ),
        _case(
            "256 experts",
            256,
            8,
            "sigmoid",
            "large bias, narrow logits",
            bias_mean=7.0,
            float32=False,
            **_V3,
        ),
        _case("128 experts", 128, 8, "sigmoid", "no bias", float32=False, **_V3),
        _case(
            "1,024 experts",
            1024,
            10,
            "softmax",
            "biased",
            bias_mean=0.0,
            num_groups=64,
            topk_groups=5,
        ),
    ],
    cases_for=cases_for,
    activations=["logits"],
    odd_sizes={"experts": 105, "num_groups": 5, "topk_groups": 3, "top_k": 7},
    least_bytes=least_bytes,
    judge=judge,
    peers=partial(peers.adapters, "grouped_topk"),
    speed_model="DeepSeek-V2-Lite",
    accuracy_model="ibm-granite/granite-3.1-1b-a400m-instruct",
    workload="grouped_topk",
)
