"""Why a check failed: the likely cause, the smallest input that fails too, and how to make it."""

import inspect
from bisect import bisect_left
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from fusedlib.arguments import check_choice, count
from fusedlib.errors import InputError
from fusedlib.evidence.kernel_records import Check
from fusedlib.fusions import Awkward, Case, Fusion
from fusedlib.fusions.fusion import Inputs
from fusedlib.ops.catalog import find_fusion
from fusedlib.study.checks.awkward import PLAIN, every_input
from fusedlib.study.checks.check import backend_kernels
from fusedlib.study.environment import default_device
from fusedlib.study.parts import DTYPES, Options

_TRIES = {"hung": 0, "crashed": 8, "strayed": 40, "raised": 40, "differed": 40}
"""Further calls spent on shrinking. A hang costs the whole timeout, and a crash a new process."""
_STRAY = "an access outside a tensor: check offsets, masks and the grid"
_ON_ANY_INPUT = {
    "hung": "a loop or a wait that never ends; if the kernel is only slow, raise timeout",
    "crashed": _STRAY,
    "strayed": _STRAY,
    "raised": "see the exception",
    "differed": "it is wrong on ordinary input, so check the formula and the outputs' layout",
}


class Trial(NamedTuple):
    kernel: str
    case: Case
    awkward: Awkward
    tokens: int

    def resized(self, tokens: int, sizes: Mapping[str, int]) -> "Trial":
        awkward = replace(self.awkward, tokens=None, params={**self.awkward.params, **sizes})
        return self._replace(awkward=awkward, tokens=tokens)


def inputs(
    fusion: str | Fusion,
    case: str | Case,
    awkward: str = "plain",
    *,
    tokens: int = 3,
    dtype: str = "bfloat16",
    seed: int = 0,
    **sizes: Any,
) -> Inputs:
    """The op's arguments in one check, on this machine's device. `sizes` replace the case's."""
    found, options = find_fusion(fusion), Options(dtype=dtype, seed=seed)
    count("tokens", tokens, 0)
    known = every_input(found)
    check_choice("awkward", awkward, tuple(known))
    if unknown := sizes.keys() - found.odd_sizes.keys():
        raise InputError(f"{min(unknown)} is not one of {found.name}'s sizes: {[*found.odd_sizes]}")
    trial = Trial("", found.select([case])[0], known[awkward], tokens).resized(tokens, sizes)
    return trial.awkward.inputs(
        found, trial.case, tokens, DTYPES[dtype], default_device(), options.seed
    )


def manner(check: Check) -> str | None:
    """How a check failed: one of the keys of _TRIES."""
    if check.status != "failed":
        return None
    return next((word for word in _TRIES if check.detail.startswith(word)), "differed")


