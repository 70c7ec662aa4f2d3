"""`decode_layer` in real vLLM engines in this process, against vLLM's own decode steps."""

from functools import reduce
from types import SimpleNamespace

import pytest
import torch
from common import distance
from in_process import engine, quick_starts  # noqa: F401
from tiny import FAMILIES, FP8, WRAPPERS, write_config, write_wrapped
from vllm.config import CUDAGraphMode, LoRAConfig, ModelConfig, VllmConfig
from vllm.v1.worker.worker_base import WorkerBase

from fusedlib.errors import Unavailable
from fusedlib.ops import calls
from fusedlib.plugins.switches import Switches
from fusedlib.plugins.vllm import adapter, worker
from fusedlib.plugins.vllm.decode import check_config
from fusedlib.study.installed import accuracy

TOKENS = 3


def started(folder, family, backend="reference", **fields):
    return engine(write_config(folder, family, max_position_embeddings=80, **fields), backend)


def logits(arms, arm):
    """Batches of 1 and 3, after prompts of up to three cache blocks."""
    texts = accuracy.texts(arms.runner.model_config.hf_text_config, [1, 3], TOKENS)
    return torch.cat(accuracy.decode_logits(arms, arm, texts, [1, 3], TOKENS))


def typical_distance(arms):
    """The median, since a near-tie can send a token to another expert."""
    pairs = zip(logits(arms, "on"), logits(arms, "off"), strict=True)
    return torch.tensor([distance(*pair) for pair in pairs]).median()


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_decodes_as_vllm_does(tmp_path, family):
    with started(tmp_path, family) as arms:
        assert not arms.failure
        left = [site.where for site in arms.decode.chain.report.left]
        assert left == ["layers.0.self_attn", "layers.1.self_attn"] * (family == "deepseek_v2")
        assert 0 < typical_distance(arms) < 0.03


@pytest.mark.parametrize(("experts", "limit"), [(16, 32), (8, 8)])
def test_the_limit_follows_the_loaded_experts(tmp_path, experts, limit):
    with started(tmp_path, "mixtral", num_local_experts=experts) as arms:
        assert f"decode steps of up to {limit} tokens" in arms.log


@pytest.mark.parametrize(("limit", "batches"), [(32, [1, 3, 8, 20]), (8, [1, 3, 8, 8, 1, 3, 8])])
def test_logits_are_decoded_in_batches_that_take_the_chain(limit, batches):
    assert accuracy.logit_batches(32, limit) == batches


def test_the_triton_kernels_run_once_for_each_block_of_each_decode_step(tmp_path):
    with started(tmp_path, "qwen3_moe", "triton", num_hidden_layers=1) as arms:
        assert not arms.failure
        before = calls.copy()
        assert typical_distance(arms) < 0.03
        per_step = {"linear": 3, "decode_attention": 1, "grouped_topk": 1, "experts": 1}
        ran = calls - before
        steps = ran["experts", "triton"]
        assert steps >= 2 * TOKENS
        assert {op: ran[op, "triton"] / steps for op in per_step} == per_step


def compressed(strategy):
    weights = FP8 | {"strategy": strategy}
    inputs = FP8 if strategy == "tensor" else FP8 | {"strategy": "token", "dynamic": True}
    groups = {"all": {"targets": ["Linear"], "weights": weights, "input_activations": inputs}}
    recipe = {"quant_method": "compressed-tensors", "format": "float-quantized"}
    return recipe | {"ignore": ["lm_head"], "config_groups": groups}


BLOCKS = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


@pytest.mark.parametrize(
    ("scaling", "recipe"),
    [("tensor", compressed("tensor")), ("channel", compressed("channel")), ("block", BLOCKS)],
)
def test_fp8_weights_are_shared_and_w8a8_raises_no_alarm(tmp_path, scaling, recipe):
    with started(tmp_path, "qwen3", head_dim=128, quantization_config=recipe) as arms:
        assert not arms.failure
        mlp = arms.decode.chain.blocks[1]
        assert mlp.ours.down.scaling == scaling
        assert mlp.ours.down.values.data_ptr() == mlp.module.down_proj.weight.data_ptr()
        assert typical_distance(arms) < 0.15


