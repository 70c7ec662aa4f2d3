"""Tiny models: a Qwen3 checkpoint with static FP8 layers, and a config of each family."""

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    PreTrainedTokenizerFast,
    Qwen3Config,
    Qwen3ForCausalLM,
)
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

VOCAB = 256
FP8 = {"num_bits": 8, "type": "float", "strategy": "tensor", "symmetric": True, "dynamic": False}
QUANTIZATION = {
    "quant_method": "compressed-tensors",
    "format": "float-quantized",
    "ignore": ["lm_head"],
    "config_groups": {"all": {"targets": ["Linear"], "weights": FP8, "input_activations": FP8}},
}


def write_qwen3(folder):
    torch.manual_seed(0)
    config = Qwen3Config(
        vocab_size=VOCAB, hidden_size=128, intermediate_size=256, num_hidden_layers=2,
        num_attention_heads=4, num_key_value_heads=2, head_dim=32, max_position_embeddings=256,
        initializer_range=0.1, architectures=["Qwen3ForCausalLM"], dtype="float32",
    )  # fmt: skip
    tensors = {}
    for name, weight in Qwen3ForCausalLM(config).state_dict().items():
        if name.endswith("_proj.weight"):
            tensors[name] = (weight * 256).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale"] = torch.tensor([1 / 256])
            tensors[name.replace("weight", "input_scale")] = torch.tensor([1 / 16])
        else:
            tensors[name] = torch.rand_like(weight) + 0.5 if "norm" in name else weight
    config.quantization_config = QUANTIZATION
    config.save_pretrained(folder)
    save_file(tensors, folder / "model.safetensors")
    return write_tokenizer(folder)


def write_tokenizer(folder):
    tokenizer = Tokenizer(models.WordLevel({f"w{i}": i for i in range(VOCAB)}, unk_token="w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return folder


SIZES = {
    "vocab_size": VOCAB, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "dtype": "bfloat16",
    "max_position_embeddings": 256, "bos_token_id": 1, "eos_token_id": 2,
}  # fmt: skip
_EXPERTS = {"moe_intermediate_size": 64, "num_experts_per_tok": 2}
_SHARED = _EXPERTS | {"n_routed_experts": 8, "n_shared_experts": 1, "first_k_dense_replace": 1}
_GRANITE = {"residual_multiplier": 0.5, "embedding_multiplier": 3.0, "attention_multiplier": 0.1}
_WINDOWS = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 20}
_HYBRID = {
    "layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2,
    "linear_num_value_heads": 4, "linear_key_head_dim": 16, "linear_value_head_dim": 16,
    "mamba_ssm_dtype": "float32", "rope_parameters": {
        "rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5,
        "mrope_interleaved": True, "mrope_section": [3, 3, 2],
    },
}  # fmt: skip
FAMILIES = {
    "qwen3": {},
    "llama": {"attention_bias": True, "mlp_bias": True},
    "qwen2": {},
    "mistral": {"sliding_window": None},
    "granite": _GRANITE,
    "qwen3_moe": _EXPERTS | {"num_experts": 8, "norm_topk_prob": True},
    "mixtral": {"num_local_experts": 4},
    "granitemoe": _GRANITE | {"num_local_experts": 8},
    "glm4_moe": _SHARED
    | {"n_group": 2, "topk_group": 1, "routed_scaling_factor": 2.5, "use_qk_norm": True},
    "deepseek_v2": _SHARED
    | {
        "q_lora_rank": None, "kv_lora_rank": 32, "qk_nope_head_dim": 32, "qk_rope_head_dim": 32,
        "v_head_dim": 32, "num_key_value_heads": 4, "n_group": 1, "topk_group": 1,
    },
    "qwen3_5_text": _HYBRID,
    "qwen3_5_moe_text": _HYBRID | _EXPERTS
    | {"num_experts": 8, "shared_expert_intermediate_size": 64},
    "gpt_oss": _WINDOWS | {"num_local_experts": 8, "num_experts_per_tok": 2, "pad_token_id": 0},
    "gemma3_text": _WINDOWS | {"query_pre_attn_scalar": 24},
}  # fmt: skip


def write_config(folder, family, **fields):
    """A tiny model with no weights, for vLLM's dummy loader."""
    config = AutoConfig.for_model(family, **(SIZES | FAMILIES[family] | fields))
    config.architectures = [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[family]]
    config.save_pretrained(folder)
    return folder


WRAPPERS = {
    "qwen3_5_moe": {"depth": 1, "num_heads": 2, "out_hidden_size": 128},
    "gemma3": {"num_hidden_layers": 1, "num_attention_heads": 2},
}


def write_wrapped(folder, family):
    """As the published checkpoints are: the text model beside a vision tower."""
    text = SIZES | FAMILIES[f"{family}_text"] | {"max_position_embeddings": 80}
    vision = WRAPPERS[family] | {"hidden_size": 32, "intermediate_size": 32}
    config = AutoConfig.for_model(family, text_config=text, vision_config=vision, dtype="bfloat16")
    config.architectures = [MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES[family]]
    config.save_pretrained(folder)
    return folder


def write_checkpoint(folder, family, **fields):
    """A float32 model in which every norm, bias, sink and gate matters."""
    torch.manual_seed(0)
    config = AutoConfig.from_pretrained(write_config(folder, family, dtype="float32", **fields))
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    for name, tensor in model.requires_grad_(False).named_parameters():
        if tensor.dim() == 1:
            tensor.add_(torch.randn_like(tensor), alpha=1 if "sinks" in name else 0.2)
        else:
            tensor.normal_(0, 0.4 if "conv" in name else 0.1)
    model.save_pretrained(folder)
    return model.eval()
