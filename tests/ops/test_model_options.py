"""The options of linear and experts for Qwen3.5, gpt-oss and Gemma 3, against transformers."""

import pytest
import torch
import transformers
from transformers.integrations.mxfp4 import convert_moe_packed_tensors
from transformers.models.gemma3 import modeling_gemma3 as gemma
from transformers.models.gpt_oss import modeling_gpt_oss as gpt_oss
from transformers.models.qwen3_5_moe import modeling_qwen3_5_moe as qwen

import fusedlib as fl

BACKENDS = pytest.mark.parametrize("backend", ["reference", "triton"])


def filled(module, device):
    torch.manual_seed(0)
    for tensor in module.requires_grad_(False).parameters():
        tensor.normal_(0, 0.3)
    return module.to(device)


@BACKENDS
@pytest.mark.parametrize(("tokens", "rows"), [(2, 24), (9, 520)], ids=["GEMV", "GEMM"])
def test_a_gemma_norm_is_transformers(tokens, rows, backend, device):
    norm = filled(gemma.Gemma3RMSNorm(48), device)
    x, weight = torch.randn(tokens, 48, device=device), torch.randn(rows, 48, device=device) / 7
    x, weight, norm = x.bfloat16(), weight.bfloat16(), norm.bfloat16()
    ours = fl.Norm(norm.weight, norm.eps, gemma=True)
    y = fl.linear(x, fl.Weight(weight), norm=ours, backend=backend)
    torch.testing.assert_close(y.float(), norm(x.float()) @ weight.float().T, atol=0.02, rtol=0.01)


@BACKENDS
def test_a_gemma_weight_under_half_a_bfloat16_step_still_counts(backend, device):
    x = torch.ones(1, 64, dtype=torch.bfloat16, device=device)
    norm = fl.Norm(x[0] * 2**-10, 0.0, gemma=True)
    y = fl.linear(x, fl.Weight(x), norm=norm, out_dtype=torch.float32, backend=backend)
    assert y.item() == pytest.approx(64 * (1 + 2**-10), rel=1e-6)


def gate_up(mlp):
    return fl.Weight(torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight]))


@BACKENDS
def test_geglu_is_gemma_3s_mlp(backend, device):
    config = transformers.Gemma3TextConfig(hidden_size=32, intermediate_size=24)
    mlp, x = filled(gemma.Gemma3MLP(config), device), torch.randn(3, 32, device=device)
    inner = fl.linear(x, gate_up(mlp), gated=True, activation="gelu_tanh", backend=backend)
    torch.testing.assert_close(inner @ mlp.down_proj.weight.T, mlp(x))


@BACKENDS
@pytest.mark.parametrize("tokens", [1, 11])
def test_a_gate_from_a_one_row_weight_gives_qwens_shared_expert(tokens, backend, device):
    config = transformers.Qwen3_5MoeTextConfig(
        hidden_size=32, moe_intermediate_size=8, shared_expert_intermediate_size=24,
        num_experts=4, num_experts_per_tok=2,
    )  # fmt: skip
    block = filled(qwen.Qwen3_5MoeSparseMoeBlock(config), device)
    x, shared = torch.randn(tokens, 32, device=device), block.shared_expert
    _, weights, ids = block.gate(x)
    y = fl.linear(
        fl.linear(x, gate_up(shared), gated=True),
        fl.Weight(shared.down_proj.weight),
        gate=fl.linear(x, fl.Weight(block.shared_expert_gate.weight), backend=backend),
        residual=block.experts(x, ids, weights),
        backend=backend,
    )
    torch.testing.assert_close(y, block(x[None])[0])


@BACKENDS
@pytest.mark.parametrize("tokens", [1, 5])
def test_linear_topk_and_experts_are_gpt_osss_mlp(tokens, backend, device):
    config = transformers.GptOssConfig(
        hidden_size=32, intermediate_size=24, num_local_experts=5, num_experts_per_tok=3
    )
    mlp, x = filled(gpt_oss.GptOssMLP(config), device), 4 * torch.randn(tokens, 32, device=device)
    logits = fl.linear(x, fl.Weight(mlp.router.weight, bias=mlp.router.bias))
    routes = fl.grouped_topk(logits, top_k=3, scoring="softmax", renormalize=True)
    e = mlp.experts
    first = fl.Weight(e.gate_up_proj.mT.contiguous(), bias=e.gate_up_proj_bias)
    second = fl.Weight(e.down_proj.mT.contiguous(), bias=e.down_proj_bias)
    unit = {"activation": "swiglu_oai", "limit": 7.0, "interleaved": True}
    y = fl.experts(x, first, second, *routes, **unit, backend=backend)
    torch.testing.assert_close(y, mlp(x[None])[0][0], atol=1e-4, rtol=1e-5)


def test_mxfp4_weights_are_what_transformers_reads_from_a_checkpoint():
    values = torch.randn(2, 8, 64) * torch.logspace(-3, 3, 8)[:, None]
    weight = fl.Weight.quantize(values, "mxfp4")
    theirs = convert_moe_packed_tensors(weight.values.unflatten(-1, (-1, 16)), weight.scales)
    assert torch.equal(weight.dequantize(), theirs.mT.float())
    assert ((weight.dequantize() - values).norm(dim=-1) < 0.2 * values.norm(dim=-1)).all()


@pytest.mark.parametrize("layout", ["mxfp4", "mxfp4_hopper"])
def test_mxfp4_scales_may_lie_far_from_one(layout, device):
    fusion, sizes = fl.FUSIONS["experts"], {"hidden": 64, "inner": 64, "count": 1, "top_k": 1}
    inputs = fusion.make_inputs(1, torch.bfloat16, device, **sizes, scaling=layout, norm=False)
    usual = fl.experts(**inputs, backend="triton")
    inputs["gate_up"].scales.add_(40)
    inputs["x"] *= 2.0**-40
    inputs["down"].scales.sub_(40)
    assert torch.equal(fl.experts(**inputs, backend="triton") * 2.0**40, usual)
