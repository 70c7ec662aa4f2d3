import pytest
import torch
import transformers

from fusedlib.engine import Engine, Request, fused_ops, model_config, model_names, recording
from fusedlib.engine.shapes import cut
from fusedlib.errors import InputError, Unavailable
from fusedlib.ops.rope import reference

SMALL = {"device": "cpu", "context": 16}
BILLIONS = {
    "DeepSeek-R1": 671,
    "DeepSeek-V2-Lite": 15.7,
    "GLM-4.6": 353,
    "Granite-3.1-8B": 8.17,
    "Hunyuan-A13B": 80.9,
    "Llama-3-8B": 8.03,
    "Llama-3.1-8B-FP8": 8.03,
    "Llama-3.2-3B": 3.21,
    "Mistral-Nemo-12B": 12.2,
    "Mixtral-8x7B-FP8": 46.7,
    "Qwen2.5-7B": 7.62,
    "Qwen3-8B": 8.19,
    "Qwen3-8B-FP8-dynamic": 8.19,
    "Qwen3-14B": 14.8,
    "Qwen3-14B-FP8": 14.8,
    "Qwen3-14B-FP8-dynamic": 14.8,
    "Qwen3-30B-A3B": 30.5,
    "Qwen3-30B-A3B-FP8": 30.5,
    "Qwen3-32B": 32.8,
    "Qwen3-235B": 235,
    "Qwen3-Coder-480B": 480,
    "Qwen3.5-35B-A3B-FP8": 34.7,  # without its vision tower and its draft layer
    "gpt-oss-20b": 20.9,
}


@pytest.mark.parametrize("name", model_names())
def test_named_shapes_have_the_models_parameter_count(name):
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(model_config(name))
    assert model.num_parameters() / 1e9 == pytest.approx(BILLIONS[name], rel=0.01)


@pytest.mark.parametrize(
    ("name", "cause"),
    [("Qwen3.5-35B-A3B-FP8", "not qwen3_5_moe_text"), ("gpt-oss-20b", "not gpt_oss")],
)
def test_named_shapes_that_the_engine_cannot_compute_are_refused_by_their_type(name, cause):
    with pytest.raises(InputError, match=cause):
        Engine(name)


def test_one_rank_of_glm_has_twelve_query_heads_and_one_key_head():
    config, _ = cut(model_config("GLM-4.6"), None, 8)
    assert (config.num_attention_heads, config.num_key_value_heads, config.head_dim) == (12, 1, 128)


def test_a_cut_that_would_miss_part_of_the_model_is_refused():
    wrapper = transformers.Qwen3_5Config()
    assert cut(wrapper, None, 1) == (wrapper, {})
    assert cut(wrapper.text_config, 4, 1)[0].num_hidden_layers == 4
    with pytest.raises(InputError, match="do not cut a multimodal model"):
        cut(wrapper, 4, 1)
    with pytest.raises(InputError, match="does not cut Gated DeltaNet"):
        cut(wrapper.text_config, None, 2)


def test_seeded_weights_repeat_and_their_cuts_are_labelled(family, tiny):
    config = tiny(family, num_hidden_layers=3).config
    arms = [Engine(config, layers=2, tensor_parallel=2, seed=s, **SMALL).arm() for s in (0, 0, 1)]
    first, again, other = (arm.logits([1, 2, 3]) for arm in arms)
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    subject = arms[0].subject()
    assert not subject.pretrained
    assert "first 2 of 3 layers" in subject.notes[0]
    assert "tensor parallel 2" in subject.notes[1]


def test_only_real_kernel_launches_are_counted(tiny, device):
    engine = Engine(tiny("llama"), device=device, context=16)
    real = fused_ops("rope", "triton")
    plain = [fused_ops("rope", "reference"), {"rope": reference.rope}]
    for ops, count in [(real, 2), *((ops, 0) for ops in plain), (recording(plain[1])[0], 0)]:
        arm = engine.arm(ops)
        arm.logits([1, 2])
        assert arm.subject().kernel_calls == {"rope": count}


