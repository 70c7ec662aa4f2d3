import json
import subprocess
import sys
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fusedlib.errors import InputError
from fusedlib.evidence.model_records import Serving, Step, Subject
from fusedlib.evidence.speed import serving_verdict, speed_verdict, step_verdict
from fusedlib.evidence.verdict import Verdict, gravest, recommendation

OFF = [1000, 1012, 995, 1021, 988, 1005]
ON = [1018, 1027, 1016, 1035, 1009, 1020]
AGAIN = [1004, 1006, 1001, 1015, 991, 1002]
SUBJECT = Subject("model", False, ["rope"], {"rope": 32})


def runs(throughputs, **others):
    return [
        {"output_throughput": value, **{key: column[i] for key, column in others.items()}}
        for i, value in enumerate(throughputs)
    ]


def single(**columns):
    """One run per arm, from (off, on) pairs."""
    return speed_verdict(*([{key: pair[arm] for key, pair in columns.items()}] for arm in (0, 1)))


def said(verdict):
    return " ".join(verdict.reasons)


def test_a_gain_comes_with_its_interval_and_noise_floor():
    verdict = speed_verdict(runs(OFF), runs(ON), off_again=runs(AGAIN), paired=True)
    metric = verdict.to_json()["metrics"]["output_throughput"]
    assert (verdict.verdict, verdict.settle) == ("gain", None)
    assert metric["interval"] == pytest.approx((1.01382, 1.02079), abs=1e-5)
    assert verdict.noise_floor == pytest.approx(1 - 0.99417, abs=1e-5)


def test_off_against_off_is_equivalent_only_when_paired():
    assert speed_verdict(runs(OFF), runs(AGAIN), paired=True).verdict == "equivalent"
    unpaired = speed_verdict(runs(OFF), runs(AGAIN))
    assert unpaired.verdict == "inconclusive"
    assert "alternating order" in unpaired.settle


def test_a_loss_is_a_regression_unless_it_is_inside_the_margin():
    assert speed_verdict(runs(ON), runs(OFF), paired=True).verdict == "regression"
    slightly = [value - 3 - i % 2 for i, value in enumerate(OFF)]
    verdict = speed_verdict(runs(OFF), runs(slightly), paired=True)
    assert verdict.verdict == "equivalent"
    assert "A real loss" in said(verdict)


@pytest.mark.parametrize(
    ("key", "before", "after"),
    [
        ("mean_ttft_ms", OFF, [1.2 * value for value in ON]),
        ("p99.9_tpot_ms", OFF, [1.2 * value for value in ON]),
        ("request_goodput", OFF, [0.7 * value for value in ON]),
        ("request_goodput", OFF, [0] * 6),
    ],
)
def test_a_harmed_guard_turns_a_gain_into_a_trade_off(key, before, after):
    off = runs(OFF, **{key: before})
    verdict = speed_verdict(off, runs(ON, **{key: after}), paired=True)
    assert (verdict.verdict, verdict.metrics[key].finding) == ("trade-off", "harm")
    assert speed_verdict(off, runs(AGAIN, **{key: after}), paired=True).verdict == "regression"


def test_a_gain_no_larger_than_a_biased_control_is_not_credited():
    biased = [value + 1 for value in ON]
    verdict = speed_verdict(runs(OFF), runs(ON), off_again=runs(biased), paired=True)
    assert verdict.verdict == "inconclusive"


def test_a_server_that_keeps_up_with_its_arrivals_is_judged_on_latency():
    keeping_up = {"request_throughput": (9.8, 9.8), "mean_tpot_ms": (10, 9)}
    assert single(request_rate=(10, 10), **keeping_up).primary == "mean_tpot_ms"
    assert single(request_rate=(40, 40), **keeping_up).primary == "request_throughput"


def test_the_prefix_cache_is_named_when_unknown_and_blocks_a_gain_when_on():
    def judge(state):
        return speed_verdict(runs(OFF), runs(ON), paired=True, prefix_cache=state)

    assert "prefix cache" in said(judge(None))
    assert "prefix cache" not in said(judge(False))
    assert judge(True).verdict == "inconclusive"


