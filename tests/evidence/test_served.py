"""Timings from installed engines, from the options to the summary."""

from dataclasses import replace

import pytest

from fusedlib.errors import InputError
from fusedlib.evidence.run import load_run
from fusedlib.evidence.served import one_layer
from fusedlib.evidence.summary import Summary
from fusedlib.ops.decode_attention.cached import cached_kernel
from fusedlib.ops.gated_delta.prepare import delta_prepare_kernel
from fusedlib.paths import RECORDED_RUNS
from fusedlib.report.brief import brief_document
from fusedlib.report.headline import http_sentence, served_headline
from fusedlib.report.render import Document
from fusedlib.report.served_view import ServedView
from fusedlib.report.summary import summary_document
from fusedlib.study.installed.options import EngineOptions
from tests.synthetic_runs import served_run


def test_served_lists_the_newest_sound_timing_of_each_plain_batch(tmp_path):
    served_run(day=2).save(tmp_path / "run.json")
    others = [
        served_run(day=1, on_us=3000),
        served_run(day=3, on_us=10, failure="the chain differs"),
        served_run("rope", day=3, on_us=3900),
    ]
    first, second = Summary([load_run(tmp_path / "run.json"), *others]).to_json()["served"]
    assert (first["engine"], first["model"], first["context"]) == ("vllm 0.36.0", "Model", 1024)
    assert (first["batch"], second["batch"], first["floor_us"]) == (1, 2, 1000)
    assert first["us"] == pytest.approx({"stock": 4000, "fusedlib": 2000}, rel=0.01)
    low, high = first["intervals"]["fusedlib"]
    assert low <= first["us"]["fusedlib"] <= high


def test_the_interpreters_times_are_never_served():
    run = served_run()
    interpreted = replace(run, environment=replace(run.environment, interpreted=True))
    assert Summary([interpreted]).to_json()["served"] is None


@pytest.mark.parametrize(("on_us", "word"), [(2000, "gain"), (5000, "regression")])
def test_an_installed_engine_decides_the_verdict_and_is_in_the_summary(on_us, word):
    summary = Summary([served_run(on_us=on_us)])
    assert summary.verdicts("decode_layer")[0].verdict == word
    text = summary_document(summary).markdown()
    assert "48 to 2,000" in text
    assert f"| {4000 / on_us:.2f} (" in text


def test_a_loss_on_one_model_leads_the_advice_and_does_not_hide_anothers_gain():
    slow = served_run(on_us=5000)
    (served,) = slow.served
    slow.served[0] = replace(served, subject=replace(served.subject, model="Slow"))
    summary = Summary([served_run(), slow])
    assert summary.verdicts("decode_layer")[0].verdict == "trade-off"
    losses, rest = summary.advice("decode_layer").split(" Elsewhere, ")
    assert losses.startswith("Leave it off where it is slower: Slow at batch")
    assert "(0.80x)" in losses
    assert "Model" not in losses
    assert rest.startswith("it is faster, but check accuracy")


def test_the_advice_names_the_model_whose_accuracy_stands_for_the_timed_ones():
    logits = load_run(RECORDED_RUNS / "h200" / "served.SmolLM2-360M-Instruct.json")
    advice = Summary([served_run(), logits]).advice("decode_layer")
    assert advice.endswith("holds. Accuracy was shown only on SmolLM2-360M-Instruct.")


def test_a_loss_through_http_outweighs_a_gain_in_process():
    http = load_run(RECORDED_RUNS / "h200" / "servers.Qwen3-14B-FP8-dynamic.json")
    assert Summary([served_run(), http]).verdicts("decode_layer")[0].verdict == "gain"
    for record in http.serving:
        runs = record.runs
        runs |= {"off": runs["on"], "off_again": runs["on"], "on": runs["off"]}
    assert "Leave it off" in Summary([served_run(), http]).advice("decode_layer")


def test_an_unproven_harm_is_named_with_its_server_and_does_not_hide_a_gain_elsewhere():
    http = load_run(RECORDED_RUNS / "h200" / "servers.sglang.Qwen3-30B-A3B-FP8.json")
    doubt, rest = Summary([served_run(), http]).advice("decode_layer").split(" Elsewhere, ")
    assert doubt.endswith("out: Qwen3-30B-A3B-FP8 in sglang 0.5.23, where mean TTFT rose by 33%.")
    assert rest.startswith("it is faster")
    assert "Elsewhere" not in Summary([served_run(on_us=4000), http]).advice("decode_layer")


def test_of_a_servers_unproven_harms_the_largest_is_named():
    runs = [load_run(path) for path in (RECORDED_RUNS / "h200").glob("servers.sglang.*.json")]
    assert "TTFT rose by 36%" in Summary([served_run(), *runs]).advice("decode_layer")


def test_a_step_that_stayed_the_engines_says_so_in_its_label():
    cut = load_run(RECORDED_RUNS / "h200" / "served.Qwen3-30B-A3B-FP8.4-layers.json")
    advice = Summary([served_run(), replace(cut, kernel_hashes={})]).advice("decode_layer")
    assert "(0.89x, above the batch limit)" in advice
    assert "above" not in Summary([served_run()]).served[0].label


def test_a_verdict_on_fresh_and_stale_runs_is_partly_stale():
    stale = served_run(model="Old", kernel_hashes={"linear": "0" * 16})
    assert "partly stale" in summary_document(Summary([served_run(), stale])).markdown()
    assert "partly" not in summary_document(Summary([stale])).markdown()


