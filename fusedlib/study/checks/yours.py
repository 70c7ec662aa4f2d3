"""The study of a user's kernel or Fusion. Every call of it happens in a worker process."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from tqdm.auto import tqdm

from fusedlib import peers
from fusedlib.errors import InputError, Unavailable
from fusedlib.evidence.kernel_records import OURS, YOURS, Bench, Check
from fusedlib.fusions import Case, Fusion
from fusedlib.loading import load
from fusedlib.ops.catalog import FUSIONS
from fusedlib.study.benchmarks.bench import bench
from fusedlib.study.checks.adapting import Adapted
from fusedlib.study.checks.awkward import PLAIN, TARGETED
from fusedlib.study.checks.check import Kernel, check_one, trials
from fusedlib.study.checks.diagnosis import Diagnosis, Trial, manner
from fusedlib.study.checks.worker import Broke, Worker
from fusedlib.study.environment import default_device
from fusedlib.study.gpu_lock import gpu_turn
from fusedlib.study.parts import Study

if TYPE_CHECKING:
    from fusedlib.study.models.model import Record

_PATIENCE = 3
"""An input is given up after this many crashes, or one hang."""


class YourStudy(Study):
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
            self.kernels: dict[str, Kernel] = {name: op for name, op in forms.items() if op}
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
        self.diagnosis = Diagnosis(fusion, label, self.options, self._attempt)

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
        targeted = TARGETED.get(self.fusion.name, ()) if self.rival else ()

        def of(case: Case) -> list[Any]:
            return trials(self.fusion, tokens) + [(a, tokens[0]) for a in targeted if a.suits(case)]

        return self._checks([Trial(n, c, *t) for c in cases for n in self.kernels for t in of(c)])

    def _checks(self, planned: Sequence[Trial]) -> list[Check]:
        results: list[tuple[Trial, Check]] = []
        trouble: Counter[Any] = Counter()
        with gpu_turn(timed=False):
            for trial in tqdm(planned, f"check {self.fusion.name}", leave=False, disable=None):
                key = trial.kernel, trial.awkward.name, trial.tokens
                ran = [manner(check) for _, check in results if check.status != "skipped"]
                if ran == ["hung"] * _PATIENCE:
                    check = _record(trial, "skipped", "it hung on every input that was tried")
                elif trouble[key] >= _PATIENCE:
                    check = _record(
                        trial, "skipped", "it crashed or hung on this input in another case"
                    )
                else:
                    check = self._attempt(trial)
                    trouble[key] += {"crashed": 1, "hung": _PATIENCE}.get(str(manner(check)), 0)
                results.append((trial, check))
            return self.diagnosis.explain(results)

    def _attempt(self, trial: Trial) -> Check:
        try:
            return self.worker.call(_check_there, trial, timeout=self.options.timeout)
        except Broke as broke:
            return _record(trial, "failed", str(broke))

    def _bench(self) -> Bench:
        """Time the cases that the kernel serves, once it has passed at each of their sizes."""
        checks = self._checks(
            [Trial(self.timed, p.case, PLAIN, p.tokens) for p in self._points({})]
        )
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


def _check_there(study: YourStudy, trial: Trial) -> Check:
    name, case, awkward, tokens = trial
    judge = partial(check_one, study.fusion, name, study.kernels[name], case, awkward, tokens)
    return judge(study.dtype, default_device(), study.options.seed)


def _bench_there(study: YourStudy, served: list[bool]) -> tuple[Bench, dict[str, str]]:
    arms = {YOURS: study.kernels[study.timed]} | (
        {OURS: study._timed_form()} if study.rival else {}
    )
    timings = bench([point for point, ok in zip(study._points(arms), served, strict=True) if ok])
    return Bench(study._copy_bandwidth(), timings), peers.versions() if study.rival else {}


def _records_there(study: YourStudy, part: str) -> list["Record"]:
    return list(Study._records(study, part))
