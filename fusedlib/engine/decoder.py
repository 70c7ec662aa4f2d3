"""The layer loop: through the blocks of `fusedlib.layers`, or site by site."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fusedlib import layers
from fusedlib.engine import unfused
from fusedlib.engine.attention import Attention, LatentAttention
from fusedlib.engine.cache import Batch, Pages, empty_cache
from fusedlib.engine.feed_forward import Experts, Mlp
from fusedlib.engine.switches import LayerSwitches
from fusedlib.engine.weights import Weights
from fusedlib.errors import InputError
from fusedlib.evidence.model_records import DECODE_LAYER
from fusedlib.ops.experts import MAX_TOKENS
from fusedlib.reference.formats import Format, Quantized
from fusedlib.reference.rope_table import rope_table_for
from fusedlib.reference.weights import Norm, Weight

FAMILIES = (
    "llama",
    "qwen3",
    "qwen3_moe",
    "glm4_moe",
    "deepseek_v2",
    "deepseek_v3",
    "hunyuan_v1_dense",
    "hunyuan_v1_moe",
    "granitemoe",
)


def check_family(config: Any) -> None:
    if config.model_type not in FAMILIES:
        raise InputError(f"model: the engine runs {', '.join(FAMILIES)}, not {config.model_type}")


def check_supported(config: Any, context: int, rows: int) -> None:
    """Refuse a model that this loop would run differently from transformers.

    rows: the positions that a slot holds, which is the context rounded up.
    """
    if config.hidden_act != "silu":
        raise InputError(f"model: the engine's activation is silu, not {config.hidden_act}")
    if context > (window := getattr(config, "sliding_window", None) or context):
        raise InputError(f"context {context} passes the model's sliding window of {window}")
    if not getattr(config, "is_causal", True):
        raise InputError("model: the engine's attention is causal, but is_causal is false")
    if config.model_type.startswith("deepseek"):
        if config.v_head_dim > config.qk_nope_head_dim + config.qk_rope_head_dim:
            raise InputError("model: its v_head_dim is wider than a key, and the engine's is not")
        if config.model_type == "deepseek_v2" and config.mlp_bias and not config.n_shared_experts:
            raise InputError(
                "model: mlp_bias with no shared experts adds a bias, and the engine none"
            )
    longest = config.max_position_embeddings
    if config.rope_parameters["rope_type"] == "dynamic" and rows > longest:
        raise InputError(
            f"context {context} takes {rows} positions, and past {longest} the model's "
            "dynamic NTK changes its angles with every token"
        )


class Layer:
    def __init__(
        self, module: Any, config: Any, weights: Weights, table: Tensor, rows: int
    ) -> None:
        attention = module.self_attn
        cache = empty_cache(attention, rows, weights.dtype, table.device)
        kind = LatentAttention if hasattr(attention, "kv_b_proj") else Attention
        self.attention: Attention | LatentAttention = kind(attention, weights, table, cache)
        self.first_norm = weights.norm(module.input_layernorm)
        self.second_norm = weights.norm(module.post_attention_layernorm)
        self.multiplier = getattr(module, "residual_multiplier", 1)

        block = module.mlp if hasattr(module, "mlp") else module.block_sparse_moe
        self.experts = Experts(block, config, weights) if hasattr(block, "experts") else None
        if self.experts:
            block = getattr(block, "shared_experts", getattr(block, "shared_mlp", None))
        self.mlp = Mlp(block, weights) if block and block.up_proj.out_features else None
        self.mlp_format = self.mlp.input.format if self.mlp else None

        self.attention_block: layers.Attention | None = None
        if isinstance(self.attention, Attention) and not self.attention.obstacle(DECODE_LAYER):
            self.attention_block = self.attention.block(self.first_norm, self.multiplier)
        dense: Any = self.mlp and (self.mlp.input.weight, self.mlp.output.weight)
        self.second_block: layers.Mlp | layers.Moe
        if routed := self.experts:
            self.second_block = layers.Moe(
                self.second_norm, Weight(routed.gate), routed.routing, Weight(routed.gate_up),
                Weight(routed.down), dense, self.multiplier,
            )  # fmt: skip
        else:
            self.second_block = layers.Mlp(self.second_norm, dense[0], dense[1], self.multiplier)

    def obstacles(self, fusion: str) -> list[str | None]:
        """For each site of the fusion in this layer, why it stays unfused; None if it is fused."""
        if fusion == "grouped_topk":
            return [None if self.experts else "the layer is dense"]
        if fusion == "rms_norm_quant":
            readers = {"first": self.attention.input.format, "second": self.mlp_format}
            why = "no FP8 linear layer reads the {} norm"
            return [None if format else why.format(which) for which, format in readers.items()]
        if fusion in ("silu_mul_quant", "fp8_linear"):
            return [None if self.attention.output.format else "its linear layers are not FP8"]
        return [self.attention.obstacle(fusion), *[None] * (fusion == DECODE_LAYER)]

    def decode(self, x: Tensor, batch: Batch, switches: LayerSwitches) -> Tensor:
        """The residual stream through this layer's blocks."""
        run = switches.ops[DECODE_LAYER]
        if self.attention_block and batch.in_triton:
            cache = batch.paged(self.attention.cache)
            x = run(layers.attention_block, x, self.attention_block, cache, batch.positions)
        else:
            x = torch.add(*self._attend(torch.zeros_like(x), x, batch, switches))
        if self.experts:
            return run(layers.moe_block, x, self.second_block, padding=batch.padding)
        return run(layers.mlp_block, x, self.second_block)

    def __call__(
        self, x: Tensor, residual: Tensor, batch: Batch, switches: LayerSwitches
    ) -> tuple[Tensor, Tensor]:
        """Site by site. The sum x + residual is left to the next norm, which can fuse it."""
        x, residual = self._attend(x, residual, batch, switches)
        routed = self.experts is not None
        h, normed, residual = _add_norm(
            x, residual, self.second_norm, self.mlp_format, routed, switches
        )
        dense = [self.mlp(h, switches)] if self.mlp else []
        x = self.experts(normed, switches, *dense) if self.experts else dense[0]
        return self._scaled(x), residual

    def _attend(
        self, x: Tensor, residual: Tensor, batch: Batch, switches: LayerSwitches
    ) -> tuple[Tensor, Tensor]:
        format = self.attention.input.format
        h, _, residual = _add_norm(x, residual, self.first_norm, format, False, switches)
        return self._scaled(self.attention(h, batch, switches)), residual

    def _scaled(self, x: Tensor) -> Tensor:
        return x if self.multiplier == 1 else x * self.multiplier


