"""RoPE, after a QK-norm or not, with the write of k and v into the KV cache."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fusedlib import peers
from fusedlib.fusions import judges
from fusedlib.fusions.fusion import Case, Fusion, Inputs, nbytes, norm_weight
from fusedlib.models import Model
from fusedlib.ops.rope.cases import angle_bytes, angles, judge_heads
from fusedlib.ops.rope_cache import reference, rope_cache_
from fusedlib.ops.rope_cache.reference import write_cache
from fusedlib.reference.formats import round_up

_CHANGED = ("q", "k", "key_cache", "value_cache")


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
    norm: bool = False,
    layout: str = "paged",
    mla: tuple[int, int] = (128, 512),
    block_size: int = 16,
    fp8: torch.dtype | None = None,
    scales: int = 1,
    padding: bool = False,
) -> Inputs:
    """`layout` is "paged", "head_major", "slots" or "latent"; `scales` counts each cache's.

    `mla` counts the channels before the rotary ones, in a query head and in the latent.
    """
    inputs = angles(tokens, device, rotary_dim, 1e6) | {"style": style}
    random = partial(torch.randn, dtype=dtype, device=device)
    blocks = tokens // block_size + 2
    if layout == "latent":  # MLA: the last channels of each query head and of the latent turn
        widths = [round_up(mla[1], head_dim), head_dim]  # the op needs a multiple, odd or not
        q = random(tokens, q_heads, mla[0] + head_dim)[..., -head_dim:]
        v, k = random(tokens, 1, sum(widths)).split(widths, -1)
        values, keys = random(blocks, block_size, 1, sum(widths)).to(fp8 or dtype).split(widths, -1)
    else:
        counts = [q_heads, kv_heads, kv_heads]
        q, k, v = random(tokens, sum(counts), head_dim).split(counts, 1)
        shape = {
            "head_major": (blocks, kv_heads, block_size),
            "slots": (blocks * block_size, kv_heads),
        }
        sizes = shape.get(layout, (blocks, block_size, kv_heads))
        keys, values = (random(*sizes, head_dim).to(fp8 or dtype) for _ in range(2))
        if layout == "head_major":
            keys, values = keys.transpose(1, 2), values.transpose(1, 2)
    slots = torch.randperm(blocks * block_size, device=device)[:tokens]
    if padding:
        slots = slots[: tokens - tokens // 3].int()
        slots[1::3] = -1
    if norm:
        inputs |= {name: norm_weight(head_dim, dtype, device) for name in ("q_weight", "k_weight")}
        inputs["eps"] = 1e-6
    if fp8:  # the largest values saturate
        for name in ("k_scale", "v_scale"):
            inputs[name] = torch.empty(scales, device=device).uniform_(0.005, 0.02)
    caches = {"key_cache": keys, "value_cache": values, "slots": slots}
    return inputs | {"q": q, "k": k, "v": v} | caches


def least_bytes(q: Tensor, k: Tensor, v: Tensor, table: Tensor, **inputs: Any) -> int:
    """k's rotation is counted as written once, to the cache."""
    turned = q if "eps" in inputs else q[..., : table.shape[1]]
    cached = (k.numel() + v.numel()) * inputs["key_cache"].itemsize
    read = nbytes(turned, k, v, inputs["slots"]) + angle_bytes(inputs["positions"], table)
    return read + nbytes(turned) + cached


def judge(result: Any, **inputs: Any) -> Iterator[judges.Finding]:
    """The caches must hold exactly the k that was returned, v, and all that they held before."""
    copies = {name: inputs[name].clone() for name in _CHANGED}
    caches = {name: x if x.dim() == 4 else x[:, None] for name, x in list(copies.items())[2:]}
    want = reference.rope_cache_(**inputs | copies | caches, precision=torch.float64)
    for name, got, right in zip("qk", result, want, strict=False):
        yield judge_heads(name, got, right, inputs["table"].shape[1], inputs["style"])
    written = {"key_cache": (result[1], "k_scale"), "value_cache": (inputs["v"], "v_scale")}
    for got, (name, (x, scale)) in zip(result[2:], written.items(), strict=True):
        write_cache(caches[name], x, inputs["slots"], inputs.get(scale), torch.float32)
        yield judges.misshapen(name, got, copies[name]) or judges.within(name, got, copies[name], 0)


def _case(model: str, q_heads: int, kv_heads: int, label: str = "", **params: Any) -> Case:
    return Case(model, {"q_heads": q_heads, "kv_heads": kv_heads, **params}, label)


_SMALL: dict[str, Any] = {"head_dim": 64, "rotary_dim": 64}
_MLA: dict[str, Any] = _SMALL | {"style": "gptj", "layout": "latent"}


def cases_for(model: Model) -> dict[str, dict[str, Any]]:
    params = {"q_heads": model.heads.query, "kv_heads": model.heads.key} | model.rotary
    if latents := model.latents:
        if latents.key_value % latents.rotary:
            why = "kv_lora_rank is no multiple of qk_rope_head_dim"
            raise model.lacks("latent that rope_cache can write", why)
        mla = latents.unrotated, latents.key_value
        return {"latent": params | {"kv_heads": 1, "layout": "latent", "mla": mla}}
    return {"QK-norm": params | {"norm": True}} if model.qk_norm else {"": params}


FUSION = Fusion(
    name="rope_cache",
    title="RoPE + KV-cache write",
    op=rope_cache_,
    overwrites=_CHANGED,
    reference=reference.rope_cache_,
    make_inputs=make_inputs,
    cases=[_case("Qwen3-14B", 40, 8, "QK-norm", norm=True), _case("Llama-3-8B", 32, 8)],
    variants=[
        _case("GLM-4.6", 12, 1, "partial, FP8", norm=True, rotary_dim=64, fp8=torch.float8_e4m3fn),
        _case("SmolLM2-135M", 9, 3, "slots, padding", layout="slots", padding=True, **_SMALL),
        _case(
            "SmolLM2-135M",
            9,
            3,
            "head-major, FP8 by head",
            layout="head_major",
            block_size=5,
            fp8=torch.float8_e4m3fnuz,
            scales=3,
            **_SMALL,
        ),
        _case("DeepSeek-V2-Lite", 16, 1, "latent", padding=True, **_MLA),
    ],
    cases_for=cases_for,
    activations=["q", "k", "v"],
    weights=["q_weight", "k_weight"],
    odd_sizes={"q_heads": 7, "head_dim": 82, "rotary_dim": 38},
    tokens=(1, 16, 64, 1024, 16384),
    least_bytes=least_bytes,
    judge=judge,
    peers=partial(peers.adapters, "rope_cache"),
    speed_model="Qwen3-14B",
    accuracy_model="HuggingFaceTB/SmolLM2-135M-Instruct",
    workload="rms_norm_quant",
)
