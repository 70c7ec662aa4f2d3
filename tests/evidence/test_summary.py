import json
import subprocess
import sys

import pytest

from fusedlib.errors import InputError
from fusedlib.evidence import timings
from fusedlib.evidence.kernel_records import Check
from fusedlib.evidence.run import load_runs
from fusedlib.evidence.summary import Summary
from tests.synthetic_runs import full_run, logits, run, serving, step, subject, timing


def points(*found):
    return Summary([run(*found)]).kernels[0].points


def test_a_library_is_as_fast_as_its_fastest_variant():
    (point,) = points(timing({"fusedlib": 1, "vllm/fused": 4, "vllm/unfused": 3, "inductor": 3.5}))
    assert {name: time.value for name, time in point.us.items()} == {
        "fusedlib": 1,
        "vllm": 3,
        "inductor": 3.5,
    }
    assert point.fastest_peer == "vllm"


def test_the_decode_mean_takes_each_points_own_fastest_peer_up_to_64_tokens():
    found = points(
        timing({"fusedlib": 1, "vllm": 2, "inductor": 9}, tokens=1),
        timing({"fusedlib": 1, "vllm": 18, "inductor": 8}, tokens=64),
        timing({"fusedlib": 1, "vllm": 100}, tokens=65),
    )
    best = timings.geomean(timings.decode_speedups(found))
    assert best.value == pytest.approx(4)
    assert best.interval[0] < 4 < best.interval[1] < 4.1
    assert timings.geomean(timings.decode_speedups(found, "vllm")).value == pytest.approx(6)
    assert timings.geomean(timings.decode_speedups(found, "sglang")) is None


@pytest.mark.parametrize(("ours", "lost"), [(10.29, False), (10.31, True)])
def test_a_loss_is_over_three_percent_more_time(ours, lost):
    assert points(timing({"fusedlib": ours, "vllm": 10, "aiter": 20}))[0].is_loss is lost


def test_a_users_kernel_is_the_subject_and_fusedlib_its_peer():
    (point,) = points(timing({"yours": 4, "fusedlib": 2, "vllm": 3}))
    assert (point.fastest_peer, point.speedup().value, point.is_loss) == ("fusedlib", 0.5, True)


def test_the_floor_is_the_bytes_at_copy_bandwidth_and_beating_it_is_noticed():
    (point,) = points(timing({"fusedlib": 10, "vllm": 8}, floor_us=9))
    assert point.bandwidth_share == pytest.approx(0.9)
    assert point.below_floor == ["vllm"]


def test_a_difference_lost_in_noise_has_no_speedup():
    (point,) = points(timing({"fusedlib": -0.1, "vllm": 2}, mode="between_gemms"))
    assert point.speedup() is None
    assert point.bandwidth_share is None


def test_each_part_comes_from_the_newest_run_that_has_it_on_that_device():
    old = run(timing({"fusedlib": 1}), steps=[step(900)])
    new = run(timing({"fusedlib": 2}), day=2)
    elsewhere = run(timing({"fusedlib": 3}), device="Another GPU", day=3)
    found = Summary([old, new, elsewhere]).to_json()
    assert [row["us"]["fusedlib"] for row in found["kernels"]] == [2, 3]
    assert found["steps"][0]["us"] == pytest.approx({"fusedlib": 900, "best_peers": 1000}, 0.01)


def test_interpreter_time_is_never_speed():
    found = Summary([run(timing({"fusedlib": 1}), steps=[step(900)], interpreted=True)])
    assert found.to_json() == dict.fromkeys(
        ["kernels", "steps", "studies", "failed_checks", "served"]
    )


def test_harm_to_one_model_decides_a_fusions_accuracy():
    harmed = logits(30, subject(model="Other", pretrained=True))
    found = Summary([run(serving=[serving(1.03)], logits=[logits(1), harmed])])
    assert [verdict.verdict for verdict in found.verdicts("rope")] == ["gain", "regression"]


def test_a_live_run_replaces_recorded_speed_but_stands_beside_recorded_accuracy():
    live = run(serving=[serving(1)], logits=[logits(1)], day=2)
    found = Summary([full_run("rope")], live)
    assert found.verdicts("rope")[0].verdict == "equivalent"
    assert [study.runs["logits"] is live for study in found.models if study.accuracy] == [
        False,
        True,
    ]


def test_a_serving_gain_with_a_slower_decode_step_is_a_trade_off():
    found = Summary([run(serving=[serving(1.03)], steps=[step(1050, batch=1), step(990)])])
    speed, _ = found.verdicts("rope")
    assert speed.verdict == "trade-off"
    assert any("batch 1 is a regression" in reason for reason in speed.reasons)


def test_a_failure_stands_until_that_check_is_run_again():
    def checked(backend, status, day):
        return run(checks=[Check(backend, "Model", "plain", 1, status)], day=day)

    runs = [checked("triton", "failed", 1), checked("reference", "passed", 2)]
    assert [check["backend"] for check in Summary(runs).to_json()["failed_checks"]] == ["triton"]
    assert Summary([*runs, checked("triton", "passed", 3)]).to_json()["failed_checks"] is None


