import os

import pytest
import torch

import fusedlib as fl
from fusedlib.ops.rope import reference
from fusedlib.study.parts import Measurement

QUICK = {"cases": ["Llama-3-8B"], "tokens": [1], "backend": "reference"}


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"parts": ["speed"]}, "parts"),
        ({"dtype": "int4"}, "dtype"),
        ({"backend": "cuda"}, "backend"),
        ({"tokens": 5}, "tokens"),
        ({"tokens": [0]}, "tokens"),
        ({"tokens": [2**30]}, "tokens"),
        ({"cases": ["GPT-9"]}, "GPT-9"),
        ({"quant": "mxfp4"}, "quant"),
        ({"timeout": 0}, "timeout"),
        ({"token": [1]}, "token is not an option"),
        ({"kernel": reference.rope, "backend": "triton"}, "backend"),
        ({"kernel": "no_such_module:f"}, "no_such_module"),
    ],
)
def test_a_bad_option_is_named_and_nothing_is_written(options, named, tmp_path):
    with pytest.raises(fl.InputError, match=named):
        fl.measure("rope", out=tmp_path / "run.json", **options)
    assert not list(tmp_path.iterdir())


def test_an_existing_file_is_never_overwritten(tmp_path):
    (out := tmp_path / "run.json").write_text("mine")
    with pytest.raises(fl.InputError, match="exists"):
        fl.measure("rope", parts=["check"], out=out, **QUICK)
    assert out.read_text() == "mine"


def test_an_interruption_keeps_the_parts_that_ended(tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Measurement, "_records", interrupt)
    with pytest.raises(KeyboardInterrupt):
        fl.measure("rope", parts=["check", "logits"], out=tmp_path / "run.json", **QUICK)
    assert [path.name for path in tmp_path.iterdir()] == ["run.json"]
    assert {check.status for check in fl.load_run(tmp_path / "run.json").checks} == {"passed"}


def test_a_users_kernel_runs_in_a_model_and_its_calls_are_counted(tmp_path):
    def rope(positions, q, k, table):
        return reference.rope(positions, q, k, table)

    run = fl.measure(
        "rope", rope, parts=["logits"], model="tiny-Qwen3", logit_prompts=2, out=tmp_path / "r.json"
    )
    assert run.logits[0].subject.kernel_calls == {"rope": 2 * 4}
    assert "The on arm ran your kernel; rope: 8 kernel calls" in run._repr_html_()
    assert run.kernel_hashes.keys() == {"engine"}
    assert run == fl.load_run(tmp_path / "r.json")


def test_a_kernel_that_is_wrong_on_plain_input_goes_into_no_model():
    def unturned(positions, q, k, table):
        return q, k

    run = fl.measure("rope", unturned, parts=["check", "logits"], cases=["Llama-3-8B"], tokens=[1])
    assert "fails on plain input" in run.skipped["logits"]


def test_a_crash_in_a_later_part_is_a_failure_and_keeps_the_checks(monkeypatch):
    monkeypatch.setattr("fusedlib.study.checks.yours._records_there", lambda *_: os._exit(3))
    run = fl.measure(
        "rope", reference.rope, parts=["check", "logits"], cases=["GPT-J-6B"], tokens=[1]
    )
    assert run.skipped["logits"] == "it crashed the process: exit status 3"
    assert len(run.failures) == 1 < len(run.checks)


def test_only_the_cases_that_a_kernel_serves_are_timed_and_it_is_the_arm_yours(monkeypatch):
    """The clock is replaced, so that this runs with no GPU."""

    def bench_there(study, served):
        from fusedlib.evidence.kernel_records import Timing
        from fusedlib.study.checks import yours

        study._copy_bandwidth = lambda: 1.0
        yours.bench = lambda points: [
            Timing(p.case.name, p.tokens, "alone", 1, {arm: [1.0] for arm in p.kernels})
            for p in points
        ]
        return yours._bench_there(study, served)

    def neox(positions, q, k, table):
        return reference.rope(positions, q, k, table)

    monkeypatch.setattr("fusedlib.study.checks.yours._bench_there", bench_there)
    monkeypatch.setattr(Measurement, "_require_gpu", lambda _: None)
    run = fl.measure(
        "rope", neox, parts=["bench"], cases=["DeepSeek-V2-Lite", "Llama-3-8B"], tokens=[2]
    )
    assert [(t.case, list(t.us)) for t in run.bench.timings] == [
        ("Llama-3-8B", ["yours", "fusedlib"])
    ]
    assert "needs style='gptj'" in run.checks[0].detail


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_with_no_gpu_timing_is_skipped_with_the_reason():
    run = fl.measure("rope", reference.rope, parts=["bench", "step"])
    assert run.skipped == dict.fromkeys(["bench", "step"], "timing needs a GPU")
    assert "timing needs a GPU" in str(run)


def test_a_run_fingerprints_all_that_it_executed_and_says_what_its_off_arm_was():
    sizes = {"logit_prompts": 1, "logit_tokens": 2, "model": "tiny-Qwen3"}
    run = fl.measure("qk_norm_rope", parts=["logits"], backend="triton", **sizes)
    assert run.kernel_hashes.keys() == {"engine", "qk_norm_rope", "qk_norm_rope/reference"}
    assert (run.stale, run.logits[0].subject.baseline) == (False, "unfused")
