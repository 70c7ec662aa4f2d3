from dataclasses import replace

import transformers

from fusedlib.engine import shapes
from fusedlib.evidence.kernel_records import Check
from fusedlib.evidence.summary import Summary
from fusedlib.report.diagnosis import run_blocks
from fusedlib.report.render import Document
from fusedlib.report.summary import summary_document
from fusedlib.report.wording import staleness
from tests.synthetic_runs import full_run, run, serving, step, subject, timing


def markdown(*runs):
    return summary_document(Summary(runs)).markdown()


def row(text, start):
    return next(line for line in text.splitlines() if line.startswith(f"| {start}"))


def test_each_study_counts_once_in_the_mean_over_all_and_other_runs_do_not():
    many = run(*(timing({"fusedlib": 1, "vllm": 8}, tokens) for tokens in (1, 2, 4)))
    one = run(timing({"fusedlib": 1, "vllm": 2}), fusion="grouped_topk")
    other = run(timing({"fusedlib": 1, "vllm": 100}), fusion="mine")
    assert row(markdown(many, one, other), "**all**").startswith("| **all** | 4.00x (")


def test_losses_missing_peers_and_impossible_times_are_all_shown():
    text = markdown(
        run(
            timing({"fusedlib": 11, "inductor": 10}, 512, missing={"sglang": "not installed"}),
            timing({"fusedlib": 8, "inductor": 10}, 1024, floor_us=9),
        )
    )
    assert "**0.91x (" in row(text, "Model fp8 | alone | 512")
    assert row(text, "rope | sglang").endswith("| not installed |")
    assert "1 point with a time below the byte floor" in text
    assert "112% (beats the copy)" in text


def test_a_stale_run_says_whether_a_kernel_has_changed():
    plugin, both = (run(kernel_hashes=dict.fromkeys(n, "0")) for n in (["vllm"], ["vllm", "rope"]))
    assert staleness([run()]) == ""
    assert "no kernel has" in staleness([run(), plugin])
    assert staleness([plugin, both]) == "Stale: code that ran has changed since."


def test_what_limits_a_result_is_said_beside_it():
    failed = Check("triton", "Model", "strided", 3, "failed", 7, "row 2 differs")
    stale = replace(full_run("rope"), kernel_hashes={"rope": "0"})
    text = markdown(stale, run(checks=[failed], device="CPU", interpreted=True))
    assert "(random weights) **stale**" in row(text, "rope | Model")
    assert "kernel not exercised" in row(text, "rope | Small")
    assert "recorded on the CPU, in Triton's interpreter" in row(
        text, "rope | **1 of 1 check failed"
    )
    assert "row 2 differs" in text


def test_the_engines_cuts_are_named_beside_the_model():
    config = transformers.LlamaConfig(num_hidden_layers=4)
    cut = replace(subject(), cuts=shapes.cut(config, 2, 2)[1])
    assert "(random weights, fewer layers, one rank)" in markdown(run(steps=[step(990, cut)]))


def test_a_study_fits_a_pull_request_with_its_command_and_versions():
    text = markdown(full_run("rope"))
    assert len(text) < 6000
    for expected in ("measure rope", "torch 0.0", "Switch it on: it is faster", "1.20x ("):
        assert expected in text


def test_real_servers_are_not_called_the_embedded_engine():
    served = replace(serving(1.02), settings={"engine": "HTTP servers"})
    assert "Timed on Synthetic GPU, in HTTP servers." in markdown(run(serving=[served]))


def test_a_runs_details_tell_a_prefill_and_a_cut_model_from_the_whole_models_step():
    cut = replace(subject(), cuts={"fewer layers": "Only the first 8 of 40 layers."})
    steps = [step(900, batch=1), step(900, cut, 64), replace(step(900, batch=1), prefill=True)]
    text = Document(run_blocks(run(steps=steps), False)).markdown()
    assert row(text, "prefill | 1,024")
    assert row(text, "64 (fewer layers) | 1,024")
