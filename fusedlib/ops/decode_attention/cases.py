"""Decode attention over every cache layout, with the norms, RoPE and cache write before it."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fusedlib.fusions import judges
from fusedlib.fusions.fusion import Case, Fusion, Inputs, nbytes, norm_weight
from fusedlib.models import Model
from fusedlib.ops.decode_attention import decode_attention, reference
from fusedlib.ops.decode_attention.peers import ADAPTERS
from fusedlib.ops.linear.cases import SPREAD, judge_sums
from fusedlib.ops.rope.cases import angle_bytes, angles, judge_heads
from fusedlib.ops.rope_cache.reference import write_cache
from fusedlib.reference.formats import FP8, Format

_CACHES = ("key_cache", "value_cache")
_NEW = ("k", "v", "k_weight")
_GATED: dict[str, Any] = {"norm": True, "gemma": True, "gated": True}


def make_inputs(
    tokens: int,
    dtype: torch.dtype,
    device: torch.device,
    *,
    q_heads: int,
    kv_heads: int,
    head_dim: int = 128,
    rotary_dim: int = 128,
    norm: bool = False,
    new: bool = True,
    context: int = 1024,
    block_size: int = 16,
    layout: str = "packed",
    fp8: torch.dtype | None = None,
    ragged: bool = False,
    padding: bool = False,
    sinks: bool = False,
    gated: bool = False,
    **options: Any,
) -> Inputs:
    """Sequences of `context` tokens, in blocks that lie scattered through the cache.

    layout: "packed" has each key beside its value, as in vLLM; or "head_major" or "token_major".
    ragged: lengths differ, and whatever no sequence holds is NaN.
    padding: every third row has length 0, and a position outside the table.
    """
    rows, window = options.get("tokens_each", 1), options.get("window")
    random = partial(torch.randn, dtype=dtype, device=device)
    each = -(-context // block_size)
    blocks = tokens * each + 1
    if layout == "packed":
        both = random(blocks, kv_heads, block_size, 2, head_dim).permute(3, 0, 2, 1, 4)
    elif layout == "head_major":
        both = random(2, blocks, kv_heads, block_size, head_dim).transpose(2, 3)
    else:
        both = random(2, blocks, block_size, kv_heads, head_dim)
    block_table = 1 + torch.randperm(blocks - 1, device=device).view(tokens, each)
    lengths = torch.full((tokens,), context, device=device)
    if ragged:
        edges = torch.tensor([context, block_size + 1, 1, block_size], device=device)
        lengths = torch.cat(
            [edges.clamp(max=context), (torch.rand_like(lengths.float()) * context).long() + 1]
        )[:tokens].clamp(min=rows)
    if padding:
        lengths[1::3] = 0
    if ragged:
        places = torch.arange(each * block_size, device=device).view(each, block_size)
        unused = torch.ones(blocks, block_size, dtype=torch.bool, device=device)
        cached = lengths[:, None, None] - rows * new
        passed = places < lengths[:, None, None] - rows + 1 - (window or context)
        unused[block_table] = passed | (places >= cached)
        both.masked_fill_(unused[..., None, None], torch.nan)
        block_table.masked_fill_(passed.all(2) | (places[:, 0] >= lengths[:, None]), 0)

    counts = [q_heads * (1 + gated), kv_heads, kv_heads]
    q, k, v = random(tokens * rows, sum(counts), head_dim).split(counts, 1)
    inputs: Inputs = {"q": q[:, :: 1 + gated], "k": k, "v": v}
    if gated:
        inputs["gate"] = q[:, 1::2]
    if sinks:
        inputs["sinks"] = random(q_heads).mul_(2).add_(3)
    if fp8:  # the largest new values saturate
        both = both.mul_(32).to(fp8)
        for name in ("k_scale", "v_scale"):
            inputs[name] = torch.empty((), device=device).uniform_(0.006, 0.03)
    inputs |= dict(zip(_CACHES, both, strict=True))
    inputs |= {"block_table": block_table.int(), "lengths": lengths.int()}
    if rotary_dim:
        inputs |= angles(tokens * rows, device, rotary_dim, 1e6)
        inputs["positions"].view(tokens, rows).masked_fill_(lengths[:, None] == 0, -(2**40))
    if norm:
        inputs |= {name: norm_weight(head_dim, dtype, device) for name in ("q_weight", "k_weight")}
    return {name: x for name, x in inputs.items() if new or name not in _NEW} | options


def attend(*, backend: str = "auto", **inputs: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The op, with the two caches beside its output, so that they are judged too."""
    return decode_attention(**inputs, backend=backend), inputs["key_cache"], inputs["value_cache"]


