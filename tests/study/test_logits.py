from itertools import count

import pytest
import torch
import transformers

from fusedlib.engine import Engine, fused_ops
from fusedlib.errors import InputError, Unavailable
from fusedlib.evidence.accuracy import logits_verdict
from fusedlib.ops.rope import reference
from fusedlib.study.models.logits import divergence, measure_logits

TINY = transformers.LlamaConfig(
    vocab_size=128,
    hidden_size=64,
    intermediate_size=128,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
)


def pretrained(dtype):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        return Engine(name, quant=None, dtype=dtype, slots=1, context=32)
    except Unavailable as error:
        pytest.skip(str(error))


def test_kl_runs_from_off_to_on_in_nats():
    off = torch.tensor([[2, 1, 0, -1], [0.5, 0.4, 0, -2]])
    on = torch.tensor([[2.1, 0.9, 0, -1], [0.4, 0.5, 0, -2]])
    assert divergence(off, on) == pytest.approx((0.003577, 0.003669, 0.5), abs=1e-6)
    assert divergence(off[:1], on[:1])[0] == pytest.approx(0.003485, abs=1e-6)


def test_the_real_kernel_is_within_the_control_but_a_few_tokens_do_not_clear_it():
    logits = measure_logits(
        pretrained(torch.bfloat16), fused_ops("rope", "triton"), prompts=2, tokens=4
    )
    assert (logits.tokens, logits.subject.kernel_calls) == (8, {"rope": 2 * 30})
    assert sum(logits.on.mean_kl) < 2 * sum(logits.control.mean_kl)
    assert logits_verdict(logits).verdict == "inconclusive"


@pytest.mark.parametrize("wrong_from", [128, 1024])
def test_sixteen_prompts_reach_a_kernel_that_is_wrong_only_at_late_positions(wrong_from):
    def rope(positions, *tensors, style):
        return right(positions % wrong_from, *tensors, style=style)

    right = fused_ops("rope", "reference")["rope"]
    engine = Engine(TINY, quant=None, context=2048)
    logits = measure_logits(engine, {"rope": rope}, prompts=16, tokens=4)
    assert logits.context >= 1024
    assert logits.on.mean_kl[-1] > 10 * logits.control.mean_kl[-1]


def test_the_other_rope_style_on_one_layer_of_thirty_is_caught():
    calls = count()

    def rope(*tensors, style):
        return reference.rope(*tensors, style="gptj" if next(calls) % 30 == 15 else style)

    # A CPU multiplies float32 several times as fast as bfloat16.
    logits = measure_logits(pretrained(torch.float32), {"rope": rope}, prompts=6, tokens=6)
    assert logits_verdict(logits).verdict == "regression"


@pytest.mark.parametrize(
    ("fusion", "quant"),
    [("rope", None), ("rope", "fp8_per_token"), ("rms_norm_quant", "fp8_per_token")],
)
def test_the_control_moves_every_prompts_logits_a_little(fusion, quant):
    engine = Engine(TINY, quant=quant, context=256)
    logits = measure_logits(engine, fused_ops(fusion, "reference"), prompts=2)
    assert all(0 < kl < 1e-2 for kl in logits.control.mean_kl)
    assert "Kernel not exercised" in logits_verdict(logits).reasons[-1]


def test_a_kernel_that_gives_nan_is_a_regression_that_a_run_file_can_hold():
    def rope(positions, q, k, table, *, style):
        return q * torch.nan, k

    logits = measure_logits(Engine(TINY, quant=None, context=64), {"rope": rope}, prompts=3)
    assert logits.on.mean_kl == [1000] * 3
    assert logits_verdict(logits).verdict == "regression"


@pytest.mark.parametrize("wrong", [{"prompts": 0}, {"tokens": 0}])
def test_a_wrong_count_is_named(wrong):
    with pytest.raises(InputError, match=next(iter(wrong))):
        measure_logits(None, {}, **{"prompts": 1, **wrong})
