"""The fused decode layer, against transformers' own model and against itself."""

import pytest
import torch
import transformers

from fusedlib.engine import Engine, cache, fused_ops
from fusedlib.engine.runner import Graph
from fusedlib.errors import InputError
from fusedlib.kernels import watch
from fusedlib.study.step import decode_batch

EXACT = {"device": "cpu", "dtype": torch.float32, "slots": 2, "context": 80}
LAYER = [
    *("rms_norm_quant", "fp8_linear", "rope_cache", "silu_mul_quant", "fp8_linear"),
    *("rms_norm_quant", "fp8_linear", "silu_mul_quant", "fp8_linear"),
]


def logged(ops):
    log = []

    def logging(name):
        def call(*args, **options):
            log.append((name, options.get("gated")))
            return ops[name](*args, **options)

        return call

    return {name: logging(name) for name in ops}, log


@pytest.mark.parametrize("quant", ["fp8_per_token", "fp8_per_group"])
def test_a_chained_layer_is_nine_launches_and_generates_as_the_off_arm_does(quant, tiny, device):
    if torch.device(device).type != "cpu":
        pytest.skip("it needs the interpreter")
    engine = Engine(tiny("qwen3", num_hidden_layers=1), quant=quant, **EXACT)
    ops, log = logged(fused_ops("decode_layer", "triton"))
    prompts = [[5, 9, 2], [70]]

    logits, launches = watch(lambda: engine.arm(ops).logits(prompts[0]))

    assert [name for name, _ in log] == LAYER
    assert len(launches) == len(LAYER)
    assert [i for i, (_, gated) in enumerate(log) if gated] == [6]
    torch.testing.assert_close(logits, engine.arm().logits(prompts[0]), rtol=1e-4, atol=1e-4)
    assert engine.arm(ops).generate(prompts, 3) == engine.arm().generate(prompts, 3)


def test_above_64_tokens_the_gemms_are_the_off_arms_and_silu_moves_to_the_quantiser(tiny):
    engine = Engine(tiny("llama", num_hidden_layers=1), **EXACT)
    ops, log = logged(fused_ops("decode_layer", "reference"))
    arm = engine.arm(ops)

    logits = arm.logits(list(range(65)))

    assert [name for name, _ in log] == [name for name in LAYER if name != "fp8_linear"]
    assert log[-1] == ("silu_mul_quant", True)
    torch.testing.assert_close(logits, engine.arm().logits(list(range(65))))


@pytest.mark.parametrize("family", ["llama", "qwen3", "glm4_moe"])
def test_the_best_mix_of_peers_computes_what_the_off_arm_does(family, tiny):
    engine = Engine(tiny(family), quant=None, **EXACT)
    logits = engine.arm(best_peers=True).logits([5, 9, 2])
    torch.testing.assert_close(logits, engine.arm().logits([5, 9, 2]), rtol=1e-4, atol=1e-4)


def test_all_still_means_the_first_five(tiny):
    assert Engine(tiny("qwen3"), **EXACT).fusions == ["rms_norm_quant", "qk_norm_rope"]


def test_two_fusions_that_want_the_same_rotation_are_refused(tiny):
    with pytest.raises(InputError, match="rope matched no layer: rope_cache does every rotation"):
        Engine(tiny("llama"), **EXACT).arm(fused_ops(["rope", "decode_layer"]))


def plain_flash(q, keys, values, spans, most_queries, most_keys, causal, scale):
    """What FlashAttention's variable-length form does in a decode step, with one key head."""
    out, starts = torch.full_like(q, torch.nan), spans.queries.tolist()
    assert starts[-1] == len(q)
    for i, (first, length) in enumerate(zip(spans.keys, spans.lengths, strict=False)):
        rows, own = slice(*starts[i : i + 2]), slice(first, first + length)
        assert len(q[rows]) <= most_queries
        out[rows] = (q[rows] @ keys[own, 0].T * scale).softmax(-1) @ values[own, 0]
    return out