def attend_in_pytorch(**inputs: Any) -> tuple[Tensor, Tensor, Tensor]:
    return reference.decode_attention(**inputs), inputs["key_cache"], inputs["value_cache"]


def least_bytes(q: Tensor, key_cache: Tensor, block_table: Tensor, **inputs: Any) -> int:
    """For sequences that fill their blocks, as those of the timed cases do."""
    context = block_table.shape[1] * key_cache.shape[1]
    seen = min(context, inputs.get("window", context))
    cached = 2 * len(block_table) * seen * nbytes(key_cache[0, 0])
    small = nbytes(block_table, *map(inputs.get, (*_NEW, "q_weight", "lengths", "sinks", "gate")))
    rotary = angle_bytes(inputs["positions"], inputs["table"]) if "table" in inputs else 0
    return cached + 2 * nbytes(q) + small + rotary


def judge(result: Any, **inputs: Any) -> Iterator[judges.Finding]:
    """First the caches. The output must then be attention over what they really hold."""
    if not isinstance(result, tuple) or len(result) != 3:
        yield judges.Finding(torch.inf, "the result should be (output, key_cache, value_cache)")
        return
    out, caches = result[0], dict(zip(_CACHES, result[1:], strict=True))
    if wrong := [f for n in _CACHES if (f := judges.misshapen(n, caches[n], inputs[n]))]:
        yield from wrong
        return
    yield from _judge_caches(caches, inputs)
    given = _token_by_token({name: x for name, x in inputs.items() if name not in _NEW} | caches)
    want = reference.decode_attention(**given, precision=torch.float64)
    yield from judge_sums(out, want, _allowed(want, given), "rounded scores and probabilities")


def _token_by_token(inputs: Inputs) -> Inputs:
    """A verify step as plain decoding: each token is a sequence that ends with it."""
    each, lengths = inputs.get("tokens_each", 1), inputs["lengths"]
    ends = lengths[:, None] + torch.arange(1 - each, 1, device=lengths.device)
    table = inputs["block_table"].repeat_interleave(each, 0)
    return inputs | {"block_table": table, "lengths": ends.flatten().clamp(0), "tokens_each": 1}


def _prepared(name: str, inputs: Inputs) -> Tensor:
    return reference.prepare(
        inputs[name], inputs.get(f"{name}_weight"), inputs.get("eps", 1e-6),
        inputs.get("gemma", False), inputs.get("positions"), inputs.get("table"),
        inputs.get("style", "neox"), torch.float64,
    )  # fmt: skip


