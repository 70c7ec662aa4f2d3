"""The bytes that one rank must read in a decode step. Over the bandwidth, they are its floor."""

from collections.abc import Iterator
from math import prod

from fusedlib.errors import InputError
from fusedlib.models.model import EXPERTS, TOP_K, Layer, Model, per_rank
from fusedlib.models.quantization import quantization

ITEMSIZE = 2
"""Servers run in 16 bits, whatever a checkpoint's dtype."""


def step_bytes(
    model: Model, batch: int, context: int, experts: float | None = None, cache_itemsize: int = 2
) -> dict[str, int]:
    """Each weight and cache row once, by kernel class: gemm, experts, attention and head.

    `experts` is the number of distinct experts that a layer's tokens choose; by default, what
    uniform routing gives. Activations, norms and biases are too small to count.
    """
    stored = quantization(model.config, model.source)
    used = distinct_experts(model, batch) if experts is None else experts
    found = dict.fromkeys(("gemm", "experts", "attention"), 0.0)
    for index, layer in enumerate(model.layers):
        for module, count in weights(model, layer):
            narrow = (
                module != "router" and stored and stored.covers(f"model.layers.{index}.{module}")
            )
            size = count * (stored.itemsize if stored and narrow else ITEMSIZE)
            if module == "mlp.experts":
                found["experts"] += size * used / model.experts
            else:
                found["gemm"] += size
        found["attention"] += batch * _cache_bytes(model, layer, context, cache_itemsize)
    found["head"] = -(-model.size("vocab_size") // model.ranks) * model.hidden * ITEMSIZE
    return {kind: round(size) for kind, size in found.items()}


def distinct_experts(model: Model, batch: int) -> float:
    """The expected number in a layer, if each token picks its experts at random."""
    if not model.experts:
        return 0
    return model.experts * (1 - max(1 - model.size(*TOP_K) / model.experts, 0) ** batch)


def weights(model: Model, layer: Layer) -> Iterator[tuple[str, int]]:
    """A layer's matrices in groups: a module's name, as a quantisation recipe has it, and size."""
    hidden = model.hidden
    if model.count(*EXPERTS) == 1:
        raise InputError(f"{model.source}: fusedlib cannot count a mixture of one expert")
    if layer.attention == "linear_attention":
        heads, keys, values = _gated_delta(model)
        yield "linear_attn.out_proj", (2 * keys + 3 * values + 2 * heads) * hidden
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
    copies = model.count("n_shared_experts", "num_shared_experts", "moe_num_shared_experts")
    copies = model.trait("layers").get("shared", copies)
    yield "mlp.shared_experts.down_proj", 3 * hidden * (shared // model.ranks or copies * width)


def _cache_bytes(model: Model, layer: Layer, context: int, itemsize: int) -> int:
    if layer.attention == "linear_attention":  # a float32 state, read and written
        return 2 * 4 * _gated_delta(model)[2] * model.size("linear_key_head_dim")
    if layer.attention == "sliding_attention":
        context = min(context, model.count("sliding_window") or context)
    if latents := model.latents:
        return context * (latents.key_value + latents.rotary) * itemsize
    return context * 2 * model.heads.key * model.heads.width * itemsize


def _gated_delta(model: Model) -> tuple[int, int, int]:
    """A Gated DeltaNet layer's value heads, and the widths of all its keys and all its values."""
    keys, values = (
        per_rank(name, model.size(name), model.ranks)
        for name in ("linear_num_key_heads", "linear_num_value_heads")
    )
    widths = model.size("linear_key_head_dim"), model.size("linear_value_head_dim")
    return values, keys * widths[0], values * widths[1]
