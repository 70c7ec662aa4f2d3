"""Interleaved serving rounds, against anything that can serve a list of requests."""

import gc
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import TypeVar

import numpy as np
from tqdm.auto import tqdm

from fusedlib.errors import FusedlibError, InputError
from fusedlib.evidence.metrics import Reply, serving_metrics
from fusedlib.evidence.workload import Request, Workload

T = TypeVar("T")

Serve = Callable[[Sequence[Request], int | None], Sequence[Reply]]
"""Serves requests at their arrival times under a concurrency cap, from an empty prefix cache."""

Runs = dict[str, list[dict[str, float]]]

ORDERS = (
    ("off", "on", "off_again"),
    ("on", "off_again", "off"),
    ("off_again", "off", "on"),
    ("off_again", "on", "off"),
    ("on", "off", "off_again"),
    ("off", "off_again", "on"),
)
"""Every three rounds put each arm in each place; every six put it before each other arm as often
as after it."""

_SHIFT = 7919


def serving_rounds(
    off: Serve,
    on: Serve,
    workload: Workload,
    token_ids: Sequence[int],
    *,
    off_again: Serve | None = None,
    rounds: int = 6,
    seconds: float | None = None,
) -> Iterator[Runs]:
    """Serve the same requests with each arm in turn. After each round, yield all rounds so far.

    `off_again` is a second copy of the off arm; without one, the control is `off` run again.
    A caller that keeps the last value loses no finished round to an error or to Ctrl-C.
    `seconds` adds rounds, six at a time, while they fit in that time. Their number is fixed from
    the warm-up, since stopping on a result would make false gains likelier.
    """
    if rounds < 1:
        raise InputError(f"rounds must be at least 1, not {rounds}")
    if seconds is not None and not 0 < seconds <= 86_400:
        raise InputError(f"seconds must be above 0 and at most a day, not {seconds}")
    arms: Mapping[str, Serve] = {"off": off, "on": on, "off_again": off_again or off}

    def run(arm: str, index: int) -> dict[str, float]:
        return serve_round(arm, arms[arm], workload, token_ids, index)

    def timed(arm: str) -> float:
        start = time.perf_counter()
        run(arm, -1)
        return time.perf_counter() - start

    # The third run comes after any compiling, so at least one shows how long a run takes.
    shortest = min(map(timed, arms))
    if seconds is not None:
        rounds = max(rounds, 6 * int(seconds / (18 * shortest)))

    yield from take_turns(run, arms, rounds)


def take_turns(
    run: Callable[[str, int], T], arms: Collection[str], rounds: int
) -> Iterator[dict[str, list[T]]]:
    """Call run(arm, round) in rotating order. After each round, yield all rounds so far."""
    runs: dict[str, list[T]] = {arm: [] for arm in arms}
    gc.collect()
    gc.freeze()  # a full collection over torch's objects would stall one run by 100 ms or more
    try:
        for index in tqdm(range(rounds), desc="serving", unit="round", leave=False, disable=None):
            finished = {arm: run(arm, index) for arm in ORDERS[index % len(ORDERS)] if arm in arms}
            runs = {arm: [*runs[arm], finished[arm]] for arm in arms}
            yield runs
    finally:
        gc.unfreeze()


def serve_round(
    arm: str, serve: Serve, workload: Workload, token_ids: Sequence[int], index: int
) -> dict[str, float]:
    """One arm's figures on the requests of round `index`."""
    # Rounding sends some tokens to other experts in each arm. With the same prompts in
    # every round that would be a bias; with new ones of the same lengths it is noise.
    requests = workload.requests(np.roll(token_ids, (index + 1) * _SHIFT).tolist())
    replies = serve(requests, workload.max_concurrency)
    if len(replies) != len(requests):
        raise FusedlibError(f"the {arm} arm answered {len(replies)} of {len(requests)} requests")
    return serving_metrics(replies, workload.goodput)
