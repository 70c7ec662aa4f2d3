"""What kernel pull requests paste: every figure is judged, or listed as not read."""

import json

import pytest

from fusedlib.evidence.audit import audit


def ratios(found, key):
    metrics = {c.title: c.verdict.metrics.get(key) for c in found.comparisons}
    return {title: metric.ratio for title, metric in metrics.items() if metric}


@pytest.mark.parametrize(
    "table",
    [
        "|M|Baseline (us)|Fused (us)|Speedup|\n|-|-|-|-|\n|1|8.0|4.0|2.00x|\n|512|40|50|1.25x|\n",
        "M,Unfused,Fused,Speedup\n1,8.0us,4.0us,2.00\n512,0.04 ms,50 µs,1.25\n",
        "Time (ms)\nM  before  after  speedup\n1  0.008  0.004  2.00x\n512  0.04  0.05  1.25x\n",
    ],
)
def test_a_kernel_table_is_judged_by_row_and_its_claims_are_checked(table):
    found = audit(table)
    small, large = (c.verdict for c in found.comparisons)
    assert (small.metrics["time_us"].off, large.metrics["time_us"].on) == pytest.approx((8, 50))
    (claim,) = (note for note in found.notes if "claims" in note)
    assert claim.endswith("m=512: The table claims 1.25x, but its figures give 0.80x.")


def test_a_sweep_gives_a_comparison_for_each_concurrency_and_task():
    found = audit(
        "Concurrency|main tok/s|PR tok/s|Δ|main TPOT (ms)|PR TPOT (ms)\n"
        "1|100|110|+10%|10.0|9.1\n32|2000|1900|-5%|16.0|16.8\n\n"
        "| |GSM8K|MMLU|Perplexity|\n|-|-|-|-|\n|main|90.0|80.0|6.1|\n|PR|90.0|20.0|9.9|\n"
    )
    wanted = {"max_concurrency=1": 1.1, "max_concurrency=32": 0.95}
    assert ratios(found, "output_throughput") == pytest.approx(wanted)
    assert ratios(found, "accuracy") == pytest.approx({"gsm8k": 1, "mmlu": 0.25})
    assert found.accuracy.metrics["accuracy"].on == pytest.approx(0.2)
    assert "lines 7 to 8: the column 'Perplexity' is not a known metric" in found.notes[-1]


LATENCY = "{}:\nAvg latency: {} seconds\n99% percentile latency: 3.0 seconds\n"
THROUGHPUT = "{}: Throughput: 2.00 requests/s, 900.00 total tokens/s, {} output tokens/s\n"


@pytest.mark.parametrize(
    ("text", "key", "off"),
    [
        (LATENCY.format("Before", 2.0) + LATENCY.format("After", 2.5), "mean_e2el_ms", 2000),
        (
            THROUGHPUT.format("Before", 400) + THROUGHPUT.format("After", 500),
            "output_throughput",
            400,
        ),
        ("main: 40.0 us\nPR: 50.0 us\n", "time_us", 40),
        (
            json.dumps({"off": {"avg_latency": 2.0}, "on": {"avg_latency": 2.5}}),
            "mean_e2el_ms",
            2000,
        ),
    ],
)
def test_vllms_offline_benchmarks_are_read(text, key, off):
    metric = audit(text).speed.metrics[key]
    assert (metric.off, metric.ratio) == pytest.approx((off, 1.25))


def test_a_gsm8k_printout_gives_its_count_of_questions_and_its_work():
    printout = (
        "{}:\nme@box:~/sglang$ python bench_sglang.py --num-questions 9000\n"
        "100%|####| 300/300 [00:20<00:00, 15it/s]\n"
        "Accuracy: {}\nInvalid: 0.010\nLatency: 20.000 s\nOutput throughput: {} token/s\n"
    )
    found = audit(printout.format("main", "0.900", 1000) + printout.format("PR", "0.700", 1400))
    assert (found.accuracy.verdict, found.speed.verdict) == ("regression", "not comparable")
    low, high = found.accuracy.metrics["accuracy"].difference_interval
    assert (high - low) / 2 == pytest.approx(1.96 * ((0.09 + 0.21) / 299) ** 0.5, rel=0.01)
    assert any("'Invalid' is not a known metric" in note for note in found.notes)


