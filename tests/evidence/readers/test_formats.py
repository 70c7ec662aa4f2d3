import json
import math

import pytest

from fusedlib.errors import InputError
from fusedlib.evidence.audit import audit
from fusedlib.evidence.readers import read
from fusedlib.evidence.readers.names import metric
from fusedlib.evidence.readers.result import Unread
from fusedlib.evidence.readers.values import number

ROWS = [
    ("Metric", "Before", "After"),
    ("Total generated tokens", "51200", "51200"),
    ("Output token throughput (tok/s)", "1280.50", "1312.25"),
    ("Mean TTFT (ms)", "2040.75", "98.5"),
]
OFF = {"total_output_tokens": 51200, "output_throughput": 1280.5, "mean_ttft_ms": 2040.75}
ON = {"total_output_tokens": 51200, "output_throughput": 1312.25, "mean_ttft_ms": 98.5}


def joined(rows, delimiter="\t", cell=str):
    return "".join(delimiter.join(map(cell, row)) + "\n" for row in rows)


def piped(rows):
    lines = [f"| {' | '.join(row)} |\n" for row in rows]
    return "".join([lines[0], "|" + ":---|" * len(rows[0]) + "\n", *lines[1:]])


def grouped(cell):
    return f"{float(cell):,.2f}" if cell[0].isdigit() else cell


def blocks(prefix=""):
    lines = []
    for column in (1, 2):
        lines += [ROWS[0][column], "Starting main benchmark run...", "100%|##| 8/8 [00:40<00:00]"]
        lines += [" Serving Benchmark Result ".center(50, "=")]
        lines += [f"{row[0] + ':':<40} {row[column]:<10}" for row in ROWS[1:3]]
        lines += ["Time to First Token".center(50, "-"), f"Mean TTFT (ms): {ROWS[3][column]}"]
        lines += ["=" * 50, ""]
    return "".join(f"{prefix}{line}\n" for line in lines)


