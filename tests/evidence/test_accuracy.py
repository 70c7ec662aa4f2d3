from dataclasses import replace

import numpy as np
import pytest

from fusedlib.errors import InputError
from fusedlib.evidence.accuracy import Score, accuracy_verdict, logits_verdict, scores_verdict
from fusedlib.evidence.gsm8k_numeric import numeric_match
from fusedlib.evidence.model_records import Answer, Divergence, Logits, Scores, Subject
from fusedlib.evidence.verdict import Verdict, recommendation

RAN = Subject("model", True, ["rope"], {"rope": 30})
IDLE = replace(RAN, kernel_calls={"rope": 0})
CONTROL = [0.010, 0.012, 0.009, 0.011]


def answers(lost, won, problems=1319, right=1000):
    off = [i < right for i in range(problems)]
    on = [lost <= i < right + won for i in range(problems)]
    return off, on


def paired(*args, **kwargs):
    arms = answers(*args, **kwargs)
    return scores_verdict(*({"strict-match": Score.of(dict(enumerate(arm)))} for arm in arms))


def scores(subject, *flips):
    arms = answers(*flips)
    return Scores(
        subject, *([Answer(i, "", {"strict-match": ok}) for i, ok in enumerate(a)] for a in arms)
    )


def logits(kl, subject=RAN, control=CONTROL):
    on, harmless = (Divergence(v * 4, v * 4, [0.9] * 4 * len(v)) for v in (kl, control))
    return Logits(subject, 1000, on, harmless, "another rounding", context=1024)


@pytest.mark.parametrize(
    ("lost", "won", "word", "finding"),
    [
        (30, 22, "inconclusive", "unresolved"),
        (8, 0, "equivalent", "worse within margin"),
        (3, 2, "equivalent", "equivalent"),
        (22, 20, "equivalent", "equivalent"),
        (45, 15, "regression", "harm"),
    ],
)
def test_paired_answers_are_judged_by_their_flips(lost, won, word, finding):
    verdict = paired(lost, won)
    assert (verdict.verdict, verdict.metrics["strict-match"].finding) == (word, finding)
    assert f"{lost} answers lost and {won} won" in verdict.reasons[0]
    assert (verdict.settle is not None) == (word == "inconclusive")


def test_totals_resolve_only_a_few_points():
    off, on = Score(1019 / 1319, problems=1319), Score(1011 / 1319, problems=1319)
    assert off.error == pytest.approx(0.0115, abs=5e-5)
    verdict = scores_verdict({"flexible-extract": off}, {"flexible-extract": on})
    ends = verdict.metrics["flexible-extract"].difference_interval
    assert ends == pytest.approx((-0.0382, 0.0261), abs=1e-4)
    assert verdict.verdict == "inconclusive"
    assert "--log_samples" in verdict.settle


@pytest.mark.parametrize("broken", [Score(0.6, 0.0135), Score(0.0, 0.0), Score(0.0, 0.0, 1319)])
def test_a_collapse_on_any_filter_is_a_regression_even_from_totals(broken):
    good = Score(0.7726, 0.0115)
    off = {"strict-match": good, "flexible-extract": good}
    assert scores_verdict(off, {**off, "flexible-extract": broken}).verdict == "regression"


def test_equal_scores_of_nothing_are_not_equivalence():
    assert paired(0, 0, right=5).verdict == "inconclusive"


@pytest.mark.parametrize(
    ("off", "on"),
    [
        (Score(0.8, problems=1319), Score(0.8, problems=250)),
        (Score(0.8, 0.0110), Score(0.8, 0.0253)),
        (Score.of({0: True, 1: False}), Score.of({0: True, 2: False})),
    ],
)
def test_different_problems_are_not_comparable(off, on):
    assert scores_verdict({"strict-match": off}, {"strict-match": on}).verdict == "not comparable"


def test_one_arm_has_no_baseline_and_a_percentage_is_no_score():
    assert scores_verdict({}, {"strict-match": Score(0.95, 0.006)}).verdict == "no baseline"
    with pytest.raises(InputError, match="from 0 to 1"):
        Score(95)


def test_random_flips_are_called_a_change_at_most_5_percent_of_the_time():
    rng = np.random.default_rng(0)
    words = [paired(*rng.binomial(200, 0.05, 2), 200, 100).verdict for _ in range(500)]
    assert words.count("gain") + words.count("regression") <= 25


@pytest.mark.parametrize(
    ("kl", "word"),
    [
        ([0.011, 0.010, 0.012, 0.009], "equivalent"),
        ([0, 0, 0, 0], "equivalent"),
        ([0, 0, 0.008, 0], "equivalent"),
        ([0.016, 0.028, 0.020, 0.019], "inconclusive"),
        ([0.5, 3.0, 0.2, 1.0], "regression"),
    ],
)
def test_kl_is_judged_against_a_multiple_of_its_control(kl, word):
    assert logits_verdict(logits(kl)).verdict == word