def test_lm_evals_header_tells_two_models_apart():
    table = (
        "{}\nvllm (pretrained={},dtype=auto), gen_kwargs: (None), limit: None\n"
        "|Tasks|Filter|n-shot|Metric|Value|Stderr|\n|-|-|-|-|-|-|\n|t|none|5|acc|{}|0.01|\n"
    )
    verdict = audit(
        table.format("off", "a/small", 0.5) + table.format("on", "b/large", 0.9)
    ).accuracy
    assert verdict.verdict == "not comparable"
    assert "a/small and b/large" in verdict.reasons[0]


def test_figures_that_no_rule_judges_are_shown_and_prose_is_listed():
    found = audit("It was 3.1x on my card.\nMetric,off,on\nMean TTFT,4,5\nStd TTFT,1,3\n")
    assert found.speed.metrics["std_ttft_ms"].ratio == 3
    assert found.notes[0].startswith("Not read: pasted text, line 1: numbers outside")


def test_a_servers_log_and_a_picture_in_a_folder_are_listed_and_change_nothing(tmp_path):
    for arm, rate in {"off": 10, "on": 12}.items():
        (tmp_path / f"{arm}.json").write_text(json.dumps({"output_throughput": rate}))
    (tmp_path / "plot.png").write_bytes(b"\x89PNG")
    (tmp_path / "server.log").write_bytes(
        b'{"level": 3, \xff\nINFO 09-29 19:49:05 [loggers.py:1] Engine 000: Avg prompt throughput: '
        b"0.0 tokens/s, Avg generation throughput: 52.3 tokens/s, Running: 1 reqs\n"
    )
    found = audit(tmp_path)
    assert found.speed.metrics["output_throughput"].ratio == pytest.approx(1.2)
    assert all(name in " ".join(found.notes) for name in ("plot.png", "server.log"))


def test_rounds_are_paired_by_their_numbers_and_dates_reach_the_verdict():
    rows = [
        ("off", 1, 100),
        ("off", 2, 200),
        ("off", 3, 300),
        ("on", 3, 331),
        ("on", 2, 220),
        ("on", 1, 110),
    ]
    text = "arm,round,Output tok/s\n" + "".join(f"{a},{n},{rate}.00\n" for a, n, rate in rows)
    interval = audit(text, paired=True).speed.metrics["output_throughput"].interval
    assert interval[0] < 1.1 < interval[1] < 2
    dated = "arm,date,Output tok/s\n" + "".join(
        f"{('off', 'on')[on]},2026-03-01 10:{i:02},{1000 + i + 50 * on}\n"
        for i, on in enumerate([0, 1, 1, 0] * 3)
    )
    assert audit(dated).speed.verdict == "gain"
    assert audit(dated.replace("date", "note")).speed.verdict == "inconclusive"


@pytest.mark.parametrize(
    ("table", "key", "wanted"),
    [
        ("| | tok/s |\n|-|-|\n| main | 10 |\n| PR | 20 |\n", "output_throughput", {"": 2}),
        (
            "tok/s\n\n|Concurrency|1|8|\n|-|-|-|\n|main|10|50|\n|PR|20|25|\n",
            "output_throughput",
            {"tok/s, max_concurrency=1": 2, "tok/s, max_concurrency=8": 0.5},
        ),
        ("Task,main,PR\ngsm8k,0.5,0.5\nours,0.8,0.2\n", "accuracy", {"gsm8k": 1, "ours": 0.25}),
        ("stat,main TTFT,PR TTFT\nMean,10,10\nP99,20,60\n", "p99_ttft_ms", {"P99": 3}),
        ("norm (us):\n   tokens  old  new\n0     1.0  6.0  3.0\n", "time_us", {"norm (us)": 0.5}),
    ],
)
def test_a_metric_may_be_named_outside_its_cells_row_and_column(table, key, wanted):
    assert ratios(audit(table), key) == pytest.approx(wanted)
