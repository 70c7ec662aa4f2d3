import pytest
import transformers

from fusedlib.engine import Engine, fused_ops
from fusedlib.errors import InputError, Unavailable
from fusedlib.study.step import host_time_per_step, measure_overhead, measure_step


def engine_on(device):
    config = transformers.Qwen3Config(
        vocab_size=96,
        hidden_size=256,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
    )
    return Engine(config, device=device, slots=4, context=128, chunk=256)


def test_a_step_is_never_timed_on_the_cpu():
    with pytest.raises(Unavailable, match="needs a GPU"):
        measure_step(engine_on("cpu"), fused_ops("rope"), batch=2, context=8)


def test_a_step_larger_than_the_cache_is_refused():
    with pytest.raises(InputError, match="4 slots of 128 tokens"):
        measure_step(engine_on("cpu"), fused_ops("rope"), batch=5, context=8)


def test_host_time_is_sampled_without_serving_the_queue():
    arm = engine_on("cpu").arm({"rope": lambda positions, q, k, table, style: (q, k)})
    samples = host_time_per_step(arm, 500)
    assert min(samples) > 0
    assert arm.subject().kernel_calls["rope"] == 2 * (len(samples) + 2 * 4)


@pytest.mark.gpu
def test_a_step_has_three_arms_and_counts_replays():
    ops = fused_ops("rms_norm_quant")
    step = measure_step(engine_on("cuda"), ops, batch=3, context=64, rounds=5)
    arms = ["off", "off_again", "on", "launch probe"]
    assert {name: len(us) for name, us in step.us.items()} == dict.fromkeys(arms, 5)
    assert 0 < step.unfused_us < min(step.us["off"])
    assert 0 < step.fused_us < min(step.us["on"])
    assert step.subject.kernel_calls["rms_norm_quant"] >= 5 * 4


@pytest.mark.gpu
def test_overhead_covers_both_queue_lengths():
    overhead = measure_overhead(engine_on("cuda"), batch=4, context=32)
    assert list(overhead.host_us) == ["50", "500"]
    assert len(overhead.served_us) >= 40
