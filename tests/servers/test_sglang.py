"""The hooks on SGLang's own layers, against what those layers give without them."""

import inspect
import json
import logging
import pkgutil
from collections import Counter
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from common import ROPES, assert_same_routes, hook, launching, python, seeded
from sglang.srt.distributed import parallel_state
from sglang.srt.layers.layer_boundary import get_attn_tp_context
from sglang.srt.layers.layer_boundary.adapters.attention import AttentionInputs
from sglang.srt.layers.layer_boundary.factories import layer_stack
from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.moe import topk
from sglang.srt.layers.quantization import fp8, fp8_utils
from sglang.srt.layers.rotary_embedding import base, factory, get_rope, rope_variant
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.models import deepseek_v2, glm4_moe, qwen3, qwen3_moe
from sglang.srt.plugins.hook_registry import HookRegistry
from sglang.srt.runtime_context import SpawnRanks, get_model, publish, reset_context
from sglang.srt.server_args import ServerArgs
from transformers import DeepseekV3Config, Qwen3Config

from fusedlib.errors import Unavailable
from fusedlib.evidence.model_records import STANDALONE
from fusedlib.plugins.sglang import runner
from fusedlib.plugins.sglang.runner import HOOKS
from fusedlib.plugins.switches import Switches
from fusedlib.reference.formats import Format
from fusedlib.reference.quant import quantize

POSITIONS = torch.tensor([3, 0, 31, 17, 8])
BATCH = SimpleNamespace(forward_mode=ForwardMode.DECODE, attn_cp_metadata=None)
LOAD = "from sglang.srt.plugins import load_plugins; load_plugins()\n"


@pytest.fixture(scope="module", autouse=True)
def engine(tmp_path_factory):
    publish(ServerArgs(model_path="dummy"), role="test", ranks=SpawnRanks(world_rank=0))
    store = f"file://{tmp_path_factory.mktemp('sglang')}/store"
    parallel_state.init_distributed_environment(1, 0, store, 0, "gloo")
    parallel_state.initialize_model_parallel(backend="gloo")
    runner.install(Switches(list(STANDALONE), "triton", strict=False))
    HookRegistry.apply_hooks()
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        yield
    parallel_state.destroy_model_parallel()
    parallel_state.destroy_distributed_environment()
    reset_context()


@pytest.fixture(autouse=True)
def fresh(monkeypatch):
    monkeypatch.setattr(base, "_is_cpu", True)  # or a RoPE layer imports vLLM's kernel
    monkeypatch.setattr(rope_variant, "get_device", lambda: "cpu")
    factory._ROPE_DICT.clear()
    torch.manual_seed(0)


@pytest.fixture(params=["eager", "traced"])
def mode(request):
    """SGLang's piecewise graphs trace a model with dynamo, hooks and all."""
    torch._dynamo.reset()

    def call(function, *args):
        with torch.compiler.set_stance("default"):
            return torch.compile(function, fullgraph=True, backend="aot_eager")(*args)

    return call if request.param == "traced" else lambda function, *args: function(*args)


def test_installed_but_not_asked_for_it_imports_no_torch():
    done = python(
        "import sys; from importlib.metadata import entry_points\n"
        "entry_points(group='sglang.srt.plugins')['fusedlib'].load()()\n"
        "print(sys.modules.keys() & {'torch', 'sglang', 'numpy'})"
    )
    assert done.stdout == "set()\n", done.stderr


def test_sglangs_loader_applies_the_hooks_through_the_entry_point():
    show = "from sglang.srt.plugins import HookRegistry as r; print(sorted(r._patched))"
    done = python(LOAD + show, FUSEDLIB_FUSIONS="grouped_topk")
    assert str([runner.SELECT_EXPERTS, runner.FORWARD, runner.LOAD_MODEL]) in done.stdout, (
        done.stderr
    )


