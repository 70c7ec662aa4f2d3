"""Which models and batches `decode_layer` serves, in any engine. It does not import torch."""

import os
from typing import Any

from fusedlib.errors import InputError, Unavailable
from fusedlib.evidence.model_records import DECODE_LAYER

DENSE_LIMIT = 32
MOE_LIMIT = 64
"""The most tokens in a step that takes the chain. Above that, the engine's kernels are as fast."""
_HIGHEST_LIMIT = 256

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


def batch_limit(moe: bool) -> int:
    if not (text := os.environ.get("FUSEDLIB_MAX_BATCH", "").strip()):
        return MOE_LIMIT if moe else DENSE_LIMIT
    if not (text.isdecimal() and 1 <= int(text) <= _HIGHEST_LIMIT):
        raise InputError(f"FUSEDLIB_MAX_BATCH must be from 1 to {_HIGHEST_LIMIT}; got {text!r}")
    return int(text)