def test_an_op_sees_only_the_tokens_from_start_on(tiny):
    engine = Engine(tiny("llama"), dtype=torch.float32, chunk=4, **SMALL)
    ops, calls = recording(fused_ops("rope"), limit=1)
    tail = engine.arm(ops).logits(range(9), start=6)
    [(arguments, _)] = calls["rope"]
    assert arguments[0].tolist() == [6, 7, 8]
    torch.testing.assert_close(tail, engine.arm().logits(range(9))[6:])


def test_an_arm_says_which_layers_keep_the_plain_path(tiny):
    engine = Engine(tiny("deepseek_v3", num_hidden_layers=3, first_k_dense_replace=2), **SMALL)
    notes = engine.arm(fused_ops("grouped_topk")).subject().notes
    assert "grouped_topk keeps the plain path in layers 0 to 1: the layer is dense." in notes


@pytest.mark.parametrize(
    ("family", "quant", "fusions", "message"),
    [
        ("llama", None, ["rms_norm_quant"], "no FP8 linear layer reads"),
        ("deepseek_v3", None, ["mla_norm_quant"], "q_b_proj is not quantised"),
        ("deepseek_v2_lite", "auto", ["mla_norm_quant"], "no query latent"),
        ("hunyuan_dense", "auto", ["qk_norm_rope"], "after RoPE"),
        ("qwen3", "auto", ["rope", "qk_norm_rope"], "already does every rotation"),
    ],
)
def test_a_fusion_that_matches_no_layer_is_refused_with_why(family, quant, fusions, message, tiny):
    with pytest.raises(InputError, match=f"matched no layer.*{message}"):
        Engine(tiny(family), quant=quant, **SMALL).arm(fused_ops(fusions))


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (Request([1] * 17, 1), "17 tokens, more than the context of 16"),
        (Request([1] * 10, 7), "the cache would be full"),
        (Request([], 1), "one or more token ids"),
        (Request([96], 1), "outside the vocabulary"),
        (Request([1], 0), "output_len"),
        (Request([1], 1, float("nan")), "arrival"),
    ],
)
def test_a_bad_request_is_refused_before_any_is_served(bad, message, tiny):
    ops, calls = recording(fused_ops("rope"))
    with pytest.raises(InputError, match=f"request 1: .*{message}"):
        Engine(tiny("llama"), **SMALL).arm(ops).serve([Request([1], 1), bad])
    assert not calls


def test_rows_that_pad_a_batch_change_no_token(tiny):
    engine = Engine(tiny("qwen3_moe"), quant=None, dtype=torch.float32, slots=3, chunk=4, **SMALL)
    prompts = [[3, 1, 4, 1, 5], [9], [2, 6, 5], [3, 5, 8, 9, 7, 9]]
    plain = engine.arm().generate(prompts, 6)
    engine.row_multiple = 4
    assert engine.arm().generate(prompts, 6) == plain


def test_a_request_may_fill_its_slot_exactly(tiny):
    replies = Engine(tiny("llama"), slots=1, **SMALL).arm().serve([Request([1] * 10, 6)] * 2)
    assert replies[0].tokens == replies[1].tokens
    assert len(replies[0].times) == 6


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quant": "int4"}, "quant must be"),
        ({"slots": 0}, "slots must be"),
        ({"dtype": "bfloat16"}, "dtype must be"),
        ({"layers": 41}, "only 40"),
        ({"tensor_parallel": 3}, "does not divide num_attention_heads"),
    ],
)
def test_a_wrong_option_is_named(options, message):
    with pytest.raises(InputError, match=message):
        Engine("Qwen3-14B", **options)


def test_a_model_that_does_not_fit_is_refused_before_it_is_allocated():
    with pytest.raises(Unavailable, match=r"does not fit on cpu: weights take .* fewer slots"):
        Engine("Llama-3-8B", device="cpu", slots=100_000)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (transformers.GPT2Config(), "not gpt2"),
        (transformers.LlamaConfig(hidden_act="gelu"), "not gelu"),
        (transformers.Qwen3Config(use_sliding_window=True, sliding_window=8), "sliding window"),
    ],
)
def test_a_model_that_would_run_wrongly_is_refused(config, message):
    with pytest.raises(InputError, match=message):
        Engine(config, **SMALL)