def test_an_error_gets_past_sglangs_loader_which_would_only_log_it():
    done = python(LOAD + "print('started')", FUSEDLIB_FUSIONS="rpoe")
    assert (done.returncode, done.stdout) == (1, "")
    assert "FUSEDLIB_FUSIONS must be one or more of" in done.stderr


def test_a_target_that_has_moved_is_refused(monkeypatch):
    monkeypatch.setattr(runner, "LOAD_MODEL", f"{runner.LOAD_MODEL}_moved")
    with pytest.raises(Unavailable, match="load_model_moved is missing"):
        runner.install(Switches(["rope"], "auto", strict=True))


def test_loading_a_model_hooks_it_and_publishes_counts_or_stops(monkeypatch, tmp_path):
    monkeypatch.setenv("FUSEDLIB_CALLS_DIR", str(tmp_path))
    layer = get_rope(64, 64, 128, 10000)
    loaded = SimpleNamespace(model=layer, is_draft_worker=False)
    assert pkgutil.resolve_name(runner.LOAD_MODEL).__wrapped__
    with pytest.raises(Unavailable, match="cannot hook grouped_topk"):
        runner.load_model(Switches(["grouped_topk"], "triton", strict=True), id, loaded)
    runner.load_model(Switches(["rope"], "triton", strict=True), id, loaded)
    with launching(rope=1):
        layer(POSITIONS, torch.randn(5, 64), torch.randn(5, 64))
    assert [json.loads(path.read_text()).keys() for path in tmp_path.glob("*.json")] == [{"rope"}]


def test_only_a_fusion_that_a_decode_step_launched_counts_as_on(monkeypatch, caplog):
    counts = Counter({("qk_norm_rope", "triton"): 1})
    monkeypatch.setattr(runner, "calls", counts)
    assert pkgutil.resolve_name(runner.FORWARD).__wrapped__

    def start(strict):
        switches = Switches(["rope", "qk_norm_rope"], "triton", strict)
        layer = qwen3_moe.Qwen3MoeAttention(128, 4, 2, config=QWEN3)
        loaded = SimpleNamespace(model=layer, is_draft_worker=False)
        runner.load_model(switches, id, loaded)
        step = partial(runner.forward, switches, lambda *_, **__: "logits", loaded)
        assert step(forward_batch=SimpleNamespace(forward_mode=ForwardMode.EXTEND)) == "logits"
        return step

    with caplog.at_level(logging.INFO, "sglang.fusedlib"):
        step = start(strict=False)
        assert "fused" not in caplog.text
        step(BATCH), step(BATCH)
    assert caplog.text.count("rope: left 1 (rotary_emb): a decode step did not launch it") == 1
    assert "qk_norm_rope: fused 1" in caplog.text
    with pytest.raises(Unavailable, match=r"rope: .*did not launch it"):
        start(strict=True)(BATCH)


@pytest.mark.parametrize("neox", [True, False])
@pytest.mark.parametrize("name", ROPES)
def test_every_table_rope_class_gives_its_own_result(mode, name, neox):
    layer = get_rope(64, 64 if neox else 32, 128, 10000, neox, dict(ROPES[name]))
    assert type(layer).__name__ == name
    qkv = torch.randn(5, 4, 64)

    def run():
        q, k, _ = qkv.clone().split([2, 1, 1], 1)
        return [x.reshape(5, -1) for x in layer(POSITIONS, q, k, POSITIONS.flip(0))]

    want = run()
    assert hook(layer, HOOKS, "rope").fused
    with launching(rope=1):
        torch.testing.assert_close(mode(run), want)


