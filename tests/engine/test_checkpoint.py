import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from fusedlib.engine import Engine, fused_ops
from fusedlib.engine.weights import SCALINGS
from fusedlib.errors import InputError
from fusedlib.reference.weights import Weight

EXACT = {"dtype": torch.float32, "device": "cpu", "context": 16}
TOKENS = [5, 81, 17, 3]
WIDE = {"q_lora_rank": 128, "intermediate_size": 256, "moe_intermediate_size": 128}
CHANNELS = {"weights": {"type": "float", "num_bits": 8, "strategy": "channel"}}
RECIPES = {
    "fp8_per_group": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    "fp8_per_token": {"quant_method": "compressed-tensors", "config_groups": {"0": CHANNELS}},
}


def set_recipe(folder, recipe):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": recipe}))


def save_fp8(model, folder, quant, skip="no layer"):
    """Save in a published FP8 layout, with scales that requantising would not find again."""
    model.save_pretrained(folder)
    set_recipe(folder, RECIPES[quant])
    state = load_file(folder / "model.safetensors")
    for key in [key for key in state if "_proj" in key and skip not in key]:
        codes, scales = Weight.quantize(state[key], SCALINGS[quant])[:2]
        state[key] = (codes.float() * 0.75).to(codes.dtype)
        suffix = "_scale_inv" if quant == "fp8_per_group" else "_scale"
        state[key + suffix] = (scales / 0.75).contiguous()
    save_file(state, folder / "model.safetensors")
    return state


def test_a_folder_gives_the_logits_of_the_model_saved_in_it(family, tiny, tmp_path):
    model = tiny(family)
    model.save_pretrained(tmp_path)
    arm = Engine(tmp_path, quant=None, **EXACT).arm()
    expected = model(torch.tensor([TOKENS])).logits[0]
    torch.testing.assert_close(arm.logits(TOKENS), expected, rtol=1e-4, atol=1e-4)
    assert arm.subject().pretrained


@pytest.mark.parametrize(
    ("quant", "suffix"), [("fp8_per_group", "_scale_inv"), ("fp8_per_token", "_scale")]
)
def test_an_fp8_checkpoint_keeps_its_own_codes_and_scales(quant, suffix, tiny, tmp_path):
    state = save_fp8(tiny("deepseek_v3", **WIDE), tmp_path, quant)
    engine = Engine(tmp_path, **EXACT)

    def stored(name):  # each of these weights is one block, or has a scale for each row
        key = f"model.layers.1.{name}.weight"
        return state[key].float() * state[key + suffix]

    layer = engine.decoder.layers[1]
    assert engine.quant == quant
    assert torch.equal(layer.attention.q_up.weight.dequantize(), stored("self_attn.q_b_proj"))
    assert torch.equal(layer.experts.down[11], stored("mlp.experts.11.down_proj"))


def test_the_mla_switch_leaves_a_layer_that_the_checkpoint_did_not_quantise(tiny, tmp_path):
    save_fp8(tiny("deepseek_v3", **WIDE), tmp_path, "fp8_per_group", skip="1.self_attn.q_b_proj")
    engine = Engine(tmp_path, **EXACT)
    on = engine.arm(fused_ops("mla_norm_quant"))
    torch.testing.assert_close(on.logits(TOKENS), engine.arm().logits(TOKENS))
    assert on.subject().notes[-1].endswith("plain path in layer 1: q_b_proj is not quantised.")


def test_other_quantised_checkpoints_are_refused(tiny, tmp_path):
    tiny("llama").save_pretrained(tmp_path)
    set_recipe(tmp_path, {"quant_method": "awq"})
    with pytest.raises(InputError, match="awq weights are not FP8"):
        Engine(tmp_path, **EXACT)


def test_a_missing_weight_is_an_error_and_never_random(tiny, tmp_path):
    tiny("llama").save_pretrained(tmp_path)
    state = load_file(tmp_path / "model.safetensors")
    del state["model.norm.weight"]
    save_file(state, tmp_path / "model.safetensors")
    with pytest.raises(InputError, match=r"lacks 1 weights, such as model\.norm\.weight"):
        Engine(tmp_path, **EXACT)


@pytest.mark.parametrize("file", ["config.json", "model.safetensors"])
def test_a_damaged_folder_is_named(file, tiny, tmp_path):
    tiny("llama").save_pretrained(tmp_path)
    (tmp_path / file).write_text("{")
    with pytest.raises(InputError, match=f"{tmp_path.name} cannot be loaded"):
        Engine(tmp_path, **EXACT)
