import json
import shlex
import subprocess
import sys
from dataclasses import replace

import pytest
import typer.main

import fusedlib as fl
from fusedlib.advice import forecast
from fusedlib.cli import app
from fusedlib.errors import InputError
from fusedlib.evidence.run import load_run
from fusedlib.limits import MOST_TOKENS_EACH
from fusedlib.models import read_config
from fusedlib.ops.linear.kernel import GEMV_TOKENS

DENSE = ["Qwen3-8B", "Qwen3-14B-FP8", "Qwen3-14B-FP8-dynamic", "Llama-3.1-8B-FP8", "Qwen2.5-7B"]
ALL = [*DENSE, "Qwen3-30B-A3B-FP8", "Qwen3-30B-A3B", "Mixtral-8x7B-FP8"]
BATCHES = (1, 4, 8, 32)


@pytest.fixture
def changed(tmp_path):
    def save(name, **fields):
        (folder := tmp_path / "my model").mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(read_config(name) | fields))
        return folder

    return save


def test_a_copy_of_a_recorded_config_gets_its_record_and_any_other_a_forecast(
    served, changed, true_times
):
    runs = served(ALL)
    first, between = fl.advise(changed("Qwen3-8B"), batches=[1, 2], runs=runs).to_json()["steps"]
    assert (first["stock_us"], first["fusedlib_us"]) == pytest.approx(true_times("Qwen3-8B", 1))
    assert (first["measured"], between["measured"]) == (True, False)
    for options in {"context": 8192}, {"tensor_parallel": 2}:
        assert not fl.advise("Qwen3-8B", runs=runs, **options).steps[0].measured
    assert not fl.advise(changed("Qwen3-8B", num_hidden_layers=30), runs=runs).steps[0].measured


@pytest.mark.parametrize("name", ["Qwen3-32B", "Llama-3-8B", "Qwen3-235B"])
def test_a_model_that_was_never_run_is_forecast_inside_its_range(
    served, true_times, name, monkeypatch
):
    monkeypatch.setenv("FUSEDLIB_MAX_BATCH", "32")
    for step in fl.advise(name, runs=served(ALL)).steps:
        stock, ours = true_times(name, step.batch)
        assert (step.stock_us, step.fusedlib_us) == pytest.approx((stock, ours), rel=0.05)
        assert step.speedup_range[0] < stock / ours < step.speedup_range[1]
        untested = ", untested for: 16-bit experts" * (name == "Qwen3-235B")  # ALL has only one
        assert (step.basis, step.measured) == (f"forecast{untested}", False)


def test_a_model_that_is_left_out_has_no_part_in_its_own_forecast(served):
    def rows(runs):
        found = fl.advise("Qwen3-8B", runs=runs).to_json()["left_out"]
        return [row for row in found if row["model"] == DENSE[0]]

    runs = served(DENSE)
    before, run = rows(runs), json.loads(runs[0].read_text())
    for step in run["served"][0]["steps"]:
        step["us"]["on"] = [time * 0.8 for time in step["us"]["on"]]
    runs[0].write_text(json.dumps(run))
    assert [row["forecast"] for row in rows(runs)] == [row["forecast"] for row in before]
    assert all(abs(row["error"]) < 0.05 for row in before)
    assert all(row["error"] < -0.15 for row in rows(runs))
    table = fl.advise("Qwen3-8B", runs=runs).validation().markdown()
    assert all(f"{row['error']:+.1%} |" in table for row in rows(runs))


def test_the_recorded_models_are_forecast_as_well_as_the_manual_says():
    rows = fl.advise("Qwen3-8B", device="H100").records.left_out
    errors = [abs(row.error) for row in rows if row.forecast]
    assert (len(errors), sum(error <= 0.1 for error in errors)) == (45, 40)
    assert round(max(errors), 2) == 0.21
    assert {row.model for row in rows if not row.forecast} == {"Qwen3.5-35B-A3B-FP8", "gpt-oss-20b"}


