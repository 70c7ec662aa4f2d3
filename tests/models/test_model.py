import json
from dataclasses import replace
from importlib import import_module

import pytest
import torch
import transformers
from huggingface_hub.errors import LocalEntryNotFoundError

import fusedlib as fl
from fusedlib.errors import InputError, Unavailable
from fusedlib.models import Model, read_config
from fusedlib.ops.catalog import FUSIONS
from fusedlib.study.checks.awkward import PLAIN
from fusedlib.study.checks.check import backend_kernels, check_one

DENSE = {"model_type": "qwen3", "hidden_size": 192, "intermediate_size": 320, "head_dim": 48}
DENSE |= {"num_attention_heads": 12, "num_key_value_heads": 2, "num_hidden_layers": 2}
LATENT = DENSE | {"model_type": "deepseek_v3", "num_key_value_heads": 12, "q_lora_rank": 160}
LATENT |= {"kv_lora_rank": 96, "qk_nope_head_dim": 48, "qk_rope_head_dim": 32, "v_head_dim": 40}
LATENT |= {"first_k_dense_replace": 1, "moe_intermediate_size": 64, "n_routed_experts": 32}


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


@pytest.mark.parametrize("name", FUSIONS)
def test_every_fusion_runs_one_ranks_shapes_of_a_new_model(saved, name, device):
    fusion = FUSIONS[name]
    kernel = backend_kernels(fusion, ["triton"])["triton"]
    if "constant" in fusion.cases[0].params:  # the interpreter would take minutes at these sizes
        kernel = backend_kernels(fusion, ["reference"])["reference"]
    config = DENSE if name in ("qk_norm_rope", "decode_attention") else LATENT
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
        ({"model_type": "longcat_flash"}, {"": 12288, "expert": 2048}),
        ({"model_type": "llama4_text", "moe_layers": [1, 3]}, {"": 16384, "expert": 8192}),
        ({"model_type": "qwen2_moe"}, {"expert": 1408}),  # and a wider shared expert
        ({"model_type": "qwen3_moe", "mlp_only_layers": [20]}, {"": 6144, "expert": 768}),
        ({"model_type": "zaya"}, {"expert": 2048}),
        ({"model_type": "lfm2"}, {"": 8192}),  # two thirds of its intermediate_size
    ],
)
def test_the_mlps_are_as_wide_as_transformers_builds_them(saved, config, widths):
    halves = {kind: width // 2 for kind, width in widths.items()}
    assert Model(saved(config), 2).mlp_widths == halves


@pytest.mark.parametrize(("kind", "outputs"), [("gemma4_text", 4096), ("qwen3_next", 9216)])
def test_only_a_gate_doubles_the_query_projection_and_wider_heads_elsewhere_do_not(
    saved, kind, outputs
):
    (case,) = FUSIONS["fp8_linear"].select(saved({"model_type": kind}) + " qkv")
    assert case.params["outputs"] == outputs


@pytest.mark.parametrize(
    "kind", ["llama", "glm4", "glm4v_text", "glm_ocr_text", "cohere2_moe", "minicpm3"]
)
def test_the_rotary_style_pairs_the_channels_that_transformers_pairs(saved, kind):
    source = transformers.CONFIG_MAPPING[kind].__module__.replace("configuration_", "modeling_")
    first, quarter_turn = torch.eye(8)[None, None, :1], (torch.zeros(1, 1, 8), torch.ones(1, 1, 8))
    turned, _ = import_module(source).apply_rotary_pos_emb(first, first, *quarter_turn)
    style = Model(saved({"model_type": kind})).rotary["style"]
    assert turned.argmax() == {"gptj": 1, "neox": 4}[style]


@pytest.mark.parametrize(
    ("config", "weigh"),
    [
        ({"model_type": "longcat_flash"}, lambda router, x: router(x)[-2]),
        ({"model_type": "afmoe", "route_scale": 2.5}, lambda router, x: router(x[None], 0)[1]),
    ],
)
def test_the_routing_gives_the_weights_of_transformers_own_router(saved, config, weigh):
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(**config))
    router = model.layers[-1].mlp.router.to_empty(device="cpu").requires_grad_(False)
    for bias in router.buffers():
        bias.zero_()
    gate = next(router.parameters()).normal_(std=0.02)
    x = torch.randn(3, gate.shape[1])
    options = Model(saved(config)).routing
    assert (options.pop("experts"), options.pop("biased")) == (len(gate), True)
    weights, _ = fl.grouped_topk(x @ gate.T, **options, backend="reference")
    torch.testing.assert_close(weights, weigh(router, x).sort(descending=True)[0])


@pytest.mark.parametrize(
    ("name", "config", "ranks", "cause"),
    [
        ("grouped_topk", DENSE, 1, "has no mixture of experts"),
        ("mla_norm_quant", DENSE, 1, "has no MLA"),
        ("mla_norm_quant", LATENT | {"q_lora_rank": None}, 1, "has no query latent"),
        ("qk_norm_rope", DENSE | {"model_type": "olmo2"}, 1, "has no QK-norm"),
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


def test_a_hub_name_fetches_only_the_config(saved, monkeypatch):
    def download(name, file):
        if name != "org/model":
            raise LocalEntryNotFoundError("no network")
        return f"{saved(DENSE)}/{file}"

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    result = fl.check("rope", cases=["org/model"], tensor_parallel=4, backend="reference")
    assert result.passed
    assert {check.case for check in result.checks} == {"org/model TP 4"}
    with pytest.raises(Unavailable, match=r"org/other.*cannot be downloaded: no network"):
        fl.check("rope", cases=["org/other"])
