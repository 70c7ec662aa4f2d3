"""The hooks and passes on vLLM's own layers, against what those layers give without them."""

from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from common import LONG, ROPES, assert_same_routes, distance, hook, launching, python, seeded
from cpu_platform.linears import TritonFp8BlockLinearKernel as BlockKernel
from tiny import write_qwen3
from torch import nn
from vllm import _custom_ops, distributed
from vllm.compilation.decorators import support_torch_compile
from vllm.compilation.passes.pass_manager import PostGradPassManager
from vllm.config import ModelConfig, VllmConfig, set_current_vllm_config
from vllm.forward_context import get_forward_context, set_forward_context
from vllm.ir import enable_torch_wrap
from vllm.model_executor.kernels import linear as linear_kernels
from vllm.model_executor.layers import mla
from vllm.model_executor.layers.fused_moe import FusedMoEFactory
from vllm.model_executor.layers.fused_moe.router import router_factory
from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNorm
from vllm.model_executor.layers.quantization import input_quant_fp8
from vllm.model_executor.layers.quantization.fp8 import Fp8Config
from vllm.model_executor.layers.quantization.input_quant_fp8 import QuantFP8
from vllm.model_executor.layers.quantization.utils import fp8_utils
from vllm.model_executor.layers.quantization.utils.quant_utils import GroupShape
from vllm.model_executor.layers.rotary_embedding import _ROPE_DICT, get_rope
from vllm.model_executor.models.deepseek_v2 import DeepseekV2MLAAttention
from vllm.model_executor.models.qwen3 import Qwen3Attention
from vllm.platforms import PlatformEnum

from fusedlib.errors import Unavailable
from fusedlib.plugins.sites import Report
from fusedlib.plugins.switches import Switches
from fusedlib.plugins.vllm import worker
from fusedlib.plugins.vllm.hooks import HOOKS

POSITIONS = torch.tensor([3, 0, 31, 17, 8])
FP8_STEP = 2**-4
"""Rounding in another order moves a few codes by a step; a wrong scale or weight moves them all."""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vllm")
    with set_current_vllm_config(VllmConfig()):
        distributed.init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
        distributed.initialize_model_parallel(backend="gloo")
    yield str(write_qwen3(folder / "model"))
    distributed.cleanup_dist_env_and_memory()


@pytest.fixture
def config(model, monkeypatch, tmp_path):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))
    monkeypatch.setenv("VLLM_DISABLE_COMPILE_CACHE", "1")
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(PostGradPassManager, "configure", PostGradPassManager.configure)
    _ROPE_DICT.clear()
    torch._dynamo.reset()
    torch.manual_seed(0)
    made = VllmConfig(ModelConfig(model, dtype="float32"))
    with (
        set_current_vllm_config(made),
        made.kernel_config.ir_op_priority.set_priority(),
        enable_torch_wrap(),  # an eager engine in another test turns it off for the process
        set_forward_context(None, made),
        torch.no_grad(),
    ):
        yield made


@support_torch_compile(dynamic_arg_dims={"positions": 0, "x": 0})
class Compiled(nn.Module):
    """Takes a function through vLLM's whole compiler, as a served model is taken."""

    def __init__(self, *, vllm_config, prefix="", body=None):
        super().__init__()
        self.body = body

    def forward(self, positions, x):
        return self.body(positions, x)


def compiled(config, body, *fusions):
    report = Report()
    worker.configure(config, Switches(list(fusions), "triton", strict=True), report)
    return Compiled(vllm_config=config, body=body), report


def test_installed_but_not_asked_for_it_imports_no_torch():
    done = python(
        "import sys; from importlib.metadata import entry_points\n"
        "entry_points(group='vllm.general_plugins')['fusedlib'].load()()\n"
        "print(sys.modules.keys() & {'torch', 'vllm', 'numpy'})"
    )
    assert done.stdout == "set()\n", done.stderr


def test_each_switch_changes_the_compile_cache_key(model, monkeypatch):
    monkeypatch.setattr(PostGradPassManager, "configure", PostGradPassManager.configure)
    keys = {str(VllmConfig(ModelConfig(model)).compile_factors())}
    for fusion, backend in [("rope", "auto"), ("rope", "triton"), ("qk_norm_rope", "triton")]:
        config = VllmConfig(ModelConfig(model))
        worker.configure(config, Switches([fusion], backend, strict=True), Report())
        keys.add(str(config.compile_factors()))
    assert len(keys) == 4


