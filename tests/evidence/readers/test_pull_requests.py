"""What kernel pull requests paste: every figure is judged, or listed as not read."""

import json

import pytest

from fusedlib.errors import InputError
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


def arms(found, key):
    metrics = (c.verdict.metrics.get(key) for c in found.comparisons)
    return [value for metric in metrics if metric for value in (metric.off, metric.on)]


@pytest.mark.parametrize(
    "text",
    [
        "|Concurrency|TTFT (ms)|\n|-|-|\n|1|300 → 310|\n|8|600 → 900 (+50%)|\n",
        "|Metric|c=1|c=8|\n|-|-|-|\n|TTFT|0.3 -> 0.31 s|0.6 -> 0.9 s|\n",
        "c=1\n- Mean TTFT: 300 -> 310 ms\n\nc=8\n- Mean TTFT: 600 -> 900 ms\n",
        "|Concurrency|TTFT (PR / main)|\n|-|-|\n|1|310 / 300|\n|8|900 / 600|\n",
        "|Concurrency|TTFT, this PR (main)|\n|-|-|\n|1|310 (300)|\n|8|900 (600)|\n",
        "arm|bs|TTFT p99/mean\nmain|1|999/300\nPR|1|999/310\nmain|8|999/600\nPR|8|999/900\n",
        "||TTFT (s)||TPOT||\n|-|-|-|-|-|\n|bs|main|PR|main|PR|\n|1|.3|.31|5|5|\n|8|.6|.9|7|7|\n",
        "||main||PR||\n|-|-|-|-|-|\n|bs|TTFT|TPOT|TTFT|TPOT|\n|1|300|5|310|5|\n|8|600|7|900|7|\n",
        "bs,main TTFT,PR TTFT\n-,s,ms\n1,0.3,310\n8,0.6,900\n",
        "|TTFT (s)|bs=1|bs=8|\n|-|-|-|\n|main|0.3|0.6|\n|PR|0.31|0.9|\n",
        "## TTFT (ms) on H100\n|bs|main|PR|Memory (GB)|\n|-|-|-|-|\n|1|300|310|9|\n|8|600|900|9|\n",
        "|bs|main TTFT|PR TTFT|\n|-|-|-|\n|1|0.3 (s)|310 (ms)|\n|8|600|900 ↑50%|\n",
        "c=1\nmain: TTFT 300 ms, 9 tok/s\nPR: TTFT 310 ms, 9 tok/s\n"
        "c=8\nmain: TTFT 600 ms, 9 tok/s\nPR: TTFT 900 ms, 9 tok/s\n",
        '<table>\n<tr><th rowspan="2">Model</th><th rowspan="2">bs</th>'
        '<th colspan="2">TTFT</th></tr>\n<tr><th>main</th><th>PR</th></tr>\n'
        '<tr><td rowspan="2">Qwen3-8B</td><td>1</td><td>300</td><td><b>310</b></td></tr>\n'
        "<tr><td>8</td><td>600</td><td>900</td></tr>\n</table>\n",
    ],
)
def test_every_layout_of_one_sweep_gives_its_figures(text):
    assert arms(audit(text), "mean_ttft_ms") == pytest.approx([300, 310, 600, 900])


@pytest.mark.parametrize(
    "text",
    [
        "|arm|TTFT|\n|-|-|\n|main|30 → 31|\n|PR|60 → 90|\n",
        "|bs|TTFT (Triton → AITER)|\n|-|-|\n|1|30 → 31|\n",
        "|bs|TTFT|\n|-|-|\n|1|30 / 31|\n",
        "|arm|GSM8K|\n|-|-|\n|main|94/95|\n|PR|93/95|\n",
    ],
)
def test_two_numbers_in_a_cell_that_nothing_names_are_refused(text):
    with pytest.raises(InputError, match="line 3"):
        audit(text)


@pytest.mark.parametrize(
    ("title", "first", "second"),
    [
        ("ctx", "1k", "32k"),
        ("Input len", "1K", "32K"),
        ("sparsity", "0.5", "0.9"),
        ("Prefix hit", "0%", "90%"),
        ("Model", "0.6B", "30B-A3B"),
        ("M,N,K", "1,64,64", "8,64,64"),
        ("", "1", "4"),
    ],
)
def test_rows_of_different_workloads_are_never_averaged(title, first, second):
    found = audit(f"|{title}|main (us)|PR (us)|\n|-|-|-|\n|{first}|5|4|\n|{second}|6|7|\n")
    assert arms(found, "time_us") == [5, 4, 6, 7]


def test_runs_far_apart_in_both_arms_are_repeats_only_by_the_users_word():
    text = "".join(f"{arm}\n" + "Output throughput: 2500\nOutput throughput: 500\n" for arm in "AB")
    with pytest.raises(InputError, match="from 500 to 2500 within one arm"):
        audit(text, off="A")
    assert audit(text, off="A", paired=True).speed.metrics["output_throughput"].ratio == 1


@pytest.mark.parametrize(
    ("off", "on", "key"),
    [
        ("vllm serve m -tp 4", "vllm serve m --tensor-parallel-size 8", "tp"),
        ("vllm bench latency --batch-size 1", "vllm bench latency --batch-size 8", "bs"),
        ("bench --random-input 1024", "bench --random-input 64", "random_input_len"),
        ("1k in / 1k out", "8k in / 1k out", "isl"),
    ],
)
def test_arms_under_different_commands_are_not_comparable(off, on, key):
    speed = audit(f"main\n{off}\nMean TTFT: 5\nPR\n{on}\nMean TTFT: 4\n").speed
    assert speed.verdict == "not comparable"
    assert key in speed.reasons[0]


