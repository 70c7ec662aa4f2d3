import math

import pytest

from fusedlib.errors import InputError
from fusedlib.evidence.workload import WORKLOADS, Workload, choose_workload


@pytest.mark.parametrize(
    ("name", "first", "totals"),
    [
        ("rms_norm_quant", [1631, 1246, 1020], (520_558, 507_707)),
        ("grouped_topk", [783, 658, 1752], (493_277, 508_329)),
        ("qk_norm_rope", [2048] * 3, (204_800, 102_400)),
        ("mla_norm_quant", [8000] * 3, (64_000, 8000)),
    ],
)
def test_presets_draw_the_pull_requests_token_totals(name, first, totals):
    inputs, outputs = WORKLOADS[name].lengths()
    assert (inputs[:3], (sum(inputs), sum(outputs))) == (first, totals)


def test_arrivals_are_vllms():
    poisson = Workload(5, 8, 8, request_rate=10).arrivals()
    assert poisson == pytest.approx([0.09226, 0.23785, 0.34487, 0.43612, 0.5], abs=1e-5)
    assert Workload(2, 8, 8, request_rate=4, burstiness=math.inf).arrivals() == [0.25, 0.5]
    assert Workload(2, 8, 8).arrivals() == [0, 0]


def test_prompts_count_up_through_the_given_tokens_and_wrap():
    workload = Workload(4, 9, 5, range_ratio=0.5)
    requests = workload.requests(range(10, 17))
    assert ([len(r.prompt) for r in requests], [r.output_len for r in requests]) == (
        workload.lengths()
    )
    for request in requests:
        start = request.prompt[0] - 10
        assert request.prompt == [10 + (start + j) % 7 for j in range(len(request.prompt))]


@pytest.mark.parametrize("name", WORKLOADS)
def test_a_scale_shortens_requests_and_keeps_the_load(name):
    full, short = WORKLOADS[name], WORKLOADS[name].scaled(0.125)
    assert (short.prompts, short.max_concurrency) == (full.prompts, full.max_concurrency)
    assert short.output_len * short.request_rate == full.output_len * full.request_rate
    assert short.input_len == full.input_len / 8
    assert min(map(min, full.scaled(1e-6).lengths())) >= 1


@pytest.mark.parametrize(
    "wrong",
    [
        {"prompts": 0},
        {"prompts": 10**9},
        {"output_len": 1.5},
        {"range_ratio": 1.0},
        {"request_rate": math.nan},
        {"max_concurrency": 0},
        {"seed": -1},
        {"seed": 2**32},
        {"goodput": {"itl": 5}},
    ],
)
def test_a_wrong_setting_is_named(wrong):
    with pytest.raises(InputError, match=next(iter(wrong))):
        Workload(**{"prompts": 4, "input_len": 8, "output_len": 8, **wrong})


def test_an_unknown_preset_or_scale_is_named():
    with pytest.raises(InputError, match=r"workload.*rope"):
        choose_workload("sharegpt", 1.0, None, {}, 0)
    with pytest.raises(InputError, match="scale"):
        WORKLOADS["rope"].scaled(0)