SPELLINGS = {
    "tabs": joined(ROWS),
    "markdown": piped(ROWS),
    "csv": joined(ROWS, ","),
    "aligned with spaces": joined(ROWS, "", lambda cell: f"{grouped(cell):<36}"),
    "crlf and a bom": "\ufeff" + joined(ROWS).replace("\n", "\r\n"),
    "indented": "".join(f"    {line}\n" for line in piped(ROWS).splitlines()),
    "thousands": joined(ROWS, cell=grouped),
    "quoted thousands": joined(ROWS, ",", lambda cell: f'"{grouped(cell)}"'),
    "no-break thousands": joined(ROWS, cell=lambda cell: grouped(cell).replace(",", "\u202f")),
    "decimal commas": joined(ROWS, ";").replace(".", ","),
    "a title": "# Results on H100, with TP 8\n\n" + piped(ROWS),
    "swapped arms": joined([(a, c, b) for a, b, c in ROWS]),
    "metric last": joined([(b, c, a) for a, b, c in ROWS]),
    "transposed": joined(zip(*ROWS, strict=True), ","),
    "a row of means": joined([*zip(*ROWS, strict=True), ("Mean", "51200", "1296.4", "1069.6")]),
    "arms in the headers": joined(
        zip(*[(f"{r[0]} {ROWS[0][i]}", r[i]) for r in ROWS[1:] for i in (1, 2)], strict=True)
    ),
    "a change column": piped([(*ROWS[0], "vs baseline"), *((*r, "1.02") for r in ROWS[1:])]),
    "bold and remarks": piped([ROWS[0], *((a, b, f"**{c}** (+2.5%) ✓") for a, b, c in ROWS[1:])]),
    "group names": joined([("", "Values", ""), *ROWS]),
    "a section row": piped([*ROWS[:3], ("**Time to First Token**", "", ""), ROWS[3]]),
    "a row of text": piped([ROWS[0], ("Backend", "vllm", "vllm"), *ROWS[1:]]),
    "no corner": joined([ROWS[0][1:], *ROWS[1:]]),
    "seconds": joined([*ROWS[:3], ("TTFT avg (s)", "2.04075", "98.5 ms")]),
    "full-width digits": joined(ROWS).replace("5", "\uff15"),
    "blocks": blocks(),
    "commented blocks": blocks("# "),
    "logged blocks": blocks("\x1b[32m[2026-03-01 10:00:00] \x1b[0m"),
    "blocks behind an unknown logger": blocks("node7 <bench:12> "),
    "a very long row": piped([(*ROWS[0], "Notes"), *((*row, "x" * 30_000) for row in ROWS[1:])]),
    "a line break in a cell": joined(ROWS, ",").replace("Mean TTFT (ms)", '"Mean TTFT\n(ms)"'),
    "two header rows": joined(
        [
            ("Before", "", "", "After", "", ""),
            [row[0] for row in ROWS[1:]] * 2,
            [row[i] for i in (1, 2) for row in ROWS[1:]],
        ],
        ",",
    ),
    "one figure a row": joined(
        [("arm", "metric", "value"), *((ROWS[0][i], r[0], r[i]) for r in ROWS[1:] for i in (1, 2))]
    ),
    "json under headings": f"Before\n```json\n{json.dumps(OFF, indent=2)}\n```\nAfter\n"
    + json.dumps(ON),
    "json by arm": json.dumps({"before": OFF, "after": ON}),
    "json with metadata": json.dumps([{**ON, "fusion": "on"}, {**OFF, "fusion": "off"}]),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_gives_the_same_figures(spelling):
    (comparison,) = audit(SPELLINGS[spelling]).comparisons
    metrics = comparison.verdict.metrics
    assert {key: m.off for key, m in metrics.items()} == pytest.approx(OFF)
    assert {key: m.on for key, m in metrics.items()} == pytest.approx(ON)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (joined(ROWS, ",", grouped), "line 2: 5 cells where the table has 3 columns"),
        (joined([*ROWS[:3], ROWS[3][:2]]), "line 4: 2 cells"),
        (joined(ROWS).replace("98.5", "#DIV/0!"), "line 4: mean_ttft_ms is '#DIV/0!'"),
        (joined(ROWS).replace("98.5", "98,5"), "line 4: .* decimal point"),
        (joined([*ROWS, ROWS[3]]), "line 5: mean_ttft_ms appears twice"),
        (json.dumps(OFF) + "\n" + json.dumps(ON)[:-9], "line 2: damaged JSON"),
        (json.dumps({**OFF, "duration": [1]}), "line 1: duration is not a number"),
        ("Metric\toff\ton\ngsm8k\t77.2\t0.766\n", "line 2: a score is a share from 0 to 1"),
        ("run,off,on\n1,10,11\n", "no table of a known metric .see --metric"),
        (
            "arm\tOutput tok/s\noff\t987\non\t1.034\n",
            "line 3: the separator in '1.034' is ambiguous",
        ),
        ("arm;Output tok/s\noff;2.500\non;2.600\n", "line 2: the separator in '2.500'"),
        ('{"output_throughput": 1, "output_throughput": 2}', "the same key twice"),
        ("arm,Mean TTFT\noff,1\non," + "1" * 100_001, "line 3: longer than the limit"),
        ("Metric,main,PR\nOutput tok/s,10,OOM\n", "line 2: output_throughput is 'OOM'"),
        ("Looks faster to me.\n", "holds no results"),
    ],
)
def test_what_cannot_be_read_is_refused_with_its_line_and_cause(text, message):
    with pytest.raises(InputError, match=message):
        read(text, Unread())


def test_an_unknown_row_and_a_figure_of_one_arm_are_named():
    found = audit(joined([*ROWS, ("Meen TPOT", "4", "5"), ("P99 ITL (ms)", "7", "n/a")]))
    assert "line 5: 'Meen TPOT' is not a known metric" in found.notes[0]
    assert "one arm lacks them: p99_itl_ms" in " ".join(found.speed.reasons)


