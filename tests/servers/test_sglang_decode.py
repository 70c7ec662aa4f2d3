"""`decode_layer` in SGLang's own model runner, with its loader, models, pools and batches.

The CPU has no CUDA graphs, and plain PyTorch stands in for SGLang's FP8 kernels.
"""

import gc
import inspect
import logging
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from common import distance
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.distributed import bootstrap, parallel_state
from sglang.srt.layers.moe import initialize_moe_config
from sglang.srt.layers.moe.token_dispatcher import StandardCombineInput
from sglang.srt.layers.quantization import fp8
from sglang.srt.layers.quantization.compressed_tensors.schemes import (
    compressed_tensors_w8a8_fp8 as compressed,
)
from sglang.srt.layers.rotary_embedding import base, factory
from sglang.srt.model_executor.forward_batch_info import (
    CaptureHiddenMode,
    ForwardBatch,
    ForwardMode,
)
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.model_executor.runner.decode_cuda_graph_runner import DecodeCudaGraphRunner
from sglang.srt.model_loader import loader
from sglang.srt.runtime_context import SpawnRanks, publish, reset_context
from sglang.srt.server_args import ServerArgs
from tiny import FAMILIES, FP8, QUANTIZATION, VOCAB, write_config

from fusedlib.errors import Unavailable
from fusedlib.kernels import interpret_without_gpu
from fusedlib.ops import calls
from fusedlib.plugins import random_weights
from fusedlib.plugins.rules import VLLM_TYPES
from fusedlib.plugins.sglang import adapter, runner
from fusedlib.plugins.switches import Switches


@pytest.fixture
def start(tmp_path, monkeypatch, caplog):
    """Starts a model runner as SGLang's scheduler does."""
    monkeypatch.setattr(base, "_is_cpu", True)  # or a RoPE layer imports vLLM's kernel
    monkeypatch.setattr(loader, "initialize_dummy_weights", random_weights.fill)
    factory._ROPE_DICT.clear()
    caplog.set_level(logging.INFO, "sglang.fusedlib")
    load, init_graphs = (
        inspect.unwrap(method) for method in (ModelRunner.load_model, ModelRunner.init_cuda_graphs)
    )

    def start(family, fields=None, backend="reference", rank=0, **flags):
        folder = write_config(tmp_path / str(rank), family, **fields or {})
        args = ServerArgs(
            model_path=str(folder), device="cpu", load_format="dummy", skip_tokenizer_init=True,
            attention_backend="torch_native", max_total_tokens=512, max_running_requests=4, **flags,
        )  # fmt: skip
        publish(args, role="scheduler", ranks=SpawnRanks(world_rank=rank))
        initialize_moe_config()
        store = f"file://{tmp_path}/store"
        parallel_state.init_distributed_environment(flags.get("tp_size", 1), rank, store, 0, "gloo")
        parallel_state.initialize_model_parallel(backend="gloo")
        config = ModelConfig.from_server_args(args)
        bootstrap.init_layer_runtime(model_config=config)
        hook = partial(runner.load_model, Switches(["decode_layer"], backend, strict=True), load)
        monkeypatch.setattr(ModelRunner, "load_model", lambda self: hook(self))
        model = ModelRunner(config, 0.9, 0, nccl_port=0, server_args=args)
        model.alloc_memory_pool()
        model.init_attention_backends()
        runner.init_graphs(backend, init_graphs, model)
        return model

    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        yield start
    parallel_state.destroy_model_parallel()
    parallel_state.destroy_distributed_environment()
    reset_context()


def batch_of(model, requests, lengths):
    """A decode batch. Request 0 is padding, filled in as SGLang's graph runner does."""
    requests, lengths = torch.tensor(requests), torch.tensor(lengths)
    batch = ForwardBatch(
        forward_mode=ForwardMode.DECODE, batch_size=len(requests), positions=lengths - 1,
        input_ids=(7 * requests + 13 * lengths) % VOCAB, req_pool_indices=requests,
        seq_lens=lengths, seq_lens_cpu=lengths, seq_lens_sum=int(lengths.sum()),
        out_cache_loc=model.req_to_token_pool.req_to_token[requests, lengths - 1].long(),
        capture_hidden_mode=CaptureHiddenMode.NULL,
    )  # fmt: skip
    if hasattr(model, "kv_index_translator"):  # SGLang 0.5
        model.kv_index_translator.bind_runner_slots(batch)
    return batch


def decode(model, steps=5):
    """The logits of two requests with scattered slots, the second on the first one's prefix."""
    rows = model.req_to_token_pool.req_to_token
    rows[1:4, :8] = torch.randperm(24, generator=torch.Generator().manual_seed(0)).view(3, 8) + 1
    rows[1, :2] = rows[3, :2]
    batches = [([3], [1]), ([3], [2]), *(([3, 1, 0], [n, n, 1]) for n in range(3, steps + 1))]
    outputs = [model.forward(batch_of(model, *batch)).logits_output for batch in batches]
    return torch.cat([output.next_token_logits[:2] for output in outputs])


