import json

import pytest

from fusedlib.errors import FusedlibError
from fusedlib.evidence.metrics import Reply, serving_metrics, text_block, vllm_results
from fusedlib.evidence.model_records import Serving, Subject
from fusedlib.evidence.workload import WORKLOADS

REPLIES = [
    Reply(0, [0.10, 0.12, 0.15, 0.19], 10, 4),
    Reply(0.5, [0.80, 0.85, 1.05], 10, 5),
    Reply(0.9, [1.30], 10, 1),
]


def test_every_metric_follows_vllms_definition():
    found = serving_metrics([*REPLIES, Reply(0, [], 10, 0)], {"ttft": 350, "tpot": 50})
    expected = {
        "completed": 3,
        "failed": 1,
        "total_input_tokens": 30,
        "output_throughput": 7.692,
        "total_token_throughput": 30.769,
        "request_goodput": 0.769,
        "max_output_tokens_per_s": 7.333,
        "max_concurrent_requests": 2,
        "std_ttft_ms": 124.722,
    }
    for name, values in {
        "ttft": (266.667, 300, 398),
        "tpot": (46.25, 46.25, 62.175),
        "itl": (68, 40, 194),
        "e2el": (380, 400, 547),
    }.items():
        keys = [f"{kind}_{name}_ms" for kind in ("mean", "median", "p99")]
        expected |= zip(keys, values, strict=True)
    assert {key: found[key] for key in expected} == pytest.approx(expected, abs=1e-3)


def test_a_chunk_of_three_tokens_is_not_one_token():
    found = serving_metrics([Reply(0, [0.10, 0.16, 0.22], 1, 7)])
    assert (found["total_output_tokens"], found["mean_ttft_ms"], found["mean_tpot_ms"]) == (
        pytest.approx((7, 100, 20))
    )


def test_requests_one_after_another_peak_at_one():
    replies = [Reply(0.3 * i, [0.3 * (i + 1)], 1, 1) for i in range(4)]
    assert serving_metrics(replies)["max_concurrent_requests"] == 1


def test_a_run_with_no_answer_is_an_error():
    with pytest.raises(FusedlibError, match="all 1 requests failed"):
        serving_metrics([Reply(0, [], 10, 0)])


def test_a_round_is_written_as_vllm_writes_it():
    settings = WORKLOADS["mla_norm_quant"].settings()
    runs = {"off": [serving_metrics(REPLIES[:1])], "on": [serving_metrics(REPLIES)]}
    serving = Serving(Subject("m", True, [], {}), "w", settings, runs)
    (result,) = json.loads(json.dumps(vllm_results(serving, "on"), allow_nan=False))
    assert (result["request_rate"], result["request_goodput"]) == ("inf", None)
    lines = text_block(result).splitlines()
    assert lines[:5] == [
        "============ Serving Benchmark Result ============",
        "Successful requests:                     3         ",
        "Failed requests:                         0         ",
        "Maximum request concurrency:             4         ",
        "Benchmark duration (s):                  1.30      ",
    ]
    assert "-----Time per Output Token (excl. 1st token)------" in lines
    assert lines[-2:] == ["P99 E2EL (ms):                           547.00    ", "=" * 50]
