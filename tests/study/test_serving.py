from itertools import count

import pytest

from fusedlib.errors import FusedlibError, InputError
from fusedlib.evidence.metrics import Reply
from fusedlib.evidence.speed import speed_verdict
from fusedlib.evidence.workload import Workload
from fusedlib.study import serving
from fusedlib.study.serving import serving_rounds

WORKLOAD = Workload(4, 8, 4, max_concurrency=2)


def server(step_seconds):
    def serve(requests, concurrency):
        assert concurrency == 2
        step = step_seconds()
        return [
            Reply(0, [step * (i + 1) for i in range(r.output_len)], len(r.prompt), r.output_len)
            for r in requests
        ]

    return serve


def named(name, log):
    return server(lambda: log.append(name) or 0.01)


def test_after_a_warm_up_every_arm_takes_every_place_equally_often():
    log = []
    off, on, again = (named(name, log) for name in ("off", "on", "again"))
    *_, runs = serving_rounds(off, on, WORKLOAD, range(9), off_again=again)
    assert log[:3] == ["off", "on", "again"]
    assert len({tuple(log[i : i + 3]) for i in range(3, 21, 3)}) == 6
    assert [len(arm) for arm in runs.values()] == [6, 6, 6]


@pytest.mark.parametrize(("speedup", "word"), [(1, "equivalent"), (1.03, "gain")])
def test_a_machine_that_keeps_warming_up_favours_neither_arm(speedup, word):
    clock = count()
    off = server(lambda: 0.01 * 0.998 ** next(clock))
    on = server(lambda: 0.01 * 0.998 ** next(clock) / speedup)
    *_, runs = serving_rounds(off, on, WORKLOAD, range(9))
    verdict = speed_verdict(runs["off"], runs["on"], off_again=runs["off_again"], paired=True)
    assert verdict.metrics["output_throughput"].ratio == pytest.approx(speedup)
    assert verdict.verdict == word


def test_arms_share_a_rounds_prompts_and_rounds_share_only_their_lengths():
    prompts = []

    def serve(requests, concurrency):
        prompts.append(tuple(tuple(request.prompt) for request in requests))
        return named("", [])(requests, concurrency)

    *_, runs = serving_rounds(serve, serve, WORKLOAD, range(1000), rounds=2)
    assert [len(set(part)) for part in (prompts[3:6], prompts[6:], prompts)] == [1, 1, 3]
    assert {run["total_input_tokens"] for arm in runs.values() for run in arm} == {32}


def test_a_time_budget_fixes_the_rounds_before_the_first(monkeypatch):
    monkeypatch.setattr(serving.time, "perf_counter", count().__next__)  # a second a run
    rounds = serving_rounds(named("", []), named("", []), WORKLOAD, range(9), seconds=40)
    assert len(list(rounds)) == 12


def test_a_server_that_drops_requests_is_an_error():
    with pytest.raises(FusedlibError, match="on arm answered 0 of 4"):
        next(serving_rounds(named("", []), lambda *_: [], WORKLOAD, range(9)))


@pytest.mark.parametrize("wrong", [{"rounds": 0}, {"seconds": float("nan")}])
def test_a_wrong_length_is_named_before_anything_is_served(wrong):
    with pytest.raises(InputError, match=next(iter(wrong))):
        next(serving_rounds(None, None, WORKLOAD, range(9), **wrong))