def assert_decodes_like_sglang(model, tolerance=0.03):
    before = calls.copy()
    got = decode(model)
    assert any(op == "linear" for op, _ in calls - before)
    signature = inspect.signature(model.model.model.forward)
    del model.model.model.forward
    assert inspect.signature(model.model.model.forward) == signature  # prefill graphs read it
    before = calls.copy()
    want = decode(model)
    assert calls == before
    errors = torch.tensor([distance(*rows) for rows in zip(got, want, strict=True)])
    assert errors.median() < tolerance  # a near-tie sends a row to another expert


YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4, "original_max_position_embeddings": 64}
DEEPSEEK = {"rope_parameters": YARN, "moe_layer_freq": 1, "scoring_func": "softmax"}


@pytest.mark.parametrize("family", [name for name in FAMILIES if name not in VLLM_TYPES])
def test_each_family_passes_the_check_and_gives_sglangs_logits(start, caplog, family):
    model = start(family, DEEPSEEK if family == "deepseek_v2" else None)
    assert "the chain matches SGLang's own forward" in caplog.text
    left = [line for line in caplog.text.splitlines() if ": left " in line]
    assert len(left) == (family == "deepseek_v2"), left  # its attention is MLA
    assert_decodes_like_sglang(model)


@pytest.mark.parametrize("family", ["llama", "glm4_moe", "deepseek_v2"])
def test_two_ranks_give_sglangs_logits(start, monkeypatch, family):
    create, gloo_only = parallel_state.init_model_parallel_group, {
        "use_pynccl": False, "use_custom_allreduce": False, "use_message_queue_broadcaster": False
    }  # fmt: skip
    monkeypatch.setattr(
        parallel_state, "init_model_parallel_group", lambda *a, **k: create(*a, **k | gloo_only)
    )

    def serve(rank):
        fields = DEEPSEEK if family == "deepseek_v2" else None
        assert_decodes_like_sglang(start(family, fields, rank=rank, tp_size=2))

    gc.collect()  # a child that freed an earlier test's process group would wait for its threads
    torch.multiprocessing.start_processes(serve, nprocs=2, start_method="fork")


def test_the_triton_kernels_read_sglangs_cache(start, monkeypatch):
    interpret_without_gpu()
    monkeypatch.setattr("fusedlib.plugins.sglang.decode.ROWS", 2)
    monkeypatch.setenv("FUSEDLIB_MAX_BATCH", "3")
    assert_decodes_like_sglang(start("qwen3", {"num_hidden_layers": 1}, backend="triton"))


@pytest.mark.parametrize("cache", [{"page_size": 16}, {"kv_cache_dtype": "fp8_e4m3"}], ids=str)
def test_larger_pages_and_an_fp8_cache_pass_the_check(start, caplog, cache):
    start("qwen3", **cache)
    assert "attention block: fused 2" in caplog.text


def test_a_block_that_is_left_runs_sglangs_module_and_says_why(start, caplog, monkeypatch):
    def leave(*_):
        raise adapter.Left("of this test")

    monkeypatch.setattr(adapter.SglangAdapter, "attention", leave)
    monkeypatch.setattr(adapter.SglangAdapter, "moe", leave)
    assert_decodes_like_sglang(start("glm4_moe"))
    assert "MoE block: left 1 (layers.1.mlp): of this test" in caplog.text


@pytest.fixture
def fp8_kernels(monkeypatch):
    """They read the weights as SGLang's kernels do: [K, N], or [N, K] with block scales."""

    def expand(weight, scales):
        for dim in (-2, -1):
            scales = scales.repeat_interleave(128, dim).narrow(dim, 0, weight.shape[dim])
        return weight.float() * scales

    def rows(input, weight, weight_scale, **_):
        return (input.float() @ weight.float() * weight_scale.flatten()).to(input.dtype)

    def blocks(input, weight, weight_scale, **_):
        return (input.float() @ expand(weight, weight_scale).T).to(input.dtype)

    def experts(method, layer, dispatch_output):
        info = method.get_triton_quant_info(layer)
        x, (weights, ids, _) = dispatch_output.hidden_states, dispatch_output.topk_output
        w13, w2 = expand(info.w13_weight, info.w13_scale), expand(info.w2_weight, info.w2_scale)
        gate, up = torch.einsum("th,tkih->tki", x.float(), w13[ids]).chunk(2, -1)
        out = torch.einsum("tki,tkhi,tk->th", gate * gate.sigmoid() * up, w2[ids], weights)
        return StandardCombineInput(out.to(x.dtype))

    for module in (fp8, compressed):
        monkeypatch.setattr(module, "apply_fp8_linear", rows)
        monkeypatch.setattr(module, "dispatch_w8a8_block_fp8_linear", lambda **_: blocks)
    monkeypatch.setattr(fp8, "cutlass_fp8_supported", lambda: True)
    monkeypatch.setattr(fp8, "get_device_capability", lambda: (9, 0))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (9, 0))
    monkeypatch.setattr(fp8.Fp8MoEMethod, "apply", experts)


