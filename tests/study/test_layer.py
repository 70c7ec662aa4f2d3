import pytest

from fusedlib.study.measure import measure
from fusedlib.study.models import model

SMALL = {"model": "tiny-Qwen3", "logit_prompts": 1}


@pytest.fixture(autouse=True)
def one_narrow_layer(monkeypatch):
    for name, size in {
        "num_hidden_layers": 1,
        "hidden_size": 128,
        "intermediate_size": 128,
    }.items():
        monkeypatch.setitem(model._SMALL, name, size)


def test_the_chain_lies_as_close_to_a_float32_model_as_the_peers_do():
    run = measure("decode_layer", parts=["logits"], logit_tokens=2, backend="triton", **SMALL)

    (logits,) = run.logits
    assert "float32" in logits.baseline
    assert 0 < logits.on.mean_kl[0] < 2 * logits.control.mean_kl[0] < 1e-3
    assert logits.subject.idle == []
    assert logits.subject.kernel_calls == {"decode_layer": 2 * 2}


def test_a_cpu_runs_the_reference_by_default_and_claims_no_kernel():
    (logits,) = measure("decode_layer", parts=["logits"], logit_tokens=4, **SMALL).logits
    assert logits.subject.idle == ["decode_layer"]
    assert logits.tokens == 4
