"""The blocks against transformers' own modules, across ranks, and replayed as a chain."""

import pytest
import torch
import transformers
from transformers.models.qwen3_moe import modeling_qwen3_moe as qwen

import fusedlib as fl
from fusedlib.kernels.capture import chain_of
from fusedlib.layers import Attention, Mlp, Moe, PagedCache, attention_block, mlp_block, moe_block
from fusedlib.ops.linear.cases import random_weight

EPS, ROUTING = 1e-6, {"top_k": 2, "scoring": "softmax"}


@pytest.fixture
def model():
    config = transformers.Qwen3MoeConfig(
        hidden_size=48, intermediate_size=40, moe_intermediate_size=24, num_experts=5,
        num_experts_per_tok=2, norm_topk_prob=True, num_attention_heads=4, num_key_value_heads=2,
        head_dim=16, num_hidden_layers=2, mlp_only_layers=[0], vocab_size=8,
    )  # fmt: skip
    torch.manual_seed(0)
    model = qwen.Qwen3MoeModel(config).eval().requires_grad_(False)
    for tensor in model.parameters():
        tensor.normal_(tensor.dim() == 1, 0.2)
    return model


def norm(module):
    return fl.Norm(module.weight, EPS)


def mlp_of(layer, rows=slice(None)):
    gate_up = torch.cat([layer.mlp.gate_proj.weight[rows], layer.mlp.up_proj.weight[rows]])
    down = fl.Weight(layer.mlp.down_proj.weight[:, rows])
    return Mlp(norm(layer.post_attention_layernorm), fl.Weight(gate_up), down)


def test_token_by_token_the_blocks_give_transformers_hidden_states(model):
    inputs = torch.randn(2, 7, 48)
    caches = torch.full((2, 2, 6, 3, 2, 16), torch.nan)
    block_table = torch.tensor([[4, 0, 2], [1, 5, 3]], dtype=torch.int32)
    table, outputs = fl.rope_table_for(model.config, 7), []

    for position, x in enumerate(inputs.unbind(1)):
        positions = torch.full((2,), position)
        for layer, (keys, values) in zip(model.layers, caches, strict=True):
            a, mlp = layer.self_attn, layer.mlp
            qkv = fl.Weight(torch.cat([a.q_proj.weight, a.k_proj.weight, a.v_proj.weight]))
            attention = Attention(
                norm(layer.input_layernorm), qkv, fl.Weight(a.o_proj.weight), 4, 2, a.scaling,
                table, q_norm=norm(a.q_norm), k_norm=norm(a.k_norm),
            )  # fmt: skip
            cache = PagedCache(keys, values, block_table, positions.int() + 1)
            x = attention_block(x, attention, cache, positions)
            if hasattr(mlp, "experts"):
                tensors = mlp.gate.weight, mlp.experts.gate_up_proj, mlp.experts.down_proj
                router, *experts = map(fl.Weight, tensors)
                second = norm(layer.post_attention_layernorm)
                x = moe_block(x, Moe(second, router, ROUTING, *experts))
            else:
                x = mlp_block(x, mlp_of(layer))
        outputs.append(model.norm(x))

    expected = model(inputs_embeds=inputs).last_hidden_state
    torch.testing.assert_close(torch.stack(outputs, 1), expected, rtol=1e-4, atol=1e-4)


def test_two_ranks_add_the_residual_once(model):
    layer, x, parts = model.layers[0], torch.randn(3, 48), []
    mlp_block(x, mlp_of(layer, slice(20)), all_reduce=lambda y: parts.append(y) or y)
    summed = mlp_block(x, mlp_of(layer, slice(20, 40)), all_reduce=lambda y: y + parts[0])
    torch.testing.assert_close(summed, x + layer.mlp(layer.post_attention_layernorm(x)))