def test_fewer_generated_tokens_are_not_comparable_yet_a_possible_regression_is_named():
    verdict = single(
        total_output_tokens=(459135, 448224),
        output_throughput=(2522.18, 2498.05),
        mean_tpot_ms=(171.56, 182.25),
    )
    assert verdict.verdict == "not comparable"
    assert "generated tokens differ by -2.38%" in said(verdict)
    assert "Possible regression: mean_tpot_ms +6.23%" in said(verdict)


@pytest.mark.parametrize(
    ("output", "total", "change"),
    [
        ((1995.06, 2089.46), (4525.02, 4608.15), "+5.20%"),
        ((2986.46, 2993.27), (6055.55, 6112.77), "-1.39%"),
    ],
)
def test_unequal_work_is_recovered_from_rates_alone(output, total, change):
    verdict = single(output_throughput=output, total_token_throughput=total)
    assert verdict.verdict == "not comparable"
    assert change in said(verdict)


def test_work_that_explains_half_the_claimed_gain_is_unequal():
    tokens = (475127, 476229)
    assert single(total_output_tokens=tokens, output_throughput=(7044, 7198)).verdict == (
        "inconclusive"
    )
    assert single(total_output_tokens=tokens, output_throughput=(7044, 7070)).verdict == (
        "not comparable"
    )


def test_one_run_per_arm_is_never_a_gain_and_peak_concurrency_is_never_judged():
    verdict = single(
        duration=(470.49, 462.86),
        output_throughput=(1392.93, 1415.90),
        mean_ttft_ms=(2281.44, 2544.96),
        max_concurrent_requests=(71, 75),
    )
    assert verdict.verdict == "inconclusive"
    assert verdict.metrics["mean_ttft_ms"].finding == "possible regression"
    assert "max_concurrent_requests" not in verdict.metrics
    assert "11 pairs" in verdict.settle


def test_a_lone_arm_has_no_baseline_and_its_idle_time_is_still_found():
    run = {"completed": 8, "duration": 97.66, "mean_e2el_ms": 21514.63, "p99_e2el_ms": 21516.52}
    verdict = speed_verdict([], [{**run, "max_concurrency": 4}])
    assert verdict.verdict == "no baseline"
    assert "1.76 under a cap of 4" in said(verdict)
    assert "idle" not in said(speed_verdict([], [{**run, "duration": 43.1, "max_concurrency": 4}]))


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        ({"failed": (0, 3)}, "3 requests failed in the on arm"),
        ({"num_prompts": (2000, 2000), "completed": (1015, 1015)}, "985 requests failed"),
        ({"request_rate": (2, "inf")}, "request_rate differs"),
        ({"max_concurrency": (None, 8)}, "max_concurrency differs"),
        ({"model_id": ("a", "https://user:secret@host")}, "model_id differs"),
        ({"duration": (10, 10), "total_output_tokens": (900, 900)}, "times the duration"),
        ({"median_ttft_ms": (5, 9), "p99_ttft_ms": (8, 8)}, "above its P99"),
        ({"duration": (10, 10), "mean_ttft_ms": (5, 20000)}, "longer than the run"),
    ],
)
def test_arms_that_cannot_be_compared_say_why(columns, cause):
    verdict = single(output_throughput=(100, 100), **columns)
    assert verdict.verdict == "not comparable"
    assert cause in said(verdict)
    assert "secret" not in json.dumps(verdict.to_json())


def test_copies_of_one_run_are_not_repeats():
    assert speed_verdict(runs([100] * 3), runs([102] * 3)).verdict == "not comparable"


def test_misuse_names_the_argument():
    with pytest.raises(InputError, match="paired"):
        speed_verdict(runs(OFF), runs(ON[:3]), paired=True)
    with pytest.raises(InputError, match="primary"):
        speed_verdict(runs(OFF), runs(ON), primary="speed")


@pytest.mark.parametrize("ttft", [(1610, 1849, 1987), (500, 420, 560), (1100, 800, 1000)])
def test_equivalence_needs_every_guard_inside_its_margin(ttft):
    off = runs((1668.8, 1668.0, 1671.6), mean_ttft_ms=(943, 1044, 978))
    on = runs((1674.4, 1671.2, 1665.4), mean_ttft_ms=ttft)
    verdict = speed_verdict(off, on, paired=True)
    assert verdict.metrics["output_throughput"].finding == "equivalent"
    assert verdict.verdict in ("inconclusive", "regression")
    assert verdict.advice.startswith("Mean TTFT rose by 83%.") is (ttft[0] == 1610)