def test_an_fp8_cache_is_shared_with_its_two_scales(tmp_path, monkeypatch):
    monkeypatch.setattr("vllm.v1.attention.backends.cpu_attn._get_attn_isa", lambda *_, **__: "vec")
    folder = write_config(tmp_path, "qwen3", max_position_embeddings=80)
    with engine(folder, kv_cache_dtype="fp8") as arms:
        for block in arms.decode.chain.blocks[::2]:
            assert (bool(block.ours), block.module.attn.kv_cache.itemsize) == (True, 1)
            block.module.attn._k_scale.fill_(0.02)
            block.module.attn._v_scale.fill_(0.05)
        assert arms.decode.check()[0] < 1
        assert 0 < typical_distance(arms) < 0.03


def test_mxfp4_experts_are_read_in_vllms_hopper_layout(tmp_path):
    with started(tmp_path, "gpt_oss", quantization_config={"quant_method": "mxfp4"}) as arms:
        assert not arms.failure
        assert arms.decode.chain.blocks[1].ours.down.scaling == "mxfp4_hopper"
        assert 0 < typical_distance(arms) < 0.03


@pytest.mark.parametrize("family", ["mistral", "qwen2"])
def test_a_sliding_window_is_served(tmp_path, family):
    window = {"sliding_window": 16, "use_sliding_window": True, "max_window_layers": 0}
    with started(tmp_path, family, **window) as arms:
        assert not arms.failure
        assert [block.ours.window for block in arms.decode.chain.blocks[::2]] == [16, 16]
        assert 0 < typical_distance(arms) < 0.03