def seeded_layer(tokens, scaling, device, hidden=2048):
    """A function that runs the three blocks on x, twice over, and its input."""
    torch.manual_seed(0)
    like = {"dtype": torch.bfloat16, "device": device}

    def weight(*shape, scaling=scaling):
        return random_weight(shape, scaling, **like)

    def ones(width=hidden):
        return fl.Norm(torch.ones(width, **like), EPS)

    table = fl.rope_table(128, 1024, base=1e6).to(device)
    attention = Attention(
        ones(), weight(24 * 128, hidden), weight(hidden, 16 * 128), 16, 4, 0.09, table,
        q_norm=ones(128), k_norm=ones(128),
    )  # fmt: skip
    mlp = Mlp(ones(), weight(4096, hidden), weight(hidden, 2048))
    moe = Moe(
        ones(), weight(16, hidden, scaling=None), ROUTING, weight(16, 512, hidden),
        weight(16, hidden, 256), shared=(weight(1024, hidden), weight(hidden, 512)),
    )  # fmt: skip
    block_table = torch.randperm(tokens * 44, device=device).int().view(tokens, 44)
    positions = torch.randint(600, 704, (tokens,), device=device)
    caches = [
        PagedCache(*both, block_table, positions.int() + 1)
        for both in torch.randn(2, 2, tokens * 44, 16, 4, 128, **like)
    ]

    def step(x):
        for cache in caches:
            x = moe_block(mlp_block(attention_block(x, attention, cache, positions), mlp), moe)
        return x

    return step, torch.randn(7, tokens, hidden, **like)


def test_a_padding_row_of_nan_reaches_no_other_row(model):
    mlp, second = model.layers[1].mlp, norm(model.layers[1].post_attention_layernorm)
    experts = map(fl.Weight, (mlp.experts.gate_up_proj, mlp.experts.down_proj))
    moe, x = Moe(second, fl.Weight(mlp.gate.weight), ROUTING, *experts), torch.randn(3, 48)
    x[1] = torch.nan
    padded = moe_block(x, moe, padding=torch.tensor([False, True, False]))
    torch.testing.assert_close(padded[::2], moe_block(x[::2], moe))


def differing_replays(step, inputs, replays):
    """How many replays differ from the eager result in any bit, and the capture's chain.

    Eager launches wait for each other in full. The inputs change between replays, so a kernel that
    read ahead of its wait would see the last replay's values.
    """
    expected = [step(x).view(torch.int16) for x in inputs]
    assert all(x.view(torch.bfloat16).isfinite().all() for x in expected)
    assert not torch.equal(expected[0], expected[1])
    static, graph = inputs[0].clone(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out, chain = chain_of(lambda: step(static))
    wrong = torch.zeros((), device="cuda")
    for replay in range(replays):
        static.copy_(inputs[replay % len(inputs)])
        graph.replay()
        wrong += (out.view(torch.int16) != expected[replay % len(inputs)]).any()
    return int(wrong), chain


needs_pdl = pytest.mark.skipif(
    torch.cuda.is_available()
    and (bool(torch.version.hip) or torch.cuda.get_device_capability() < (9, 0)),
    reason="this GPU has no PDL",
)


@pytest.mark.gpu
@needs_pdl
@pytest.mark.parametrize(("tokens", "scaling"), [(1, "block"), (4, None), (32, "channel")])
def test_replays_of_a_chain_with_pdl_give_no_stale_or_differing_bit(tokens, scaling):
    wrong, chain = differing_replays(*seeded_layer(tokens, scaling, "cuda"), 3000)
    assert (chain.breaks, chain.early >= 16) == (0, True), chain
    assert wrong == 0


@pytest.mark.gpu
@needs_pdl
def test_those_replays_do_catch_a_kernel_that_reads_ahead_of_its_wait():
    """A false promise: the second weight is not constant, since the first kernel writes it."""
    torch.manual_seed(0)
    like = {"dtype": torch.bfloat16, "device": torch.device("cuda")}
    slow, probe = random_weight((512, 32768), None, **like), torch.randn(1, 64, **like)

    def step(x, constant):
        written = fl.Weight(fl.linear(x, slow).view(8, 64))
        return fl.linear(probe, written, constant=constant)

    inputs = torch.randn(7, 1, 32768, **like)
    assert differing_replays(lambda x: step(x, False), inputs, 300)[0] == 0
    assert differing_replays(lambda x: step(x, True), inputs, 300)[0] > 0