def test_a_range_holds_a_speed_up_that_is_missed_as_widely_as_any_recorded_one():
    advice = fl.advise("Qwen3-32B", batches=[1])
    (step,), rows = advice.steps, [row for row in advice.records.left_out if row.forecast]
    low, high = step.speedup_range
    assert all(low - 1e-9 < step.speedup * r.measured / r.forecast < high + 1e-9 for r in rows)


def test_a_stale_run_teaches_only_stocks_costs_and_says_that_it_is_stale(served):
    (path,) = served(DENSE)
    slow = replace(load_run(path), kernel_hashes={"linear": "0" * 16})
    slow.served[:] = load_run(
        served(["Llama-3-8B"], speedups=dict.fromkeys(BATCHES, 0.5))[0]
    ).served
    runs = [*served(DENSE), path.with_name("stale.json")]
    slow.save(runs[1])
    alone, beside = (fl.advise("Qwen3-32B", runs=given).records.fit for given in (runs[:1], runs))
    assert beside.ours == pytest.approx(alone.ours)
    assert beside.stock != alone.stock
    advice = fl.advise("Llama-3-8B", runs=runs)
    assert advice.steps[0].basis == "recorded, stale"
    assert "at batch 1 (recorded, stale)" in advice.text()
    assert "has changed since. That holds for Llama-3-8B." in " ".join(advice.text().split())
    assert "Stale" not in fl.advise("Qwen3-32B", runs=runs[:1]).text()


def test_the_forecast_changes_kernels_where_the_op_does():
    assert forecast.GEMV_TOKENS == GEMV_TOKENS


def test_a_gpu_with_one_recorded_model_borrows_the_costs_of_another(served, true_times):
    runs = served(ALL) + served(["Qwen3-8B"], device="NVIDIA H100", bandwidth=2e6)
    assert fl.advise("Qwen3-8B", device="H100", runs=runs).steps[0].measured
    advice = fl.advise("Qwen3-32B", device="H100", batches=[1], runs=runs)
    (step,) = advice.steps
    assert (step.stock_us, step.fusedlib_us) == pytest.approx(true_times("Qwen3-32B", 1, 2e6), 0.02)
    assert step.basis == "forecast with the costs of NVIDIA H200"
    assert "| Qwen3-8B | NVIDIA H100 | 1 |" in advice.validation().markdown()


@pytest.mark.parametrize(
    ("speedups", "limit", "said"),
    [
        ((1.3, 1.2, 1.1, 1.02), None, "little or nothing, 1.02x, at batch 32"),
        ((1.3, 1.2, 1.1, 0.98), 8, "a loss, 0.98x, at batch 32 (recorded)"),
        ((1.3, 1.02, 0.9, 0.8), 4, "a loss, 0.90x, at batch 8"),
        ((1.3, 1.2, 0.9, 1.2), None, "A limit cannot avoid"),
        ((1.0, 0.9, 0.9, 0.9), 0, "leave it off"),
    ],
)
def test_a_loss_is_said_and_the_launch_line_stops_at_the_largest_batch_that_gains(
    served, speedups, limit, said
):
    runs = served(["Qwen3-8B"], speedups=dict(zip((1, 4, 8, 32), speedups, strict=True)))
    assert said in " ".join(fl.advise("Qwen3-8B", runs=runs).text().split())
    found = fl.advise("Qwen3-8B", batches=[1], runs=runs).to_json()
    switches = ["FUSEDLIB_FUSIONS=decode_layer", *[f"FUSEDLIB_MAX_BATCH={limit}"] * bool(limit)]
    launch = None if limit == 0 else " ".join([*switches, "vllm serve Qwen3-8B"])
    assert (found["max_batch"], found["launch"]) == (limit, launch)


