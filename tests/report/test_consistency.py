"""What one part of the report says, the others say too."""

import re
from dataclasses import replace

import pytest

from fusedlib.evidence.fingerprint import built_in_hashes
from fusedlib.evidence.model_records import LAUNCH_PROBE, PROBE_KERNELS
from fusedlib.evidence.summary import Summary
from fusedlib.report import figures, models
from fusedlib.report.document import Code, Folded
from fusedlib.report.layer import LayerView
from fusedlib.report.overview import OverviewView
from fusedlib.report.render import Document
from fusedlib.report.source import source
from fusedlib.report.study import StudyView
from tests.synthetic_runs import logits, run, samples, served_run, step, subject, timing


def test_the_served_timings_give_one_recommendation_on_every_page():
    layer = {"fusion": "decode_layer"}
    real, seeded = subject("decode_layer", "Real", True), subject("decode_layer", "Tiny")
    served = served_run(device="Other GPU", logits=[logits(1, real), logits(1, seeded)])
    served.kernel_hashes.update(built_in_hashes(["linear"]))  # as a real run lists what it executed
    summary = Summary(
        [
            run(steps=[step(1100, subject("decode_layer"))], **layer),
            run(timing({"fusedlib": 1, "vllm": 2}), fusion="linear"),
            served,
        ]
    )
    advice = "Switch it on: it is faster, and accuracy holds."
    study = StudyView("decode_layer", summary)
    for view in (study, StudyView("linear", summary), OverviewView(summary)):
        assert advice in view.conclusion().markdown()
    assert "for Model in vllm 0.36.0" in study.conclusion().markdown()
    details = study.accuracy().markdown()
    assert "Tiny has random weights" in details
    assert "behind a switch" not in details


def test_a_served_verdict_quotes_the_least_gain_of_the_headline_and_names_its_own_gpu():
    def served(model, *on_us):
        made = served_run(device="Serving GPU", model=model)
        steps = [
            replace(made.served[0].steps[0], context=context, us={"off": off, "on": samples(us)})
            for context, us in zip((1024, 8192, 32768), on_us, strict=True)
            for off in [samples(4000)]
        ]
        return replace(made, served=[replace(made.served[0], steps=steps)])

    embedded = run(steps=[step(900, subject("decode_layer"))], fusion="decode_layer")
    runs = [embedded, served("Fast", 2000, 1000, 2000), served("Modest", 3200, 3000, 3600)]
    summary = Summary([*runs, run(steps=[step(900)])])
    line = StudyView("decode_layer", summary).conclusion().text(400)
    assert "for Modest in vllm 0.36.0 (Serving GPU, batch 1, context 1,024" in line
    assert "the speed-up is 1.11x to 4.00x" in line
    note = OverviewView(summary).conclusion().text(400)
    assert "of decode_layer: random weights in vllm 0.36.0, recorded on Serving GPU." in note
    assert "in fusedlib's embedded engine, recorded on Synthetic" in note

    losing = Summary([*runs, served("Slow", 4400, 8000, 5000)])
    assert "context 8,192" in StudyView("decode_layer", losing).conclusion().text(400)


def test_the_overview_says_so_when_nothing_was_served():
    view = OverviewView(Summary([run(timing({"fusedlib": 1}))]))
    assert "no timing inside vLLM or SGLang" in view.served().markdown()
    assert view.served_figure() is None


def test_a_figure_and_its_tables_agree_in_sign():
    (study,) = Summary([run(steps=[step(800)])]).models
    drawn = figures.gains([study], None).data[-1].x[0]
    assert drawn == pytest.approx(0.25, abs=0.01)
    for blocks in (models.speed_table([study]), models.steps(study, None)):
        assert f"| {drawn:+.2%} |" in Document(blocks).markdown()


def test_identical_logits_have_no_ratio():
    (study,) = Summary([run(logits=[logits(0)])]).models
    text = Document(models.accuracy(study, None)).markdown()
    assert "| 0 | identical |" in text
    assert "0.10x" not in text


@pytest.mark.parametrize(("launch_us", "marked"), [(1.0, False), (1.35, True)])
def test_a_step_that_was_timed_with_slow_launches_is_marked(launch_us, marked):
    timed = step(800, subject("decode_layer"))
    us = timed.us | {LAUNCH_PROBE: samples(launch_us * PROBE_KERNELS, 8)}
    view = LayerView(Summary([run(steps=[replace(timed, us=us)], fusion="decode_layer")]))
    assert ("slow launches" in view.steps().markdown()) == marked


@pytest.mark.parametrize(
    ("op", "blocks"),
    [("rms_norm_quant", {"store_row", "wait"}), ("grouped_topk", {"best_groups", "wait"})],
)
def test_a_kernel_is_shown_with_every_block_that_it_calls(op, blocks):
    first, _, folded = source(f"ops.{op}.kernel", f"{op}_kernel").blocks
    assert isinstance(folded, Folded)
    code = "\n".join(block.text for block in (first, *folded.blocks) if isinstance(block, Code))
    assert blocks <= set(re.findall(r"^def (\w+)", code, re.MULTILINE))
