from dataclasses import replace

import pytest

from fusedlib.errors import InputError
from fusedlib.evidence.compare import compare
from fusedlib.evidence.kernel_records import Check
from tests.synthetic_runs import logits, run, serving, step, subject, timing

BASE = run(timing({"fusedlib": 10, "vllm": 20}))


@pytest.mark.parametrize(("us", "finding"), [(10.2, "same"), (10.5, "slower"), (9, "faster")])
def test_a_time_changes_when_it_moves_past_the_tolerance(us, finding):
    found = compare(BASE, run(timing({"fusedlib": us, "vllm": 40})))
    assert [pair.finding for pair in found.pairs] == [finding]
    assert found.regressed is (finding == "slower")


def test_overlapping_intervals_are_no_regression():
    noisy = replace(timing({"fusedlib": 1}), us={"fusedlib": [9, 9.5, 10, 11, 12, 13, 14]})
    assert compare(BASE, run(noisy)).pairs[0].finding == "unresolved"


def test_a_slower_step_and_lower_throughput_are_regressions():
    a, b = (
        run(steps=[step(900)], serving=[serving(1)]),
        run(steps=[step(990)], serving=[serving(0.9)]),
    )
    assert [pair.finding for pair in compare(a, b).pairs] == ["slower", "slower"]


@pytest.mark.parametrize(
    "broken",
    [
        run(checks=[Check("triton", "Model", "plain", 1, "failed", 9, "wrong scale")]),
        run(timing({"vllm": 20}, missing={"fusedlib": "failed its check"})),
        run(logits=[logits(30)]),
    ],
)
def test_a_wrong_kernel_is_a_regression_even_with_no_time(broken):
    assert compare(BASE, broken).regressed


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        (run(timing({"fusedlib": 10}), device="Another GPU"), "different devices"),
        (run(timing({"fusedlib": 10}), fusion="grouped_topk"), "different fusions"),
        (run(timing({"fusedlib": 10}, tokens=2)), "no measurement in common"),
        (run(), "no measurement in common"),
    ],
)
def test_runs_that_cannot_be_compared_are_refused_rather_than_passed(other, cause):
    with pytest.raises(InputError, match=cause):
        compare(BASE, other)


def test_a_prefill_does_not_hide_the_decode_step_of_its_size():
    prefill = replace(step(5000, batch=1), prefill=True)
    a, b = (run(steps=[step(us, batch=1), prefill]) for us in (900, 990))
    assert [(pair.what, pair.finding) for pair in compare(a, b).pairs] == [
        ("Model, decode step at batch 1, context 1024", "slower"),
        ("Model, prefill of 1024 tokens", "same"),
    ]


def test_another_dtype_or_cut_of_the_model_is_not_the_same_measurement():
    def cut(layers):
        about = replace(subject(), cuts={"fewer layers": f"Only the first {layers} of 40 layers."})
        return run(steps=[step(100 * layers, about)], serving=[serving(1 / layers, about)])

    for a, b in ((cut(4), cut(8)), (BASE, replace(BASE, setup="float32"))):
        with pytest.raises(InputError, match="no measurement in common"):
            compare(a, b)


def test_one_launch_or_two_rounds_a_side_prove_no_small_change():
    def served(gain, launches):
        record = serving(gain)
        on = [
            result | {"launch": n} for result, n in zip(record.runs["on"], launches, strict=False)
        ]
        return run(serving=[replace(record, runs={"off": on, "on": on})])

    def finding(gain, launches):
        return compare(served(1, launches), served(gain, launches)).pairs[0].finding

    assert finding(0.93, [1] * 6) == finding(0.93, [1, 2]) == "unresolved"
    assert finding(0.93, range(6)) == finding(0.8, [1] * 6) == "slower"
