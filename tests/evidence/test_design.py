"""Simulated studies of every design, judged by the product. `python THIS_FILE` prints the rates."""

from collections import Counter

import numpy as np
import pytest
from scipy.signal import lfilter

from fusedlib.evidence.speed import speed_verdict

ARMS = {"A": "off", "B": "on", "C": "off_again"}
ROTATED = "ABCBCACABCBABACACB"
OWN = {"paired": True, "rotated": True}
# The order of the runs; what shares a launch; what the runs record; how they are judged.
DESIGNS = {
    "servers, a launch for each run": (ROTATED, "run", "launch", OWN),
    "servers, one launch an arm": (ROTATED, "arm", "launch", OWN),
    "servers, one launch an arm, 2 rounds": ("ABBA", "arm", "launch", OWN),
    "one process": (ROTATED, "process", "", OWN),
    "audit, blocks, dated": ("A" * 6 + "B" * 6, "arm", "date", {}),
    "audit, blocks, dated, --paired": ("A" * 6 + "B" * 6, "arm", "date", {"paired": True}),
    "audit, blocks, undated": ("A" * 6 + "B" * 6, "arm", "", {}),
    "audit, two blocks an arm, dated": ("AAABBB" * 2, "stretch", "date", {}),
    "audit, alternating, dated": ("ABBA" * 3, "stretch", "date", {}),
    "audit, off always first, --paired": ("AB" * 6, "run", "", {"paired": True}),
    "audit, off always first, one process, --paired": ("AB" * 6, "process", "", {"paired": True}),
}
DEFAULT = next(iter(DESIGNS))


def simulate(design, studies, effect=0.0, launch_sd=0.03, drift=0.02):
    """Each verdict's share. Runs scatter by 0.5% with an autocorrelation of 0.6, TTFT by 5%."""
    order, shared, recorded, options = DESIGNS[design]
    rng, n, arms = np.random.default_rng(0), len(order), np.array(list(order))
    launch = {
        "run": np.arange(n),
        "arm": (arms == "B").astype(int),
        "stretch": np.cumsum(arms != np.roll(arms, 1)) % n,
        "process": np.zeros(n, int),
    }[shared]
    slope = drift * rng.choice([-1, 1], (studies, 1))

    def level(scatter):
        noise = lfilter([0.8 * scatter], [1, -0.6], rng.normal(size=(studies, n + 10)))[:, 10:]
        offsets = rng.normal(0, launch_sd, (studies, n))[:, launch]
        return noise + offsets + slope * np.linspace(0, 1, n) + np.log1p(effect) * (arms == "B")

    speed = level(0.005)
    figures = {
        "output_throughput": 1000 * np.exp(speed),
        "mean_tpot_ms": 20 * np.exp(rng.normal(0, 0.002, speed.shape) - speed),
        "mean_ttft_ms": 500 * np.exp(-level(0.05)),
    }
    marks = {"launch": launch.tolist(), "date": range(n)}
    words = Counter()
    for study in np.stack(list(figures.values()), -1).tolist():
        runs = {arm: [] for arm in ARMS.values()}
        for i, values in enumerate(study):
            mark = {recorded: marks[recorded][i]} if recorded else {}
            runs[ARMS[order[i]]].append(dict(zip(figures, values, strict=True)) | mark)
        words[speed_verdict(**runs, **options).verdict] += 1
    return Counter({word: count / studies for word, count in words.items()})


@pytest.mark.parametrize("design", DESIGNS)
def test_no_effect_is_called_a_gain_or_a_regression_in_at_most_5_percent_of_studies(design):
    shares = simulate(design, 300)
    assert shares["gain"] + shares["trade-off"] <= 0.05
    assert shares["regression"] <= 0.05
    assert shares["not comparable"] == 0


@pytest.mark.parametrize(
    ("design", "effect", "launch_sd", "word"),
    [
        (DEFAULT, 0.05, 0.02, "gain"),
        ("one process", 0.02, 0, "gain"),
        ("servers, one launch an arm, 2 rounds", 0.25, 0.03, "gain"),
        ("audit, blocks, undated", -0.2, 0.03, "regression"),
    ],
)
def test_a_real_effect_is_found_in_over_85_percent_of_studies(design, effect, launch_sd, word):
    assert simulate(design, 150, effect, launch_sd)[word] > 0.85


if __name__ == "__main__":
    for sd in (0.01, 0.02):
        print(
            f"{DEFAULT}, launches of {sd:.0%}: 5% found in",
            simulate(DEFAULT, 200, 0.05, sd)["gain"],
        )
    print("| design | false gain | false regression | 5% found | 25% found |")
    for name in DESIGNS:
        none, small, large = simulate(name, 1000), *(simulate(name, 200, e) for e in (0.05, 0.25))
        rates = none["gain"] + none["trade-off"], none["regression"], small["gain"], large["gain"]
        print("|", " | ".join([name, *(f"{rate:.1%}" for rate in rates)]), "|")
