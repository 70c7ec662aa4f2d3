import copy
import json
from dataclasses import replace
from importlib import import_module

import pytest
import torch
import transformers
from huggingface_hub.errors import LocalEntryNotFoundError

import fusedlib as fl
from fusedlib.errors import InputError, Unavailable
from fusedlib.models import Model, read_config, step_bytes
from fusedlib.ops.catalog import FUSIONS
from fusedlib.study.checks.awkward import PLAIN
from fusedlib.study.checks.check import backend_kernels, check_one

DENSE = {"model_type": "qwen3", "hidden_size": 192, "intermediate_size": 320, "head_dim": 48}
DENSE |= {"num_attention_heads": 12, "num_key_value_heads": 2, "num_hidden_layers": 2}
LATENT = DENSE | {"model_type": "deepseek_v3", "num_key_value_heads": 12, "q_lora_rank": 160}
LATENT |= {"kv_lora_rank": 96, "qk_nope_head_dim": 48, "qk_rope_head_dim": 32, "v_head_dim": 40}
LATENT |= {"first_k_dense_replace": 1, "moe_intermediate_size": 64, "n_routed_experts": 32}
del LATENT["head_dim"]
HYBRID = DENSE | {"model_type": "qwen3_5_text", "linear_num_key_heads": 2}
HYBRID |= {"linear_num_value_heads": 6, "linear_key_head_dim": 24, "linear_value_head_dim": 40}


@pytest.fixture
def saved(tmp_path):
    def save(config):
        (folder := tmp_path / "my model").mkdir(exist_ok=True)
        text = config if isinstance(config, str) else json.dumps(config)
        (folder / "config.json").write_text(text, "utf-8-sig")
        return str(folder)

    return save


def arguments(fusion, case):
    inputs = fusion.inputs(case, 2, device="meta").items()
    return {k: (v.shape, v.stride()) if torch.is_tensor(v) else v for k, v in inputs}


@pytest.mark.parametrize(
    ("name", "model", "ranks", "label", "written_out"),
    [
        ("rms_norm_quant", "Qwen3-14B", 4, "fp8_per_group", "Qwen3-14B fp8_per_group"),
        ("rope", "DeepSeek-V2-Lite", 1, "", "DeepSeek-V2-Lite"),
        ("rope", "Qwen3-235B", 1, "", "Qwen3-235B"),
        ("qk_norm_rope", "GLM-4.6", 8, "", "GLM-4.6 TP 8"),
        ("qk_norm_rope", "Qwen3-14B", 1, "", "Qwen3-14B"),
        ("grouped_topk", "DeepSeek-R1", 8, "", "DeepSeek-V3"),
        ("grouped_topk", "DeepSeek-V2-Lite", 1, "", "DeepSeek-V2-Lite"),
        ("grouped_topk", "GLM-4.6", 1, "", "GLM-4.6"),
        ("grouped_topk", "Qwen3-235B", 1, "", "Qwen3-235B"),
        ("mla_norm_quant", "DeepSeek-R1", 8, "mxfp4", "DeepSeek-R1 mxfp4"),
        ("rope_cache", "Qwen3-14B", 1, "QK-norm", "Qwen3-14B QK-norm"),
        ("rope_cache", "Llama-3-8B", 1, "", "Llama-3-8B"),
        ("silu_mul_quant", "Llama-3-8B", 1, "fp8_static", "Llama-3-8B fp8_static"),
        ("fp8_linear", "Qwen3-14B", 1, "gate and up", "Qwen3-14B gate and up"),
        ("fp8_linear", "Qwen3-14B", 1, "qkv, blocks", "Qwen3-14B qkv, blocks"),
    ],
)
def test_a_config_gives_the_case_that_was_written_out(
    saved, name, model, ranks, label, written_out
):
    fusion, source = FUSIONS[name], saved(read_config(model))
    (read,) = fusion.select(f"{source} {label}".strip(), tensor_parallel=ranks)
    defaults = {"renormalize": True, "scale": 1.0}
    want = arguments(fusion, fusion.select(written_out)[0])
    assert defaults | arguments(fusion, read) == defaults | want
    assert fusion.select(read.name) == [read]