@pytest.mark.parametrize(
    ("label", "key"),
    [
        ("Peak output token throughput (tok/s)", "max_output_tokens_per_s"),
        ("Total generated tokens (retokenized)", "total_output_tokens_retokenized"),
        ("Total input text tokens", None),
        ("Total Token Thpt (tok/s)", "total_token_throughput"),
        ("Mean E2E Latency (ms)", "mean_e2el_ms"),
        ("P99.9 TTFT (ms)", "p99.9_ttft_ms"),
        ("Max reqeuest concurrency", "max_concurrency"),
        ("TTFT", "mean_ttft_ms"),
        ("Median probe E2EL (ms)", None),
        ("Bandwidth (GB/s)", None),
    ],
)
def test_labels_match_whole(label, key):
    assert (metric(label) and metric(label).key) == key


def test_a_score_may_be_a_percentage_with_an_error():
    assert number("77.5% ± 1.2", metric("GSM8K strict"))[::2] == pytest.approx((0.775, 0.012))


def test_sglang_keys_take_vllm_names_and_absent_figures_stay_absent():
    line = (
        '{"request_rate": Infinity, "max_concurrency": null, "output_throughput": 10.5,'
        '"total_throughput": 21, "mean_e2e_latency_ms": 7, "request_goodput:": null,'
        '"server_info": {"model_path": "org/tiny", "duration": 3}}'
    )
    (result,) = read(line, Unread())
    wanted = {"output_throughput": 10.5, "total_token_throughput": 21, "mean_e2el_ms": 7}
    assert result.figures == wanted
    unlimited = {"request_rate": math.inf, "max_concurrency": math.inf}
    assert result.settings == {**unlimited, "model_id": "org/tiny"}


def test_settings_printed_above_a_banner_belong_to_its_block():
    block = "Traffic request rate: {}\n== Serving Benchmark Result ==\nMean TTFT (ms): 5\n"
    results = read((block + "=" * 50 + "\n").format(2) + block.format("inf"), Unread())
    assert [result.settings["request_rate"] for result in results] == [2, math.inf]


@pytest.mark.parametrize(
    "table",
    [
        "|Tasks|Version|Filter|n-shot|Metric| |Value| |Stderr|\n|-|-|-|-|-|-|-|-|-|\n"
        "|gsm8k|3|flexible-extract|5|exact_match|↑|0.5|±|0.01|\n"
        "|     | |strict-match|5|exact_match|↑|0.25|±|N/A|\n",
        "Tasks\tVersion\tFilter\tn-shot\tMetric\t\tValue\t\tStderr\n"
        "gsm8k\t3\tflexible-extract\t5\texact_match\t_\t0.5\t_\t0.01\n"
        "strict-match\t5\texact_match\t_\t0.25\t_\tN/A\n",
    ],
    ids=["printed", "pasted"],
)
def test_lm_eval_tables_give_both_filters_of_one_task(table):
    (result,) = read(table, Unread())
    scores = {name: (s.accuracy, s.stderr) for name, s in result.scores.items()}
    assert scores == {"flexible-extract": (0.5, 0.01), "strict-match": (0.25, None)}
    assert result.settings == {"task": "gsm8k", "n-shot": 5}


def test_a_footnote_is_no_digit():
    with pytest.raises(InputError, match="line 3: output_throughput is '800"):
        audit("arm,tok/s\nmain,1000\nPR,800\u00b9\n")


@pytest.mark.parametrize("title", ["TTFT reduction (ms)", "Throughput (tok/min)"])
def test_a_difference_or_another_unit_is_not_the_metric(title):
    found = audit(f"arm,TPOT (ms),{title}\nmain,10,5\nPR,10,50\n")
    assert [list(c.verdict.metrics) for c in found.comparisons] == [["mean_tpot_ms"]]
    assert title in found.notes[0]


@pytest.mark.parametrize(
    "text",
    [
        "main tok/s,PR tok/s\n100,110\n,50\n130,\n130,140\n",
        "| main tok/s | PR tok/s |\n|-|-|\n| 100 | 110 |\n| | 50 |\n| 130 | |\n| 130 | 140 |\n",
        "config,tok/s\nmain,100\n,130\n,130\nPR,110\n,50\n,140\n",
    ],
)
def test_a_row_with_one_figure_is_a_run_and_a_merged_label_covers_it(text):
    found = audit(text).speed.metrics["output_throughput"]
    assert (found.off, found.on) == pytest.approx((120, 100))