def test_a_pass_is_refused_where_vllm_does_not_compile(model):
    eager = SimpleNamespace(vllm_config=VllmConfig(ModelConfig(model, enforce_eager=True)))
    with pytest.raises(Unavailable, match=r"cannot hook qk_norm_rope.*without its Inductor passes"):
        worker.hook_worker(eager, Switches(["rope", "qk_norm_rope"], "auto", strict=True))


def test_a_pass_that_matched_nothing_stops_the_warm_up(config, monkeypatch):
    monkeypatch.setattr(worker, "calls", Counter({("rope", "triton"): 1}))
    idle = SimpleNamespace(vllm_config=config, load_model=None, compile_or_warm_up_model=list)
    worker.hook_worker(idle, Switches(["rms_norm_quant"], "auto", strict=True))
    with pytest.raises(Unavailable, match="cannot hook rms_norm_quant"):
        idle.compile_or_warm_up_model()


def test_a_hook_that_the_model_bypasses_stops_the_warm_up(config, monkeypatch):
    monkeypatch.setattr(worker, "calls", Counter())
    model = nn.ModuleDict({"rotary_emb": get_rope(32, 64)})
    idle = SimpleNamespace(
        vllm_config=config, load_model=list, compile_or_warm_up_model=list, get_model=lambda: model,
        model_runner=SimpleNamespace(_dummy_run=lambda *_, **__: None),
    )  # fmt: skip
    worker.hook_worker(idle, Switches(["rope"], "auto", strict=True))
    idle.load_model()
    with pytest.raises(Unavailable, match=r"cannot hook rope: at rotary_emb.*without calling"):
        idle.compile_or_warm_up_model()


def test_a_gemm_that_quantises_inside_stops_the_norm_fusion_before_compiling():
    kernel = object.__new__(linear_kernels.FlashInferFp8DeepGemmDynamicBlockLinearKernel)
    model = nn.ModuleDict({"qkv_proj": nn.Identity()})
    model.qkv_proj.quant_method = SimpleNamespace(fp8_linear=kernel)
    passes = ["rms_norm_quant", "qk_norm_rope"]
    with pytest.raises(Unavailable, match=r"hook rms_norm_quant: at qkv_proj.*inside its GEMM"):
        worker.hook_loaded(model, Switches(passes, "auto", strict=True), passes, Report())
    worker.hook_loaded(model, Switches(passes, "auto", strict=False), passes, Report())


VLLM_ROPES = ROPES | {
    "NTKScalingRotaryEmbedding": {"rope_type": "ntk", "factor": 4.0},
    "Phi3LongRoPEScaledRotaryEmbedding": {
        "rope_type": "longrope", "short_factor": [1.0] * 16, "long_factor": [3.0] * 16, **LONG
    },
}  # fmt: skip


@pytest.mark.parametrize("neox", [True, False])
@pytest.mark.parametrize("name", VLLM_ROPES)
def test_every_table_rope_class_gives_its_own_result(config, name, neox):
    neox |= name.startswith("Phi3")
    layer = get_rope(64, 128, neox, VLLM_ROPES[name] | {"partial_rotary_factor": 0.5})
    assert type(layer).__name__ == name
    q, k, _ = torch.randn(5, 4 * 64).split([128, 64, 64], -1)
    extra = ()
    if name.startswith("Deepseek"):
        q, k, extra = q.view(5, 2, 64), k.view(5, 1, 64), (POSITIONS.flip(0),)
    want = layer(POSITIONS, q.clone(), k.clone(), *extra)
    assert hook(layer, HOOKS, "rope").fused
    with launching(rope=1):
        torch.testing.assert_close(layer(POSITIONS, q, k, *extra), want)
    if not name.startswith("Phi3"):
        torch.testing.assert_close((q, k), want)


@pytest.mark.parametrize("interleaved", [False, True])
def test_multimodal_rope_gives_its_own_result(config, interleaved):
    sections = {"mrope_section": [12, 10, 10], "mrope_interleaved": interleaved}
    layer = get_rope(64, 128, True, {"rope_type": "default", **sections})
    inputs = torch.randint(128, (3, 5)), torch.randn(5, 128), torch.randn(5, 64)
    want = layer(*inputs)
    assert hook(layer, HOOKS, "rope").fused
    with launching(rope=1):
        torch.testing.assert_close(layer(*inputs), want)


def test_a_rope_of_another_kind_is_left_with_the_reason(config):
    layer = get_rope(
        64, 128, False, ROPES["DeepseekScalingRotaryEmbedding"] | {"is_deepseek_v4": 1}
    )
    (site,) = hook(layer, HOOKS, "rope")
    assert "DeepseekV4ScalingRotaryEmbedding does not" in site.reason