def test_a_gpt_oss_config_gives_the_clamped_mxfp4_experts_that_were_written_out(saved):
    fusion = FUSIONS["experts"]
    (want,) = (case.params for case in fusion.cases if case.model == "gpt-oss-20b")
    assert want in [case.params for case in fusion.select(saved(read_config("gpt-oss-20b")))]


@pytest.mark.parametrize("name", FUSIONS)
def test_every_fusion_runs_one_ranks_shapes_of_a_new_model(saved, name, device):
    fusion = FUSIONS[name]
    kernel = backend_kernels(fusion, ["triton"])["triton"]
    if "constant" in fusion.cases[0].params:  # the interpreter would take minutes at these sizes
        kernel = backend_kernels(fusion, ["reference"])["reference"]
    config = DENSE if name in ("qk_norm_rope", "decode_attention") else LATENT
    config = HYBRID if name == "gated_delta" else config
    for case in fusion.select(saved(config), tensor_parallel=2):
        found = check_one(fusion, "triton", kernel, case, PLAIN, 2, torch.bfloat16, device)
        assert found.status == "passed", found


@pytest.mark.parametrize(("ranks", "heads"), [(1, (12, 2)), (2, (6, 1)), (4, (3, 1))])
@pytest.mark.parametrize(
    "config",
    [
        DENSE,
        {"model_type": "qwen3_vl", "text_config": DENSE | {"model_type": "qwen3_vl_text"}},
        {"model_type": "not_out_yet", "hidden_size": 1152, "text_config": DENSE},
        DENSE | {"model_type": "not_out_yet", "rope_theta": 1e6},
    ],
)
def test_heads_are_split_and_key_heads_copied_wherever_they_are_stated(saved, config, ranks, heads):
    (case,) = FUSIONS["rope"].select(saved(config), tensor_parallel=ranks)
    assert (case.params["q_heads"], case.params["k_heads"], case.params["head_dim"]) == (*heads, 48)


