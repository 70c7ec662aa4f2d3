"""The study of a user's kernel or Fusion. Every call of it happens in a worker process."""

import sys
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from tqdm.auto import tqdm

from fusedlib import peers
from fusedlib.errors import InputError, Unavailable
from fusedlib.evidence.kernel_records import OURS, YOURS, Bench, Check
from fusedlib.fusions import Fusion
from fusedlib.loading import load
from fusedlib.ops.catalog import FUSIONS
from fusedlib.study.benchmarks.bench import bench
from fusedlib.study.checks.adapting import Adapted, declining
from fusedlib.study.checks.awkward import ANY_KERNEL, PLAIN, TARGETED
from fusedlib.study.checks.check import Kernel, check_one, narrowest, trials
from fusedlib.study.checks.diagnosis import Diagnosis, Trial, manner
from fusedlib.study.checks.worker import Broke, Worker
from fusedlib.study.environment import default_device
from fusedlib.study.gpu_lock import gpu_turn
from fusedlib.study.parts import Measurement

if TYPE_CHECKING:
    from fusedlib.study.models.model import Record

_PATIENCE = 3
"""An input is given up after this many crashes, and the checks after this many hangs."""
_INTERPRETED, _LARGEST = (3, 32), 259
"""Token counts with no GPU: part of a tile and whole tiles in each case, past 256 in one."""


