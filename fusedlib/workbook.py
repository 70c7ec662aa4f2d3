"""What the notebooks call: it measures what their parameters ask for, and shows it."""

import ast
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any, Self

import msgspec

from fusedlib.errors import InputError
from fusedlib.evidence.model_records import MODEL_STUDIES
from fusedlib.evidence.run import Run, load_runs
from fusedlib.evidence.summary import Summary
from fusedlib.evidence.verdict import Verdict
from fusedlib.kernels import interpret_without_gpu
from fusedlib.report.document import Table
from fusedlib.report.overview import OverviewView
from fusedlib.report.render import Document
from fusedlib.report.source import source
from fusedlib.report.study import StudyView
from fusedlib.report.verdicts import verdict_blocks

if TYPE_CHECKING:
    from fusedlib.fusions import Case

__all__ = ["Overview", "Study", "show_verdict", "source", "table"]

_INTERPRETED_TOKENS = 16
"""The interpreter takes milliseconds a row, so larger counts only choose among recorded times."""
_QUICK_TOKENS = 3
_KINDS = {"tokens": "a count or a list of counts", "quick": "True or False"}
_KINDS |= dict.fromkeys(["tensor_parallel", "problems", "layers"], "a whole number")
_KINDS |= dict.fromkeys(["shape", "run", "live"], "a string or a list of strings")
_OWN_WORDS = {"parts": "live", "case": "shape", "cases": "shape", "out": "save"}
"""The parameter for each argument of `measure` that an error may start with."""


@dataclass(frozen=True)
class Parameters:
    """A study notebook's parameters. Its first code cell explains each."""

    shape: str | list[str] | None = None
    tensor_parallel: int | None = None
    dtype: str = "bfloat16"
    quant: str | None = None
    backend: str = "triton"
    tokens: int | list[int] | None = None
    run: str | list[str] | None = None
    device: str | None = None
    live: str | list[str] | None = field(default_factory=lambda: ["check"])
    quick: bool = True
    model: str | None = None
    problems: int | None = None
    layers: int | None = None
    save: str | None = None


class Study(StudyView):
    """A fusion, "all" or "decode_layer": the parts in `live` are measured, and the rest read."""

    def __init__(self, fusion: str, **parameters: Any) -> None:
        given = _checked(parameters)
        runs = load_runs(_listed(given.run))
        notes: list[str] = []
        try:
            self._shapes = [] if fusion in MODEL_STUDIES else _shapes(fusion, given)
            live = _measure(fusion, given, notes, self._shapes)
        except InputError as error:
            reworded = re.sub(r"^\w+(?=:? )", lambda m: _OWN_WORDS.get(m[0], m[0]), str(error))
            raise InputError(reworded) from None
        names = [case.name for case in self._shapes] if given.shape or given.quant else None
        runs = [_narrowed(run, names, []) if run.fusion == fusion else run for run in runs]
        tokens = _listed(given.tokens)
        notes += _unrecorded(tokens, [run for run in (*runs, live) if run.fusion == fusion])
        runs = [_narrowed(run, None, tokens) if run.fusion == fusion else run for run in runs]
        summary = Summary(runs, live, given.device)
        if names and not any(device.kernels_of(fusion) for device in summary.by_device):
            notes.append('No run has timed these shapes. On a GPU, add "bench" to live.')
        if (given.dtype, given.backend) != (Parameters.dtype, Parameters.backend):
            notes.append("dtype and backend apply to what ran live, not to recorded results.")
        super().__init__(fusion, summary, notes)

    @classmethod
    def from_notebook(cls, fusion: str, variables: Mapping[str, Any]) -> Self:
        return cls(fusion, **_parameters(variables, _names(Parameters)))

    def conclusion(self) -> Document:
        """It ends with the shapes that were read from a config."""
        blocks = super().conclusion().blocks
        if not self._shapes:
            return Document(blocks)
        from fusedlib.ops.catalog import find_fusion

        fusion = find_fusion(self.fusion)
        rows = [
            [case.name, ", ".join(f"{name}={value}" for name, value in case.params.items())]
            for case in self._shapes
            if case not in (*fusion.cases, *fusion.variants)
        ]
        return Document(blocks + [Table(["case", "read from its config"], rows)] * bool(rows))

    @property
    def failures(self) -> list[str]:
        """The live checks that failed."""
        return [
            f"{check.backend}, {check.case}, {check.input} input: {check.detail}"
            for check in (self.summary.live.checks if self.summary.live else [])
            if check.status == "failed"
        ]


class Overview(OverviewView):
    """Every fusion at once."""

    @classmethod
    def from_notebook(cls, variables: Mapping[str, Any]) -> Self:
        given = _checked(_parameters(variables, ["run", "device"]))
        return cls(Summary(load_runs(_listed(given.run)), device=given.device))


