"""The scheduler against a device that is never ready early, as a busy GPU is."""

import sys

from hypothesis import given
from hypothesis import strategies as st

from fusedlib.engine.scheduler import Scheduler
from fusedlib.evidence.workload import Request


class Device:
    """A model whose next token is the sum of its slot's cache, so that any stale row shows."""

    def __init__(self):
        self.cache, self.latest, self.prefilled, self.unread, self.most_unread = {}, {}, 0, 0, 0

    def prefill(self, slot, start, tokens):
        self.prefilled += len(tokens)
        return self.launch([self.feed(slot, start, tokens)])

    def decode(self, slots, positions):
        pairs = zip(slots, positions, strict=True)
        return self.launch([self.feed(slot, at, [self.latest[slot]]) for slot, at in pairs])

    def feed(self, slot, start, tokens):
        assert start == 0 or start == len(self.cache[slot])
        self.cache[slot] = self.cache.get(slot, [])[:start] + list(tokens)
        self.latest[slot] = sum(self.cache[slot]) % 11
        return self.latest[slot]

    def launch(self, tokens):
        self.unread += 1
        self.most_unread = max(self.most_unread, self.unread)
        return Launch(self, tokens)


class Launch:
    def __init__(self, device, result):
        self.device, self.result = device, result

    def ready(self):
        return False

    def tokens(self):
        self.device.unread -= 1
        return self.result


def alone(request, stop):
    tokens = []
    while len(tokens) < request.output_len and not (tokens and stop(tokens)):
        tokens.append((sum(request.prompt) + sum(tokens)) % 11)
    return tokens


prompts = st.lists(st.integers(0, 10), min_size=1, max_size=9)
workloads = st.lists(st.builds(Request, prompts, st.integers(1, 7)), max_size=12)


@given(workloads, st.integers(1, 4), st.integers(1, 5), st.integers(1, 5))
def test_batching_never_changes_a_reply_or_passes_the_cap(requests, slots, chunk, cap):
    def stop(tokens):
        return tokens[-1] == 3

    ended = {}
    options = {"slots": slots, "chunk": chunk, "concurrency": cap, "done": ended.__setitem__}
    replies = Scheduler(Device(), requests, stop=stop, **options).run()

    expected = [alone(request, stop) for request in requests]
    assert [reply.tokens for reply in replies] == expected
    assert ended == dict(enumerate(expected))
    for reply in replies:
        assert sum(other.sent <= reply.sent < other.times[-1] for other in replies) <= cap


def test_the_next_step_is_launched_before_the_last_is_read():
    device = Device()
    Scheduler(device, [Request([1], 5)], slots=1, chunk=4).run()
    assert (device.most_unread, device.unread) == (2, 0)


def test_a_request_is_sent_when_it_arrives_even_if_it_must_queue():
    requests = [Request([1], 3, 0.03), Request([2], 3), Request([3], 3)]
    late, first, queued = Scheduler(Device(), requests, slots=1, chunk=4).run()
    assert (first.sent, queued.sent, late.sent) == (0, 0, 0.03)
    assert first.times[-1] < queued.times[0] < late.times[0]
    assert late.times[0] >= 0.03


def test_a_repeated_run_computes_every_prompt_token_again():
    device, requests = Device(), [Request([7] * 64, 2)] * 8
    for total in (512, 1024):
        Scheduler(device, requests, slots=4, chunk=48).run()
        assert device.prefilled == total


def test_a_step_runs_as_many_lines_with_500_queued_as_with_50():
    def lines(queued):
        scheduler = Scheduler(Device(), [Request([1], 4)] * queued, slots=4, chunk=4)
        scheduler.step()
        events, outer = [], sys.gettrace()

        def trace(frame, event, _):
            events.append(event)
            return trace if frame.f_code.co_filename.endswith("engine/scheduler.py") else None

        sys.settrace(trace)
        for _ in range(20):
            scheduler.step()
        sys.settrace(outer)
        return events.count("line")

    assert lines(50) == lines(500) > 0