class YourStudy(Measurement):
    def __init__(
        self,
        fusion: Fusion,
        kernel: Kernel | str | None,
        label: str,
        given: dict[str, Any],
        command: str,
    ) -> None:
        if kernel is None:
            forms = {YOURS: fusion.op, f"{YOURS} in place": fusion.in_place}
            self.kernels: dict[str, Kernel] = {
                name: partial(declining, op) for name, op in forms.items() if op
            }
        else:
            kernel = load(kernel) if isinstance(kernel, str) else kernel
            self.kernels = {YOURS: Adapted(fusion, kernel)}
        self.timed = list(self.kernels)[-1]
        self.ops = {fusion.name: self.kernels[self.timed]}
        self.rival = any(fusion.op is known.op for known in FUSIONS.values())
        super().__init__(fusion, given, command)
        if self.options.backend or self.options.jobs > 1:
            raise InputError("backend and jobs apply to fusedlib's own kernels, not to yours")
        if not torch.cuda.is_available():  # the worker interprets, even if this process does not
            self.run = replace(
                self.run, environment=replace(self.run.environment, interpreted=True)
            )
        self.worker = Worker(self)
        self.label, self._token_seconds = label, dict[tuple[str, str], float]()

    def take(self, part: str) -> None:
        try:
            super().take(part)
        except Unavailable as reason:
            if part == "check":
                raise InputError(f"nothing of {self.fusion.name} was checked: {reason}") from None
            raise
        except Broke as broke:
            self.run.checks.append(Check(self.timed, "", part, 0, "failed", None, str(broke)))
            raise Unavailable(f"it {broke}") from None

    def _check(self) -> list[Check]:
        cases, tokens = self._checked_sizes()
        if largest := self._largest(_LARGEST):
            tokens = [count for count in _INTERPRETED if count < largest] or [1]
        targeted = TARGETED.get(self.fusion.name, ()) if self.rival else ()
        results = self._attempts(
            Trial(name, case, *trial)
            for case in cases
            for name in self.kernels
            for trial in trials(self.fusion, case, tokens, (*ANY_KERNEL, *targeted))
        )
        passed = [t for t, check in results if t.awkward is PLAIN and check.status == "passed"]
        for name in self.kernels:
            right = [t.case for t in passed if (t.kernel, t.tokens) == (name, tokens[-1])]
            if largest and right:
                results += self._attempts(
                    [Trial(name, narrowest(self.fusion, right), PLAIN, largest)]
                )
        return self._explained(results)

    def _attempts(self, planned: Iterable[Trial]) -> list[tuple[Trial, Check]]:
        results: list[tuple[Trial, Check]] = []
        trouble: Counter[Any] = Counter()
        hangs: list[Trial] = []
        with gpu_turn(timed=False), self._progress("check", list(planned)) as bar:
            for trial in bar:
                key = trial.kernel, trial.awkward.name, trial.tokens
                if len(hangs) >= _PATIENCE:
                    check = _record(trial, "skipped", f"the checks stopped after {_PATIENCE} hangs")
                elif any(t.awkward is PLAIN and t[:2] == trial[:2] for t in hangs):
                    check = _record(trial, "skipped", "it hung on this case's plain input")
                elif trouble[key] >= _PATIENCE:
                    why = "it crashed or hung on this input in another case"
                    check = _record(trial, "skipped", why)
                else:
                    bar.set_postfix_str(f"{trial.case.name}, {trial.awkward.name}")
                    check = self._attempt(trial)
                    trouble[key] += manner(check) == "crashed"
                    if manner(check) == "hung":
                        hangs.append(trial)
                        trouble[key] += _PATIENCE * (trial.awkward is not PLAIN)
                        bar.write(f"{check.case}, {check.input} input: {check.detail}", sys.stderr)
                results.append((trial, check))
        return results

    def _explained(self, results: list[tuple[Trial, Check]]) -> list[Check]:
        def attempt(trial: Trial) -> Check:
            bar.update()
            return self._attempt(trial)

        with gpu_turn(timed=False), self._progress("diagnose", None) as bar:
            return Diagnosis(self.fusion, self.label, self.options, attempt).explain(results)

    def _progress(self, doing: str, planned: Sequence[Trial] | None) -> Any:
        return tqdm(planned, f"{doing} {self.fusion.name}", leave=False, disable=None)

    def _attempt(self, trial: Trial) -> Check:
        """The interpreter's time grows with the tokens, so there the limit on it grows too."""
        key, tokens = (trial.kernel, trial.case.name), trial.awkward.count(trial.tokens)
        limit = self.options.timeout + round(3 * self._token_seconds.get(key, 0) * tokens)
        try:
            check, seconds = self.worker.call(_check_there, trial, timeout=limit)
        except Broke as broke:
            return _record(trial, "failed", str(broke))
        if trial.awkward is PLAIN and self.run.environment.interpreted:
            self._token_seconds[key] = seconds / tokens
        return check

    def _bench(self) -> Bench:
        """Time the cases that the kernel serves, once it has passed at each of their sizes."""
        planned = [Trial(self.timed, p.case, PLAIN, p.tokens) for p in self._points({})]
        checks = self._explained(self._attempts(planned))
        known = {(c.backend, c.case, c.input, c.tokens) for c in self.run.checks}
        self.run.checks.extend(
            c for c in checks if (c.backend, c.case, c.input, c.tokens) not in known
        )
        self._require_right()
        if not any(served := [check.status == "passed" for check in checks]):
            raise Unavailable(f"it serves none of the cases that are timed: {checks[0].detail}")
        found, versions = self.worker.call(_bench_there, served)
        self.run.environment.versions.update(versions)
        if self.rival:
            self._exercised(self.fusion.name)
        return found

    def _records(self, part: str) -> Iterator["Record"]:
        self._require_right()
        for record in self.worker.call(_records_there, part):
            notes = [*record.subject.notes, "The on arm ran your kernel."]
            yield replace(record, subject=replace(record.subject, notes=notes))

    def _require_right(self) -> None:
        for check in self.run.checks:
            if check.status == "failed" and check.input == PLAIN.name:
                raise Unavailable(f"it fails on plain input ({check.case}, {check.tokens} tokens)")


def _record(trial: Trial, status: Any, detail: str) -> Check:
    tokens = trial.awkward.count(trial.tokens)
    return Check(trial.kernel, trial.case.name, trial.awkward.name, tokens, status, None, detail)


def _check_there(study: YourStudy, trial: Trial) -> tuple[Check, float]:
    name, case, awkward, tokens = trial
    judge = partial(check_one, study.fusion, name, study.kernels[name], case, awkward, tokens)
    start = time.perf_counter()
    return judge(study.dtype, default_device(), study.options.seed), time.perf_counter() - start


def _bench_there(study: YourStudy, served: list[bool]) -> tuple[Bench, dict[str, str]]:
    arms = {YOURS: study.kernels[study.timed]} | (
        {OURS: study._timed_form()} if study.rival else {}
    )
    timings = bench([point for point, ok in zip(study._points(arms), served, strict=True) if ok])
    return Bench(study._copy_bandwidth(), timings), peers.versions() if study.rival else {}


def _records_there(study: YourStudy, part: str) -> list["Record"]:
    return list(Measurement._records(study, part))
