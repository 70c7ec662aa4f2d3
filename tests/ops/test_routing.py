import pytest
import torch
from transformers import DeepseekV3Config
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3TopkRouter

import fusedlib as fl

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture
def route(backend, device):
    def run(logits, bias=None, **options):
        bias = None if bias is None else torch.as_tensor(bias, device=device)
        weights, ids = fl.grouped_topk(logits.to(device), bias=bias, backend=backend, **options)
        return weights.tolist(), ids.tolist()

    return run


def test_the_bias_keeps_its_float32_precision(route):
    logits, bias = torch.zeros(1, 4, dtype=torch.bfloat16), [7.000, 7.004, 7.008, 7.012]
    assert route(logits, bias, top_k=2, scoring="sigmoid") == ([[0.5, 0.5]], [[3, 2]])


@pytest.mark.parametrize(
    ("bias", "ids"),
    [
        pytest.param([-1, -1.1, -1.2, -1.3, -2, -2, -2, -2], [0, 1], id="negative scores"),
        pytest.param([0.4, -0.4, -0.4, -0.4, 0.3, 0.2, -0.4, -0.4], [4, 5], id="best two"),
        pytest.param([0.4, 0.0, 0.0, 0.0, 0.3, -0.4, -0.4, 0.3], [4, 7], id="equal best two"),
    ],
)
def test_a_biased_group_scores_its_best_two_and_a_dropped_one_never_wins(route, bias, ids):
    options = {"top_k": 2, "scoring": "sigmoid", "num_groups": 2, "topk_groups": 1}
    assert route(torch.zeros(1, 8), bias, **options) == ([[0.5, 0.5]], [ids])


def test_ties_go_to_the_lower_group_and_expert(route):
    options = {"top_k": 6, "scoring": "softmax", "num_groups": 4, "topk_groups": 2}
    weights, ids = route(torch.zeros(5, 16), **options)
    assert ids == [[0, 1, 2, 3, 4, 5]] * 5
    assert weights == [pytest.approx([1 / 6] * 6)] * 5


@pytest.mark.parametrize("groups", [1, 4])
@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
def test_rows_of_nan_or_infinity_give_distinct_experts_and_spoil_no_other(route, scoring, groups):
    logits = (torch.arange(16) / 4).repeat(5, 1)
    logits[2], logits[3], logits[4] = torch.nan, torch.inf, -torch.inf
    options = {"top_k": 4, "scoring": scoring, "num_groups": groups, "topk_groups": 1}
    weights, ids = route(logits, **options)
    assert (weights[:2], ids[:2]) == route(logits[:2], **options)
    assert ids[0] == [15, 14, 13, 12]
    assert torch.tensor(weights).isfinite().all()
    assert all(len(set(row) & set(range(16))) == 4 for row in ids)


def test_the_best_of_256_come_in_falling_order(route):
    _, ids = route((torch.arange(256) / 32).repeat(3, 1), top_k=8, scoring="softmax")
    assert ids == [list(range(255, 247, -1))] * 3


def test_shared_experts_follow_the_scaled_routed_ones_and_padding_routes_nowhere(route, device):
    padding = torch.tensor([False, True], device=device)
    options = {"scale": 2.5, "num_shared": 2, "shared_weight": 0.25, "padding": padding}
    weights, ids = route(torch.zeros(2, 6), top_k=2, scoring="sigmoid", **options)
    assert (weights, ids) == ([[1.25, 1.25, 0.25, 0.25], [0] * 4], [[0, 1, 6, 7], [-1] * 4])


def test_it_routes_as_deepseek_v3_does(route):
    torch.manual_seed(0)
    router = DeepseekV3TopkRouter(DeepseekV3Config(hidden_size=16))
    torch.nn.init.normal_(router.weight, std=0.3)
    bias = torch.nn.init.normal_(router.e_score_correction_bias, std=0.1)
    logits, *want = router(torch.randn(6, 16))
    options = {"top_k": 8, "scoring": "sigmoid", "num_groups": 8, "topk_groups": 4, "scale": 2.5}
    for *got, weights, ids in zip(*route(logits, bias, **options), *want, strict=True):
        by_expert = dict(zip(ids.tolist(), weights.tolist(), strict=True))
        assert dict(zip(got[1], got[0], strict=True)) == pytest.approx(by_expert, rel=1e-5)


@pytest.mark.parametrize("renormalize", [False, True])
@pytest.mark.parametrize("bias", [None, [0.1] * 8])
@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
def test_a_score_of_nan_weighs_nothing(route, scoring, bias, renormalize):
    logits = torch.full((2, 8), torch.nan)
    logits[1, 5] = 0
    weights, _ = route(logits, bias, top_k=2, scoring=scoring, renormalize=renormalize)
    alone = 0 if scoring == "softmax" else 1 if renormalize else 0.5
    assert weights == [[0, 0], pytest.approx([alone, 0])]
