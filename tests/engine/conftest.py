import pytest
import torch
import transformers

COMMON = {
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.15,
    "eos_token_id": None,
}
MOE = {"moe_intermediate_size": 32, "num_experts_per_tok": 3}
GROUPS = MOE | {"n_routed_experts": 16, "n_group": 4, "topk_group": 2, "first_k_dense_replace": 1}
GROUPS |= {"routed_scaling_factor": 2.5}
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 16}
MLA = GROUPS | {"num_key_value_heads": 4, "q_lora_rank": 48, "kv_lora_rank": 32}
MLA |= {"qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 16}
MLA |= {"max_position_embeddings": 128, "rope_parameters": YARN | {"mscale_all_dim": 0.7}}
ALPHA = {"head_dim": 16, "rope_parameters": {"rope_type": "dynamic", "alpha": 50.0, "factor": 1.0}}
GRANITE = {"residual_multiplier": 0.22, "embedding_multiplier": 3.0, "logits_scaling": 6.0}
GRANITE |= {"attention_multiplier": 0.1, "num_local_experts": 8, "num_experts_per_tok": 3}

MODELS = {
    "llama": ("llama", {"tie_word_embeddings": True, "mlp_bias": True}),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "qwen3_moe": ("qwen3_moe", MOE | {"num_experts": 8, "norm_topk_prob": True}),
    "glm4_moe": ("glm4_moe", GROUPS | {"use_qk_norm": True, "attention_bias": True}),
    "deepseek_v2_lite": ("deepseek_v2", MLA | {"q_lora_rank": None, "attention_bias": True}),
    "deepseek_v2": ("deepseek_v2", MLA | {"topk_method": "group_limited_greedy"}),
    "deepseek_v3": ("deepseek_v3", MLA),
    "deepseek_v3_neox": ("deepseek_v3", MLA | {"rope_interleave": False}),
    "hunyuan_dense": ("hunyuan_v1_dense", ALPHA),
    "hunyuan_moe": ("hunyuan_v1_moe", ALPHA | {"num_experts": 8, "moe_topk": 3}),
    "granitemoe": ("granitemoe", GRANITE),
}


@pytest.fixture(params=MODELS)
def family(request):
    return request.param


@pytest.fixture
def tiny():
    """Makes a small transformers model in which no norm weight or bias is trivial."""

    def make(family, **changes):
        model_type, fields = MODELS[family]
        config = transformers.AutoConfig.for_model(model_type, **COMMON | fields | changes)
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
        for tensor in model.state_dict().values():
            if tensor.ndim == 1:
                tensor += 0.2 * torch.randn_like(tensor)
            elif not tensor.any():
                tensor.normal_(std=0.15)
        return model

    return make
