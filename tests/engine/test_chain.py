"""The fused decode layer, against transformers' own model and against itself."""

import pytest
import torch

from fusedlib.engine import Engine, cache, fused_ops, recording
from fusedlib.engine.ops import GLUE
from fusedlib.errors import InputError
from fusedlib.kernels import watch
from fusedlib.layers import attention_block, mlp_block, moe_block
from fusedlib.ops import calls

EXACT = {"device": "cpu", "dtype": torch.float32, "slots": 2, "context": 80}
LAYER = [
    *("rms_norm_quant", "fp8_linear", "rope_cache", "silu_mul_quant", "fp8_linear"),
    *("rms_norm_quant", "fp8_linear", "silu_mul_quant", "fp8_linear"),
]


def test_the_blocks_decode_every_family_as_transformers_does(family, tiny):
    model, tokens = tiny(family), [5, 81, 17, 3, 44]
    engine = Engine(model, quant=None, **EXACT)
    engine.row_multiple = 4  # so that padding rows ride along
    ops, seen = recording(fused_ops("decode_layer", "reference"), limit=99)
    arm = engine.arm(ops)

    logits = arm.logits(tokens, start=2)

    expected = model(torch.tensor([tokens])).logits[0, 2:]
    torch.testing.assert_close(logits, expected, rtol=1e-4, atol=1e-4)
    blocks = [arguments[0] for arguments, _ in seen["decode_layer"]]
    own_attention = family.startswith(("deepseek", "hunyuan"))
    assert blocks.count(attention_block) == (0 if own_attention else 2 * 3)
    assert blocks.count(mlp_block) + blocks.count(moe_block) == 2 * 3
    assert own_attention == any("keeps the plain path" in note for note in arm.subject().notes)
    prompts = [tokens, [9], [2, 6, 5]]
    assert arm.generate(prompts, 4) == engine.arm().generate(prompts, 4)


@pytest.mark.parametrize(
    ("family", "quant", "expected"),
    [
        ("qwen3", "fp8_per_group", {"linear": 4, "decode_attention": 1}),
        ("granitemoe", None, {"linear": 3, "decode_attention": 1, "grouped_topk": 1, "experts": 1}),
    ],
)
def test_a_decode_step_runs_only_the_blocks_kernels(family, quant, expected, tiny, device):
    engine = Engine(tiny(family, num_hidden_layers=1), quant=quant, **EXACT | {"device": device})
    arm, before = engine.arm(fused_ops("decode_layer", "triton")), calls.copy()

    logits = arm.logits([5, 9, 2], start=2)

    assert calls - before == {(name, "triton"): count for name, count in expected.items()}
    assert arm.subject().kernel_calls == {"decode_layer": 2}
    plain = engine.arm(fused_ops("decode_layer", "reference"))
    torch.testing.assert_close(logits, plain.logits([5, 9, 2], start=2), rtol=1e-4, atol=1e-4)
    assert plain.subject().idle == ["decode_layer"]


def test_prompts_and_flash_attention_keep_the_fusions_between_the_gemms(tiny):
    engine = Engine(tiny("qwen3", num_hidden_layers=1), **EXACT)
    ops, log = logged(fused_ops("decode_layer", "reference"))
    engine.arm(ops, attention="flash").generate([[5, 9]], 2)
    assert [name for name, _ in log] == [*LAYER, *LAYER[:5], "decode_layer"]


def logged(ops):
    log = []

    def logging(name):
        def call(*args, **options):
            log.append((name, options.get("gated")))
            return ops[name](*args, **options)

        return call

    return {name: logging(name) for name in ops}, log


@pytest.mark.parametrize("quant", ["fp8_per_token", "fp8_per_group"])
def test_the_four_fusions_are_nine_launches_and_generate_as_the_off_arm(quant, tiny, device):
    if torch.device(device).type != "cpu":
        pytest.skip("it needs the interpreter")
    engine = Engine(tiny("qwen3", num_hidden_layers=1), quant=quant, **EXACT)
    ops, log = logged(fused_ops(GLUE, "triton"))
    prompts = [[5, 9, 2], [70]]

    logits, launches = watch(lambda: engine.arm(ops).logits(prompts[0]))

    assert [name for name, _ in log] == LAYER
    assert len(launches) == len(LAYER)
    assert [i for i, (_, gated) in enumerate(log) if gated] == [6]
    torch.testing.assert_close(logits, engine.arm().logits(prompts[0]), rtol=1e-4, atol=1e-4)
    assert engine.arm(ops).generate(prompts, 3) == engine.arm().generate(prompts, 3)


def test_above_64_tokens_the_gemms_are_the_off_arms_and_silu_moves_to_the_quantiser(tiny):
    engine = Engine(tiny("llama", num_hidden_layers=1), **EXACT)
    ops, log = logged(fused_ops(GLUE, "reference"))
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
    entries = cache.Cache(*torch.randn(2, 2, 42, 8).transpose(1, 2))
    q = torch.randn(3, 6 + other_heads, 8)[:, :6]
    batch = cache.Batch(
        *torch.tensor([[4, 0, 9], [2, 0, 3]]), cache.Pages(4, 10, "cpu"), True, "flash"
    )
    expected = batch.attend(entries, q, 0.3)

    monkeypatch.setattr(cache, "has_flash", lambda *_: True)
    monkeypatch.setattr(cache, "_flash", plain_flash)
    monkeypatch.setattr(cache, "_split_below", lambda _: split_below)

    torch.testing.assert_close(batch.attend(entries, q, 0.3), expected)


def test_an_unknown_attention_is_refused(tiny):
    with pytest.raises(InputError, match="attention must be 'triton' or 'flash'"):
        Engine(tiny("llama"), **EXACT).arm(attention="sdpa")


def test_the_triton_attention_decodes_as_pytorchs_does(device, monkeypatch):
    torch.manual_seed(0)
    entries = cache.Cache(*torch.randn(2, 2, 42, 16, device=device).half().transpose(1, 2))
    q = torch.randn(3, 10, 16, device=device).half()[:, :6]
    positions, slots = torch.tensor([[4, 0, 9], [2, 0, 3]], device=device)
    batch = cache.Batch(positions, slots, cache.Pages(4, 10, device), True, "triton")
    expected = batch._one_by_one(q, *entries, 0.3)
    monkeypatch.setattr(cache, "has_flash", lambda *_: True)

    out, launches = watch(lambda: batch.attend(entries, q, 0.3))

    assert launches
    torch.testing.assert_close(out, expected, rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize(("quant", "used"), [("fp8_per_token", True), ("fp8_per_group", False)])
def test_the_notes_credit_vllms_silu_only_for_the_format_that_it_gets(
    quant, used, tiny, monkeypatch
):
    engine = Engine(tiny("llama", num_hidden_layers=1), quant=quant, **EXACT)
    monkeypatch.setattr("fusedlib.peers.vllm.available", lambda: True)
    notes = engine.arm(best_peers=True).subject().notes
    assert any("vLLM's SiLU-mul" in note for note in notes) is used
