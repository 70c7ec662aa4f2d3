"""The bytes that one rank must read in a decode step. Over the bandwidth, they are its floor."""

from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from math import prod

from fusedlib.models.model import SHARED, Layer, Model
from fusedlib.models.quantization import quantization

ITEMSIZE = 2
"""Servers run in 16 bits, whatever a checkpoint's dtype."""


def step_bytes(
    model: Model,
    batch: int,
    context: int,
    experts: float | None = None,
    cache_itemsize: int = 2,
    tokens: int = 1,
) -> dict[str, int]:
    """Each weight and cache row once, by kernel class: gemm, experts, attention and head.

    `experts` is the number of distinct experts that a layer's tokens choose; by default, what
    uniform routing gives. `tokens` are those of each request, which are several in a speculative
    verify step. Activations, norms, biases and sinks are too small to count.
    """
    always, each_expert = _weight_bytes(model)
    used = distinct_experts(model, batch * tokens) if experts is None else experts
    cache = sum(
        count * _cache_bytes(model, layer, context, cache_itemsize, tokens)
        for layer, count in Counter(model.layers).items()
    )
    head = -(-model.size("vocab_size") // model.ranks) * model.hidden * ITEMSIZE
    found = {
        "gemm": always,
        "experts": each_expert * used,
        "attention": batch * cache,
        "head": head,
    }
    return {kind: round(size) for kind, size in found.items()}


@lru_cache
def _weight_bytes(model: Model) -> tuple[float, float]:
    """Over all layers: the matrices that every step reads, and one routed expert of each layer."""
    stored = quantization(model.config, model.source)
    always = each_expert = 0.0
    for index, layer in enumerate(model.layers):
        for module, count in weights(model, layer):
            narrow = (
                module != "router" and stored and stored.covers(f"model.layers.{index}.{module}")
            )
            size = count * (stored.itemsize if stored and narrow else ITEMSIZE)
            if module == "mlp.experts":
                each_expert += size / model.experts
            else:
                always += size
    return always, each_expert


def distinct_experts(model: Model, tokens: int) -> float:
    """The expected number in a layer, if each token picks its experts at random."""
    if not model.experts:
        return 0
    return model.experts * (1 - max(1 - model.top_k / model.experts, 0) ** tokens)


def weights(model: Model, layer: Layer) -> Iterator[tuple[str, int]]:
    """A layer's matrices in groups: a module's name, as a quantisation recipe has it, and size."""
    hidden = model.hidden
    if layer.attention == "linear_attention":
        if not (delta := model.delta):
            raise model.lacks("Gated DeltaNet", "its linear attention is of another kind")
        gate_and_output = 2 * delta.value_heads * delta.value_dim
        yield "linear_attn.out_proj", (delta.channels + gate_and_output) * hidden
        yield "linear_attn.in_proj_a", 2 * delta.value_heads * hidden
    else:
        count = sum(map(prod, model.projections.values()))
        if latents := model.latents:
            query = model.count("q_lora_rank") * (latents.unrotated + latents.rotary)
            key_value = latents.key_value * (latents.unrotated + model.size("v_head_dim"))
            count += model.heads.query * (query + key_value)
        yield "self_attn.o_proj", count
    if not layer.routed:
        yield "mlp.down_proj", 3 * hidden * model.mlp_widths[""]
        return
    width = model.mlp_widths["expert"]
    yield "router", model.experts * hidden
    yield "mlp.experts", model.experts * 3 * hidden * width
    shared = model.count(
        "shared_expert_intermediate_size", "shared_intermediate_size", "share_expert_dim"
    )
    copies = model.trait("layers").get("shared", model.count(*SHARED))
    name = "shared_expert" if model.get("shared_expert_intermediate_size") else "shared_experts"
    yield f"mlp.{name}.down_proj", 3 * hidden * (shared // model.ranks or copies * width)


def _cache_bytes(model: Model, layer: Layer, context: int, itemsize: int, tokens: int) -> int:
    """One request's. Its tokens share what they read."""
    if layer.attention == "linear_attention" and (delta := model.delta):
        wide = model.written.get("mamba_ssm_dtype") not in ("bfloat16", "float16")
        state = delta.value_heads * delta.key_dim * delta.value_dim * (4 if wide else ITEMSIZE)
        history = delta.channels * (delta.conv_width - 1) * ITEMSIZE
        # A state is written after each token, since any draft may be the last one accepted.
        return (1 + tokens) * state + 2 * history
    if layer.attention == "sliding_attention":
        context = min(context, model.count("sliding_window") or context)
    rows = context + tokens - 1
    if latents := model.latents:
        return rows * (latents.key_value + latents.rotary) * itemsize
    return rows * 2 * model.heads.key * model.heads.width * itemsize
