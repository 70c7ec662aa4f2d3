"""decode_attention's windows, sinks, gates and verify steps."""

from dataclasses import replace
from functools import partial

import pytest
import torch

import fusedlib as fl
from fusedlib.models import Model
from fusedlib.study.checks.awkward import PLAIN
from fusedlib.study.checks.check import check_one

FUSION = fl.FUSIONS["decode_attention"]
WINDOW, VERIFY = FUSION.variants[6:8]


def status(case, kernel, device, sequences=2, **params):
    case = replace(case, params={**case.params, **params})
    return check_one(FUSION, "tested", kernel, case, PLAIN, sequences, torch.bfloat16, device)


@pytest.mark.parametrize(
    ("sequences", "params"),
    [
        (1, {"tokens_each": 8, "q_heads": 3, "window": None, "context": 300, "norm": True}),
        (2, {"tokens_each": 4, "q_heads": 2, "kv_heads": 2, "window": 2, "sinks": True}),
        (1, {"tokens_each": 2, "q_heads": 2, "window": 250, "context": 400, "gated": True}),
        (2, {"tokens_each": 1, "q_heads": 1, "window": 1}),
    ],
)
def test_the_kernel_matches_the_oracle_at_each_edge(sequences, params, device):
    kernel = partial(FUSION.op, backend="triton")
    found = status(VERIFY, kernel, device, sequences, padding=False, fp8=None, **params)
    assert found.status == "passed", found


@pytest.mark.parametrize(
    ("case", "fault"),
    [
        (WINDOW, lambda i: {"window": i["window"] - 1}),
        (WINDOW, lambda i: {"sinks": i["sinks"].roll(1)}),
        (WINDOW, lambda i: {"gate": i["gate"] * 1.1}),
        (WINDOW, lambda _: {"gemma": False}),
        (VERIFY, lambda i: {"window": i["window"] - 1}),
        (VERIFY, lambda i: {"positions": i["positions"].view(-1, 3).flip(1).flatten()}),
    ],
)
def test_the_judge_catches_a_slightly_wrong_option(case, fault):
    def wrong(**inputs):
        return FUSION.op(**inputs | fault(inputs))

    assert status(case, FUSION.op, torch.device("cpu")).status == "passed"
    assert status(case, wrong, torch.device("cpu")).status == "failed"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"tokens_each": 4}, "tokens_each must be at most 8 and divide"),
        ({"tokens_each": 2}, r"block_table must be \[3,"),
        ({"k": None, "v": None}, "needs this step's k and v"),
        ({"window": 0}, "window must be an integer"),
        ({"sinks": torch.zeros(3)}, "sinks"),
        ({"gate": torch.zeros(6, 12, 32)}, "gate"),
        ({"lengths": torch.tensor([2, 0], dtype=torch.int32)}, "counts the 3 new tokens"),
    ],
)
def test_a_wrong_option_is_named(change, message):
    with pytest.raises(fl.InputError, match=message):
        fl.decode_attention(**FUSION.inputs(VERIFY, 2) | change)


def test_a_verify_step_shorter_than_its_tokens_writes_nothing(device, monkeypatch):
    """Only on a CPU is it an error, and vLLM captures such steps on a GPU."""
    monkeypatch.setattr("fusedlib.ops.decode_attention._check_ranges", lambda *_: None)
    inputs = FUSION.inputs(replace(VERIFY, params=VERIFY.params | {"fp8": None}), 2, device=device)
    inputs["lengths"].fill_(1)
    before = inputs["value_cache"].clone()
    assert not fl.decode_attention(**inputs, backend="triton").any()
    torch.testing.assert_close(inputs["value_cache"], before, rtol=0, atol=0, equal_nan=True)


def test_a_later_token_shows_an_earlier_ones_nan_through_an_fp8_cache(device):
    inputs = FUSION.inputs(VERIFY, 1, device=device)
    inputs["v"][1] = torch.nan
    out = fl.decode_attention(**inputs, backend="triton")
    assert out.isnan().flatten(1).all(1).tolist() == [False, True, True]
    assert out[0].isfinite().all()


def test_a_models_cases_have_its_window_and_its_sinks():
    cases = FUSION.cases_for(Model("gpt-oss-20b"))
    assert [(c.get("window"), c["sinks"]) for c in cases.values()][:2] == [
        (None, True),
        (128, True),
    ]
