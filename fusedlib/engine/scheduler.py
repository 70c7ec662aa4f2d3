"""Continuous batching. Host work per step depends on the running requests, not the queued ones."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from fusedlib.evidence.workload import Request


@dataclass
class Reply:
    """Times are seconds from the start of the run."""

    sent: float = 0.0
    """The arrival, or the later moment at which the concurrency cap let the request go."""
    times: list[float] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)


class Pending(Protocol):
    """A step that the device may still be running."""

    def ready(self) -> bool: ...

    def tokens(self) -> list[int]:
        """Wait for the step, and return each of its sequences' next token."""


class Stepper(Protocol):
    """Keeps each slot's latest token on the device, so a step can start before the last is read."""

    def prefill(self, slot: int, start: int, tokens: Sequence[int]) -> Pending: ...

    def decode(self, slots: list[int], positions: list[int]) -> Pending: ...


@dataclass(eq=False)
class _Job:
    index: int
    request: Request
    reply: Reply
    slot: int = -1
    cached: int = 0
    finished: bool = False

    @property
    def needs_decode(self) -> bool:
        """The last output token is never fed back, so it never enters the cache."""
        total = len(self.request.prompt) + self.request.output_len
        return not self.finished and self.cached < total - 1


class Scheduler:
    """Each step prefills one chunk of the oldest waiting prompt, then decodes every running one."""

    def __init__(
        self,
        runner: Stepper,
        requests: Sequence[Request],
        *,
        slots: int,
        chunk: int,
        concurrency: int | None = None,
        stop: Callable[[list[int]], bool] | None = None,
        done: Callable[[int, list[int]], object] | None = None,
    ) -> None:
        self.runner, self.chunk, self.stop, self.done = runner, chunk, stop, done
        jobs = [_Job(index, request, Reply()) for index, request in enumerate(requests)]
        self.replies = [job.reply for job in jobs]
        self.unfinished = len(jobs)
        self.waited = 0.0
        """Seconds spent waiting for the device."""
        self._unsent = deque(sorted(jobs, key=lambda job: job.request.arrival))
        self._permits = deque([0.0] * min(concurrency or len(jobs), len(jobs)))
        self._queued: deque[_Job] = deque()
        self._free = list(range(slots))
        self._prefilling: _Job | None = None
        self._decoding: list[_Job] = []
        self._in_flight: deque[tuple[Pending, list[_Job]]] = deque()
        self._start = time.perf_counter()

    def run(self) -> list[Reply]:
        while self.unfinished:
            self.step()
        return self.replies

    def step(self) -> None:
        self._admit()
        prefilled, decoded = self._prefill(), self._decode()
        if prefilled or decoded:
            return
        if self._in_flight:
            self._collect()
        elif self._unsent:
            time.sleep(max(0.0, self._unsent[0].request.arrival - self._now()))

    def _now(self) -> float:
        return time.perf_counter() - self._start

    def _admit(self) -> None:
        now = self._now()
        while self._unsent and self._permits and self._unsent[0].request.arrival <= now:
            job = self._unsent.popleft()
            job.reply.sent = max(job.request.arrival, self._permits.popleft())
            self._queued.append(job)
        if self._queued and self._free and not self._prefilling:
            self._prefilling = self._queued.popleft()
            self._prefilling.slot = self._free.pop()

    def _prefill(self) -> bool:
        if not (job := self._prefilling):
            return False
        tokens = job.request.prompt[job.cached : job.cached + self.chunk]
        launch = self.runner.prefill(job.slot, job.cached, tokens)
        job.cached += len(tokens)
        complete = job.cached == len(job.request.prompt)
        if complete:
            self._prefilling = None
            self._decoding.append(job)
        self._launched(launch, [job] if complete else [])
        return True

    def _decode(self) -> bool:
        jobs = self._decoding = [job for job in self._decoding if job.needs_decode]
        if not jobs:
            return False
        launch = self.runner.decode([job.slot for job in jobs], [job.cached for job in jobs])
        for job in jobs:
            job.cached += 1
        self._launched(launch, list(jobs))
        return True

    def _launched(self, launch: Pending, jobs: list[_Job]) -> None:
        """Stay one launch ahead: the device never idles, and each token is timed as it lands."""
        self._in_flight.append((launch, jobs))
        while self._in_flight and (len(self._in_flight) > 1 or launch.ready()):
            self._collect()

    def _collect(self) -> None:
        launch, jobs = self._in_flight.popleft()
        before = self._now()
        tokens = launch.tokens()
        now = self._now()
        self.waited += now - before
        for job, token in zip(jobs, tokens, strict=False):
            if job.finished:  # it stopped while this step was already on its way
                continue
            reply = job.reply
            reply.tokens.append(token)
            reply.times.append(now)
            if len(reply.tokens) == job.request.output_len or (
                self.stop and self.stop(reply.tokens)
            ):
                self._finish(job, now)

    def _finish(self, job: _Job, now: float) -> None:
        job.finished = True
        self.unfinished -= 1
        self._free.append(job.slot)
        self._permits.append(now)
        if self.done:
            self.done(job.index, job.reply.tokens)