def test_a_figure_marks_only_its_stale_models():
    stale = served_run(model="Old", kernel_hashes={"linear": "0" * 16})
    figure = ServedView(Summary([served_run(), stale])).by_batch()
    labels = [button.label for button in figure.layout.updatemenus[0].buttons]
    assert {label.split(",")[0]: "stale" in label for label in labels} == {
        "Model": False,
        "Old": True,
    }
    assert "stale" not in figure.layout.xaxis.title.text


def test_two_servers_give_a_time_per_token_for_each_engine_and_workload():
    runs = [load_run(path) for path in (RECORDED_RUNS / "h200").glob("servers.*.json")]
    summary = Summary([served_run(), *runs])
    rows = [row for row in summary.to_json()["served"] if row["model"] != "Model"]
    assert {row["engine"] for row in rows} == {"sglang 0.5.23"}  # vLLM's are timed in process
    assert [(row["batch"], row["context"]) for row in rows[2:]] == [(1, 1025), (8, 1025), (256, 56)]
    assert rows[0]["us"] == pytest.approx({"stock": 5730, "fusedlib": 4280}, rel=0.002)
    assert "sglang 0.5.23 gains 1.06x to 1.48x in TPOT" in brief_document(summary).markdown()
    table = summary_document(summary).markdown()
    assert "| 1 | 900 / 250 | 5.73 | 4.28 | 1.34x (1.17 to 1.54) |" in table


def test_the_sentence_on_http_has_an_engines_stale_runs_only_if_it_has_no_other():
    def recorded(name, **hashes):
        run = load_run(RECORDED_RUNS / "h200" / f"servers.{name}.json")
        return replace(run, kernel_hashes=hashes)

    runs = [recorded(name, linear="0") for name in ("Qwen3-30B-A3B-FP8", "sglang.Qwen3-14B-FP8")]
    text = http_sentence(Summary([*runs, recorded("Qwen3-14B-FP8-dynamic")]).http_points())
    assert "vllm 0.36.0 gains 1.21x to 1.27x in TPOT at concurrency 1 to 32. " in text
    assert "sglang 0.5.23 gains 1.28x to 1.34x in TPOT at concurrency 1 to 8 (stale). " in text


def test_the_headline_has_a_stale_cut_or_unfused_model_only_if_it_has_no_other():
    stale = served_run(model="Old", kernel_hashes={"linear": "0" * 16})
    unfused = served_run(model="Large")
    steps = unfused.served[0].steps
    steps[:] = [replace(step, launches=None) for step in steps]
    cut = served_run(model="Short")
    cut.served[0].subject.cuts["layers"] = "4 of its 48 layers"

    def headline(*runs):
        return Document(served_headline(Summary(runs).served_of())).markdown()

    text = headline(served_run(), stale, unfused, cut)
    assert [name for name in ("| Model ", "Old", "Large", "Short") if name in text] == ["| Model "]
    assert "table omits: stale runs." in headline(served_run(), stale)
    assert "table omits: cut models." in headline(stale, cut)
    assert "Cut to fit: Short" in headline(cut)
    assert "table omits" not in headline(served_run())
    assert "stale" in headline(stale)
    assert "Large" in headline(unfused)


def test_the_bare_summary_keeps_the_largest_and_the_smallest_gains_of_many_models():
    runs = [served_run(model=f"Model-{n:02}", on_us=2000 + 100 * n) for n in range(14)]
    text = brief_document(Summary(runs)).markdown()
    assert [n for n in range(14) if f"| Model-{n:02} " in text] == [*range(5), *range(9, 14)]
    assert "4 rows between the first and the last 5" in text


@pytest.mark.parametrize("first", [cached_kernel, delta_prepare_kernel])
def test_a_layer_is_found_in_a_profile_by_the_name_of_our_attention_kernel(first):
    names = ["gemv_kernel", first.__name__, "gemv_kernel"] * 8
    kernels = [(name, 2.0 * index, 2.0 * index + 3) for index, name in enumerate(names)]
    expected = [(names[1], 0, 3), ("gemv_kernel", 2, 5), ("gemv_kernel", 4, 7)]
    assert one_layer(kernels[::-1], layers=2) == expected


def test_an_op_shares_the_layers_recommendation_only_if_a_timed_model_ran_it():
    (run := served_run()).kernel_hashes["experts"] = "0" * 16
    assert "whose recommendation is" in Summary([run]).advice("experts")
    assert "no model that uses it was timed" in Summary([run]).advice("gated_delta")


def test_a_batch_may_name_its_context_or_a_range():
    loads = EngineOptions("m", ["2", " 1x4096", "3x200-400"], skewed=[8]).loads
    assert [load.contexts for load in loads[:3]] == [[1024, 1024], [4096], [400, 300, 200]]
    assert [load.skewed for load in loads] == [False, False, False, True]


@pytest.mark.parametrize("text", ["0", "", "8x", "8x400-200", "-1", "1x64", "1.5", "9" * 99])
def test_a_bad_batch_is_refused_by_name(text):
    with pytest.raises(InputError, match=r"^batches: "):
        EngineOptions("m", [text])


@pytest.mark.parametrize(
    "given",
    [
        {"hf_token": "hf_abc"},
        {"model_loader_extra_config": {"S3_SECRET": "abc"}},
        {"otlp_traces_endpoint": "https://user:abc@example.org"},
    ],
)
def test_engine_arguments_with_a_key_are_refused_without_showing_it(given):
    with pytest.raises(InputError, match="no key or token") as refusal:
        EngineOptions("m", engine_args=given)
    assert "abc" not in str(refusal.value)
    EngineOptions("m", engine_args={"hf_token": True, "max_num_batched_tokens": 64})
