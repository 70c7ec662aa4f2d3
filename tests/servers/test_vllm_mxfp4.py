"""gpt-oss's experts as vLLM loads them for an H100, and the random weights that fill them."""

import pytest
import torch
import transformers
from common import distance
from cpu_platform import experts as stand_ins
from cpu_platform import linears
from tiny import SIZES
from vllm import distributed
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe.oracle.mxfp4 import Mxfp4MoeBackend
from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNorm
from vllm.model_executor.layers.quantization.utils.mxfp4_utils import dequantize_mxfp4_e8m0
from vllm.model_executor.models import registry
from vllm.model_executor.models.gpt_oss import MLPBlock
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.worker.workspace import init_workspace_manager, reset_workspace_manager

import fusedlib as fl
from fusedlib.plugins import random_weights
from fusedlib.plugins.sites import Left
from fusedlib.plugins.vllm.mxfp4 import UNIT, is_mxfp4, mxfp4_experts

# vLLM pads this inner size to 192, and the scales of both weights in both directions.
HIDDEN, INNER = 320, 160


@pytest.fixture
def build(tmp_path, monkeypatch):
    """Makes vLLM's MoE block of a gpt-oss, filled in the checkpoint's layout."""
    monkeypatch.setattr(registry, "_run_in_subprocess", lambda inspect: inspect())
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))
    stand_ins.install(monkeypatch)
    linears.install(monkeypatch)

    def build(mxfp4=True, hidden=HIDDEN):
        sizes = SIZES | {"hidden_size": hidden, "intermediate_size": INNER}
        sizes |= {"quantization_config": {"quant_method": "mxfp4"}} if mxfp4 else {}
        transformers.GptOssConfig(
            **sizes, num_local_experts=4, num_experts_per_tok=2, architectures=["GptOssForCausalLM"]
        ).save_pretrained(tmp_path)
        arguments = EngineArgs(
            str(tmp_path), skip_tokenizer_init=True, enforce_eager=True, max_model_len=64
        )
        config = arguments.create_engine_config()
        with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16):
            distributed.init_distributed_environment(1, 0, f"file://{tmp_path}/store", 0, "gloo")
            distributed.initialize_model_parallel()
            block = MLPBlock(config, 0, "mlp").requires_grad_(False)
        random_weights.fill(block)
        routed = block.experts.routed_experts
        routed.w13_bias.normal_(0, 4)  # so that the clamps act
        routed.w2_bias.normal_()
        return config, block, routed

    init_workspace_manager(torch.device("cpu"))
    yield build
    reset_workspace_manager()
    distributed.cleanup_dist_env_and_memory()


def load(config, block):
    with set_current_vllm_config(config):
        for module in (block.router, block.experts.routed_experts):
            module.quant_method.process_weights_after_loading(module)


@pytest.mark.parametrize("layout", ["mxfp4_hopper", "mxfp4"])
def test_the_weights_are_views_of_vllms_and_hold_the_checkpoints_numbers(
    build, monkeypatch, layout
):
    if layout == "mxfp4":  # as on a GPU that has no layout of its own
        monkeypatch.setattr("triton_kernels.tensor_details.layout.cuda_capability_geq", lambda _: 0)
    config, block, routed = build()
    pairs = (routed.w13_weight, routed.w13_weight_scale), (routed.w2_weight, routed.w2_weight_scale)
    wanted = [dequantize_mxfp4_e8m0(*pair, torch.float32) for pair in pairs]
    load(config, block)
    for weight, want, stored in zip(mxfp4_experts(routed), wanted, pairs, strict=True):
        assert weight.scaling == layout
        assert torch.equal(weight.dequantize(), want)
        assert [t.data_ptr() for t in weight[:2]] == [t.data_ptr() for t in stored]
        assert 0.7 < want.std() * want.shape[-1] ** 0.5 < 1.42