def _add_norm(
    x: Tensor,
    residual: Tensor,
    norm: Norm,
    format: Format | None,
    keep: bool,
    switches: LayerSwitches,
) -> tuple[Tensor | Quantized, Any, Any]:
    """The next linear layer's input, the unquantised norm if `keep`, and the new residual."""
    if not format:
        normed, residual = unfused.add_norm(x, residual, **norm._asdict())
        return normed, normed, residual
    out = switches.add_norm_quant(x, residual, norm, format, keep)
    return out, out.normed, out.residual


class Decoder:
    """A transformers causal language model's weights, with a cache of `slots` sequences."""

    def __init__(self, model: Any, weights: Weights, slots: int, slot_rows: int) -> None:
        config, body, device = model.config, model.model, weights.generator.device
        self.pages = Pages(slots, slot_rows, device)
        table = rope_table_for(config, slot_rows, device)
        rows = self.pages.rows
        self.layers = [Layer(layer, config, weights, table, rows) for layer in body.layers]
        self.embedding = weights.tensor(body.embed_tokens.weight, std=1.0)
        tied = model.lm_head.weight is body.embed_tokens.weight  # whatever the config says
        self.head = self.embedding if tied else weights.tensor(model.lm_head.weight)
        self.norm = weights.norm(body.norm)
        granite = config.model_type == "granitemoe"  # other families ignore these two fields
        self.embedding_multiplier = config.embedding_multiplier if granite else 1
        self.logit_divisor = config.logits_scaling if granite else 1

    def hidden(self, tokens: Tensor, batch: Batch, switches: LayerSwitches) -> Tensor:
        """The last layer's output [tokens, width], before the final norm."""
        x = self.embedding[tokens] * self.embedding_multiplier
        if batch.decode and DECODE_LAYER in switches.ops and len(x) <= MAX_TOKENS:
            for layer in self.layers:
                x = layer.decode(x, batch, switches)
            return x
        residual = torch.zeros_like(x)
        for layer in self.layers:
            x, residual = layer(x, residual, batch, switches)
        return x + residual

    def scores(self, hidden: Tensor) -> Tensor:
        """The logits times `logit_divisor`, which does not move their argmax."""
        return functional.linear(
            functional.rms_norm(hidden, hidden.shape[1:], *self.norm[:2]), self.head
        )