GROUPS = {"use_grouped_topk": True, "num_expert_group": 4, "topk_group": 2}
SIGMOID = {"scoring_func": "sigmoid", "routed_scaling_factor": 2.5}


@pytest.mark.parametrize(
    ("name", "biased", "options"),
    [
        ("GroupedTopKRouter", True, GROUPS | SIGMOID),
        ("GroupedTopKRouter", False, GROUPS | {"renormalize": False}),
        ("FusedTopKBiasRouter", True, SIGMOID),
        ("FusedTopKRouter", False, {}),
    ],
)
def test_each_router_chooses_what_vllms_own_does(config, monkeypatch, name, biased, options):
    bias = torch.randn(32) / 4 if biased else None
    options = dict(options, top_k=4, global_num_experts=32, e_score_correction_bias=bias)
    oracle = router_factory.create_fused_moe_router(**options)  # vLLM's router for the CPU
    monkeypatch.setattr(router_factory, "current_platform", SimpleNamespace(is_cpu=bool))
    runner = nn.ModuleDict({"router": router_factory.create_fused_moe_router(**options)})
    assert type(runner.router).__name__ == name
    x, logits = torch.randn(5, 8), torch.randn(5, 32)
    get_forward_context().is_padding = padding = POSITIONS == 8
    with torch.compiler.set_stance("force_eager"):  # the other two call CUDA kernels
        weights, ids = (runner.router if "Grouped" in name else oracle).select_experts(x, logits)
    assert hook(runner, HOOKS, "grouped_topk").fused
    with launching(grouped_topk=1):
        got = runner.router.select_experts(x, logits)
    want = weights.masked_fill(padding[:, None], 0), ids.masked_fill(padding[:, None], -1)
    assert_same_routes(got, want)


def test_the_router_of_a_real_moe_layer_is_found(config):
    moe = FusedMoEFactory(num_experts=8, top_k=2, hidden_size=128, intermediate_size=128)
    assert "CPURouter" in hook(moe, HOOKS, "grouped_topk")[0].reason
    moe.router = router_factory.FusedTopKRouter(2, 8)
    assert len(hook(moe, HOOKS, "grouped_topk").fused) == 1


class Passthrough(nn.Module):
    """In place of an attention kernel: it hands back what it was given."""

    def __init__(self, *args, **kwargs):
        super().__init__()

    def forward(self, *tensors, **_):
        return torch.cat([x.flatten(1) for x in tensors], 1)


def latent_attention(config, monkeypatch, quant, q_rank=256):
    monkeypatch.setattr(mla, "MLAAttention", Passthrough)
    monkeypatch.setitem(linear_kernels._POSSIBLE_FP8_BLOCK_KERNELS, PlatformEnum.CPU, [BlockKernel])
    shape = SimpleNamespace(rms_norm_eps=1e-6, rope_parameters={"rope_type": "default"})
    layer = DeepseekV2MLAAttention(config, shape, 128, 2, 32, 32, 64, q_rank, 128, 64, None, quant)
    for module in seeded(layer).modules():
        if hasattr(module, "quant_method"):
            module.quant_method.process_weights_after_loading(module)
    layer.mla_attn.o_proj = Passthrough()
    layer.mla_attn.o_proj.forward = lambda x: (x,)
    return layer.mla_attn


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize(
    "quant", [{"activation_scheme": "static"}, {"weight_block_size": [128, 128]}], ids=str
)
def test_mla_gives_its_own_result_with_one_launch(config, monkeypatch, quant, compile):
    layer = latent_attention(config, monkeypatch, Fp8Config(**quant))
    x = torch.randn(5, 128)
    want = layer(POSITIONS, x)
    assert hook(layer, HOOKS, "mla_norm_quant").fused
    monkeypatch.setattr(layer.q_b_proj.quant_method.fp8_linear.quant_fp8, "_forward_method", None)
    run = compiled(config, layer)[0] if compile else layer
    with launching(mla_norm_quant=2):
        torch.testing.assert_close(run(POSITIONS, x), want, rtol=1e-4, atol=1e-4)
        torch.testing.assert_close(run(POSITIONS[2:], x[2:]), want[2:], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("q_rank", "reason"), [(256, "not an FP8"), (None, "no query latent")])
