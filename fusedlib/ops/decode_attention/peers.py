"""`decode_attention` as vLLM runs it: its RoPE and cache write, then paged FlashAttention."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fusedlib.ops.decode_attention.reference import last_slots
from fusedlib.peers import Adapter, vllm
from fusedlib.peers.calls import HALVES, Prepared, RopeCache
from fusedlib.peers.loading import need, no_adapter

_GRAPH_SPLITS = 32
"""vLLM's default for `flash_attn_max_num_splits_for_cuda_graph`."""


def _with_vllm(
    rope_cache: Callable[[RopeCache], Prepared[tuple[Tensor, ...]]],
    *,
    block_table: Tensor,
    lengths: Tensor,
    scale: float | None = None,
    tokens_each: int = 1,
    window: int | None = None,
    sinks: Tensor | None = None,
    constant: bool = False,
    **inputs: Any,
) -> Prepared[tuple[Tensor, ...]]:
    """FlashAttention 3's schedule is made once a step for all layers, so it is not timed."""
    flash = vllm.module("vllm_flash_attn")
    need("k" in inputs and "table" in inputs, "vLLM is timed with RoPE and a cache write")
    need("gate" not in inputs and "gemma" not in inputs, "no adapter for gates or 1 + w norms")
    q, keys, values = (inputs[name] for name in ("q", "key_cache", "value_cache"))
    need(q.dtype in HALVES, "FlashAttention needs bfloat16 or float16")
    need(
        keys.dtype == q.dtype,
        "with an FP8 cache FlashAttention also quantises q, and is less exact",
    )
    (tokens, heads, head_dim), (_, block_size, kv_heads, _) = q.shape, keys.shape
    need(block_size % 16 == head_dim % 8 == 0, "vLLM needs blocks of 16 and heads of 8 channels")
    need(lengths.all(), "vLLM is not timed with padding rows")
    norm: dict[str, Any] = {"eps": 1e-6} if "q_weight" in inputs else {}
    slots = last_slots(block_table, lengths, block_size, tokens_each)
    write = rope_cache(RopeCache(slots=slots, **norm | inputs))

    starts = torch.arange(0, tokens + 1, tokens_each, dtype=torch.int32, device=q.device)
    options: dict[str, Any] = {"max_seqlen_q": tokens_each, "max_seqlen_k": int(lengths.max())}
    options |= {"cu_seqlens_q": starts, "causal": True}
    if window:
        options["window_size"] = (window - 1, 0)
    if flash.is_fa_version_supported(3):
        options["num_splits"] = _GRAPH_SPLITS
        schedule = flash.get_scheduler_metadata(
            batch_size=len(lengths), num_heads_q=heads, num_heads_kv=kv_heads, headdim=head_dim,
            cache_seqlens=lengths, qkv_dtype=q.dtype, page_size=block_size, **options,
        )  # fmt: skip
        options |= {"scheduler_metadata": schedule, "fa_version": 3}
    if sinks is not None:
        need("fa_version" in options, "only FlashAttention 3 has sinks")
        options["s_aux"] = sinks
    attend = partial(
        flash.flash_attn_varlen_func, k=keys, v=values, seqused_k=lengths, softmax_scale=scale,
        block_table=block_table, out=q.new_empty(q.shape), **options,
    )  # fmt: skip
    return lambda: (attend(write()[0]), keys, values)


ADAPTERS: dict[str, Adapter] = {
    "vllm/fused": partial(_with_vllm, vllm.fused_rope_cache),
    "vllm/unfused": partial(_with_vllm, vllm.unfused_rope_cache),
    "flashinfer": no_adapter("FlashInfer's paged decode"),
    "aiter": no_adapter("aiter's paged attention"),
}