@dataclass(frozen=True)
class Diagnosis:
    fusion: Fusion
    label: str
    """The fusion as the user would write it in Python."""
    options: Options
    attempt: Callable[[Trial], Check]

    def explain(self, results: list[tuple[Trial, Check]]) -> list[Check]:
        """Adds lines to each input's first failure, unless a simpler one failed."""
        plain = [(trial, check) for trial, check in results if trial.awkward is PLAIN]
        first = plain[0][0].tokens
        broken = {
            (c.backend, c.case, c.input) for t, c in results if manner(c) and t.tokens == first
        }
        explained, checks = set(), []
        for trial, check in results:
            key = trial.kernel, check.input, manner(check)
            simpler = {
                (check.backend, check.case, n) for n in (PLAIN.name, trial.awkward.builds_on)
            }
            telling = trial.awkward is PLAIN or not simpler & broken
            if check.status == "failed" and telling and key not in explained:
                explained.add(key)
                passed = [t for t, c in plain if c.status == "passed" and t.kernel == trial.kernel]
                check = replace(check, detail=self._detail(trial, check, passed))
            checks.append(check)
        return checks

    def _detail(self, trial: Trial, check: Check, passed: list[Trial]) -> str:
        tokens, sizes, smallest = self._shrink(trial, check)
        shown = {"tokens": tokens, **self._sizes(trial), **sizes}
        chosen = {name: getattr(self.options, name) for name in ("dtype", "seed")}
        given = {"tokens": tokens, **sizes} | {
            k: v for k, v in chosen.items() if v != getattr(Options, k)
        }
        known = trial.case in (*self.fusion.cases, *self.fusion.variants)
        case = repr(trial.case.name) if known else f"fl.{trial.case!r}"
        size = "Smallest failing input" if _TRIES[str(manner(check))] else "Failing input"
        return "\n".join(
            [
                check.detail,
                f"Likely cause: {self._cause(trial, check, passed, tokens)}.",
                f"{size}: {trial.case.name}, {check.input}, {_keywords(shown)}.",
                f"What goes wrong there: {smallest.detail}.",
                f"Rebuild: fl.inputs({self.label}, {case}, {check.input!r}, {_keywords(given)})",
            ]
        )

    def _cause(self, trial: Trial, check: Check, passed: list[Trial], tokens: int) -> str:
        how = str(manner(check))
        hint = f". It {how}, which suggests {_ON_ANY_INPUT[how]}" * (how in ("hung", "crashed"))
        if trial.awkward is not PLAIN:
            return (trial.awkward.suspect or f"it passes on plain input, not {check.input}") + hint
        if any(other.case == trial.case for other in passed):
            where = f"it passes at other sizes, so see what changes at {tokens} tokens"
            return f"{where}: the grid, the launch shape or an offset{hint}"
        others = [(_changes(trial.case, other.case), other.case.name) for other in passed]
        changes, nearest = min(others, key=lambda other: len(other[0]), default=({}, ""))
        if changes:
            return (
                f"it mishandles {_keywords(changes)}; it passes {nearest}, which lacks that{hint}"
            )
        return _ON_ANY_INPUT[how]

    def _shrink(self, trial: Trial, check: Check) -> tuple[int, dict[str, int], Check]:
        """Fewer tokens, then halved sizes, for as long as it fails in the same manner."""
        tries, smallest = _TRIES[str(manner(check))], check

        def fails(tokens: int, sizes: dict[str, int]) -> bool:
            nonlocal tries, smallest
            if tries <= 0 or (sizes and not self._valid(trial.resized(1, sizes))):
                return False
            tries -= 1
            if manner(found := self.attempt(trial.resized(tokens, sizes))) != manner(check):
                return False
            if sizes and trial.awkward is not PLAIN and not trial.awkward.odd:
                # A kernel that cannot take this size at all fails for another reason.
                control = trial._replace(awkward=PLAIN).resized(tokens, sizes)
                if self.attempt(control).status != "passed":
                    return False
            smallest = found
            return True

        tokens, sizes = check.tokens, dict[str, int]()
        if tokens > 1:
            fewer = range(2, tokens)
            tokens = 1 if fails(1, {}) else 2 + bisect_left(fewer, True, key=lambda n: fails(n, {}))
        for name, size in self._sizes(trial).items():
            while size > 2 and fails(tokens, sizes | {name: (size := (size + 1) // 2)}):
                sizes[name] = size
        return tokens, sizes, smallest

    def _sizes(self, trial: Trial) -> dict[str, int]:
        parameters = inspect.signature(self.fusion.make_inputs).parameters
        params = {name: p.default for name, p in parameters.items()}
        params |= trial.awkward.params_for(self.fusion, trial.case)
        return {n: params[n] for n in self.fusion.odd_sizes if isinstance(params.get(n), int)}

    def _valid(self, trial: Trial) -> bool:
        """Whether the op is defined at these sizes. A built-in op checks its arguments."""
        op = backend_kernels(self.fusion, ["reference"]).get("reference", self.fusion.reference)
        case = replace(trial.case, params=trial.awkward.params_for(self.fusion, trial.case))
        try:
            op(**PLAIN.inputs(self.fusion, case, 1, torch.float32, torch.device("cpu")))
        except Exception:
            return False
        return True


def _changes(case: Case, other: Case) -> dict[str, Any]:
    names = {**case.params, **other.params}
    return {n: case.params.get(n, ...) for n in names if case.params.get(n) != other.params.get(n)}


def _keywords(values: Mapping[str, Any]) -> str:
    return ", ".join(f"the default {k}" if v is ... else f"{k}={v!r}" for k, v in values.items())