def test_a_loss_whose_range_holds_a_gain_is_only_a_possible_one(served):
    runs = served(DENSE, speedups={1: 1.3, 4: 0.99, 8: 0.9, 32: 1.1})
    advice = fl.advise("Qwen3-32B", batches=[4], runs=runs)
    (step,), text = advice.steps, " ".join(advice.text().split())
    assert step.speedup < 1 < step.speedup_range[1]
    assert "may be slower than stock: a possible loss" in text


def test_no_recorded_model_loses_under_its_default_limit():
    for sample in fl.advise("Qwen3-8B").records.samples:
        if sample.point.step.batch <= sample.shape.limit:
            assert sample.point.speedup.value >= 1, sample.point.label


def test_a_model_with_few_experts_has_a_lower_limit_and_a_loss_above_it(monkeypatch):
    (step,) = fl.advise("Mixtral-8x7B-FP8", batches=[32]).steps
    assert step.basis.startswith("above 8 tokens a step")
    monkeypatch.setenv("FUSEDLIB_MAX_BATCH", "32")
    advice = fl.advise("Mixtral-8x7B-FP8", batches=[32])
    assert advice.steps[0].surely_loses
    assert advice.to_json()["max_batch"] == 16


def test_a_stale_loss_still_limits_the_launch_line(served):
    (path,) = served(["Qwen3-8B"], speedups={1: 1.3, 4: 1.2, 8: 1.1, 32: 0.9})
    replace(load_run(path), kernel_hashes={"linear": "0" * 16}).save(path)
    assert "MAX_BATCH=8 vllm" in fl.advise("Qwen3-8B", runs=[path]).to_json()["launch"]


def test_under_a_raised_limit_a_loss_is_forecast(served, changed, monkeypatch):
    monkeypatch.setenv("FUSEDLIB_MAX_BATCH", "64")
    runs = served(DENSE, speedups={1: 1.3, 4: 1.2, 8: 1.2, 32: 0.8})
    advice = fl.advise(changed("Qwen3-8B", num_hidden_layers=40), batches=[32, 64], runs=runs)
    assert all(step.loses and not step.measured for step in advice.steps)
    assert ["beyond" in step.basis for step in advice.steps] == [False, True]
    assert "FUSEDLIB_MAX_BATCH=8" in advice.to_json()["launch"]


def test_noise_between_two_arms_on_the_engines_kernels_is_no_loss():
    advice = fl.advise("Qwen3-30B-A3B-FP8", batches=[256], context=256).to_json()
    assert (advice["steps"][0]["speedup"], advice["losses"]) == (1, [])


def test_a_record_does_not_count_above_the_limit_that_is_set(monkeypatch):
    assert [step.measured for step in fl.advise("Qwen3-8B").steps] == [True, True, True]
    monkeypatch.setenv("FUSEDLIB_MAX_BATCH", "4")
    assert [step.measured for step in fl.advise("Qwen3-8B").steps] == [True, False, False]


def test_no_forecast_is_faster_than_a_host_that_was_seen_to_be_the_limit(served, changed):
    small = changed("Qwen3-8B", num_hidden_layers=4)
    step = fl.advise(small, runs=served(ALL, host_us=2600)).steps[0]
    assert (step.fusedlib_us, step.speedup) == (2600, 1)
    assert fl.advise(small, runs=served(ALL)).steps[0].speedup_range[0] < 1


@pytest.mark.parametrize(
    ("name", "recorded", "options", "cause"),
    [
        ("Qwen3-8B", ALL, {"device": "NVIDIA A100-SXM4-40GB"}, "no model is timed"),
        ("Qwen3-8B", ALL, {"engine": "sglang"}, "no model is timed"),
        ("Qwen3-32B", DENSE[:2], {}, "fewer than 3"),
        ("Qwen3-235B", DENSE, {"batches": [1, 8]}, "no MoE"),
        ("Qwen3-8B", ALL, {"tokens": 4, "batches": [1, 8]}, "no verify step"),
    ],
)
def test_without_runs_to_go_by_there_is_a_floor_and_no_forecast(
    served, name, recorded, options, cause
):
    for step in fl.advise(name, runs=served(recorded), **options).steps:
        assert step.floor_us > 0
        assert (step.stock_us, step.fusedlib_us, step.speedup) == (None, None, None)
        assert cause in step.basis