GROUPS = {"use_grouped_topk": True, "num_expert_group": 4, "topk_group": 2}


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize(
    ("biased", "shared", "options"),
    [
        (True, 0, GROUPS),
        (True, 1, GROUPS),
        (False, 0, GROUPS | {"renormalize": False}),
        (False, 1, GROUPS),
        (False, 0, {}),
        (True, 0, {"scoring_func": "sigmoid"}),
    ],
)
def test_routing_chooses_what_sglangs_own_does(mode, biased, shared, options, scaled):
    slots = {"shared_experts": topk.SharedExpertsConfig(num_fused_shared_experts=shared)}
    as_argument = "shared_experts" in inspect.signature(topk.TopK.__init__).parameters
    with nullcontext() if as_argument else get_model().override(**slots):  # SGLang 0.5
        layer = topk.TopK(
            4, layer_id=0, correction_bias=torch.randn(32) / 4 if biased else None,
            routed_scaling_factor=2.5, apply_routed_scaling_factor_on_output=scaled, **options,
            **slots if as_argument else {},
        )  # fmt: skip
    x, logits = torch.randn(5, 8), torch.randn(5, 32)
    weights, ids, _ = layer(x, logits)
    assert hook(layer, HOOKS, "grouped_topk").fused
    with launching(grouped_topk=1):
        assert_same_routes(mode(layer, x, logits), (weights, ids.int()))


QWEN3 = Qwen3Config(
    hidden_size=128, intermediate_size=128, num_attention_heads=4, num_key_value_heads=2,
    head_dim=64, max_position_embeddings=64, num_hidden_layers=1,
)  # fmt: skip


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe", "glm4_moe"])
def test_attention_gets_the_same_q_k_and_v(mode, family, monkeypatch):
    monkeypatch.setattr(qwen3_moe, "enable_fused_set_kv_buffer", lambda _: False, raising=False)
    sizes = {"hidden_size": 128, "num_heads": 4, "num_kv_heads": 2, "head_dim": 32}
    if family == "qwen3":
        layer = qwen3.Qwen3Attention(**sizes, rms_norm_eps=1e-5)
    elif family == "qwen3_moe":
        layer = qwen3_moe.Qwen3MoeAttention(**sizes, config=QWEN3)
    else:
        layer = glm4_moe.Glm4MoeAttention(**sizes, use_qk_norm=True, partial_rotary_factor=0.5)

    def attend(q, k, v, batch, positions=None, **_):
        return torch.cat(
            [*((q, k) if positions is None else layer.rotary_emb(positions, q, k)), v], 1
        )

    layer.attn.forward, layer.o_proj.forward = attend, lambda x: (x, None)
    x = torch.randn(5, 128)
    want = seeded(layer)(POSITIONS, x, BATCH)
    assert hook(layer, HOOKS, "qk_norm_rope").fused
    with launching(qk_norm_rope=1):
        torch.testing.assert_close(mode(layer, POSITIONS, x, BATCH), want)


@pytest.fixture
def gemms(monkeypatch):
    """Plain PyTorch for SGLang's FP8 kernels. Lists each GEMM's input, and who quantised it."""
    seen = []

    def record(x, scale, quant, weight, ue8m0=False):
        ours = x.dtype == torch.float8_e4m3fn
        out = (x, scale) if ours else quantize(x, Format(quant, ue8m0=ue8m0), scale)[:2]
        seen.append((ours, *out))
        return torch.ones(len(x), weight, dtype=torch.bfloat16)

    def apply_fp8_linear(input, weight, input_scale, **_):
        quant = "fp8_per_token" if input_scale is None else "fp8_static"
        return record(input, input_scale, quant, len(weight))

    def triton_w8a8_block_fp8_linear(input, weight, input_scale, **_):
        return record(input, input_scale, "fp8_per_group", len(weight))

    def deepgemm_w8a8_block_fp8_linear_with_fallback(input, weight, input_scale, **options):
        return record(input, input_scale, "fp8_per_group", len(weight), options["act_scale_ue8m0"])

    def dispatch(act_scale_ue8m0):  # as on Hopper, where a ue8m0 checkpoint gets DeepGEMM
        return deepgemm if act_scale_ue8m0 else triton_w8a8_block_fp8_linear

    deepgemm = deepgemm_w8a8_block_fp8_linear_with_fallback
    monkeypatch.setattr(fp8_utils, deepgemm.__name__, deepgemm)
    monkeypatch.setattr(fp8_utils, "_dispatch_auto_backend", dispatch)
    monkeypatch.setattr(fp8, "apply_fp8_linear", apply_fp8_linear)
    monkeypatch.setattr(LinearBase, "small_m_w8a16", False, raising=False)  # set on a GPU, at load
    torch.set_default_dtype(torch.bfloat16)
    yield seen
    torch.set_default_dtype(torch.float32)


