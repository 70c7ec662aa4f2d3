import pytest
import torch
import transformers

from fusedlib.engine import Engine, fused_ops
from fusedlib.errors import InputError, Unavailable
from fusedlib.evidence.speed import serving_verdict
from fusedlib.evidence.workload import Workload
from fusedlib.ops.rope import reference
from fusedlib.study.models import gsm8k
from fusedlib.study.models.model import ModelMeasurement, ModelOptions, measure_serving

on_cpu = pytest.mark.skipif(torch.cuda.is_available(), reason="describes a machine with no GPU")


def tiny_config(**changes):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1}
    return transformers.LlamaConfig(
        **{"vocab_size": 256, "num_attention_heads": 2, **sizes, **changes}
    )


def arms(engine, rope):
    return {"off": engine.arm(), "on": engine.arm({"rope": rope}), "off_again": engine.arm()}


@pytest.fixture
def checkpoint(tmp_path):
    """A folder with a tiny model and a tokenizer of whole words."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({f"{i}": i for i in range(256)}, unk_token="0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    folder = tmp_path / "model"
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(tiny_config(initializer_range=0.3)).save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize(
    ("fusion", "model", "fusions"),
    [
        ("mla_norm_quant", "tiny-DeepSeek-V3", ["mla_norm_quant"]),
        ("all", "tiny-Qwen3", ["rms_norm_quant", "qk_norm_rope"]),
    ],
)
def test_logits_come_from_the_real_kernels_and_seeded_weights_say_so(fusion, model, fusions):
    options = ModelOptions(accuracy_model=model, logit_prompts=1, logit_tokens=1, slots=1)
    (logits,) = ModelMeasurement(fusion, options).run("logits")
    subject = logits.subject
    assert (subject.model, subject.pretrained) == (model, False)
    assert (subject.fusions, subject.idle) == (fusions, [])


def test_saved_replies_are_resumed_only_by_a_kernel_that_behaves_the_same(
    checkpoint, tmp_path, monkeypatch
):
    pytest.importorskip("lm_eval")
    monkeypatch.setattr(gsm8k, "MAX_NEW_TOKENS", 8)
    options = ModelOptions(accuracy_model=checkpoint, problems=2, resume=tmp_path / "saved")

    def score(style):
        def rope(*tensors, **_):
            return reference.rope(*tensors, style=style)

        (scores,) = ModelMeasurement("rope", options, {"rope": rope}).run("gsm8k")
        return scores

    first, again, wrong = score("neox"), score("neox"), score("gptj")
    assert (again.on, again.subject.kernel_calls) == (first.on, {"rope": 1})  # the probe alone
    assert first.subject.kernel_calls["rope"] > 1
    assert wrong.off == first.off
    assert wrong.on != first.on


@on_cpu
def test_every_round_computes_every_prompt_and_the_reference_earns_no_verdict():
    engine, rows = Engine(tiny_config(), context=80), []

    def rope(positions, *tensors, **options):
        rows.append(len(positions))
        return fused_ops("rope")["rope"](positions, *tensors, **options)

    (serving,) = measure_serving(arms(engine, rope), Workload(8, 64, 1), rounds=2)
    assert sum(rows) == 3 * 512  # the warm-up and two rounds
    assert {run["total_input_tokens"] for arm in serving.runs.values() for run in arm} == {512}
    assert serving_verdict(serving).verdict == "inconclusive"


@on_cpu
@pytest.mark.parametrize("error", [KeyboardInterrupt, RuntimeError])
def test_finished_rounds_outlive_an_error(error):
    calls = []

    def rope(*tensors, **options):
        calls.append(None)
        if len(calls) == 4:  # after the warm-up and two rounds
            raise error
        return reference.rope(*tensors, **options)

    records = measure_serving(arms(Engine(tiny_config(), context=8), rope), Workload(1, 4, 1))
    serving = next(records)
    assert [len(arm) for arm in serving.runs.values()] == [2, 2, 2]
    assert (serving_verdict(serving).verdict == "not comparable") is (error is RuntimeError)
    with pytest.raises(error):
        next(records)


@on_cpu
@pytest.mark.parametrize("part", ["step", "serving"])
def test_speed_is_not_measured_without_a_gpu(part):
    with pytest.raises(Unavailable, match="needs a GPU"):
        next(ModelMeasurement("all", ModelOptions()).run(part))


@pytest.mark.gpu
def test_a_step_and_serving_share_one_engine_and_count_their_launches():
    options = ModelOptions(speed_model="Llama-3-8B", layers=2, workload="rope", prompts=4, rounds=3)
    study = ModelMeasurement("rope", options)
    steps, (serving,) = list(study.run("step")), study.run("serving")
    assert [step.batch for step in steps] == [1, 4]
    assert not serving.subject.idle
    assert serving_verdict(serving, steps).forecast.share < 0.5


@pytest.mark.parametrize("wrong", [{"workload": "x"}, {"scale": 2}, {"prompts": 0}, {"rounds": 0}])
def test_a_wrong_option_is_named_before_a_model_loads(wrong):
    with pytest.raises(InputError, match=next(iter(wrong))):
        ModelMeasurement("rope", ModelOptions(**wrong))