def test_a_verify_step_is_given_where_it_was_recorded():
    first, second = fl.advise("Qwen3-30B-A3B-FP8", tokens=4, batches=[1, 2]).steps
    assert (first.measured, round(first.speedup, 2), second.speedup) == (True, 1.30, None)
    assert not fl.advise("Qwen3-30B-A3B-FP8", tokens=3, batches=[1]).steps[0].measured


@pytest.mark.parametrize(
    ("name", "basis"),
    [
        ("Qwen3.5-35B-A3B-FP8", "forecast, untested for: Gated DeltaNet"),
        ("Qwen3-30B-A3B-FP8", "forecast"),
    ],
)
def test_a_forecast_names_what_too_few_runs_show(name, basis):
    assert fl.advise(name, batches=[2]).steps[0].basis == basis


def test_a_forecast_from_one_moe_says_that_it_is_untested(served):
    advice = fl.advise("Qwen3-235B", runs=served([*DENSE[:3], "Qwen3-30B-A3B"]))
    assert "untested" in advice.steps[0].basis
    assert "4 more points have none" in advice.validation().text()


def test_the_floor_of_an_unrecorded_gpu_follows_its_bandwidth():
    (step,) = fl.advise("Qwen3-8B", device="rtx4090", batches=[1]).steps
    assert step.floor_us == pytest.approx(15.29e9 / 1.008e6, rel=0.002)
    assert "Raise the tensor parallel size" in fl.advise("Qwen3-32B", device="L4").text()


def test_a_large_batch_gains_nothing(served):
    advice = fl.advise("Qwen3-8B", batches=[512], runs=served(DENSE))
    assert "little or nothing at batch 512" in advice.text()


@pytest.mark.parametrize(
    ("name", "fields", "cause"),
    [
        ("Qwen3-8B", {"quantization_config": {"quant_method": "awq"}}, "its weights are int4"),
        ("Llama-3-8B", {"model_type": "gemma2"}, "not gemma2"),
        ("Llama-3-8B", {"model_type": "not_out_yet"}, "not not_out_yet"),
        ("DeepSeek-V2-Lite", {"dtype": "float16"}, "use bfloat16"),
    ],
)
def test_a_model_that_the_plugins_refuse_gets_the_reason_and_no_launch_line(
    changed, name, fields, cause
):
    advice = fl.advise(changed(name, **fields))
    assert cause in advice.to_json()["refusal"]
    assert advice.to_json()["launch"] is None
    assert "Nothing from decode_layer" in advice.text()


@pytest.mark.parametrize(
    ("name", "fields", "taken", "untimed"),
    [
        ("Qwen3.5-35B-A3B-FP8", {}, {"Gated DeltaNet": 30, "attention": 10, "MoE": 40}, "Gated"),
        ("gpt-oss-20b", {}, {"attention": 24, "MoE": 24}, "mxfp4 weights"),
        (
            "Qwen3-8B",
            {"model_type": "gemma3", "text_config": {"num_hidden_layers": 26}},
            {"attention": 26, "MLP": 26},
            "window",
        ),
    ],
)
def test_the_families_that_only_vllm_serves_get_a_floor_their_blocks_and_no_forecast(
    served, changed, name, fields, taken, untimed
):
    advice = fl.advise(folder := changed(name, **fields), batches=[1, 8], runs=served(ALL))
    found = advice.to_json()
    assert {b["kind"]: b["layers"] for b in found["blocks"] if not b["left"]} == taken
    assert all(s.floor_us and s.speedup is None and untimed in s.basis for s in advice.steps)
    assert "vllm serve" in advice.text()
    assert "sglang serve" not in advice.text()
    assert "in SGLang it knows" in fl.advise(folder, engine="sglang").to_json()["refusal"]


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("Qwen3-8B", {"tokens": MOST_TOKENS_EACH}, None),
        ("Qwen3-8B", {"tokens": MOST_TOKENS_EACH + 1}, "speculative tokens"),
        ("Qwen3-8B", {"tokens": 2, "engine": "sglang"}, "speculative decoding in SGLang"),
        ("Qwen3.5-35B-A3B-FP8", {"tensor_parallel": 2}, "under tensor parallelism"),
    ],
)
def test_settings_that_stop_a_server_are_refused(name, options, cause):
    found = fl.advise(name, **options).to_json()
    assert cause in found["refusal"] if cause else "num_speculative_tokens 7" in found["launch"]


