"""Every model family against the untouched transformers model."""

import pytest
import torch

from fusedlib.engine import Engine, fused_ops, recording
from fusedlib.engine.ops import SITES
from fusedlib.errors import InputError
from fusedlib.ops import find
from fusedlib.reference.formats import Format
from fusedlib.reference.quant import quantize

EXACT = {"dtype": torch.float32, "device": "cpu", "context": 48}
TOKENS = [5, 81, 17, 3, 44]
ROUTED = {"grouped_topk"}
SUITED = {
    "llama": set(),
    "qwen3": {"qk_norm_rope"},
    "qwen3_moe": ROUTED | {"qk_norm_rope"},
    "glm4_moe": ROUTED | {"qk_norm_rope"},
    "deepseek_v2_lite": ROUTED,
    "deepseek_v2": ROUTED | {"mla_norm_quant"},
    "deepseek_v3": ROUTED | {"mla_norm_quant"},
    "deepseek_v3_neox": ROUTED | {"mla_norm_quant"},
    "hunyuan_dense": set(),
    "hunyuan_moe": ROUTED,
    "granitemoe": ROUTED,
}


def fake_quantize(model):
    """Per-token FP8 around transformers' own linear layers, by another road than the engine's."""

    def rounded(x):
        return quantize(x.flatten(0, -2), Format("fp8_per_token")).dequantize().view_as(x)

    for name, module in model.model.layers.named_modules():
        if isinstance(module, torch.nn.Linear) and not name.endswith(("kv_b_proj", "wg")):
            module.weight.copy_(rounded(module.weight))
            module.register_forward_pre_hook(lambda _, inputs: rounded(inputs[0]))
    return model


def test_greedy_tokens_equal_transformers_generate(family, tiny):
    model = tiny(family)
    prompts = [torch.randint(96, (length,)).tolist() for length in (13, 1, 7, 4)]
    arm = Engine(model, quant=None, slots=3, chunk=5, **EXACT).arm()

    for prompt, tokens in zip(prompts, arm.generate(prompts, 6), strict=True):
        ids = torch.tensor([prompt])
        mask = torch.ones_like(ids)
        expected = model.generate(ids, attention_mask=mask, max_new_tokens=6, do_sample=False)
        assert prompt + tokens == expected[0].tolist()


@pytest.mark.parametrize("fusion", SITES)
def test_each_kernel_keeps_the_models_logits_or_is_refused(family, fusion, tiny, device):
    model = tiny(family)
    quantizes = fusion.endswith(("quant", "linear"))
    engine = Engine(model, quant="fp8_per_token" if quantizes else None, **EXACT)
    ops = fused_ops(fusion, "triton" if torch.device(device).type == "cpu" else "reference")
    everywhere = {"rms_norm_quant", "rope", "silu_mul_quant", "fp8_linear"}
    caching = set() if family.startswith(("deepseek", "hunyuan")) else {"rope_cache"}
    if fusion not in SUITED[family] | everywhere | caching:
        with pytest.raises(InputError, match=f"{fusion} matched no layer"):
            engine.arm(ops)
        return

    ops, calls = recording(ops)
    logits = engine.arm(ops).logits(TOKENS)

    expected = (fake_quantize(model) if quantizes else model)(torch.tensor([TOKENS])).logits[0]
    torch.testing.assert_close(logits, expected, rtol=1e-4, atol=1e-4)
    assert calls[fusion]


def test_out_of_place_ops_all_on_match_the_off_arm(family, tiny):
    engine = Engine(tiny(family), quant="fp8_per_group", **EXACT)
    on = engine.arm({name: find(name, "reference") for name in engine.fusions})
    torch.testing.assert_close(on.logits(TOKENS), engine.arm().logits(TOKENS))
