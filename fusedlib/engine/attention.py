"""Attention blocks, built from transformers' modules: grouped-query and latent (MLA)."""

from typing import Any

import torch
from torch import Tensor

from fusedlib import layers
from fusedlib.engine import unfused
from fusedlib.engine.cache import Batch, Cache
from fusedlib.engine.switches import LayerSwitches
from fusedlib.engine.weights import Weights
from fusedlib.evidence.model_records import DECODE_LAYER
from fusedlib.reference.formats import Quantized
from fusedlib.reference.weights import Norm


class Attention:
    """Grouped-query attention, with q, k and v from one GEMM."""

    def __init__(self, module: Any, weights: Weights, table: Tensor, cache: Cache) -> None:
        self.table, self.cache, self.scale = table, cache, module.scaling
        self.head_dim, self.kv_heads = module.head_dim, cache.keys.shape[1]
        self.heads = module.q_proj.out_features // self.head_dim
        self.input = weights.linear(module.q_proj, module.k_proj, module.v_proj)
        self.output = weights.linear(module.o_proj)
        self.norm_before = self._head_norm(module, weights, "q_norm", "k_norm")
        self.norms_after = [
            weights.norm(getattr(module, name))
            for name in ("query_layernorm", "key_layernorm")
            if hasattr(module, name)
        ]

    def _head_norm(self, module: Any, weights: Weights, *names: str) -> Norm | None:
        """q's norm and k's as one, whose weight has a row for each head."""
        if not hasattr(module, names[0]):
            return None
        q, k = (weights.norm(getattr(module, name)) for name in names)
        rows = [q.weight.expand(self.heads, -1), k.weight.expand(self.kv_heads, -1)]
        return Norm(torch.cat(rows), q.eps)

    def block(self, norm: Norm, multiplier: float) -> layers.Attention:
        """The same weights, as `attention_block` takes them."""
        both = self.norm_before
        q_norm, k_norm = (both and Norm(both.weight[head], both.eps) for head in (0, -1))
        return layers.Attention(
            norm, self.input.weight, self.output.weight, self.heads, self.kv_heads, self.scale,
            self.table, "neox", q_norm, k_norm, multiplier,
        )  # fmt: skip

    def obstacle(self, fusion: str) -> str | None:
        """Why the fusion does not suit this block; None if it does."""
        if fusion == "mla_norm_quant":
            return "the attention is not MLA"
        if fusion == "qk_norm_rope" and not self.norm_before:
            return "q and k are normalised " + ("after RoPE" if self.norms_after else "nowhere")
        if fusion in ("rope_cache", DECODE_LAYER) and self.norms_after:
            return "k is normalised between RoPE and the cache"
        if fusion == DECODE_LAYER and not self.cache.suits_triton:
            return f"decode_attention takes no heads of {self.head_dim} channels"
        return None

    def __call__(self, x: Tensor | Quantized, batch: Batch, switches: LayerSwitches) -> Tensor:
        qkv = switches.linear(self.input, x).unflatten(1, (-1, self.head_dim))
        if self.norms_after:
            q, k = switches.rotate(batch.positions, qkv, self.table, self.heads, None)
            q_norm, k_norm = self.norms_after
            q, k = unfused.norm(q, **q_norm._asdict()), unfused.norm(k, **k_norm._asdict())
            batch.write(self.cache, qkv[:, -self.kv_heads :], k)
        else:
            q = switches.rotate_and_cache(batch, qkv, self.table, self.norm_before, self.cache)
        out = batch.attend(self.cache, q, self.scale)
        return switches.linear(self.output, out)


class LatentAttention:
    """DeepSeek's MLA. Keys and values are cached per head, since fused attention needs them so."""

    def __init__(self, module: Any, weights: Weights, table: Tensor, cache: Cache) -> None:
        self.table, self.cache, self.scale = table, cache, module.scaling
        self.heads, self.unrotated = module.num_heads, module.qk_nope_head_dim
        pairs = module.config.model_type == "deepseek_v2" or module.config.rope_interleave
        self.style = "gptj" if pairs else "neox"
        q_input = module.q_a_proj if module.q_lora_rank else module.q_proj
        self.widths = [q_input.out_features, module.kv_lora_rank, module.qk_rope_head_dim]
        self.input = weights.linear(q_input, module.kv_a_proj_with_mqa)
        self.q_up = None
        if module.q_lora_rank:
            self.q_norm = weights.norm(module.q_a_layernorm)
            self.q_up = weights.linear(module.q_b_proj)
        self.kv_norm = weights.norm(module.kv_a_layernorm)
        # Servers fold this matrix into attention unquantised.
        self.kv_up = weights.linear(module.kv_b_proj, quantized=False)
        self.output = weights.linear(module.o_proj)

    def obstacle(self, fusion: str) -> str | None:
        """Why the fusion does not suit this block; None if it does."""
        if fusion == "qk_norm_rope":
            return "MLA normalises its latents, not its heads"
        if fusion == DECODE_LAYER:
            return "attention is MLA, so only the MLP or the experts run as a block"
        if fusion == "rope_cache":
            return "the engine caches MLA's expanded keys and values, not its latent"
        if fusion == "mla_norm_quant" and not self.q_up:
            return "the model has no query latent"
        if fusion == "mla_norm_quant" and self.q_up and not self.q_up.format:
            return "q_b_proj is not quantised"
        return None

    def __call__(self, x: Tensor | Quantized, batch: Batch, switches: LayerSwitches) -> Tensor:
        q, latent, k_tail = switches.linear(self.input, x).split(self.widths, 1)
        if self.q_up and (format := self.q_up.format):
            codes, latent = switches.norm_latents(q, latent, self.q_norm, self.kv_norm, format)
            q = switches.linear(self.q_up, codes)
        else:
            latent = unfused.norm(latent, **self.kv_norm._asdict())
            q = self.q_up(unfused.norm(q, **self.q_norm._asdict())) if self.q_up else q
        q = q.unflatten(1, (self.heads, -1))
        q, k_tail = switches.rotate_tail(
            batch.positions, q, k_tail[:, None], self.table, self.style
        )
        kv = self.kv_up(latent).unflatten(1, (self.heads, -1))
        v = kv[..., self.unrotated :]
        batch.write(self.cache, v, kv[..., : self.unrotated], k_tail)
        out = batch.attend(self.cache, q, self.scale)
        return switches.linear(self.output, out[..., -v.shape[-1] :])
