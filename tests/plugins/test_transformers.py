import copy
import runpy
from collections import Counter
from pathlib import Path

import pytest
import torch
import transformers
from torch.nn import functional
from transformers.integrations import finegrained_fp8

from fusedlib import InputError, Unavailable, ops
from fusedlib.plugins.transformers import FUSIONS, fuse_model
from fusedlib.reference.formats import Format
from fusedlib.reference.quant import quantize
from fusedlib.reference.weights import Weight

ENGINE_FIXTURES = runpy.run_path(str(Path(__file__).parents[1] / "engine" / "conftest.py"))
family, tiny = ENGINE_FIXTURES["family"], ENGINE_FIXTURES["tiny"]

IDS = torch.randint(96, (2, 7), generator=torch.Generator().manual_seed(0))
MASK = torch.tensor([[1] * 7, [0, 0] + [1] * 5])
HEAD_NORMS = ("qwen3", "qwen3_moe", "glm4_moe")


def counted(call):
    before = ops.calls.copy()
    return call(), {fusion: count for (fusion, _), count in (ops.calls - before).items()}


def generate(model, **options):
    ids, mask = IDS.to(model.device), MASK.to(model.device)
    return model.generate(ids, attention_mask=mask, max_new_tokens=5, pad_token_id=0, **options)


def test_logits_and_generation_match_the_untouched_model_and_undo_restores_it(tiny, family):
    model = tiny(family)
    logits, tokens = model(IDS).logits, generate(model)
    routers = sum(hasattr(module, "experts") for module in model.modules())
    rotation = {"qk_norm_rope": 4} if family in HEAD_NORMS else {"rope": 2}
    with fuse_model(model) as swap:
        fused, calls = counted(lambda: model(IDS).logits)
        assert torch.equal(generate(model), tokens)
    assert Counter(calls) == Counter(rotation, grouped_topk=routers)
    assert len(swap.report.fused) == 2 + routers
    torch.testing.assert_close(fused, logits, rtol=1e-4, atol=1e-4)
    restored, calls = counted(lambda: model(IDS).logits)
    assert torch.equal(restored, logits)
    assert calls == {}


def test_the_triton_kernels_generate_the_same_tokens(tiny, device):
    model = tiny("glm4_moe").to(device)
    tokens = generate(model)
    with fuse_model(model, backend="triton"):
        before = ops.calls["qk_norm_rope", "triton"]
        assert torch.equal(generate(model), tokens)
    assert ops.calls["qk_norm_rope", "triton"] - before == 4 * 5


@pytest.mark.parametrize("name", ["deepseek_v3", "qwen3"])
def test_a_cache_from_the_untouched_model_serves_the_swapped_one(tiny, name):
    model = tiny(name)
    whole, cache = model(IDS).logits, model(IDS[:, :4]).past_key_values
    with fuse_model(model, "rope"):
        rest, calls = counted(lambda: model(IDS[:, 4:], past_key_values=cache).logits)
    assert calls == {"rope": 2}
    torch.testing.assert_close(rest, whole[:, 4:], rtol=1e-4, atol=1e-4)


def test_the_swap_survives_torch_compile_and_spares_other_models(tiny):
    model, other = tiny("qwen3"), tiny("qwen3")
    with fuse_model(model):
        fused, calls = counted(lambda: torch.compile(model, backend="eager", fullgraph=True)(IDS))
        plain, none = counted(lambda: other(IDS))
    assert (calls, none) == ({"qk_norm_rope": 4}, {})
    torch.testing.assert_close(fused.logits, plain.logits, rtol=1e-4, atol=1e-4)


def as_fp8(model, monkeypatch):
    """transformers' FP8 layers, with plain arithmetic in place of the kernel that they download."""
    format = Format("fp8_per_group")

    def multiply(x, codes, scales, *_, **__):
        rounded = quantize(x.flatten(0, -2), format).dequantize().view(x.shape)
        return functional.linear(rounded, Weight(codes, scales, "block").dequantize()).to(x.dtype)

    monkeypatch.setattr(finegrained_fp8, "fp8_linear", multiply)
    for name, linear in list(model.named_modules()):
        if isinstance(linear, torch.nn.Linear) and "proj" in name:
            layer = finegrained_fp8.FP8Linear(linear.in_features, linear.out_features, (128, 128))
            stored = Weight.quantize(linear.weight, "block")
            layer.weight.data, layer.weight_scale_inv.data = stored[:2]
            model.set_submodule(name, layer.eval().requires_grad_(False))
    return model