def test_a_failed_check_outweighs_a_gain():
    failed = run(checks=[Check("triton", "Model", "plain", 1, "failed", 9)], day=2)
    assert Summary([full_run("rope")]).advice("rope").startswith("Switch it on")
    assert Summary([full_run("rope"), failed]).advice("rope").startswith("Leave it off")


def test_json_has_the_documented_keys_and_marks_a_changed_kernel_stale():
    stale = run(timing({"fusedlib": 1}), fusion="grouped_topk", kernel_hashes={"grouped_topk": "0"})
    found = json.loads(json.dumps(Summary([full_run("rope"), stale]).to_json(), allow_nan=False))
    shared = {"device", "stale", "us", "intervals"}
    assert found["kernels"][0].keys() >= shared | {"fusion", "case", "tokens", "floor_us", "mode"}
    assert found["steps"][0].keys() >= shared | {"model", "batch"}
    assert {row["fusion"] for row in found["kernels"] if row["stale"]} == {"grouped_topk"}
    served, scored = found["studies"]
    assert served["speed"]["metrics"]["output_throughput"]["ratio"] == pytest.approx(1.02, 0.005)
    assert (served["accuracy"], scored["speed"]) == (None, None)


def test_summaries_need_neither_torch_nor_plotly():
    code = "import sys, fusedlib.report.summary; assert not {'torch', 'plotly'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def times(summary):
    return {(p.timing.case, p.timing.tokens): p for p in summary.kernels_of("rope").points}


def test_a_narrower_benchmark_replaces_only_its_own_points_and_replaces_them_whole():
    full = run(*(timing({"fusedlib": 1, "vllm": 4, "sglang": 3}, n) for n in (1, 64)))
    narrow = run(timing({"fusedlib": 2, "vllm": 5}, 64), day=2)
    found = Summary([narrow, full])
    assert [p.speedup().value for p in times(found).values()] == [3, 2.5]
    assert found.sources == [full, narrow]
    assert list(times(Summary([full], live=narrow))) == [("Model fp8", 64)]


@pytest.mark.parametrize(
    "other",
    [
        run(timing({"fusedlib": 2}, 64), day=2, kernel_hashes={"rope": "changed"}),
        run(timing({"yours": 2, "fusedlib": 1}, 64), day=2),
    ],
)
def test_timings_of_different_kernels_are_never_pooled(other):
    assert list(times(Summary([run(timing({"fusedlib": 1})), other]))) == [("Model fp8", 64)]


def test_another_dtype_is_another_case():
    runs = [run(timing({"fusedlib": 1})), run(timing({"fusedlib": 2}), day=2, setup="float32")]
    assert list(times(Summary(runs))) == [("Model fp8", 1), ("Model fp8 (float32)", 1)]


TWO_DEVICES = [
    run(steps=[step(900)], serving=[serving(1.03)], device="GPU 100"),
    run(serving=[serving(0.9)], logits=[logits(30, subject())], device="GPU 200", day=2),
    run(logits=[logits(1)], device="CPU", interpreted=True),
]


def test_each_device_keeps_its_own_models_and_shares_the_cpus_accuracy():
    first, second = Summary(TWO_DEVICES).by_device
    assert [verdict.verdict for verdict in first.verdicts("rope")] == ["gain", "equivalent"]
    assert [verdict.verdict for verdict in second.verdicts("rope")] == ["regression"] * 2
    assert [(s.model, list(s.runs)) for s in second.models] == [
        ("Small", ["logits"]),
        ("Model", ["serving", "logits"]),
    ]
    assert [s["device"] for s in first.to_json()["studies"]] == ["GPU 100", None, "GPU 200"]


def test_the_chosen_device_leads_then_the_live_one_then_the_first_given():
    checked_there = run(device="GPU 200", day=3)
    assert Summary(TWO_DEVICES[::-1]).device == "GPU 200"
    assert Summary(TWO_DEVICES, checked_there).device == "GPU 200"
    assert Summary(TWO_DEVICES, run(device="Never timed")).device == "GPU 100"
    assert Summary(TWO_DEVICES, checked_there, "gpu 1").device == "GPU 100"


@pytest.mark.parametrize(("name", "cause"), [("GPU", "several devices"), ("CPU", "no device")])
def test_a_device_that_cannot_be_told_lists_the_choices(name, cause):
    with pytest.raises(InputError, match=f"device: '{name}' fits {cause}.*GPU 100, GPU 200"):
        Summary(TWO_DEVICES, device=name)


def test_the_recorded_runs_at_the_top_lead_a_newer_devices(tmp_path, monkeypatch):
    monkeypatch.setattr("fusedlib.paths.RECORDED_RUNS", tmp_path)
    TWO_DEVICES[0].save(tmp_path / "rope.json")
    TWO_DEVICES[1].save(tmp_path / "gpu200" / "rope.json")
    run(timing({"fusedlib": 1}), device="Other").save(tmp_path / "extra" / "block.json")
    assert Summary(load_runs()).devices == ["GPU 100", "GPU 200"]
