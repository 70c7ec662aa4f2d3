"""How far rounding activations to FP8 moves the logits of a random Qwen3.5 MoE, on a CPU.

Usage: python tools/fp8_drift.py --layers 40

Stock vLLM rounds them and our GEMV does not, so two right arms differ by about this much. Only
transformers' own code runs, at the model's depth and routing but with narrow layers.
"""

from functools import partial
from typing import Any
from unittest.mock import patch

import torch
import typer
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM

from fusedlib import quantize
from fusedlib.models import read_config
from fusedlib.plugins import random_weights
from fusedlib.study.models.logits import divergence

_NARROW = {
    "hidden_size": 256, "moe_intermediate_size": 128, "shared_expert_intermediate_size": 128,
    "num_attention_heads": 4, "linear_num_key_heads": 2, "linear_num_value_heads": 4,
    "vocab_size": 32768, "dtype": "float32",
}  # fmt: skip
_UNQUANTISED = ("lm_head", "in_proj_a", "in_proj_b", "expert_gate")
_PROMPT = _COMPARED = 128


def narrow_model(layers: int) -> Any:
    config: dict[str, Any] = read_config("Qwen3.5-35B-A3B-FP8") | _NARROW
    config["num_hidden_layers"] = layers
    config["layer_types"] = config["layer_types"][:layers]
    del config["quantization_config"]
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config))
    with patch.object(random_weights, "adds_one", lambda n: type(n).__name__.endswith("RMSNorm")):
        random_weights.fill(model)
    return model


def round_input(_: nn.Module, given: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    groups = quantize(given[0].reshape(-1, 128), quant="fp8_per_token")
    return groups.dequantize().view_as(given[0]), *given[1:]


@torch.no_grad()
def main(layers: int = 40) -> None:
    model, random = narrow_model(layers), torch.Generator().manual_seed(0)
    ids = torch.randint(model.config.vocab_size, (1, _PROMPT + _COMPARED), generator=random)
    run = partial(model, ids, use_cache=False, logits_to_keep=_COMPARED)
    exact = run().logits[0]
    for name, module in model.named_modules():
        quantised = isinstance(module, nn.Linear) and not name.endswith(_UNQUANTISED)
        if quantised or name.endswith(".experts"):
            module.register_forward_pre_hook(round_input)
    mean_kl, _, same = divergence(exact, run().logits[0])
    print(f"{layers} layers: mean KL {mean_kl:.2g}, same top token {same:.0%}")


if __name__ == "__main__":
    typer.run(main)