@pytest.mark.parametrize("split_below", [0, 1000])
@pytest.mark.parametrize("other_heads", [0, 4])
def test_attention_by_key_head_equals_attention_by_sequence(split_below, other_heads, monkeypatch):
    torch.manual_seed(0)
    entries = cache.Cache(*torch.randn(2, 2, 41, 8).transpose(1, 2))
    q = torch.randn(3, 6 + other_heads, 8)[:, :6]
    batch = cache.Batch(torch.tensor([4, 0, 9]), torch.tensor([2, 0, 3]), 10, decode=True)
    expected = batch.attend(entries, q, 0.3, "flash")

    monkeypatch.setattr(cache, "has_flash", lambda *_: True)
    monkeypatch.setattr(cache, "_flash", plain_flash)
    monkeypatch.setattr(cache, "_split_below", lambda _: split_below)

    torch.testing.assert_close(batch.attend(entries, q, 0.3, "flash"), expected)


def test_an_unknown_attention_is_refused(tiny):
    with pytest.raises(InputError, match="attention must be 'triton' or 'flash'"):
        Engine(tiny("llama"), **EXACT).arm(attention="sdpa")


def test_the_triton_attention_decodes_as_pytorchs_does(device, monkeypatch):
    torch.manual_seed(0)
    entries = cache.Cache(*torch.randn(2, 2, 41, 16, device=device).half().transpose(1, 2))
    q = torch.randn(3, 10, 16, device=device).half()[:, :6]
    positions, slots = torch.tensor([[4, 0, 9], [2, 0, 3]], device=device)
    batch = cache.Batch(positions, slots, 10, decode=True)
    expected = batch.attend(entries, q, 0.3, "flash")
    monkeypatch.setattr(cache, "has_flash", lambda *_: True)

    out, launches = watch(lambda: batch.attend(entries, q, 0.3, "triton"))

    assert launches
    torch.testing.assert_close(out, expected, rtol=2e-3, atol=2e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("size", [1, 8, 32])
def test_ten_thousand_replays_of_a_chain_give_no_stale_or_differing_bit(size):
    """Eager launches wait for each other in full. In the graph, each kernel starts early."""
    config = transformers.Qwen3Config(
        vocab_size=128, hidden_size=2048, intermediate_size=4096, num_hidden_layers=2,
        num_attention_heads=16, num_key_value_heads=8,
    )  # fmt: skip
    engine, variants = Engine(config, slots=size, context=768, chunk=256), 7
    layers, switches = engine.decoder.layers, engine.arm(fused_ops("decode_layer")).switches
    for part in (part for layer in layers for part in layer.attention.cache):
        part.normal_()
    batch = decode_batch(engine, size, 700)
    inputs = torch.randn(variants, size + 1, 2048, device="cuda", dtype=torch.bfloat16)
    static = inputs[0].clone()
    # A weight that the kernel before has just written must not be read ahead of the wait.
    layers[0].first_norm = layers[0].first_norm._replace(weight=static[size])

    def step():
        x = residual = static[:size]
        for layer in layers:
            x, residual = layer(x, residual, batch, switches)
        return x.view(torch.int16)

    expected = []
    for variant in inputs:
        static.copy_(variant)
        expected.append(step())
    assert all(x.view(torch.bfloat16).isfinite().all() for x in expected)
    assert not torch.equal(expected[0], expected[1])
    graph, wrong = Graph(step, switches.launches), torch.zeros((), device="cuda")
    for replay in range(10_000):
        static.copy_(inputs[replay % variants])
        wrong += (graph.replay() != expected[replay % variants]).any()

    assert wrong == 0
    assert switches.launches["fp8_linear"] >= 10_000 * 4 * len(layers)


@pytest.mark.parametrize(("quant", "used"), [("fp8_per_token", True), ("fp8_per_group", False)])
def test_the_notes_credit_vllms_silu_only_for_the_format_that_it_gets(
    quant, used, tiny, monkeypatch
):
    engine = Engine(tiny("llama", num_hidden_layers=1), quant=quant, **EXACT)
    monkeypatch.setattr("fusedlib.peers.vllm.available", lambda: True)
    notes = engine.arm(best_peers=True).subject().notes
    assert any("vLLM's SiLU-mul" in note for note in notes) is used