def test_a_large_harm_leads_the_first_line_even_from_one_run():
    verdict = single(output_throughput=(2725, 1362.5), p99_ttft_ms=(3011, 6023))
    first = "Output throughput fell by 50%, and P99 TTFT rose by 100%. Keep it behind a switch"
    assert verdict.verdict == "inconclusive"
    assert verdict.advice.startswith(first)
    assert recommendation(verdict, None).startswith(first)
    assert gravest([Verdict("not comparable", [], {}), verdict]) is verdict


def test_a_gain_beside_a_large_unproven_harm_is_not_recommended():
    ttft = [100, 400, 90, 300, 110, 95]
    off = runs(OFF, mean_ttft_ms=[100] * 6)
    verdict = speed_verdict(off, runs(ON, mean_ttft_ms=ttft), paired=True)
    assert verdict.verdict == "gain"
    assert "Switch it on" not in recommendation(verdict, Verdict("equivalent", [], {}))


@pytest.mark.parametrize("paired", [False, True])
@pytest.mark.parametrize("empty", [0, 2])
def test_an_empty_cell_does_not_hide_its_metric(paired, empty):
    off = runs((2500, 2502, 2501, 2499), mean_tpot_ms=(11.70, 11.72, 11.69, 11.71))
    on = runs((2000, 2003, 1998, 2001), mean_tpot_ms=(11.30, 11.31, 11.33, 11.32))
    del off[empty]["output_throughput"]
    verdict = speed_verdict(off, on, paired=paired)
    assert (verdict.verdict, verdict.primary) == ("regression", "output_throughput")


def test_a_metric_that_one_arm_lacks_is_named():
    verdict = speed_verdict(runs(OFF), runs(ON, mean_ttft_ms=ON), paired=True)
    assert "one arm lacks them: mean_ttft_ms" in said(verdict)


@pytest.mark.parametrize("paired", [False, True])
@pytest.mark.parametrize(
    ("before", "after", "step", "word"),
    [
        (0.08, 0.09, None, "inconclusive"),
        (2, 3, None, "inconclusive"),
        (0.08, 0.08, None, "inconclusive"),
        (2000, 3000, 1000, "inconclusive"),
        (0.08, 0.16, None, "gain"),
    ],
)
def test_a_change_must_be_more_than_rounding(paired, before, after, step, word):
    stated = {"resolution": {"request_throughput": step}}
    off, on = (
        [{"request_throughput": rate, "mean_ttft_ms": 1330.1 + i, **stated} for i in range(3)]
        for rate in (before, after)
    )
    assert speed_verdict(off, on, paired=paired).verdict == word


def test_requests_of_half_the_length_are_found_from_the_rates():
    verdict = single(
        request_throughput=(2.5, 5.5),
        output_throughput=(2500, 2750),
        total_token_throughput=(5000, 5500),
    )
    assert verdict.verdict == "not comparable"
    assert "generated tokens a request differ by -50.00%" in said(verdict)
    coarse = single(request_throughput=(0.08, 0.08), output_throughput=(81.92, 84.1))
    assert coarse.verdict == "inconclusive"


@pytest.mark.parametrize("paired", [False, True])
def test_the_dates_say_whether_the_arms_alternated(paired):
    def judge(off, on):
        dates = ([f"20260929-10{minute:02}00" for minute in arm] for arm in (off, on))
        arms = zip((OFF, [1.05 * value for value in AGAIN]), dates, strict=True)
        return speed_verdict(*(runs(rates, date=date) for rates, date in arms), paired=paired)

    assert judge((0, 3, 4, 7, 8, 11), (1, 2, 5, 6, 9, 10)).verdict == "gain"
    blocks = judge(range(6), range(6, 12))
    assert blocks.verdict == "inconclusive"
    assert "one stretch" in said(blocks)


