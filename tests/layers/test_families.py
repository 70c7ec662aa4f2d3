"""Long float32 decodes of the hybrid and windowed families, against transformers' logits."""

import random

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import fusedlib as fl
from fusedlib import layers
from fusedlib.ops.norms import normed

STEPS, BLOCK = 300, 8
SIZES = {
    "vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "pad_token_id": 0,
}  # fmt: skip
WINDOWS = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 20}
FAMILIES = {
    "qwen3_5_moe_text": {
        "layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2,
        "linear_num_value_heads": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 16,
        "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16,
        "shared_expert_intermediate_size": 16,
    },
    "gpt_oss": WINDOWS | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "gemma3_text": WINDOWS | {"query_pre_attn_scalar": 24},
}  # fmt: skip


def norm(module):
    if module is None:
        return None
    return fl.Norm(module.weight, module.eps, True) if hasattr(module, "eps") else plain(module)


def plain(module):
    return fl.Norm(module.weight, module.variance_epsilon)


def weight(*linears):
    bias = None if linears[0].bias is None else torch.cat([part.bias for part in linears])
    return fl.Weight(torch.cat([part.weight for part in linears]), bias=bias)


def first_half(decoder, layer, kind, length):
    before = norm(layer.input_layernorm)
    if kind == "linear_attention":
        d = layer.linear_attn
        return layers.Delta(
            before, weight(d.in_proj_qkv, d.in_proj_z), weight(d.in_proj_b, d.in_proj_a).values,
            d.conv1d.weight[:, 0], d.A_log, d.dt_bias, plain(d.norm), weight(d.out_proj),
        )  # fmt: skip
    a, gemma = layer.self_attn, hasattr(layer, "pre_feedforward_layernorm")
    positions = torch.arange(length).expand(
        *[3] * hasattr(decoder.rotary_emb, "mrope_section"), 1, -1
    )
    angles = decoder.rotary_emb(before.weight, positions, *[kind] * gemma)
    halves = [part[0] if hasattr(a, "sinks") else part[0].chunk(2, -1)[0] for part in angles]
    return layers.Attention(
        before, weight(a.q_proj, a.k_proj, a.v_proj), weight(a.o_proj), 4, 2, a.scaling,
        torch.cat(halves, -1), q_norm=norm(getattr(a, "q_norm", None)),
        k_norm=norm(getattr(a, "k_norm", None)), sinks=getattr(a, "sinks", None),
        after=norm(layer.post_attention_layernorm) if gemma else None,
        window=getattr(a, "sliding_window", None), gated=a.q_proj.out_features == 128,
    )  # fmt: skip


def second_half(layer):
    m, routing = layer.mlp, {"top_k": 2, "scoring": "softmax"}
    if hasattr(layer, "pre_feedforward_layernorm"):
        return layers.Mlp(
            norm(layer.pre_feedforward_layernorm), weight(m.gate_proj, m.up_proj),
            weight(m.down_proj), after=norm(layer.post_feedforward_layernorm),
            activation="gelu_tanh",
        )  # fmt: skip
    before, e = norm(layer.post_attention_layernorm), m.experts
    if hasattr(m, "router"):
        return layers.Moe(
            before, weight(m.router), routing,
            fl.Weight(e.gate_up_proj.mT.contiguous(), bias=e.gate_up_proj_bias),
            fl.Weight(e.down_proj.mT.contiguous(), bias=e.down_proj_bias),
            activation={"activation": "swiglu_oai", "limit": e.limit, "interleaved": True},
        )  # fmt: skip
    s = m.shared_expert
    return layers.Moe(
        before, fl.Weight(m.gate.weight), routing, fl.Weight(e.gate_up_proj),
        fl.Weight(e.down_proj), (weight(s.gate_proj, s.up_proj), weight(s.down_proj)),
        shared_gate=weight(m.shared_expert_gate),
    )  # fmt: skip


@pytest.mark.parametrize("each", [1, 4], ids=["plain", "drafts"])
@pytest.mark.parametrize("family", FAMILIES)
def test_300_steps_give_transformers_logits(family, each):
    """A draft that is rejected is a wrong token, whose keys and states must leave no trace."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **SIZES, **FAMILIES[family])
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    for name, tensor in model.eval().requires_grad_(False).named_parameters():
        tensor.add_(torch.randn_like(tensor), alpha=1 if "sinks" in name else 0.2)
    decoder, length = model.model, STEPS + 2 * each
    blocks = []
    for layer, kind in zip(decoder.layers, config.layer_types, strict=True):
        blocks += [first_half(decoder, layer, kind, length), second_half(layer)]
    text, seeded = torch.randint(1, 64, (length,)), random.Random(0)
    caches = torch.full((4, 2, length, BLOCK, 2, 16), torch.nan)
    table, slots = torch.randperm(length).int()[None], torch.arange(1, each + 1).int()[None]
    conv, recurrent = torch.zeros(each + 1, 2 + each, 96), torch.zeros(each + 1, 4, 16, 8)

    logits, accepted = [], 1
    while len(logits) < STEPS:
        state = layers.DeltaState(conv, recurrent, slots, torch.tensor([accepted]).int())
        positions, accepted = len(logits) + torch.arange(each), seeded.randint(1, each)
        x = decoder.embed_tokens(text[positions] - (torch.arange(each) >= accepted).long())
        for index, block in enumerate(blocks):
            if isinstance(block, layers.Attention):
                cache = layers.PagedCache(*caches[index], table, positions[-1:].int() + 1)
                x = layers.attention_block(x, block, cache, positions)
            elif isinstance(block, layers.Delta):
                x = layers.delta_block(x, block, state)
            else:
                run = layers.moe_block if isinstance(block, layers.Moe) else layers.mlp_block
                x = run(x, block)
        logits += model.lm_head(normed(x[:accepted], norm(decoder.norm), "auto"))

    want = model(text[None, : len(logits)]).logits[0]
    torch.testing.assert_close(torch.stack(logits), want, rtol=0, atol=2e-4 * float(want.std()))
