"""A tiny Qwen3 with seeded weights, saved as a checkpoint with static FP8 linear layers."""

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast, Qwen3Config, Qwen3ForCausalLM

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

    tokenizer = Tokenizer(models.WordLevel({f"w{i}": i for i in range(VOCAB)}, unk_token="w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return folder