def assert_same_inputs(got, want):
    """The fused GEMM input against the unfused. Norms round apart, so allow one step of FP8."""
    assert (got[0], want[0]) == (True, False)
    torch.testing.assert_close(got[2], want[2], rtol=2**-6, atol=0)
    torch.testing.assert_close(got[1].float(), want[1].float(), rtol=2**-3, atol=2**-9)
    assert (got[1].float() != want[1].float()).float().mean() < 0.1


QUANTS = [{"activation_scheme": "static"}, {}, {"weight_block_size": [128, 128]}]
QUANTS.append(QUANTS[-1] | {"scale_fmt": "ue8m0"})


@pytest.mark.parametrize("quant", QUANTS, ids=str)
def test_a_decoder_layers_norms_hand_their_codes_to_the_next_gemm(mode, gemms, quant):
    with layer_stack():
        layer = seeded(qwen3.Qwen3DecoderLayer(QWEN3, quant_config=fp8.Fp8Config(True, **quant)))
    linears = layer.self_attn.qkv_proj, layer.mlp.gate_up_proj
    for linear in linears if quant == QUANTS[0] else ():
        linear.input_scale = torch.nn.Parameter(linear.input_scale.max(), requires_grad=False)
    x, residual = torch.randn(2, 5, 128)

    def run():
        linears[0](layer.input_layernorm(x))
        y, summed = layer.post_attention_layernorm(x, residual.clone())
        linears[1](y)
        return y, summed

    want = run()
    assert hook(layer, HOOKS, "rms_norm_quant").fused
    with launching(rms_norm_quant=2):
        torch.testing.assert_close(mode(run), want)
    assert_same_inputs(gemms[2], gemms[0])
    assert_same_inputs(gemms[3], gemms[1])

    linears[0](layer.input_layernorm(x).flip(0))  # as after a gather between ranks
    assert not gemms[-1][0]


def latent_attention(quant, q_rank=256):
    layer = deepseek_v2.DeepseekV2AttentionMLA(
        DeepseekV3Config(architectures=["DeepseekV3ForCausalLM"]), 128, 2, 64, 64, 64, q_rank, 128,
        max_position_embeddings=64, quant_config=quant, layer_id=0,
    )  # fmt: skip
    layer.w_kc = torch.randn(2, 64, 128)
    return seeded(layer)


@pytest.mark.parametrize("quant", QUANTS[1:], ids=str)
def test_the_absorbed_mla_path_normalises_both_latents_in_one_launch(mode, gemms, quant):
    layer = latent_attention(fp8.Fp8Config(True, **quant))
    x, latents = torch.randn(5, 128), torch.randn(5, 256 + 128 + 64)

    def run():
        get_attn_tp_context().set_attn_inputs(AttentionInputs(x, BATCH, lambda *_: latents.clone()))
        prepared = layer.forward_absorb_prepare(POSITIONS, x, BATCH, None)
        return [part for part in prepared if isinstance(part, torch.Tensor)]

    want = run()
    assert hook(layer, HOOKS, "mla_norm_quant").fused
    with launching(mla_norm_quant=1):
        torch.testing.assert_close(mode(run), want)
    assert_same_inputs(gemms[1], gemms[0])
    with launching():  # as the prefill path calls it
        layer.q_a_layernorm(latents[:, :256])


@pytest.mark.parametrize(("q_rank", "reason"), [(256, "not FP8"), (None, "no query latent")])
def test_the_mla_gate_keeps_sglangs_norms_when_nothing_is_quantised(q_rank, reason):
    (site,) = hook(latent_attention(None, q_rank), HOOKS, "mla_norm_quant")
    assert reason in site.reason
