import json

import pytest
import torch
import transformers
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
    for key in [key for key in state if "_proj" in key and "bias" not in key and skip not in key]:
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


def add_tensors(folder, **tensors):
    save_file(load_file(folder / "model.safetensors") | tensors, folder / "model.safetensors")


def test_a_head_of_its_own_is_used_though_the_config_ties_it(tiny, tmp_path):
    model = tiny("llama", tie_word_embeddings=True)
    model.save_pretrained(tmp_path)
    add_tensors(tmp_path, **{"lm_head.weight": torch.randn_like(model.lm_head.weight)})
    expected = type(model).from_pretrained(tmp_path)(torch.tensor([TOKENS])).logits[0]
    found = Engine(tmp_path, quant=None, **EXACT).arm().logits(TOKENS)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    assert not torch.allclose(found, model(torch.tensor([TOKENS])).logits[0], atol=1e-2)


@pytest.mark.parametrize(
    ("recipe", "cause"),
    [
        (None, r"does not account for, such as .*weight_scale"),  # ModelOpt's is in another file
        ({"transform_config": {"config_groups": {"u": {"type": "hadamard"}}}}, "transform_config"),
        (
            {"config_groups": {"0": {"weights": CHANNELS["weights"] | {"strategy": "group"}}}},
            "not per tensor, channel or 128 x 128 block",
        ),
    ],
)
def test_fp8_weights_that_mean_something_else_are_refused(tiny, tmp_path, recipe, cause):
    save_fp8(tiny("llama"), tmp_path, "fp8_per_token")
    set_recipe(tmp_path, recipe and RECIPES["fp8_per_token"] | recipe)
    with pytest.raises(InputError, match=cause):
        Engine(tmp_path, **EXACT)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("mlp.up_proj.weight_zero_point", "does not account for"),
        ("mlp.up_proj.pre_quant_scale", "does not account for"),
        ("mlp.up_proj.weight_scale", r"has scales \[3, 2\]"),
    ],
)
def test_no_tensor_of_a_checkpoint_goes_unused(tiny, tmp_path, name, cause):
    save_fp8(tiny("llama"), tmp_path, "fp8_per_token")
    add_tensors(tmp_path, **{f"model.layers.0.{name}": torch.ones(3, 2)})
    with pytest.raises(InputError, match=cause):
        Engine(tmp_path, **EXACT)


def test_a_quantised_model_in_memory_is_refused(tiny):
    model = tiny("llama")
    model.config.quantization_config = transformers.FineGrainedFP8Config()
    model.model.layers[0].mlp.up_proj.register_buffer("weight_scale_inv", torch.ones(1, 1))
    with pytest.raises(InputError, match=r"up_proj\.weight_scale_inv"):
        Engine(model, **EXACT)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"is_causal": False}, "is_causal is false"),
        (
            {
                "max_position_embeddings": 8,
                "rope_parameters": {"rope_type": "dynamic", "factor": 2.0},
            },
            "past 8 the model's dynamic NTK",
        ),
    ],
)
def test_attention_that_the_engine_would_compute_differently_is_refused(tiny, fields, cause):
    with pytest.raises(InputError, match=cause):
        Engine(tiny("llama", **fields), **EXACT)


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("llama", {"embedding_multiplier": 2.0, "logits_scaling": 3.0}),
        ("deepseek_v2", {"rope_interleave": False}),
    ],
)
def test_a_field_that_the_family_ignores_in_transformers_is_ignored(tiny, family, fields):
    model = tiny(family, **fields)
    found = Engine(model, quant=None, **EXACT).arm().logits(TOKENS)
    torch.testing.assert_close(found, model(torch.tensor([TOKENS])).logits[0], rtol=1e-4, atol=1e-4)


@pytest.mark.filterwarnings("ignore:Initializing zero-element")
@pytest.mark.parametrize(
    "fields",
    [
        {"v_head_dim": 32},
        {"mlp_bias": True, "n_shared_experts": 0},
        {"topk_group": 0},
        {"num_hidden_layers": 0},
    ],
    ids=str,
)
def test_sizes_that_the_engine_cannot_serve_are_refused_by_name(tiny, fields):
    with pytest.raises(InputError, match=next(iter(fields))):
        Engine(tiny("deepseek_v2", **fields), **EXACT)


def test_a_model_that_was_edited_in_memory_is_refused(tiny):
    model = tiny("llama").half()
    Engine(model.bfloat16().float(), **EXACT)
    model.config.rope_parameters["rope_theta"] *= 2
    with pytest.raises(InputError, match="RoPE was built from other values"):
        Engine(model, **EXACT)
    model.model.layers[1].mlp.act_fn = torch.nn.GELU()
    with pytest.raises(InputError, match=r"layers\.1\.mlp\.act_fn"):
        Engine(model, **EXACT)


@pytest.fixture(params=["folder", "hub name"])
def published(request, tmp_path, monkeypatch):
    """An empty folder for a checkpoint, and the name that leads to it."""
    if request.param == "folder":
        return tmp_path, str(tmp_path)
    repository, commit = tmp_path / "models--org--tiny", "a" * 40
    for folder in "refs", f"snapshots/{commit}":
        (repository / folder).mkdir(parents=True)
    (repository / "refs" / "main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    return repository / "snapshots" / commit, "org/tiny"


def test_an_fp8_checkpoint_ends_at_the_tokens_of_its_generation_config(tiny, published):
    folder, name = published
    save_fp8(tiny("llama", eos_token_id=7), folder, "fp8_per_token")
    (folder / "generation_config.json").write_text('{"eos_token_id": [7, 9]}')
    assert Engine(name, **EXACT).eos_ids == {7, 9}
    (folder / "generation_config.json").unlink()
    assert Engine(name, **EXACT).eos_ids == {7}


def test_weights_that_only_modelopts_own_file_describes_are_refused(tiny, published):
    folder, name = published
    save_fp8(tiny("llama"), folder, "fp8_per_token")
    set_recipe(folder, None)
    (folder / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    with pytest.raises(InputError, match=r"does not account for, such as .*weight_scale"):
        Engine(name, **EXACT)
    packed = torch.zeros(96, 32, dtype=torch.uint8)
    add_tensors(folder, **{"model.layers.0.mlp.up_proj.weight": packed})
    with pytest.raises(InputError, match=r"up_proj\.weight as \[96, 32\], but .* \[96, 64\]"):
        Engine(name, **EXACT)


def test_a_checkpoint_that_is_there_is_not_said_to_be_out_of_reach(tiny, published):
    folder, name = published
    tiny("llama").save_pretrained(folder)
    (folder / "model.safetensors").write_text("{")
    with pytest.raises(InputError, match="cannot be loaded"):
        Engine(name, **EXACT)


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