def test_mla_with_nothing_to_quantise_is_left(config, monkeypatch, q_rank, reason):
    (site,) = hook(latent_attention(config, monkeypatch, None, q_rank), HOOKS, "mla_norm_quant")
    assert reason in site.reason


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("rope", "rotary"), [(False, 1.0), (True, 0.5)])
def test_the_qk_norm_rope_pass_fires_on_qwen3s_attention(config, rope, rotary, dtype):
    parameters = {"rope_type": "default", "partial_rotary_factor": rotary}
    layer = seeded(Qwen3Attention(128, 4, 2, parameters, head_dim=32, rms_norm_eps=3e-4)).to(dtype)
    layer.qkv_proj.quant_method.process_weights_after_loading(layer.qkv_proj)
    layer.attn, layer.o_proj = Passthrough(), Passthrough()
    layer.o_proj.forward = lambda x: (x, None)
    batches = [(POSITIONS[:tokens], torch.randn(tokens, 128, dtype=dtype)) for tokens in (5, 2)]
    wanted = [layer(*batch) for batch in batches]
    if rope:
        hook(layer, HOOKS, "rope")
    run, report = compiled(config, layer, "qk_norm_rope")
    with launching(qk_norm_rope=2):
        for batch, want in zip(batches, wanted, strict=True):
            assert distance(run(*batch), want) < 2 * torch.finfo(dtype).eps
    assert (len(report.fused), report.left) == (1, [])


class NormQuant(nn.Module):
    def __init__(self, norm, quants, residual):
        super().__init__()
        self.norm, self.quants, self.residual = seeded(norm), quants, residual

    def forward(self, positions, x):
        x, residual = x.chunk(2, -1)
        y, *rest = self.norm(x * 1, residual * 1) if self.residual else [self.norm(x)]
        return [quant(y)[:2] for quant in self.quants], rest


def quantiser(kind, kernel):
    if kind == "int8":
        return _custom_ops.scaled_int8_quant
    scale = torch.tensor([0.01]) if kind == "static" else None
    shapes = {"static": GroupShape.PER_TENSOR, "token": GroupShape.PER_TOKEN}
    layer = QuantFP8(
        kind == "static", shapes.get(kind, GroupShape(1, 128)), compile_native=False,
        column_major_scales=kind in ("column", "aligned"), tma_aligned_scales=kind == "aligned",
        use_ue8m0=kind == "ue8m0",
    )  # fmt: skip
    forward = layer.forward_cuda if kernel else layer.forward_native
    return lambda y: forward(y, scale)


@pytest.mark.parametrize(
    ("norm", "residual", "kinds", "kernel"),
    [
        (RMSNorm, True, ["static"], False),
        (RMSNorm, False, ["token"], False),
        (RMSNorm, True, ["group"], False),
        (RMSNorm, False, ["group on CUDA"], False),
        (RMSNorm, False, ["static"], True),
        (RMSNorm, True, ["token"], True),
        (RMSNorm, True, ["column"], True),
        (RMSNorm, False, ["aligned"], True),
        (RMSNorm, False, ["ue8m0"], True),
        (RMSNorm, True, ["int8"], True),
        (GemmaRMSNorm, True, ["token"], True),  # a float32 weight for bfloat16 rows
        (RMSNorm, False, ["group", "group"], True),
        (RMSNorm, False, ["group", "token"], True),
    ],
)
def test_the_norm_quant_pass_fires_on_vllms_norms_and_quantisers(
    config, monkeypatch, norm, residual, kinds, kernel
):
    monkeypatch.setattr(fp8_utils, "current_platform", SimpleNamespace(is_cuda_alike=lambda: True))
    layer = NormQuant(norm(256, 3e-4).bfloat16(), [quantiser(k, kernel) for k in kinds], residual)
    if kinds == ["group on CUDA"]:  # where the maximum skips NaN
        monkeypatch.setattr(input_quant_fp8, "current_platform", SimpleNamespace(is_cuda=lambda: 1))
    run, report = compiled(config, layer, "rms_norm_quant")
    for tokens in (5, 2):
        x = torch.randn(tokens, 512).bfloat16()
        with launching(rms_norm_quant=1):
            got, got_sum = run(POSITIONS[:tokens], x)
            assert report.fused, report
        want, want_sum = layer(None, x)
        torch.testing.assert_close(got_sum, want_sum, rtol=0, atol=0)
        for (codes, scales), (right_codes, right_scales) in zip(got, want, strict=True):
            assert (codes.dtype, scales.stride()) == (right_codes.dtype, right_scales.stride())
            torch.testing.assert_close(scales, right_scales, rtol=2**-6, atol=0)
            assert distance(codes, right_codes) < FP8_STEP / 2
    assert len(report.fused) == kinds.count(kinds[0])
    assert len(report.left) == len(kinds) - len(report.fused)