@pytest.mark.parametrize(("mxfp4", "tokens"), [(True, 1), (True, 3), (False, 3)])
def test_the_kernels_give_vllms_output(build, mxfp4, tokens):
    config, block, routed = build(mxfp4)
    load(config, block)
    assert is_mxfp4(routed) == mxfp4
    if mxfp4:
        weights = mxfp4_experts(routed)
    else:
        pairs = (routed.w13_weight, routed.w13_bias), (routed.w2_weight, routed.w2_bias)
        weights = [fl.Weight(values.data, bias=bias.data) for values, bias in pairs]
    x = torch.randn(tokens, HIDDEN, generator=torch.manual_seed(0)).bfloat16()
    routes = fl.grouped_topk(block.router(x), top_k=2, scoring="softmax", renormalize=True)
    y = fl.experts(x, *weights, *routes, **UNIT, backend="triton")
    with set_forward_context(None, config):
        assert distance(y, block(x.clone())) < 0.01


def test_the_peer_hands_vllm_the_same_experts(build, monkeypatch):
    def run(out, x, w1, w2, ids, weights, _, topk, quant_config):
        logits = torch.full((len(x), 4), -torch.inf).scatter(1, ids.long(), weights.log())
        return stand_ins.mxfp4_moe(x, w1, w2, logits, topk, True, quant_config)

    monkeypatch.setattr("fusedlib.peers.vllm.load", str)
    monkeypatch.setattr(stand_ins.gpt_oss_triton_kernels_moe, "make_routing_data", lambda *a: a)
    monkeypatch.setattr(stand_ins.gpt_oss_triton_kernels_moe, "triton_kernel_fused_experts", run)
    fusion = fl.FUSIONS["experts"]
    sizes = {"hidden": 192, "inner": 64, "count": 4, "top_k": 2, "norm": False}
    inputs = fusion.make_inputs(3, torch.bfloat16, "cpu", **fusion.cases[-1].params | sizes)
    inputs["weights"] /= inputs["weights"].sum(1, True)
    assert distance(fusion.peers()["vllm/mxfp4"](**inputs)(), fusion.reference(**inputs)) < 0.01


def test_a_second_rank_holds_no_down_bias(build, monkeypatch):
    config, block, routed = build()
    with monkeypatch.context() as patch:
        patch.setattr(routed.moe_config.moe_parallel_config, "tp_rank", 1)
        for expert in range(4):
            routed.weight_loader(
                routed.w2_bias, torch.ones(HIDDEN), "w2_bias", "gpt_oss_w2", expert
            )
    load(config, block)
    gate_up, down = mxfp4_experts(routed)
    assert gate_up.bias.any()
    assert not down.bias.any()


def test_other_layouts_are_left_with_their_reason(build, monkeypatch):
    config, block, routed = build(hidden=96)
    load(config, block)
    with pytest.raises(Left, match=r"\[384, 96\], which are not multiples of 64"):
        mxfp4_experts(routed)
    from triton_kernels.tensor_details.layout import BlackwellMXValueLayout

    routed.w13_weight_triton.storage.layout = BlackwellMXValueLayout([1, 1])
    with pytest.raises(Left, match="in its BlackwellMXValueLayout"):
        mxfp4_experts(routed)
    routed.quant_method.mxfp4_backend = Mxfp4MoeBackend.MARLIN
    with pytest.raises(Left, match=r"MARLIN back end.*--moe-backend triton"):
        mxfp4_experts(routed)


def test_random_norms_multiply_by_about_one_and_the_recurrent_state_fades(build):
    with set_current_vllm_config(build()[0]):
        model = torch.nn.ModuleDict({"norm": RMSNorm(64), "gemma_norm": GemmaRMSNorm(64)})
    model.A_log, model.dt_bias = (torch.nn.Parameter(torch.empty(64)) for _ in range(2))
    random_weights.fill(model)
    for norm in model.values():
        assert (norm.forward_native(torch.ones(1, 64)) - 1).abs().max() < 0.26
    kept = torch.exp(-model.A_log.exp() * torch.nn.functional.softplus(model.dt_bias))
    assert 0.8 < kept.median() < 0.99
