import math

import numpy as np
import pytest
from pytest import approx  # noqa: PT013
from scipy import stats

from fusedlib.errors import InputError
from fusedlib.evidence import statistics

OFF = [1000, 1012, 995, 1021, 988, 1005]
ON = [1018, 1027, 1016, 1035, 1009, 1020]
AGAIN = [1004, 1006, 1001, 1015, 991, 1002]


def unpaired(first, second):
    errors = statistics.welch(statistics.scatter(first), statistics.scatter(second))
    return statistics.student(np.mean(first) - np.mean(second), errors)


def test_pairing_sharpens_a_gain():
    paired = statistics.paired_ratio(ON, OFF)
    assert (paired.value, *paired.interval) == approx((1.01730, 1.01382, 1.02079), abs=1e-5)
    assert paired.p == approx(5.06e-5, rel=1e-2)
    assert unpaired(np.log(ON), np.log(OFF)).p == approx(0.0188, abs=1e-4)


def test_off_against_off_holds_one():
    control = statistics.paired_ratio(AGAIN, OFF)
    assert (control.value, *control.interval) == approx((0.99970, 0.99417, 1.00526), abs=1e-5)
    assert control.inner == approx((0.99536, 1.00406), abs=1e-5)
    assert control.p == approx(0.895, abs=1e-3)


def test_welch_equals_scipy_on_arms_of_unequal_size_and_spread():
    rng = np.random.default_rng(0)
    first, second = rng.normal(1, 3, 4), rng.normal(0, 1, 9)
    expected = stats.ttest_ind(first, second, equal_var=False)
    found = unpaired(first, second)
    assert (found.p, *found.interval) == approx((expected.pvalue, *expected.confidence_interval()))


def test_two_samples_stay_in_doubt_beside_a_larger_error():
    errors = [statistics.Error(0.1**2, 1), statistics.Error(1)]
    reach = math.hypot(0.1 * stats.t.ppf(0.975, 1), stats.norm.ppf(0.975))
    found = statistics.student(reach, errors)
    assert (found.p, *found.interval) == approx((0.05, 0, 2 * reach), abs=1e-5)


def test_one_sample_gives_no_interval():
    assert statistics.paired_ratio([2], [1]).interval is None
    assert statistics.median([2]).interval is None


@pytest.mark.parametrize(
    ("top", "bottom"), [([], []), ([1, 0], [1, 1]), ([math.nan], [1]), ([1, 2], [1])]
)
def test_a_ratio_refuses_samples_that_have_none(top, bottom):
    with pytest.raises(InputError):
        statistics.paired_ratio(top, bottom)


@pytest.mark.parametrize(
    ("lost", "won", "p", "inner"),
    [
        (30, 22, 0.3317, (-1.512, 0.300)),
        (8, 0, 0.0078125, (-0.978, -0.233)),
        (3, 2, 1, (-0.381, 0.229)),
        (22, 20, 0.8776, (-0.968, 0.665)),
        (0, 0, 1, (-0.125, 0.125)),
    ],
)
def test_mcnemar_gives_the_exact_p_and_agresti_and_mins_interval(lost, won, p, inner):
    change = statistics.mcnemar(lost, won, 1319)
    assert change.value == (won - lost) / 1319
    assert change.p == approx(p, abs=1e-4)
    assert [100 * end for end in change.inner] == approx(inner, abs=1e-3)


@pytest.mark.parametrize(
    ("n", "ranks"), [(5, (1, 5)), (10, (2, 9)), (20, (6, 15)), (100, (40, 61))]
)
def test_a_medians_interval_is_the_textbook_order_statistics(n, ranks):
    found = statistics.median(range(n, 0, -1))
    assert (found.value, found.interval) == ((n + 1) / 2, ranks)


def test_holm_steps_down_and_never_reorders():
    assert statistics.holm([0.04, 0.01, 0.03, 0.5]) == approx([0.09, 0.04, 0.09, 0.5])
    assert statistics.holm([]) == []


@pytest.mark.parametrize(("effect", "pairs"), [(2, 5), (1, 11), (0.5, 34)])
def test_pairs_needed_reach_80_percent_power(effect, pairs):
    assert statistics.pairs_needed(effect, 1) == pairs


def test_amdahl_bounds_the_gain():
    assert statistics.amdahl(0.04, 2.5) == approx(1.02459, abs=1e-5)
    assert statistics.amdahl(0.04, math.inf) == approx(1.04167, abs=1e-5)


def test_two_pairs_in_swapped_order_resolve_almost_nothing():
    ratio = statistics.paired_ratio([180.5, 176.1], [177.2, 183.3])
    assert (ratio.value, *ratio.interval) == approx((0.989, 0.68, 1.43), abs=5e-3)