@pytest.mark.parametrize("kind", ["gemma3", "gemma3_text"])
def test_gemma_3_with_images_is_refused_unless_the_commands_drop_them(changed, kind):
    advice = fl.advise(changed("Qwen3-8B", model_type=kind, text_config={"num_hidden_layers": 26}))
    found, images = advice.to_json(), kind == "gemma3"
    assert ("does not serve this model's image prompts" in advice.markdown()) == images
    assert [" --language-model-only" in found[key] for key in ("launch", "proof")] == [images] * 2


def test_only_sglang_leaves_attention_with_a_window(changed):
    folder = changed("Llama-3-8B", model_type="mistral", sliding_window=512)
    text = fl.advise(folder).markdown()
    assert "| decode_layer in vLLM: attention block, 32 layers | yes |" in text
    assert "in SGLang: attention block, 32 layers | no: it has a sliding window |" in text
    assert "| decode_layer: MLP block, 32 layers | yes |" in text


def test_blocks_are_taken_one_by_one():
    found = fl.advise("DeepSeek-V2-Lite").to_json()["blocks"]
    taken = {group["kind"]: (group["layers"], not group["left"]) for group in found}
    assert taken == {"attention": (27, False), "MLP": (1, True), "MoE": (26, True)}


@pytest.mark.parametrize(
    "options", [{}, {"tensor_parallel": 2}, {"tokens": 4}, {"engine": "sglang"}]
)
def test_the_commands_name_the_folder_and_parse(changed, options):
    folder = changed("Qwen3-8B")
    found = fl.advise(folder / "config.json", **options).to_json()
    launch = shlex.split(found["launch"])
    assert (launch[0], str(folder) in launch) == ("FUSEDLIB_FUSIONS=decode_layer", True)
    _, command, *words = shlex.split(found["proof"].splitlines()[-1])
    assert typer.main.get_command(app).commands[command].make_context(command, words).params


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"model": None}, "give a model"),
        ({"device": "H2000"}, "device: 'H2000' is none of"),
        ({"batches": [0]}, "batches must be"),
        ({"tokens": 0}, "tokens must be"),
        ({"context": 1.5}, "context must be"),
        ({"tensor_parallel": 5}, "does not divide num_attention_heads"),
        ({"engine": "trt"}, "engine must be"),
        ({"trace": ["a", "b", "c"]}, "two to compare"),
        ({"trace": "absent.json"}, "absent.json: No such file"),
    ],
)
def test_a_wrong_argument_is_named(options, cause):
    with pytest.raises(InputError, match=cause):
        fl.advise(**{"model": "Qwen3-8B"} | options)


def test_the_command_prints_json_without_importing_torch_or_transformers(served):
    command = [sys.executable, "-X", "importtime", "-m", "fusedlib", "advise", "Qwen3-32B"]
    command += ["--json", "--runs", *served(DENSE)]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert [step["batch"] for step in json.loads(done.stdout)["steps"]] == [1, 8, 32]
    assert not {"torch", "transformers"} & set(done.stderr.split())
