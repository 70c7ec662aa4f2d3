import json

import pytest

from fusedlib.errors import InputError
from fusedlib.evidence.audit import audit

OFF, ON = [1000, 1012, 995, 1021, 988, 1005], [1018, 1027, 1016, 1035, 1009, 1020]


def serving(throughput, **more):
    run = {"total_output_tokens": 50_000, "duration": 50_000 / throughput, "mean_ttft_ms": 80.123}
    return json.dumps({**run, "output_throughput": throughput, **more}) + "\n"


def samples(right, prompt="p", problems=1319):
    line = {"target": "so #### 29", "resps": [["$29.00."]], "filter": "strict-match"}
    return "".join(
        json.dumps({**line, "doc_id": i, "prompt_hash": prompt, "exact_match": float(i in right)})
        + "\n"
        for i in range(problems)
    )


def totals(right, shots=5):
    return json.dumps(
        {
            "results": {"gsm8k": {"exact_match,strict-match": right / 1319}},
            "n-samples": {"gsm8k": {"effective": 1319}},
            "n-shot": {"gsm8k": shots},
            "config": {"model_args": "pretrained=org/tiny,dtype=auto"},
        }
    )


def test_a_folder_for_each_arm_gives_an_interval(tmp_path):
    for arm, runs in {"a": OFF, "b": ON}.items():
        (tmp_path / arm).mkdir()
        for index, throughput in enumerate(runs):
            (tmp_path / arm / f"{index}.json").write_text(serving(throughput))
    paired = audit(tmp_path / "a", tmp_path / "b", paired=True).speed
    assert paired.verdict == "gain"
    assert paired.metrics["output_throughput"].interval == pytest.approx((1.01382, 1.02079), 1e-5)
    unpaired = audit(tmp_path / "a", tmp_path / "b").speed
    assert unpaired.verdict == "inconclusive"


def test_a_run_and_its_printed_log_are_not_two_repeats(tmp_path):
    (tmp_path / "run.json").write_text(serving(1000))
    log = "Benchmark duration (s): 50.00\nOutput throughput: 1000.00\nMean TTFT (ms): 80.12\n"
    (tmp_path / "run.log").write_text(log)
    found = audit(tmp_path, serving(1020))
    assert len(found.comparisons[0].off) == 1
    assert "count once" in found.notes[0]


def test_each_workload_of_a_sweep_is_judged_apart_and_the_gravest_leads():
    off = serving(1000, request_rate=1) + serving(1001, request_rate=8)
    on = serving(900, request_rate=8, num_prompts=None, failed=3) + serving(1002, request_rate=1)
    found = audit(off, on)
    verdicts = {c.title: c.verdict.verdict for c in found.comparisons}
    assert verdicts == {"request_rate=1": "inconclusive", "request_rate=8": "not comparable"}
    assert found.speed.verdict == "not comparable"
    assert "gravest of 2 comparisons: request_rate=8" in found.speed.reasons[-1]


@pytest.mark.parametrize("sources", [1, 2])
def test_two_different_workloads_are_not_comparable_in_either_order(sources):
    runs = [serving(1000, request_rate=2), serving(1010, request_rate=4)]
    assert audit(*(["".join(runs)] if sources == 1 else runs)).speed.verdict == "not comparable"


def test_a_table_that_names_no_metric_is_read_as_the_one_given():
    text = "| order | 1st | 2nd |\n|-|-|-|\n| a | new 9.0 | old 10.0 |\n| b | old 20 | new 18 |\n"
    metric = audit(text, metric="Mean TTFT", paired=True).speed.metrics["mean_ttft_ms"]
    assert (metric.off, metric.on, metric.ratio) == pytest.approx((15, 13.5, 0.9))
    with pytest.raises(InputError, match="--metric: 'speed' is not"):
        audit(text, metric="speed")


def test_sample_logs_are_paired_and_take_their_settings_from_the_totals_beside_them(tmp_path):
    for arm, right in {"off": range(1000), "on": range(30, 1022)}.items():
        (tmp_path / arm).mkdir()
        (tmp_path / arm / "results_2026-01-02T03-04-05.6.json").write_text(totals(len(right)))
        (tmp_path / arm / "samples_gsm8k_2026-01-02T03-04-05.6.jsonl").write_text(samples(right))
    (comparison,) = audit(tmp_path).comparisons
    assert comparison.title == "org/tiny, gsm8k"
    assert comparison.verdict.metrics["strict-match"].p == pytest.approx(0.3317, abs=1e-4)
    assert comparison.verdict.metrics["numeric"].on == 1


@pytest.mark.parametrize(
    ("off", "on", "cause"),
    [
        (samples({1}, "a", 4), samples({2}, "b", 4), "prompt_hash"),
        (samples({1}, problems=4), samples({2}, problems=5), "different problems"),
        (totals(900), totals(905, shots=8), "n-shot"),
    ],
    ids=["prompts", "limit", "shots"],
)
def test_evaluations_that_asked_different_things_are_not_comparable(off, on, cause):
    verdict = audit(off, on).accuracy
    assert verdict.verdict == "not comparable"
    assert cause in verdict.reasons[0]


def test_two_evaluations_in_one_arm_are_refused():
    with pytest.raises(InputError, match="one evaluation for each arm"):
        audit([totals(900), totals(901)], totals(902))
    with pytest.raises(InputError, match="a problem appears twice"):
        audit(samples({1}, problems=2) * 2)
