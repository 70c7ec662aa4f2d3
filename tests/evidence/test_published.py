import pytest

from fusedlib.evidence.published import published

OPEN, UNEQUAL, ALONE = "inconclusive", "not comparable", "no baseline"


@pytest.mark.parametrize(
    ("fusion", "speed", "accuracy", "reason"),
    [
        ("rms_norm_quant", [UNEQUAL, OPEN], [OPEN, ALONE], "generated tokens differ by -2.38%"),
        ("rope", [UNEQUAL] * 2, [OPEN] * 7, "generated tokens differ by +5.20%"),
        ("grouped_topk", [OPEN], [ALONE] * 2, "request_goodput -60.87%"),
        ("qk_norm_rope", [OPEN], [OPEN], "+0.78%"),
        ("mla_norm_quant", [ALONE], [], "mean concurrency is 1.76"),
    ],
)
def test_the_rules_reach_each_pull_requests_verdict(fusion, speed, accuracy, reason):
    found = published(fusion).audit
    for part, verdicts in {"speed": speed, "accuracy": accuracy}.items():
        assert [c.verdict.verdict for c in found.comparisons if c.part == part] == verdicts
    assert reason in " ".join(r for c in found.comparisons for r in c.verdict.reasons)


def test_six_of_seven_models_fall_which_is_not_yet_significant():
    assert published("rope").audit.notes == [
        "Of 7 scores, 6 fell and 1 rose (sign test, p = 0.125)."
    ]


def test_a_users_fusion_has_no_pull_request():
    assert published("all") is None