def table(columns: Sequence[str], rows: Iterable[Iterable[object]]) -> Document:
    return Document([Table(columns, [[str(cell) for cell in row] for row in rows])])


def show_verdict(title: str, verdict: Verdict) -> Document:
    return Document(verdict_blocks(title, verdict))


def _measure(fusion: str, given: Parameters, notes: list[str], shapes: list["Case"]) -> Run:
    import torch

    interpret_without_gpu()
    from fusedlib.study.measure import KERNEL_PARTS, measure

    parts, tokens = _listed(given.live), _listed(given.tokens)
    backend: str | None = given.backend
    if not torch.cuda.is_available():
        if any(size > _INTERPRETED_TOKENS for size in tokens):
            notes.append(f"With no GPU, live checks leave out counts over {_INTERPRETED_TOKENS}.")
            tokens = [size for size in tokens if size <= _INTERPRETED_TOKENS]
        if "gsm8k" in parts and given.problems is None:
            notes.append("Not run here: gsm8k (slow with no GPU; set problems to run it).")
            parts.remove("gsm8k")
        if "gsm8k" in parts and backend == "triton":
            backend = None  # the reference then answers, where the interpreter would take hours
    cases = shapes if given.shape else []
    if fusion in MODEL_STUDIES:
        parts = [part for part in parts if part not in KERNEL_PARTS]
    elif given.quick:
        cases = shapes[:1]
        tokens = tokens or [_QUICK_TOKENS] * (not torch.cuda.is_available())
    return measure(
        fusion,
        parts=parts,
        out=given.save,
        cases=[case.name for case in cases] or None,
        tensor_parallel=given.tensor_parallel,
        tokens=tokens or None,
        quant=given.quant,
        dtype=given.dtype,
        backend=backend,
        model=given.model,
        problems=given.problems,
        layers=given.layers,
    )


def _shapes(fusion: str, given: Parameters) -> list["Case"]:
    """The chosen cases. Where they are large and there is no GPU, the smallest comes first."""
    import torch

    interpret_without_gpu()
    from fusedlib.ops.catalog import find_fusion

    if given.tensor_parallel not in (None, 1) and not given.shape:
        raise InputError("tensor_parallel: set shape to the model whose shapes it divides")
    found = find_fusion(fusion)
    chosen = found.select(_listed(given.shape), given.quant, True, given.tensor_parallel)
    if found.large and not torch.cuda.is_available():
        chosen.sort(key=lambda case: found.bytes(case, 1))
    return chosen


def _narrowed(run: Run, cases: list[str] | None, tokens: list[int]) -> Run:
    """The run with only the timings of these cases, and of the chosen token counts."""
    if run.bench is None:
        return run
    timings = [
        timing
        for timing in run.bench.timings
        if (cases is None or timing.case in cases) and (not tokens or timing.tokens in tokens)
    ]
    return replace(run, bench=replace(run.bench, timings=timings) if timings else None)


def _unrecorded(tokens: list[int], runs: list[Run]) -> list[str]:
    timed = {timing.tokens for run in runs if run.bench for timing in run.bench.timings}
    missing, known = (", ".join(map(str, sorted(found))) for found in (set(tokens) - timed, timed))
    return [f"No run has timed tokens = {missing}. The runs have {known}."] * bool(
        missing and known
    )


def _checked(parameters: Mapping[str, Any]) -> Parameters:
    _refuse_unknown(parameters, _names(Parameters))
    for name, value in parameters.items():
        try:
            msgspec.convert({name: value}, Parameters)
        except msgspec.ValidationError:
            kind = _KINDS.get(name, "a string")
            raise InputError(f"{name} must be {kind}; got {value!r:.80}") from None
    return msgspec.convert(parameters, Parameters)


def _parameters(variables: Mapping[str, Any], known: Sequence[str]) -> dict[str, Any]:
    """The parameters' values. Any other name that their cell assigns is a misspelling.

    Their cell is the latest that sets several of them, or the one that papermill adds.
    """
    for cell in reversed(variables.get("In", [])):
        with suppress(SyntaxError):
            lines = [line for line in ast.parse(cell).body if isinstance(line, ast.Assign)]
            names = [t.id for line in lines for t in line.targets if isinstance(t, ast.Name)]
            if cell.startswith("# Parameters\n") or len({*names} & {*known}) >= min(len(known), 4):
                _refuse_unknown(names, known)
                break
    return {name: variables[name] for name in known if name in variables}


def _refuse_unknown(names: Iterable[str], known: Sequence[str]) -> None:
    if unknown := [name for name in names if name not in known]:
        raise InputError(f"{unknown[0]!r} is not one of the parameters: {', '.join(known)}")


def _names(record: type) -> list[str]:
    return [member.name for member in fields(record)]


def _listed(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list) else [value]
