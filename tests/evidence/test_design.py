"""Simulated studies of every design, judged by the product.

`python THIS_FILE` prints the manual's table, and `python THIS_FILE grid` the worst rates of each
design over many sizes and kinds of noise.
"""

import sys
from collections import Counter
from itertools import product

import numpy as np
import pytest
from scipy.signal import lfilter

from fusedlib.evidence.speed import speed_verdict

ARMS = {"A": "off", "B": "on", "C": "off_again"}
OWN, PAIRED = {"paired": True, "rotated": True}, {"paired": True}


def rotated(n):
    return ("ABCBCACABCBABACACB" * n)[: 3 * n]


def turns(n):
    return ("ABBABAAB" * n)[: 2 * n]


def off_first(n):
    return "AB" * n


def blocks(n):
    return "A" * n + "B" * n


def four_blocks(n):
    return blocks(n // 2) + blocks(n - n // 2)


def few_on(n):
    return "ABABA" + "A" * (n - 2)


# The order of n rounds' runs; what shares a launch; what the runs record; how they are judged.
DESIGNS = {
    "servers, a launch for each run": (rotated, "run", "launch", OWN),
    "servers, a launch for each run, no control": (turns, "run", "launch", OWN),
    "servers, one launch an arm": (rotated, "arm", "launch", OWN),
    "servers, one launch an arm, no control": (turns, "arm", "launch", OWN),
    "one process": (rotated, "process", "", OWN),
    "audit, blocks, dated": (blocks, "arm", "date", {}),
    "audit, blocks, dated, --paired": (blocks, "arm", "date", PAIRED),
    "audit, blocks, undated": (blocks, "arm", "", {}),
    "audit, two blocks an arm, dated": (four_blocks, "stretch", "date", {}),
    "audit, alternating, dated": (turns, "stretch", "date", {}),
    "audit, two on runs, dated": (few_on, "run", "date", {}),
    "audit, off always first, --paired": (off_first, "run", "", PAIRED),
    "audit, off always first, one process, --paired": (off_first, "process", "", PAIRED),
}
DEFAULT, _, TOGETHER, *_ = DESIGNS


def simulate(
    design, studies, effect=0.0, *, rounds=6, launch_sd=0.03, drift=0.02, scatter=0.005, rho=0.6,
    on_noise=1, looks=1, seed=0,
):  # fmt: skip
    """The share of studies in which any of `looks` comparisons gives each verdict.

    Runs scatter with an autocorrelation of `rho`, and TTFT by at least 5%. The on arm's scatter
    is `on_noise` times as large. A study's comparisons share their launches.
    """
    order, shared, recorded, options = DESIGNS[design]
    order = order(rounds)
    rng, n, arms = np.random.default_rng(seed), len(order), np.array(list(order))
    launch = {
        "run": np.arange(n),
        "arm": (arms == "B").astype(int),
        "stretch": np.cumsum(arms != np.roll(arms, 1)) % n,
        "process": np.zeros(n, int),
    }[shared]
    trend = drift * rng.choice([-1, 1], (studies, 1, 1)) * np.linspace(0, 1, n)

    def level(sd):
        shocks = rng.normal(0, sd * (1 - rho**2) ** 0.5, (studies, looks, n + 50))
        offsets = rng.normal(0, launch_sd, (studies, 1, n))[..., launch]
        noise = lfilter([1], [1, -rho], shocks)[..., 50:] * np.where(arms == "B", on_noise, 1)
        return noise + offsets + trend + np.log1p(effect) * (arms == "B")

    speed = level(scatter)
    figures = {
        "output_throughput": 1000 * np.exp(speed),
        "mean_tpot_ms": 20 * np.exp(rng.normal(0, 0.002, speed.shape) - speed),
        "mean_ttft_ms": 500 * np.exp(-level(max(scatter, 0.05))),
    }
    marks = {"launch": launch.tolist(), "date": range(n)}

    def judge(comparison):
        runs = {arm: [] for arm in ARMS.values()}
        for i, values in enumerate(comparison):
            mark = {recorded: marks[recorded][i]} if recorded else {}
            runs[ARMS[order[i]]].append(dict(zip(figures, values, strict=True)) | mark)
        return speed_verdict(**runs, **options, looks=looks).verdict

    studied = np.stack(list(figures.values()), -1).tolist()
    words = Counter(word for study in studied for word in set(map(judge, study)))
    return Counter({word: count / studies for word, count in words.items()})


def false_rates(design, studies, **conditions):
    """Of gains and of regressions, when there is no effect."""
    shares = simulate(design, studies, **conditions)
    assert shares["not comparable"] == 0
    return shares["gain"] + shares["trade-off"], shares["regression"]


@pytest.mark.parametrize("design", DESIGNS)
def test_no_effect_is_called_a_gain_or_a_regression_in_at_most_5_percent_of_studies(design):
    assert max(false_rates(design, 300)) <= 0.05


@pytest.mark.parametrize(
    ("design", "conditions"),
    [
        ("servers, one launch an arm, no control", {"rounds": 2, "rho": 0}),
        (TOGETHER, {"rounds": 4, "looks": 3, "scatter": 0.3}),
        ("audit, blocks, dated", {"rho": 0.9}),
        ("audit, two on runs, dated", {"rounds": 12, "scatter": 0.05, "rho": 0, "on_noise": 3}),
    ],
)
def test_nor_when_runs_scatter_by_more_than_launches(design, conditions):
    assert max(false_rates(design, 400, **{"scatter": 0.2} | conditions)) <= 0.05


@pytest.mark.parametrize(
    ("design", "effect", "conditions", "word"),
    [
        (DEFAULT, 0.05, {"launch_sd": 0.02}, "gain"),
        ("one process", 0.02, {}, "gain"),
        (TOGETHER, 0.25, {"rounds": 2}, "gain"),
        (TOGETHER, 0.2, {"rounds": 4, "looks": 3, "launch_sd": 0.01}, "gain"),
        ("audit, blocks, undated", -0.2, {}, "regression"),
    ],
)
def test_a_real_effect_is_found_in_over_85_percent_of_studies(design, effect, conditions, word):
    assert simulate(design, 150, effect, **conditions)[word] > 0.85


def table():
    for sd in (0.01, 0.02):
        found = simulate(DEFAULT, 200, 0.05, launch_sd=sd)["gain"]
        print(f"{DEFAULT}, launches of {sd:.0%}: 5% found in {found:.1%}")
    print("| design | false gain | false regression | 5% found | 25% found |")
    for name in DESIGNS:
        rates = *false_rates(name, 2000), *(simulate(name, 200, e)["gain"] for e in (0.05, 0.25))
        print("|", " | ".join([name, *(f"{rate:.1%}" for rate in rates)]), "|")


def grid():
    """A rate that a first few studies put near the limit is taken again from many new ones."""
    noises = [
        {},
        {"scatter": 0.05, "rho": 0.9, "drift": 0.1},
        {"scatter": 0.05, "launch_sd": 0.05, "looks": 3},
        {"scatter": 0.05, "rho": 0, "on_noise": 4},
        {"scatter": 0.2, "rho": 0},
        {"scatter": 0.2, "rho": 0.9},
        {"scatter": 0.2, "looks": 3},
    ]
    for name in DESIGNS:
        found = []
        for seed, (rounds, noise) in enumerate(product((2, 3, 4, 5, 6, 8, 12), noises)):
            rates = false_rates(name, 400, rounds=rounds, seed=seed, **noise)
            if max(rates) > 0.045:
                rates = false_rates(name, 3000, rounds=rounds, seed=1000 + seed, **noise)
            found.append((max(rates), rates, rounds, noise))
        _, (gains, losses), rounds, noise = max(found, key=lambda cell: cell[0])
        print(f"{name}: {gains:.1%} and {losses:.1%}, at {rounds} rounds with {noise}", flush=True)


if __name__ == "__main__":
    grid() if sys.argv[1:] == ["grid"] else table()