@pytest.mark.parametrize(
    ("config", "widths"),
    [
        ({"model_type": "glm4_moe_lite"}, {"": 10240, "expert": 1536}),
        ({"model_type": "ernie4_5_moe"}, {"": 12288, "expert": 1536}),
        (
            {"model_type": "llama4_text", "interleave_moe_layer_step": 2},
            {"": 16384, "expert": 8192},
        ),
        ({"model_type": "qwen2_moe"}, {"expert": 1408}),  # and a wider shared expert
        ({"model_type": "qwen3_moe", "mlp_only_layers": [20]}, {"": 6144, "expert": 768}),
    ],
)
def test_the_mlps_are_as_wide_as_transformers_builds_them(saved, config, widths):
    halves = {kind: width // 2 for kind, width in widths.items()}
    assert Model(saved(config), 2).mlp_widths == halves


def test_a_gate_doubles_the_query_projection(saved):
    (case,) = FUSIONS["fp8_linear"].select(saved({"model_type": "qwen3_next"}) + " qkv")
    assert case.params["outputs"] == 9216


@pytest.mark.parametrize("kind", ["llama", "glm4", "cohere2_moe", "minicpm3"])
def test_the_rotary_style_pairs_the_channels_that_transformers_pairs(saved, kind):
    source = transformers.CONFIG_MAPPING[kind].__module__.replace("configuration_", "modeling_")
    first, quarter_turn = torch.eye(8)[None, None, :1], (torch.zeros(1, 1, 8), torch.ones(1, 1, 8))
    turned, _ = import_module(source).apply_rotary_pos_emb(first, first, *quarter_turn)
    style = Model(saved({"model_type": kind})).rotary["style"]
    assert turned.argmax() == {"gptj": 1, "neox": 4}[style]


def test_routers_have_their_own_scoring_bias_and_scale():
    step = Model({"model_type": "step3p7", "text_config": {"moe_top_k": 6}}).routing
    assert (step["scoring"], step["biased"], step["top_k"]) == ("sigmoid", True, 6)
    assert Model({"model_type": "afmoe", "route_scale": 2.5}).routing["scale"] == 2.5


def test_llama_4_stretches_its_slow_pairs_with_no_ramp():
    scaling = {"rope_type": "llama3", "factor": 16.0, "original_max_position_embeddings": 8192}
    scaling |= {"low_freq_factor": 1.0, "high_freq_factor": 1.0}
    text = {"head_dim": 128, "rope_theta": 5e5, "rope_scaling": scaling}
    table = fl.rope_table_for({"model_type": "llama4", "text_config": text}, 2)
    slowed = 5e5 ** (-torch.arange(64) / 64) / table[1, 64:].asin()
    torch.testing.assert_close(slowed, torch.tensor([1.0] * 35 + [16.0] * 29))


def test_mistral_4s_partial_factor_is_a_share_of_the_whole_head():
    assert fl.rope_table_for(transformers.Mistral4Config(), 2).shape == (2, 64)


@pytest.mark.parametrize("kind", ["deepseek_v4", "gemma3_text"])
def test_a_model_with_two_rope_tables_gets_neither(kind):
    for config in {"model_type": kind}, transformers.AutoConfig.for_model(kind):
        with pytest.raises(InputError, match="different RoPE tables"):
            fl.rope_table_for(config, 2)


def test_a_steps_bytes_follow_the_format_the_cache_and_the_experts():
    dense = step_bytes(Model("Qwen3-14B-FP8-dynamic", 2), 4, 1000, cache_itemsize=1)
    layer = 5120 * (2 * 40 * 128 + 2 * 8 * 128 + 3 * 17408)
    cache = 4 * 1000 * 2 * 8 * 128
    assert dense == {
        "gemm": 20 * layer,
        "experts": 0,
        "attention": 20 * cache,
        "head": 151936 * 5120,
    }
    expert, moe = 48 * 3 * 2048 * 768 * 2, Model("Qwen3-30B-A3B")
    assert step_bytes(moe, 1, 1)["experts"] == 8 * expert
    assert step_bytes(moe, 2, 1)["experts"] == 15.5 * expert
    assert step_bytes(moe, 2, 1, experts=9)["experts"] == 9 * expert


@pytest.mark.parametrize("wrapper", ["qwen3_5", "qwen3_5_moe", "gemma3"])
@pytest.mark.parametrize(
    "fields", [{}, {"full_attention_interval": 5, "sliding_window_pattern": 5}]
)
def test_layers_alternate_as_in_transformers_at_any_depth(wrapper, fields):
    config = {"model_type": wrapper, "text_config": {"num_hidden_layers": 62} | fields}
    theirs = transformers.AutoConfig.for_model(**copy.deepcopy(config)).text_config
    assert [layer.attention for layer in Model(config).layers] == theirs.layer_types
    assert (Model(config).delta is None) == (wrapper == "gemma3")


def test_a_hybrid_step_reads_its_state_once_and_writes_it_for_each_token():
    model = Model("Qwen3.5-35B-A3B-FP8")
    assert Model(model.config, 2).delta == (8, 16, 128, 128, 4)
    state, history, row = 32 * 128 * 128 * 4, 8192 * 3 * 2, 2 * 2 * 256 * 2
    plain, verify = step_bytes(model, 3, 1000), step_bytes(model, 3, 1000, tokens=4)
    assert plain["attention"] == 3 * (30 * (2 * state + 2 * history) + 10 * 1000 * row)
    assert verify["attention"] == 3 * (30 * (5 * state + 2 * history) + 10 * 1003 * row)
    assert verify["experts"] == step_bytes(model, 12, 1000)["experts"]
    assert (verify["gemm"], verify["head"]) == (plain["gemm"], plain["head"])


@pytest.mark.parametrize(("name", "us"), [("Qwen3.5-35B-A3B-FP8", 840), ("gpt-oss-20b", 870)])
def test_the_floors_of_the_hybrid_and_the_mxfp4_model_on_an_h200(name, us):
    assert sum(step_bytes(Model(name), 1, 1024).values()) / 4.3e6 == pytest.approx(us, rel=0.01)
    assert Model(name).sinks == (name == "gpt-oss-20b")


def test_a_mixture_of_one_expert_is_not_a_dense_model():
    model = Model({"model_type": "qwen3_moe", "num_experts": 1, "num_experts_per_tok": 1})
    assert model.mlp_widths == {"expert": 768}
    assert step_bytes(model, 4, 1)["experts"] == 24 * 3 * 2048 * 768 * 2


@pytest.mark.parametrize(
    ("kind", "fields", "part", "cause"),
    [
        ("granitemoehybrid", {"num_local_experts": 0}, "mlp_widths", "num_local_experts must be"),
        ("dots1", {}, "mlp_widths", "has no n_routed_experts"),
        ("mixtral", {"num_local_experts": 1}, "routing", "at most its number of experts, 1"),
        ("deepseek_v3", {"first_k_dense_replace": 61}, "routing", "each of its layers is dense"),
        ("hy_v3", {"num_shared_experts": 0}, "layers", "with shared experts = False"),
        ("deepseek_v3", {"q_lora_rank": 0}, "projections", "q_lora_rank must be"),
        ("deepseek_v3", {"kv_lora_rank": 0}, "projections", "kv_lora_rank must be"),
        ("granite", {"head_dim": 0}, "projections", "head_dim must be"),
        ("mixtral", {"num_experts": 6, "num_local_experts": 10}, "routing", "they disagree"),
        ("smollm3", {"use_sliding_window": True, "sliding_window": 64}, "layers", "layers slide"),
        ("llama", {"rope_scaling": {"type": "dynamic", "alpha": 8.0}}, "rope", "only for HunYuan"),
        ("qwen3", {"num_hidden_layers": 0}, "projections", "num_hidden_layers must be"),
    ],
)
def test_fields_that_transformers_takes_otherwise_are_refused(kind, fields, part, cause):
    with pytest.raises(InputError, match=cause):
        getattr(Model({"model_type": kind, **fields}), part)


def test_layers_past_the_last_routed_one_are_dense():
    fields = {"model_type": "ernie4_5_moe", "num_hidden_layers": 4, "moe_layer_end_index": 2}
    assert [layer.routed for layer in Model(fields).layers] == [False, True, True, False]


def test_a_quantisation_counts_wherever_the_checkpoint_states_it(tmp_path):
    text, fp8 = {"model_type": "qwen3_5_text"}, {"quantization_config": {"quant_method": "fp8"}}
    wanted = step_bytes(Model(text | fp8), 1, 1)
    assert wanted != step_bytes(Model(text), 1, 1)
    assert step_bytes(Model({"model_type": "qwen3_5", "text_config": text | fp8}), 1, 1) == wanted
    (tmp_path / "config.json").write_text(json.dumps(text))
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    assert step_bytes(Model(str(tmp_path)), 1, 1) == wanted


def test_a_recipe_for_some_layers_does_not_count_for_all():
    fields = read_config("Qwen3-14B-FP8-dynamic")
    fields["quantization_config"]["config_groups"]["group_0"]["targets"] = ["re:.*down_proj"]
    with pytest.raises(InputError, match="no other targets than Linear"):
        step_bytes(Model(fields), 1, 1)


@pytest.mark.parametrize("skipped", ["model.layers.*.self_attn", "re:.*self_attn", "self_attn"])
def test_sliding_windows_and_skipped_modules_count_as_they_are_stored(skipped):
    plain = {"model_type": "gpt_oss", "num_hidden_layers": 2, "sliding_window": 128}
    recipe = {"quant_method": "mxfp4", "modules_to_not_convert": [skipped]}
    wide, narrow = (
        step_bytes(Model(plain | {"quantization_config": r}), 1, 1000) for r in ({}, recipe)
    )
    assert narrow["gemm"] == wide["gemm"]
    assert narrow["experts"] == wide["experts"] * 17 / 64
    assert narrow["attention"] == (128 + 1000) * 2 * 8 * 64 * 2


@pytest.mark.parametrize(
    ("name", "config", "ranks", "cause"),
    [
        ("grouped_topk", DENSE, 1, "has no mixture of experts"),
        ("mla_norm_quant", DENSE, 1, "has no MLA"),
        ("mla_norm_quant", LATENT | {"q_lora_rank": None}, 1, "has no query latent"),
        ("qk_norm_rope", DENSE | {"model_type": "olmo2"}, 1, "no weighted RMSNorm of each head"),
        ("qk_norm_rope", {"model_type": "gemma3_text"}, 1, r"has a QK-norm that scales by 1 \+ w"),
        ("qk_norm_rope", {"model_type": "step3p7"}, 1, r"has a QK-norm that scales by 1 \+ w"),
        ("qk_norm_rope", {"model_type": "glm4_moe"}, 1, "has no QK-norm"),
        ("grouped_topk", {"model_type": "phimoe"}, 1, "router could not be matched"),
        ("silu_mul_quant", {"model_type": "gpt_oss"}, 1, "plain SwiGLU could not be matched"),
        ("silu_mul_quant", {"model_type": "step3p5", "swiglu_limits": [7]}, 1, "swiglu_limits"),
        ("silu_mul_quant", {"model_type": "lfm2"}, 1, "MLP's widths"),  # two thirds of its field
        ("fp8_linear", {"model_type": "deepseek_v4"}, 1, "attention's GEMMs could not be matched"),
        ("rope", {"model_type": "vit"}, 1, "none of the causal language models"),
        ("rope", {"model_type": "gpt2"}, 1, "has no RoPE"),
        ("rms_norm_quant", {"model_type": "gpt2"}, 1, "has no RMSNorm"),
        ("silu_mul_quant", DENSE | {"hidden_act": "gelu"}, 1, "has no SwiGLU"),
        ("rope", DENSE, 5, "tensor_parallel 5 does not divide num_attention_heads, 12"),
        ("rope", DENSE, 3, "tensor_parallel 3 does not divide num_key_value_heads, 2"),
        ("silu_mul_quant", DENSE, 3, "does not divide intermediate_size, 320"),
        ("rope", DENSE, 0, "tensor_parallel must be"),
        ("rope", DENSE | {"hidden_size": "wide"}, 1, "hidden_size"),
        ("rope", DENSE | {"head_dim": -2}, 1, "head_dim must be a whole number"),
        ("rope", {"name": "not a model"}, 1, "its config has no hidden_size"),
        ("rope", '{"hidden_size": 19', 1, r"config\.json: not JSON.*line 1"),
        ("rope", "[]", 1, "a config is a JSON object"),
    ],
)
def test_a_config_that_cannot_give_the_op_says_why(saved, name, config, ranks, cause):
    with pytest.raises(InputError, match=cause):
        FUSIONS[name].select(saved(config), tensor_parallel=ranks)


def test_a_name_that_leads_to_no_config_says_what_would(tmp_path):
    rope = FUSIONS["rope"]
    with pytest.raises(InputError, match=r"config\.json: No such file"):
        rope.select(tmp_path)
    with pytest.raises(InputError, match="no such file or folder"):
        rope.select(tmp_path / "absent")
    with pytest.raises(InputError, match=r"'Mistral-7B' has fixed shapes.*org/model"):
        rope.select("Mistral-7B", tensor_parallel=2)
    with pytest.raises(InputError, match="no cases_for"):
        replace(rope, cases_for=None).select("Qwen3-32B")
    with pytest.raises(InputError, match="tensor_parallel: name the model"):
        fl.check("rope", tensor_parallel=2)


def test_a_hub_name_fetches_only_the_configs(saved, monkeypatch, tmp_path):
    def download(name, file):
        if (name, file) == ("org/fp8", "hf_quant_config.json"):
            (tmp_path / file).write_text('{"quantization": {"quant_algo": "FP8"}}')
            return tmp_path / file
        if name == "org/other" or file != "config.json":
            raise LocalEntryNotFoundError("no network")
        return f"{saved(DENSE)}/{file}"

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    result = fl.check("rope", cases=["org/model"], tensor_parallel=4, backend="reference")
    assert result.passed
    assert {check.case for check in result.checks} == {"org/model TP 4"}
    assert read_config("org/model") == DENSE
    assert read_config("org/fp8")["quantization_config"]["quant_algo"] == "FP8"
    with pytest.raises(Unavailable, match=r"org/other.*cannot be downloaded: no network"):
        fl.check("rope", cases=["org/other"])