@pytest.mark.parametrize(
    ("text", "unread"),
    [
        ("|arm|Acc Length|GSM8K|\n|-|-|-|\n|main|2.9|95|\n|PR|2.4|85|\n", "Acc Length"),
        ("|arm|GSM8K|GSM8K invalid|\n|-|-|-|\n|main|.95|0.0|\n|PR|.85|0.2|\n", "GSM8K invalid"),
        ("Task,main,PR\nGSM8K,95,85\nWikiText PPL,8.1,19.5\n", "WikiText PPL"),
        ("Task,main,PR,PR latency (s)\nGSM8K,95,85,20\n", "PR latency (s)"),
    ],
)
def test_a_quantity_beside_a_score_is_no_score(text, unread):
    found = audit(text)
    assert arms(found, "accuracy") == pytest.approx([0.95, 0.85])
    assert f"{unread!r} is not a known metric" in found.notes[-1]


@pytest.mark.parametrize(
    "text",
    [
        "Task,main,PR\nGSM8K,162/200,121/200\n",
        "Task,main,PR\nGSM8K (5-shot),81% (162/200),60.5% (121/200)\n",
        "Task,Questions,main,PR\nGSM8K,200,0.81,0.605\n",
        "".join(
            f"{arm}\nAccuracy: {score}\nTotal latency: 20.0 s\nQuestions per second: 10.0\n"
            for arm, score in (("main", 0.81), ("PR", 0.605))
        ),
    ],
)
def test_a_stated_count_of_problems_gets_fishers_test(text):
    found = audit(text)
    assert found.accuracy.metrics["accuracy"].p == pytest.approx(9.5e-6, rel=0.01)
    assert "gsm8k" in found.comparisons[-1].title or "GSM8K" not in text


@pytest.mark.parametrize("names", [("fused=0", "aiter"), ("fused_moe", "cutlass_moe")])
def test_fused_as_part_of_a_label_makes_no_baseline_of_the_other(names):
    with pytest.raises(InputError, match="cannot be told apart"):
        audit("kernel,time (us)\n{},5\n{},6\n".format(*names))


def test_a_mean_beside_its_runs_and_a_second_number_in_a_cell_are_listed():
    found = audit("|tok/s|Run 1|Run 2|Avg|\n|-|-|-|-|\n|main|10|12|11|\n|PR|20|24 (88)|22|\n")
    assert [len(c.on) for c in found.comparisons] == [2]
    assert arms(found, "output_throughput") == [11, 22]
    assert "'Avg' is computed" in found.notes[0]
    assert found.notes[1].endswith("line 4: a second number in a cell.")


def test_an_evaluations_timings_do_not_outrank_a_benchmark():
    printout = "{}\nAccuracy: 0.9\nLatency: 20.0 s\nOutput throughput: {} token/s\n"
    evaluations = printout.format("main", 6000) + printout.format("PR", 6200)
    runs = "Speed\nmain tok/s,PR tok/s\n1000.1,1100.2\n1001.3,1102.5\n1002.2,1101.9\n"
    assert audit(evaluations).speed.verdict == "not comparable"
    assert audit(evaluations + runs, paired=True).speed.verdict == "gain"


def test_bench_one_batchs_lines_give_no_number():
    line = "{}\nTotal. latency:  0.137 s, throughput:   7591.24 token/s\n"
    with pytest.raises(InputError, match="holds no results"):
        audit(line.format("Before") + line.format("After"))


def test_html_in_a_reply_and_damaged_html_change_nothing():
    reply = "<table><tr><td>1</td></tr><tr><td>2</td></tr></table>"
    runs = {"off": {"output_throughput": 4, "texts": [reply]}, "on": {"output_throughput": 5}}
    found = audit(json.dumps(runs) + "\n<table><![x[ ]]></table>\n<table><tr><td>7<td>8</table>")
    assert arms(found, "output_throughput") == [4, 5]
    assert "line 3: numbers outside" in found.notes[-1]


@pytest.mark.parametrize(
    "prompt",
    [
        "box7:vllm ada$ ./run.sh",
        "box7% ./run.sh",
        "\u279c ada git:(main) ./run.sh",
        "D:\\ada>run.bat",
    ],
)
def test_a_prompt_with_no_login_in_it_is_no_heading_either(prompt):
    found = audit(f"{prompt}\nmain tok/s,PR tok/s\n10,20\n")
    assert [c.title for c in found.comparisons] == [""]


@pytest.mark.parametrize(
    ("above", "label", "key", "off"),
    [
        ("All times are in seconds.", "TTFT", "mean_ttft_ms", 2000),
        ("All times are in seconds.", "TTFT (ms)", "mean_ttft_ms", 2),
        ("All times are in seconds.", "tok/s", "output_throughput", 2),
        ("The server starts in seconds.", "TTFT", "mean_ttft_ms", 2),
        ("Kernel time in microseconds:", "64", "time_us", 2),
        ("Latency (in ms), lower is better", "64", "time_us", 2000),
    ],
)
def test_a_sentence_above_a_table_gives_the_unit_of_its_times(above, label, key, off):
    corner = "tokens" if label == "64" else ""
    found = audit(f"{above}\n\n|{corner}|main|PR|\n|-|-|-|\n|{label}|2.0|1.0|\n")
    assert arms(found, key) == pytest.approx([off, off / 2])


@pytest.mark.parametrize("above", ["Times in ms", "Time (ms)"])
def test_a_heading_on_times_turns_no_other_quantity_into_one(above):
    found = audit(f"{above}\n\n||main|PR|\n|-|-|-|\n|TTFT|2|1|\n|Memory (GB)|7|9|\n|slots|3|4|\n")
    assert list(found.speed.metrics) == ["mean_ttft_ms"]