def _judge_caches(got: Inputs, inputs: Inputs) -> Iterator[judges.Finding]:
    """They hold exactly v and all that they held before, and k within its roundings."""
    keys, values = (inputs[name].clone() for name in _CACHES)
    if "k" in inputs:
        plain, size = _token_by_token(inputs), keys.shape[1]
        slots = reference.last_slots(plain["block_table"], plain["lengths"], size)
        live = slots >= 0
        write_cache(values, inputs["v"], slots, inputs.get("v_scale"), torch.float32)
        place, k = (slots[live] // size, slots[live] % size), _prepared("k", inputs)[live]
        cached = got["key_cache"][place]
        keys.view(torch.uint8)[place] = cached.view(torch.uint8)
        if keys.dtype in FP8:  # half a step of the format is forgiven
            scale, fp8 = inputs["k_scale"].double(), torch.finfo(keys.dtype)
            limit = Format("fp8_static", fp8_dtype=keys.dtype).qmax * scale
            exact = k.double().clamp(-limit, limit)
            slack = fp8.eps / 2 * exact.abs().maximum(fp8.smallest_normal * scale)
            error = cached.double() * scale - exact
            nearest = k + error - error.clamp(-slack, slack)
            cached = torch.where(error == 0, k, nearest).to(k.dtype)
        rotary_dim = inputs["table"].shape[1] if "table" in inputs else 0
        yield judge_heads("the cached k", cached, k, rotary_dim, inputs.get("style", "neox"))
    for name, right in zip(_CACHES, (keys, values), strict=True):
        yield judges.within(name, got[name], right, 0)


def _allowed(want: Tensor, inputs: Inputs) -> Tensor:
    """Rounding q moves each score, and so each probability, which may then be rounded itself."""
    _, _, kv_heads, head_dim = inputs["key_cache"].shape
    scale = inputs.get("scale", head_dim**-0.5)
    queries = _prepared("q", inputs).double().unflatten(1, (kv_heads, -1)) * scale
    spread = SPREAD * judges.roundoff(want.dtype)
    allowed = torch.zeros_like(want, dtype=torch.float64)
    table, lengths = inputs["block_table"], inputs["lengths"]
    for row, blocks, seen in reference.sights(table, lengths, 1, inputs.get("window")):
        keys, values = (
            reference.read_cache(inputs[name], blocks, seen, inputs.get(scale), torch.float64)
            for name, scale in zip(_CACHES, ("k_scale", "v_scale"), strict=True)
        )
        logs = reference.log_weights(queries[row] @ keys.mT, inputs.get("sinks"))
        moved = spread * (queries[row].square() @ keys.square().mT).sqrt()
        errors = ((logs + moved).clamp(max=0).exp() - logs.exp()).hypot(spread * logs.exp())
        in_values = (errors.square() @ values.square()).sqrt().flatten(0, 1)
        if "gate" in inputs:
            in_values *= inputs["gate"][row].double().sigmoid()
        in_total = errors.norm(dim=-1).view(-1, 1) * want[row].double().abs()
        allowed[row] = in_values.hypot(in_total)
    return allowed


def _case(model: str, q_heads: int, kv_heads: int, label: str = "", **params: Any) -> Case:
    return Case(model, {"q_heads": q_heads, "kv_heads": kv_heads, "constant": True} | params, label)


def _small(label: str, q_heads: int, kv_heads: int, head_dim: int, **params: Any) -> Case:
    sizes = {"head_dim": head_dim, "rotary_dim": head_dim, "context": 70, "ragged": True}
    return _case("Small", q_heads, kv_heads, label, **sizes | params)


def cases_for(model: Model) -> dict[str, dict[str, Any]]:
    if model.latents:
        raise model.lacks("grouped-query attention", "its attention is MLA")
    heads = model.heads
    params = dict(_case("", heads.query, heads.key, norm=model.qk_norm, **model.rotary).params)
    params |= {"sinks": True} if model.sinks else {}
    params |= {"gated": True} if model.trait("projections").get("gated") else {}
    kinds = {layer.attention for layer in model.layers}
    cases = {"": params} if "full_attention" in kinds else {}
    if "sliding_attention" in kinds:
        cases["window"] = params | {"window": model.size("sliding_window")}
    if not cases:
        raise model.lacks("grouped-query attention", "all its layers are recurrent")
    return cases | {"FP8 cache": next(iter(cases.values())) | {"fp8": torch.float8_e4m3fn}}


FUSION = Fusion(
    name="decode_attention",
    title="Paged decode attention",
    op=attend,
    overwrites=_CACHES,
    reference=attend_in_pytorch,
    make_inputs=make_inputs,
    cases=[
        _case("Qwen3-14B", 40, 8, norm=True),
        _case("Qwen3-30B-A3B", 32, 4, norm=True),
        _case("Llama-3.1-8B", 32, 8, "FP8 cache", fp8=torch.float8_e4m3fn),
        _case("Qwen3-8B", 32, 8, "8k context", norm=True, context=8192),
        _case("Qwen3.5-35B-A3B", 16, 2, head_dim=256, rotary_dim=64, **_GATED),
        _case("gpt-oss-20b", 64, 8, "window", head_dim=64, rotary_dim=64, window=128, sinks=True),
        _case("Qwen3-30B-A3B", 32, 4, "verify 4 tokens", norm=True, tokens_each=4),
    ],
    variants=[
        _small("packed, QK-norm, padding", 4, 2, 128, norm=True, padding=True, context=300),
        _small("token-major", 3, 1, 64, layout="token_major", block_size=1, scale=0.05),
        _small(
            "head-major, partial RoPE",
            2,
            2,
            80,
            layout="head_major",
            block_size=5,
            rotary_dim=32,
            style="gptj",
            constant=False,
        ),
        _small("FP8 cache", 5, 1, 256, fp8=torch.float8_e4m3fn, rotary_dim=64, norm=True),
        _small("fnuz, no RoPE", 20, 1, 16, fp8=torch.float8_e4m3fnuz, rotary_dim=0, block_size=256),
        _small("nothing to cache", 2, 1, 32, new=False, norm=True, padding=True, block_size=32),
        _small("window, sinks, gate", 4, 2, 64, window=21, sinks=True, padding=True, **_GATED),
        _small(
            "verify", 12, 1, 32, tokens_each=3, window=40, padding=True, fp8=torch.float8_e4m3fn
        ),
    ],
    large=True,
    cases_for=cases_for,
    activations=["q", "k", "v"],
    weights=["q_weight", "k_weight"],
    odd_sizes={"head_dim": 82, "rotary_dim": 38},
    tokens=(1, 4, 8, 32, 64),
    most_tokens=64,
    least_bytes=least_bytes,
    judge=judge,
    peers=ADAPTERS.copy,
)