def test_a_released_run_file_of_one_launch_an_arm_gets_the_allowance():
    notes = ["one launch served every round, so the noise floor omits launches"]
    serving = Serving(replace(SUBJECT, notes=notes), "w", {}, {"off": runs(OFF), "on": runs(ON)})
    verdict = serving_verdict(serving)
    assert verdict.verdict == "inconclusive"
    assert "allow 15%" in said(verdict)


def test_a_step_forecasts_the_serving_gain():
    step = Step(SUBJECT, 32, 1024, {"off": [999, 1000, 1001], "on": [975, 977, 976]}, 40, 16)
    assert step_verdict(step).verdict == "gain"
    assert step_verdict(step).forecast.measured == pytest.approx(1000 / 976, abs=1e-5)
    serving = Serving(SUBJECT, "rope", {}, {"off": runs(OFF), "on": runs(ON)})
    forecast = serving_verdict(serving, [step]).forecast
    assert (forecast.share, forecast.predicted, forecast.ceiling, forecast.measured) == (
        pytest.approx((0.04, 1.02459, 1.04167, 1.01730), abs=1e-5)
    )


def test_a_kernel_that_never_ran_earns_no_gain():
    idle = Subject("model", False, ["rope"], {"rope": 0})
    verdict = serving_verdict(Serving(idle, "rope", {}, {"off": runs(OFF), "on": runs(ON)}))
    assert verdict.verdict == "inconclusive"
    assert "not exercised" in said(verdict)


@pytest.mark.parametrize(
    ("speed", "accuracy", "start"),
    [
        ("gain", "equivalent", "Switch it on:"),
        ("gain", "regression", "Leave it off"),
        ("regression", "equivalent", "Leave it off"),
        ("gain", "inconclusive", "It is faster, but"),
        ("gain", None, "It is faster, but"),
        ("equivalent", "equivalent", "Either setting"),
        ("not comparable", "equivalent", "Keep it behind a switch"),
    ],
)
def test_switching_on_needs_both_verdicts(speed, accuracy, start):
    verdicts = [word and Verdict(word, [], {}) for word in (speed, accuracy)]
    assert recommendation(*verdicts).startswith(start)


KEYS = (
    "output_throughput total_token_throughput request_throughput request_goodput duration "
    "completed total_input_tokens total_output_tokens mean_ttft_ms mean_e2el_ms p99_e2el_ms"
)
ARM = st.lists(
    st.fixed_dictionaries(dict.fromkeys(KEYS.split(), st.floats() | st.integers(0, 3) | st.none())),
    min_size=1,
    max_size=2,
)


@settings(derandomize=True, deadline=None, max_examples=100)
@given(ARM, ARM)
def test_any_figures_give_a_verdict_that_strict_json_can_hold(off, on):
    assert json.loads(json.dumps(speed_verdict(off, on).to_json(), allow_nan=False))["reasons"]


def test_verdicts_load_neither_torch_nor_scipy_stats():
    code = (
        "import sys, fusedlib.evidence.speed, fusedlib.evidence.accuracy;"
        "print(sorted({'torch', 'scipy.stats'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


@pytest.mark.parametrize(
    ("key", "marks"),
    [
        ("date", [0] * 6 + [1] * 6),
        ("date", [None, *range(1, 12)]),
        ("launch", [1] * 6 + [None] + [2] * 5),
    ],
)
def test_coarse_or_missing_marks_still_overrule_pairing(key, marks):
    rates = [1000.1, 1002.3, 999.2, 1001.7, 998.8, 1000.9]
    runs = [{"output_throughput": rate * gain} for gain in (1, 1.03) for rate in rates]
    assert speed_verdict(runs[:6], runs[6:], paired=True).verdict == "gain"
    runs = [r if mark is None else r | {key: mark} for r, mark in zip(runs, marks, strict=True)]
    assert speed_verdict(runs[:6], runs[6:], paired=True).verdict == "inconclusive"


@pytest.mark.parametrize(("digits", "copied"), [(2, True), (0, False)])
def test_a_table_pasted_twice_is_no_repeat_but_rounded_runs_may_coincide(digits, copied):
    off, on = (
        [{"output_throughput": round(rate * gain, digits)} for rate in (100.13, 101.27, 99.41) * 2]
        for gain in (1, 1.1)
    )
    assert (speed_verdict(off, on, paired=True).verdict == "not comparable") is copied
