"""Which models and batches `decode_layer` serves, in any engine. It does not import torch."""

import os
from collections.abc import Mapping
from typing import Any

from fusedlib.errors import InputError, Unavailable
from fusedlib.evidence.model_records import DECODE_LAYER
from fusedlib.limits import HEAD_DIMS, MOST_TOKENS_EACH

LIMIT = 32
"""The most tokens in a step that takes the chain: the largest batch with a recorded gain."""
_HIGHEST_LIMIT = 256
_TOKENS_AN_EXPERT = 4
"""Above this mean, `experts` takes a wider tile, whose only recorded timing is a loss."""
_FEW_EXPERTS_LIMIT = 8
"""For a model that would pass that mean: the largest batch with a recorded gain, on Mixtral."""

MODEL_TYPES = (
    "deepseek_v2", "deepseek_v3", "glm4_moe", "granite", "granitemoe", "llama", "mistral",
    "mixtral", "qwen2", "qwen3", "qwen3_moe",
)  # fmt: skip
"""Families whose layer is norm, attention, add, then norm, MLP or MoE, add."""
VLLM_TYPES = (
    "gemma3", "gemma3_text", "gpt_oss", "qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text",
    "qwen3_5_text",
)  # fmt: skip
"""Those with windows or a recurrent state, whose caches only the vLLM plugin reads."""
TEXT_ONLY = "--language-model-only"


def refusal(reason: str) -> Unavailable:
    return Unavailable(f"FUSEDLIB_FUSIONS: cannot hook {DECODE_LAYER}: {reason}")


def check_model(config: Any, float16: bool, engine: str = "vLLM") -> None:
    """Refuse, from its transformers config, a model whose layers are wired in another way."""
    known = MODEL_TYPES + VLLM_TYPES * (engine == "vLLM")
    if config.model_type not in known:
        raise refusal(f"in {engine} it knows {', '.join(known)}, and not {config.model_type}")
    for field in ("llama_4_scaling", "ada_rms_norm_t_cond", "layer_scale"):
        if getattr(getattr(config, "text_config", config), field, None):
            raise refusal(f"the model's config has {field}, which the chain does not compute")
    if config.model_type.startswith("deepseek") and float16:
        raise refusal("in float16, DeepSeek rescales its residual stream; use bfloat16")


def check_features(unserved: Mapping[str, object]) -> None:
    """Refuse the first of these features that is in use."""
    for feature, used in unserved.items():
        if used:
            raise refusal(f"it does not serve {feature}")


def unserved_drafts(drafts: int, engine: str) -> dict[str, object]:
    """For `check_features`, given the speculative tokens of a request."""
    return {
        f"speculative decoding in {engine}": drafts and engine != "vLLM",
        f"more than {MOST_TOKENS_EACH - 1} speculative tokens": drafts >= MOST_TOKENS_EACH,
    }


def unserved_images(bidirectional: bool, attention: str | None) -> dict[str, object]:
    """For `check_features`, given whether image tokens attend both ways, and vLLM's back end."""
    return {
        f"this model's image prompts on vLLM's default attention; pass {TEXT_ONLY} or "
        "--attention-backend TRITON_ATTN": bidirectional and attention != "TRITON_ATTN"
    }


def attention_obstacles(
    engine: str, head_dim: int, windowed: bool, soft_cap: float | None
) -> dict[str, object]:
    """Reasons to leave an attention block to the engine, each with whether it holds."""
    return {
        "it has a sliding window": windowed and engine != "vLLM",
        "it caps its logits": soft_cap,
        f"its heads have {head_dim} channels": head_dim not in HEAD_DIMS,
    }


def batch_limit(experts: int = 0, top_k: int = 0) -> int:
    """The most tokens in a step, for a model whose tokens each take `top_k` of so many experts."""
    if not (text := os.environ.get("FUSEDLIB_MAX_BATCH", "").strip()):
        return LIMIT if LIMIT * top_k <= _TOKENS_AN_EXPERT * experts else _FEW_EXPERTS_LIMIT
    if not (text.isdecimal() and 1 <= int(text) <= _HIGHEST_LIMIT):
        raise InputError(f"FUSEDLIB_MAX_BATCH must be from 1 to {_HIGHEST_LIMIT}; got {text!r}")
    return int(text)
