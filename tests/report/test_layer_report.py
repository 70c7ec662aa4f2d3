from dataclasses import replace

import pytest

from fusedlib.evidence.kernel_records import LaunchCount
from fusedlib.evidence.summary import Summary
from fusedlib.report.layer import LayerView
from fusedlib.report.summary import summary_document
from tests.synthetic_runs import run, samples, step, subject, timing

MEDIANS = {"off": 1000, "on": 800, "off_again": 1000, "+rms_norm_quant": 990}
MEDIANS |= {"+rope_cache": 995, "+silu_mul_quant": 970}
MEDIANS |= {"off, flash": 1100, "on, flash": 1000, "launch probe": 270}


@pytest.fixture
def summary():
    about = subject("fp8_linear")
    floor = {"weights": 500, "attention": 150, "head": 50}
    us = {arm: samples(median) for arm, median in MEDIANS.items()}
    decode = replace(step(800, about, 8), us=us, floor_us=floor)
    cut = replace(about, cuts={"fewer layers": "Only the first 8 of 40 layers."})
    steps = [decode, step(900, cut, 256), replace(step(1100, about, 1), prefill=True)]
    return Summary([run(fusion="decode_layer", steps=steps)])


def test_the_waterfall_leads_from_the_peers_to_us_and_then_to_the_floor(summary):
    (bars,) = LayerView(summary).waterfall_figure().data

    assert bars.text == ("1,000", "-10", "+5", "-25", "-170", "800", "700")
    assert bars.base == (0, 990, 990, 970, 800, 0, 0)
    assert bars.x == (1000, 10, 5, 25, 170, 800, 700)


def test_the_answer_names_the_size_at_which_we_do_worst(summary):
    text = " ".join(LayerView(summary).answer().text().split())
    assert "1.25x" in text
    assert "0.91x (prefill)" in text


def test_the_controls_show_the_gain_with_flash_attention_and_the_launch_latency(summary):
    assert "| 8 | 1.250x | 1.100x | +100 | 1.35 |" in LayerView(summary).controls().markdown()


def test_a_broken_chain_is_reported_with_the_kernel_that_it_held_up():
    broken = replace(step(800, subject(), 8), chain=LaunchCount(5, 7, ["gemv_kernel"]))
    summary = Summary([run(fusion="decode_layer", steps=[broken])])
    assert "broken in 1 place, before gemv_kernel" in " ".join(
        LayerView(summary).steps().text().split()
    )
    assert summary.to_json()["steps"][0]["chain"]["early"] == 5


def test_a_layouts_run_has_a_row_for_each_op_and_size():
    timings = [
        replace(timing({"fusedlib": us, "fusedlib/compiled": us * slower}), case=f"rope {layout}")
        for layout, us, slower in (("packed", 2, 1), ("odd width", 3, 0.5))
    ]
    text = summary_document(Summary([run(*timings, fusion="layouts")])).markdown()
    assert "| packed, µs | odd width, µs |" in text
    assert "| 2.00 | 3.00 |" in text
    assert "0.50x to 1.00x" in text
    assert "fastest peer" not in text


def test_a_prefill_and_a_cut_model_are_labelled_in_the_summary(summary):
    text = summary_document(summary).markdown()
    assert "step, prefill" in text
    assert "fewer layers" in text
    assert [row["prefill"] for row in summary.to_json()["steps"]] == [False, False, True]


def test_the_mean_over_the_first_five_leaves_the_later_fusions_out():
    speedups = {"rope": 2, "grouped_topk": 8, "fp8_linear": 100}
    runs = [run(timing({"fusedlib": 1, "vllm": us}), fusion=name) for name, us in speedups.items()]
    assert "4.00x" in summary_document(Summary(runs)).markdown()
