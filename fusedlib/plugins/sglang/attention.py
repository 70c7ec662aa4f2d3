"""Hooks for SGLang's RoPE layers, and for attention that normalises q and k before RoPE."""

from typing import Any

from torch import Tensor

from fusedlib.ops.qk_norm_rope import qk_norm_rope_
from fusedlib.ops.rope import rope_
from fusedlib.plugins.layers import (
    around,
    check_plain_norms,
    definer,
    is_rotary,
    rope_inputs,
    rotate,
)
from fusedlib.plugins.sites import Left


def rope(layer: Any, backend: str) -> bool:
    if not is_rotary(layer):
        return False
    table, style = rope_inputs(layer)

    def forward(
        original: Any,
        positions: Tensor,
        query: Tensor,
        key: Tensor,
        offsets: Tensor | None = None,
        fused_set_kv_buffer_arg: Any = None,
    ) -> Any:
        if fused_set_kv_buffer_arg is not None:  # one launch of SGLang's does both
            return original(positions, query, key, offsets, fused_set_kv_buffer_arg)
        return rotate(
            rope_, positions, query, key, table(), layer.head_size, offsets, style=style,
            backend=backend,
        )  # fmt: skip

    around(layer, "forward", forward)
    return True


def qk_norm_rope(layer: Any, backend: str) -> bool:
    if not all(hasattr(layer, name) for name in ("q_norm", "k_norm", "rotary_emb")):
        return False
    check_plain_norms(layer.q_norm, layer.k_norm)
    table, style = rope_inputs(layer.rotary_emb)

    def split(qkv: Tensor, positions: Tensor) -> Any:
        qk_norm_rope_(
            positions, qkv, table(), layer.q_norm.weight, layer.k_norm.weight,
            num_q_heads=layer.num_heads, num_kv_heads=layer.num_kv_heads,
            eps=layer.q_norm.variance_epsilon, style=style, backend=backend,
        )  # fmt: skip
        return qkv.split([layer.q_size, layer.kv_size, layer.kv_size], -1)

    def qwen3(positions: Tensor, hidden_states: Any, forward_batch: Any = None) -> Any:
        return split(layer.qkv_proj(hidden_states)[0], positions)

    def qwen3_moe(qkv: Tensor, positions: Tensor, forward_batch: Any) -> Any:
        if hasattr(layer, "_used_fused_qk_norm_rope_last_call"):  # SGLang 0.5
            layer._used_fused_qk_norm_rope_last_call = True  # or attention skips the cache write
            return split(qkv, positions)
        return *split(qkv, positions), None  # no positions are left for attention to apply

    def glm4_moe(positions: Tensor, hidden_states: Any, forward_batch: Any) -> Any:
        if not len(hidden_states[0] if isinstance(hidden_states, tuple) else hidden_states):
            return hidden_states, forward_batch, None
        return None, forward_batch, (*qwen3(positions, hidden_states), forward_batch)

    for owner, method, hook in (
        ("Qwen3Attention", "forward_prepare_native", qwen3),
        ("Qwen3MoeAttention", "apply_qk_norm_rope", qwen3_moe),
        ("Glm4MoeAttention", "forward_prepare", glm4_moe),
    ):
        if definer(layer, method) == owner:
            setattr(layer, method, hook)
            return True
    raise Left(f"{type(layer).__name__} is not the attention of Qwen3, Qwen3-MoE or GLM-4 MoE")
