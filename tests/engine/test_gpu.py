"""The GPU's own path: FP8 GEMMs, fused attention, Inductor and graphs, against the CPU's."""

import pytest
import torch

from fusedlib.engine import Engine, fused_ops

pytestmark = pytest.mark.gpu

WIDE = {"hidden_size": 512, "intermediate_size": 512, "initializer_range": 0.03}
# Every token takes every expert, so that rounding cannot change a route.
MLA = {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "q_lora_rank": 512}
MLA |= {"kv_lora_rank": 128, "moe_intermediate_size": 128, "n_routed_experts": 8}
MLA |= {"num_experts_per_tok": 8, "n_group": 1, "topk_group": 1}


@pytest.mark.parametrize(
    ("family", "quant", "changes"),
    [("qwen3", "fp8_per_token", {"head_dim": 128}), ("deepseek_v3", "fp8_per_group", MLA)],
)
def test_graphed_serving_picks_the_cpus_best_tokens(family, quant, changes, tiny):
    model = tiny(family, **WIDE, **changes)
    options = {"quant": quant, "slots": 3, "context": 400, "chunk": 256}
    cpu = Engine(model, device="cpu", **options).arm()
    engine = Engine(model, device="cuda", **options)
    prompts = [torch.randint(96, (length,)).tolist() for length in (300, 1, 37, 256, 9)]

    chained = (
        [engine.arm(best_peers=True), engine.arm(fused_ops("decode_layer"))]
        if family == "qwen3"
        else []
    )
    for arm in (engine.arm(), *chained, engine.arm(fused_ops(engine.fusions))):
        for prompt, tokens in zip(prompts, arm.generate(prompts, 8), strict=True):
            expected = cpu.logits(prompt + tokens[:-1])
            error = arm.logits(prompt + tokens[:-1]).cpu() - expected
            # Two FP8 runs that round differently lie a few percent apart; a wrong one, over 100%.
            assert error.norm() / expected.norm() < 0.15
            last = expected[-8:]
            assert (last.amax(1) - last[range(8), tokens]).max() < 0.5 * last.std()

    before = arm.subject().kernel_calls["rms_norm_quant"]
    arm.generate([[1]], 3)
    assert arm.subject().kernel_calls["rms_norm_quant"] - before == 3 * 2 * 2