def rolled(weight):
    return weight._replace(values=weight.values.roll(weight.values.shape[-2] // 2, -2))


FAULTS = [
    (0, lambda ours: ours._replace(style="gptj")),
    (2, lambda ours: ours._replace(scale=2 * ours.scale)),
    (2, lambda ours: ours._replace(table=ours.table.roll(1, 0).flip(0))),
    (1, lambda ours: ours._replace(gate_up=rolled(ours.gate_up))),
    (1, lambda ours: ours._replace(multiplier=1.1)),
    (3, lambda ours: ours._replace(shared=None)),
    (3, lambda ours: ours._replace(routing=ours.routing | {"scale": 1.0})),
    (3, lambda ours: ours._replace(routing=ours.routing | {"topk_groups": 2, "top_k": 3})),
]
OPTION_FAULTS = {
    "qwen3_5_moe_text": [
        (0, lambda ours: ours._replace(ba=ours.ba.roll(len(ours.ba) // 2, 0))),
        (0, lambda ours: ours._replace(conv=ours.conv.flip(1))),
        (1, lambda ours: ours._replace(shared_gate=None)),
        (2, lambda ours: ours._replace(norm=ours.norm._replace(gemma=False))),
    ],
    "gpt_oss": [
        (0, lambda ours: ours._replace(window=None)),
        (2, lambda ours: ours._replace(sinks=ours.sinks + 4)),
        (1, lambda ours: ours._replace(activation=ours.activation | {"interleaved": False})),
    ],
    "gemma3_text": [(1, lambda ours: ours._replace(activation="silu"))],
}


def assert_named(arms, faults):
    blocks = arms.decode.chain.blocks
    for index, fault in faults:
        sound = blocks[index]
        blocks[index] = sound._replace(ours=fault(sound.ours))
        share, finding = arms.decode.check()
        blocks[index] = sound
        assert share > 1, (index, finding)
        assert f"{sound.where} at batch" in finding


@pytest.mark.parametrize("family", OPTION_FAULTS)
def test_the_check_names_a_wrong_option_in_a_verify_step(tmp_path, family):
    ngram = {"method": "ngram", "num_speculative_tokens": 3}
    with engine(write_config(tmp_path, family), speculative_config=ngram) as arms:
        assert not arms.failure
        for cache in arms.runner.kv_caches:
            cache.view(torch.uint8).fill_(255)  # NaN, as a warm-up may leave it
        assert arms.decode.check()[1].endswith("of what rounding allows")
        assert_named(arms, OPTION_FAULTS[family])


@pytest.mark.parametrize("family", WRAPPERS)
def test_the_decoder_inside_a_multimodal_model_is_served(tmp_path, family):
    with engine(write_wrapped(tmp_path, family), language_model_only=True) as arms:
        assert (arms.failure, arms.decode.chain.report.left) == ("", [])
        assert arms.decode.chain.norm.weight.abs().max() < 0.26  # it multiplies by 1 + that
        assert 0 < typical_distance(arms) < 0.03


def test_gemma_3_with_images_is_refused_with_the_flags_that_serve_it(tmp_path):
    model = ModelConfig(str(write_wrapped(tmp_path, "gemma3")), skip_tokenizer_init=True)
    with pytest.raises(Unavailable, match="pass --language-model-only or --attention-backend"):
        check_config(VllmConfig(model))


def test_the_check_names_each_planted_fault_and_an_update_in_place_is_seen(tmp_path):
    with started(tmp_path, "glm4_moe") as arms:
        assert_named(arms, FAULTS)
        blocks = arms.decode.chain.blocks
        before = logits(arms, "on")
        blocks[1].module.down_proj.weight.data.neg_()
        arms.llm.reset_prefix_cache()
        assert distance(logits(arms, "on"), before) > 0.3
        assert typical_distance(arms) < 0.03


def test_a_wrong_chain_stops_the_engine_as_it_starts(tmp_path, monkeypatch):
    read = adapter.VllmAdapter.weight
    monkeypatch.setattr(adapter.VllmAdapter, "weight", lambda *args: rolled(read(*args)))
    monkeypatch.setattr(WorkerBase, "__init__", WorkerBase.__init__)
    worker.install(Switches(["decode_layer"], "reference", strict=True))
    with (
        pytest.raises(Unavailable, match=r"differs from vLLM's own.*first in layers\.0\.self_attn"),
        started(tmp_path, "qwen3", backend=None),
    ):
        pass


def drafts(count, adaptive):
    return SimpleNamespace(num_speculative_tokens=count, enable_adaptive_verification=adaptive)


@pytest.mark.parametrize(
    ("path", "value", "reason"),
    [
        ("lora_config", LoRAConfig(), "LoRA"),
        ("speculative_config", drafts(8, False), "more than 7 speculative tokens"),
        ("speculative_config", drafts(3, True), "adaptive verification"),
        ("kv_transfer_config", SimpleNamespace(), "KV connector"),
        ("parallel_config.pipeline_parallel_size", 2, "pipeline parallelism"),
        ("parallel_config.decode_context_parallel_size", 2, "context parallelism"),
        ("offload_config.uva.cpu_offload_gb", 1, "offloaded weights"),
        ("compilation_config.cudagraph_mode", CUDAGraphMode.PIECEWISE, "PIECEWISE captures no"),
        ("model_config.hf_config.model_type", "gemma2", "and not gemma2"),
    ],
)
def test_what_the_chain_cannot_serve_is_refused_from_the_config(
    tmp_path, monkeypatch, path, value, reason
):
    config = VllmConfig(ModelConfig(str(write_config(tmp_path, "qwen3")), skip_tokenizer_init=True))
    check_config(config)
    with monkeypatch.context() as patch:
        patch.setenv("VLLM_BATCH_INVARIANT", "1")
        with pytest.raises(Unavailable, match="batch invariance"):
            check_config(config)
    *owners, name = path.split(".")
    setattr(reduce(getattr, owners, config), name, value)
    with pytest.raises(Unavailable, match=f"cannot hook decode_layer: .*{reason}"):
        check_config(config)


def test_a_block_cached_in_the_step_that_completes_it_is_read_whole(tmp_path):
    """vLLM counts on a layer writing every new key before any request reads one."""
    prompt = list(range(1, 33))

    def next_key(arms, arm):
        arms.use(arm)
        arms.llm.reset_prefix_cache()
        caches = [block.module.attn.kv_cache for block in arms.decode.chain.blocks[::2]]
        for cache in caches:
            cache.fill_(30)
        scheduler = arms.llm.llm_engine.engine_core.engine_core.scheduler
        scheduler.max_num_scheduled_tokens = 31  # so the first prompt's last token comes alone
        arms.generate([prompt, [*prompt, 40]], 1)
        firsts = caches[1][:, :, 0].flatten(1).float()
        return firsts[(firsts != 30).any(1)].sum(0)

    with started(tmp_path, "qwen3") as arms:
        arms.decode.chain.backend = "triton"  # the reference writes before it reads
        assert distance(next_key(arms, "on"), next_key(arms, "off")) < 0.03