def test_one_badly_wrong_prompt_among_many_is_not_equivalence():
    assert logits_verdict(logits([5.0] + [0.01] * 39, control=CONTROL * 10)).verdict == (
        "inconclusive"
    )


def test_a_control_that_changes_nothing_convicts_nobody():
    assert logits_verdict(logits(CONTROL, control=[0] * 4)).verdict == "inconclusive"


def test_seeded_weights_can_convict_but_not_acquit():
    seeded = replace(RAN, pretrained=False)
    assert logits_verdict(logits([1, 2, 1, 2], seeded)).verdict == "regression"
    verdict = logits_verdict(logits(CONTROL, seeded))
    assert verdict.verdict == "inconclusive"
    assert "has random weights" in verdict.reasons[-1]


@pytest.mark.parametrize("kl", [[0] * 4, CONTROL])
@pytest.mark.parametrize(
    ("less", "said"),
    [
        ({"tokens": 120}, "120 of 1,000 tokens"),
        ({"context": 128}, "128 of 1,024 positions"),
        ({"context": 0}, "positions were not recorded"),
        (dict.fromkeys(["on", "control"], Divergence([0], [0], [1])), "1 of 16 prompts"),
    ],
)
def test_too_few_logits_never_show_equivalence(kl, less, said):
    verdict = logits_verdict(replace(logits(kl), **less))
    assert verdict.verdict == "inconclusive"
    assert said in verdict.reasons[-1]


def test_one_badly_wrong_token_is_not_equivalence():
    found = logits(CONTROL)
    on = replace(found.on, worst_kl=[3.0, *found.on.worst_kl[1:]])
    assert logits_verdict(replace(found, on=on)).verdict == "inconclusive"


@pytest.mark.parametrize("subject", [RAN, IDLE])
@pytest.mark.parametrize(("lost", "alarm"), [(30, True), (24, False)])
def test_identical_logits_do_not_excuse_a_score_that_fell(subject, lost, alarm):
    verdict = accuracy_verdict(logits([0] * 4), scores(subject, lost, 18, 200, 120))
    assert verdict.verdict == "inconclusive"
    assert verdict.advice.startswith("The strict-match score fell by 6.0 points.") is alarm
    assert "holds" not in recommendation(Verdict("gain", [], {}), verdict)


def test_equal_answers_do_not_excuse_logits_past_their_limit():
    moved = logits([0.01, 0.01, 0.01, 0.1])
    assert accuracy_verdict(moved, scores(RAN, 0, 0)).verdict == "inconclusive"


def test_equivalence_needs_every_filter_inside_the_margin():
    off, on = (Score.of(dict(enumerate(arm))) for arm in answers(30, 22))
    verdict = scores_verdict(
        {"strict-match": off, "other": off}, {"strict-match": off, "other": on}
    )
    assert verdict.verdict == "inconclusive"


@pytest.mark.parametrize(
    ("off", "on", "problems", "p", "word"),
    [(162, 121, 200, 9.5e-6, "regression"), (10, 6, 10, 0.087, "inconclusive")],
)
def test_counted_totals_get_fishers_test(off, on, problems, p, word):
    arms = ({"accuracy": Score(right / problems, problems=problems)} for right in (off, on))
    verdict = scores_verdict(*arms)
    assert (verdict.verdict, verdict.metrics["accuracy"].p) == (word, pytest.approx(p, rel=0.05))


@pytest.mark.parametrize("flips", [(0, 0), (15, 45)])
def test_what_the_reference_computed_never_decides(flips):
    assert accuracy_verdict(logits(CONTROL, IDLE), scores(IDLE, *flips)).verdict == "inconclusive"
    verdict = accuracy_verdict(logits(CONTROL), scores(IDLE, *flips))
    assert verdict.verdict == "equivalent"
    assert "Kernel not exercised" in " ".join(verdict.reasons)
    assert "rests on the logits" in verdict.reasons[-1]


def test_harm_in_either_part_decides():
    assert accuracy_verdict(logits(CONTROL), scores(RAN, 45, 15)).verdict == "regression"
    assert accuracy_verdict(logits([1, 2, 1, 2]), scores(RAN, 0, 0)).verdict == "regression"
    assert accuracy_verdict(None, None) is None


@pytest.mark.parametrize(
    ("reply", "gold", "right"),
    [
        ("She pays $29.00.", "29", True),
        ("29.5", "29", False),
        ("290", "29", False),
        ("It is 1,200.", "5 + 5\n#### 1200", True),
        ("#### 20\nThen 7 more", "#### 20", True),
        ("64... done...", "#### 64", True),
        ("#### -$3", "#### -3", True),
        ("days 1-3", "#### 3", True),
        ("no number", "none either", False),
    ],
)
def test_the_numeric_score_compares_numbers(reply, gold, right):
    assert numeric_match(reply, gold) is right
