"""The routed experts of an MoE layer, in every weight format and under awkward routing."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fusedlib.fusions import judges
from fusedlib.fusions.fusion import Case, Fusion, Inputs, nbytes
from fusedlib.models import Model
from fusedlib.ops.experts import MAX_TOKENS, experts, reference
from fusedlib.ops.experts.peers import ADAPTERS
from fusedlib.ops.linear import cases as linear
from fusedlib.ops.linear.peers import W8A8
from fusedlib.reference.activation import GPT_OSS, Glu
from fusedlib.reference.formats import MX_BLOCK, round_up
from fusedlib.reference.mxfp4 import HOPPER, HOPPER_TILE, LAYOUTS
from fusedlib.reference.weights import SCALINGS, Scaling, Weight


def experts_in_use(tokens: int, count: int, top_k: int) -> int:
    """How many distinct experts uniform routing is expected to touch."""
    return round(count * (1 - (1 - top_k / count) ** tokens))


def make_inputs(
    tokens: int,
    dtype: torch.dtype,
    device: torch.device,
    *,
    hidden: int,
    inner: int,
    count: int,
    top_k: int,
    scaling: Scaling | None = None,
    down_scaling: Scaling | None = None,
    routing: str = "uniform",
    norm: bool = True,
    gemma: bool = False,
    bias: bool = False,
    residual: bool = False,
    fp8_dtype: torch.dtype = torch.float8_e4m3fn,
    **options: Any,
) -> Inputs:
    """`routing` is "uniform", "skewed", "repeated" or "invalid". See `_ids`.

    MXFP4 has no odd sizes, so they are rounded up to whole tiles.
    """
    if scaling in LAYOUTS:
        hidden, inner = (
            round_up(n, HOPPER_TILE if scaling == HOPPER else MX_BLOCK) for n in (hidden, inner)
        )
    like = (dtype, device, fp8_dtype)
    ids = _ids(tokens, count, top_k, routing, device)
    weights = torch.empty(tokens, top_k, device=device).uniform_(0.1, 1)
    inputs: Inputs = {
        "x": torch.randn(tokens, hidden, dtype=dtype, device=device),
        "gate_up": linear.random_weight((count, 2 * inner, hidden), scaling, *like),
        "down": linear.random_weight((count, hidden, inner), down_scaling or scaling, *like),
        "weights": weights.masked_fill((ids < 0) | (ids >= count), torch.nan),
        "ids": ids,
    }
    for name, rows in (("gate_up", 2 * inner), ("down", hidden)) if bias else ():
        inputs[name] = inputs[name]._replace(bias=torch.randn(count, rows, device=device))
    if norm:
        inputs["norm"] = linear.random_norm(hidden, gemma, dtype, device)
    if residual:
        inputs["residual"] = torch.randn(tokens, hidden, dtype=dtype, device=device)
    return inputs | options


def _ids(tokens: int, count: int, top_k: int, routing: str, device: torch.device) -> Tensor:
    """Routes that touch exactly `experts_in_use`, so that the byte floor follows from the shapes.

    "skewed" sends every choice that it can to the same few experts. "repeated" names one expert
    twice for each token, and "invalid" has a padding row and ids that name no expert.
    """
    in_use = experts_in_use(tokens, count, top_k)
    scores = torch.rand(tokens, max(in_use, top_k), device=device)
    if routing == "skewed":
        scores[:, :top_k] += 1
    pool = torch.arange(in_use, device=device)
    scores[pool % max(tokens, 1), pool] = 3
    ids = torch.randperm(count, device=device)[scores.topk(top_k).indices].int()
    if routing == "repeated":
        ids[:, -1] = ids[:, 0]
    elif routing == "invalid":
        ids[::2, 0], ids[1::3], ids[2::3, -1] = count, -1, -7
    return ids


def least_bytes(x: Tensor, gate_up: Weight, down: Weight, ids: Tensor, **inputs: Any) -> int:
    """Each expert in use is read once, and the activation between the GEMMs stays on the chip."""
    in_use = experts_in_use(len(x), len(down.values), ids.shape[1])
    one = sum(nbytes(w.values, w.scales, w.bias) for w in (gate_up.expert(0), down.expert(0)))
    small = nbytes(ids, inputs["weights"], inputs.get("residual"), *inputs.get("norm", ())[:1])
    return in_use * one + 2 * nbytes(x) + small


def judge(result: Any, **inputs: Any) -> Iterator[judges.Finding]:
    """`linear`'s allowance through both GEMMs. Different experts' errors add up in squares."""
    x, gate_up, down = inputs["x"], inputs["gate_up"], inputs["down"]
    weights, ids = inputs["weights"], inputs["ids"]
    quantized = isinstance(result, W8A8)
    glu = Glu(**{name: inputs[name] for name in Glu._fields if name in inputs})
    squares = torch.zeros_like(x, dtype=torch.float64)
    for index in ids[(ids >= 0) & (ids < len(down.values))].unique().tolist():
        rows = (ids == index).any(1)
        share = torch.where(ids == index, weights.abs(), 0).sum(1, keepdim=True)[rows]
        inner, errors = linear.activated(
            x[rows], gate_up.expert(index), inputs.get("norm"), glu, quantized
        )
        errors = errors.hypot(linear.term_errors(inner, x.dtype, quantized))
        squares[rows] += (share * linear.through(errors, down.expert(index))).square()
    want = reference.experts(**inputs, precision=torch.float64)
    allowed = squares.sqrt() * abs(inputs.get("scale", 1))
    yield from linear.judge_sums(
        result.y if quantized else result, want, allowed, linear.terms(quantized)
    )


def _case(
    model: str, sizes: tuple[int, ...], scaling: Scaling | None, label: str = "", **params: Any
) -> Case:
    named = dict(zip(("hidden", "inner", "count", "top_k"), sizes, strict=True))
    options = {"scaling": scaling, "constant": True}
    return Case(model, named | options | params, linear.labelled(label, scaling) or "unquantised")


def cases_for(model: Model) -> dict[str, dict[str, Any]]:
    routing, gpt_oss = model.routing, model.kind == "gpt_oss"
    if not (model.swiglu or gpt_oss):
        raise model.lacks(
            "SwiGLU experts", "its activation is not known to be plain silu(gate) * up"
        )
    sizes = (model.hidden, model.mlp_widths["expert"], routing["experts"], routing["top_k"])
    scalings, options = (LAYOUTS, _OAI) if gpt_oss else (SCALINGS, {})
    cases = (_case("", sizes, scaling, **options) for scaling in (None, *scalings))
    return {case.label: dict(case.params) for case in cases}


_QWEN = (2048, 768, 128, 8)
_OAI: dict[str, Any] = {"bias": True, **GPT_OSS._asdict()}
_CLAMPED: dict[str, Any] = _OAI | {
    "limit": 1.5,
    "routing": "invalid",
    "residual": True,
    "scale": 0.5,
}

FUSION = Fusion(
    name="experts",
    title="MoE experts",
    op=experts,
    reference=reference.experts,
    make_inputs=make_inputs,
    cases=[
        _case("Qwen3-30B-A3B", _QWEN, "block"),
        _case("Qwen3-30B-A3B", _QWEN, None),
        _case("DeepSeek-V2-Lite", (2048, 1408, 64, 6), "channel"),
        _case("Qwen3-30B-A3B", _QWEN, "block", "skewed", routing="skewed"),
        _case("Mixtral-8x7B", (4096, 14336, 8, 2), "tensor"),
        _case("gpt-oss-20b", (2880, 2880, 32, 4), HOPPER, **_OAI),
    ],
    variants=[
        _case("Small", (64, 32, 5, 2), None, "residual", residual=True, scale=0.22),
        _case("Small", (256, 192, 4, 2), "block", "skewed", routing="skewed", residual=True),
        _case("Small", (96, 48, 6, 3), "channel", "invalid ids", routing="invalid", residual=True),
        _case("Small", (64, 64, 3, 2), "tensor", "repeated ids", routing="repeated", norm=False),
        _case(
            "Small",
            (64, 32, 4, 1),
            "tensor",
            "fnuz, mixed",
            down_scaling="channel",
            fp8_dtype=torch.float8_e4m3fnuz,
            constant=False,
        ),
        _case(
            "Small", (128, 32, 4, 2), "block", "1 + w, GeGLU", gemma=True, activation="gelu_tanh"
        ),
        _case("Small", (96, 72, 4, 3), "block", "biases, clamped", **_CLAMPED),
        _case("Small", (192, 64, 4, 3), HOPPER, **_CLAMPED),
        _case("Small", (160, 96, 4, 2), "mxfp4"),
    ],
    large=True,
    cases_for=cases_for,
    activations=["x", "residual"],
    odd_sizes={"hidden": 141, "inner": 37},
    tokens=(1, 4, 8, 32, 64),
    most_tokens=MAX_TOKENS,
    least_bytes=least_bytes,
    judge=judge,
    peers=ADAPTERS.copy,
)