TENSOR = {"quant_method": "fp8", "activation_scheme": "static"}
BLOCK = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
DYNAMIC = {
    "weights": FP8 | {"strategy": "channel"},
    "input_activations": FP8 | {"strategy": "token", "dynamic": True},
}
CHANNEL = QUANTIZATION | {"config_groups": {"all": {"targets": ["Linear"], **DYNAMIC}}}


@pytest.mark.parametrize(
    ("family", "recipe"),
    [("qwen3", TENSOR), ("qwen3", CHANNEL), ("qwen3", BLOCK), ("qwen3_moe", BLOCK)],
    ids=["tensor", "channel", "block", "block-moe"],
)
def test_fp8_weights_are_read_where_sglang_left_them(start, fp8_kernels, caplog, family, recipe):
    sizes = {"hidden_size": 256, "head_dim": 64, "moe_intermediate_size": 128}
    model = start(family, sizes | {"quantization_config": recipe})
    assert model.model.model.layers[0].self_attn.qkv_proj.weight.dtype == torch.float8_e4m3fn
    assert ": left " not in caplog.text
    assert_decodes_like_sglang(model)


def test_a_graph_copies_its_rows_before_the_scheduler_may_rewrite_them(start):
    model = start("qwen3")
    want = decode(model, steps=3)[-2:]
    batch = batch_of(model, [3, 1, 0], [3, 3, 1])
    keys = model.token_to_kv_pool.get_key_buffer(0)
    keys[0] = 5
    before = keys.clone()
    for hook in model.capture_head_hooks:
        hook(None, batch)
    model.req_to_token_pool.req_to_token[1:] = 100
    with forward_context(ForwardContext(attn_backend=model.attn_backend), forward_batch=batch):
        got = model.model.forward(batch.input_ids, batch.positions, batch).next_token_logits
    assert torch.equal(got[:2], want)
    assert torch.equal(keys, before)  # not even the padding row wrote elsewhere


@pytest.mark.parametrize(
    ("attention", "prepared"), [("FlashAttentionBackend", [33]), ("TritonAttnBackend", [32, 33])]
)
def test_only_a_graph_with_sglangs_attention_gets_its_metadata(start, attention, prepared):
    model, seen = start("qwen3"), []
    signature = inspect.signature(DecodeCudaGraphRunner._init_replay_attn_metadata)
    assert signature.parameters["bs"].kind is inspect.Parameter.KEYWORD_ONLY
    model.attn_backend = type(attention, (), {})()
    graphs = SimpleNamespace(_init_replay_attn_metadata=lambda _, bs: seen.append(bs))
    model.decode_cuda_graph_runner = graphs
    model.model.model.forward.func.__self__.spare_the_host()
    for size in (32, 33):
        graphs._init_replay_attn_metadata(None, bs=size)
    assert seen == prepared


def test_a_batch_above_the_limit_stays_sglangs(start, monkeypatch):
    monkeypatch.setenv("FUSEDLIB_MAX_BATCH", "2")
    model = start("qwen3")
    for requests, ours in (([1, 2], True), ([1, 2, 3], False)):
        before = calls.copy()
        model.forward(batch_of(model, requests, [1] * len(requests)))
        assert (calls != before) == ours


@pytest.mark.parametrize(
    ("method", "fault", "place"),
    [
        ("attention", lambda a: a._replace(style="gptj"), "layers.0.self_attn"),
        ("cache", lambda c: c._replace(keys=c.values, values=c.keys), "layers.0.self_attn"),
        ("moe", lambda m: m._replace(routing=m.routing | {"renormalize": False}), "layers.0.mlp"),
    ],
    ids=["RoPE style", "keys for values", "routing"],
)
def test_a_misread_model_stops_the_start_up(start, monkeypatch, method, fault, place):
    read = getattr(adapter.SglangAdapter, method)
    monkeypatch.setattr(adapter.SglangAdapter, method, lambda *args: fault(read(*args)))
    with pytest.raises(Unavailable, match=f"differs from SGLang's own forward .* {place}"):
        start("qwen3_moe")


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ({"enable_return_routed_experts": True}, "recording or moving the routed experts"),
        ({"cpu_offload_gb": 1}, "offloaded weights"),
        ({"is_embedding": True}, "does not generate text"),
    ],
)
def test_a_server_that_it_cannot_serve_is_refused_before_loading(start, monkeypatch, flags, reason):
    monkeypatch.setattr(loader, "initialize_dummy_weights", None)
    with pytest.raises(Unavailable, match=reason):
        start("qwen3_moe", **flags)