@pytest.mark.parametrize(
    ("name", "fusions", "expected"),
    [
        ("qwen3", ["rms_norm_quant"], {"rms_norm_quant": 4}),
        ("qwen3_moe", ["rms_norm_quant"], {"rms_norm_quant": 2}),
        ("deepseek_v2", ["mla_norm_quant"], {"mla_norm_quant": 2}),
        (
            "deepseek_v3",
            ["rms_norm_quant", "mla_norm_quant"],
            {"rms_norm_quant": 4, "mla_norm_quant": 2},
        ),
    ],
)
def test_an_fp8_model_quantises_in_its_norms(tiny, monkeypatch, name, fusions, expected):
    model = as_fp8(tiny(name), monkeypatch)
    logits, tokens = model(IDS).logits, generate(model)
    with fuse_model(model, fusions):
        fused, calls = counted(lambda: model(IDS).logits)
        assert torch.equal(generate(model), tokens)
    assert calls == expected
    torch.testing.assert_close(fused, logits, rtol=1e-4, atol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 7])
def test_the_gpus_block_gemm_takes_the_codes(tiny, monkeypatch, tokens):
    sizes = {"hidden_size": 512, "num_hidden_layers": 1, "initializer_range": 0.02}
    model = as_fp8(tiny("qwen3", **sizes).to("cuda", torch.bfloat16), monkeypatch)
    ids = IDS[:1, :tokens].cuda()
    logits = model(ids).logits.float()
    with fuse_model(model) as swap:
        if "no block FP8 GEMM" in str(swap):
            pytest.skip("needs a GPU with block FP8")
        fused, calls = counted(lambda: model(ids).logits.float())
    assert calls == {"rms_norm_quant": 2, "qk_norm_rope": 2}
    assert (fused - logits).norm() < 0.1 * logits.norm()  # some FP8 codes flip; a fault gives 1


def test_the_report_says_what_was_left_and_why(tiny):
    text = str(fuse_model(tiny("hunyuan_dense")))
    assert "rope: fused 2 (model.layers.0.self_attn, model.layers.1.self_attn)" in text
    for why in ("before RoPE", "dense", "not transformers' FP8Linear", "no query latent"):
        assert why in text


def test_a_model_that_cannot_be_swapped_is_refused_untouched(tiny):
    model = tiny("llama")
    gpt2 = transformers.GPT2Model(transformers.GPT2Config(n_layer=1, n_embd=12, vocab_size=8))
    for why, call in {
        "got gpt2": lambda: fuse_model(gpt2),
        "got str": lambda: fuse_model("Qwen/Qwen3-14B"),
        "no layers": lambda: fuse_model(tiny("llama", num_hidden_layers=0)),
        "fusions": lambda: fuse_model(model, ["rope", "softmax"]),
        "backend": lambda: fuse_model(model, backend="cuda"),
        "eval": lambda: fuse_model(model.train()),
    }.items():
        with pytest.raises(InputError, match=why):
            call()
    with fuse_model(model.eval()), pytest.raises(InputError, match="undo that first"):
        fuse_model(model)


@pytest.mark.parametrize("fusion", FUSIONS)
def test_a_backward_pass_through_a_swapped_model_raises(tiny, monkeypatch, fusion):
    model = as_fp8(tiny("qwen3" if fusion == "qk_norm_rope" else "deepseek_v3"), monkeypatch)
    embedded = model.get_input_embeddings()(IDS).detach().requires_grad_()
    with fuse_model(model, fusion), torch.enable_grad():
        logits = model(inputs_embeds=embedded).logits
        with pytest.raises(Unavailable, match="has no gradient"):
            logits.sum().backward()


def test_a_swapped_model_cannot_be_copied_until_the_swap_is_undone(tiny):
    model = tiny("qwen3")
    with fuse_model(model), pytest.raises(InputError, match="undo fuse_model"):
        copy.deepcopy(model)
    assert torch.equal(copy.deepcopy(model)(IDS).logits, model(IDS).logits)


def test_a_swapped_fp8_model_follows_a_change_of_its_weights(tiny, monkeypatch):
    model = as_fp8(tiny("qwen3"), monkeypatch)
    with fuse_model(model):
        model(IDS)
        model.model.layers[0].mlp.up_proj.weight_scale_inv *= 2
        fused = model(IDS).logits
    torch.testing.assert_close(fused, model(IDS).logits, rtol=1e-4, atol=1e-4)
