"""What the notebooks call: it measures what their parameters ask for, and shows it."""

import io
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import redirect_stderr
from dataclasses import dataclass, field, fields, replace
from functools import partial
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
from fusedlib.report.study import StudyView, source
from fusedlib.report.verdicts import verdict_blocks

if TYPE_CHECKING:
    from fusedlib.fusions import Case

__all__ = ["Overview", "Study", "show_verdict", "source", "table"]

_INTERPRETED_TOKENS = 16
"""The interpreter takes milliseconds a row, so larger counts only choose among recorded times."""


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
        self._shapes = [] if fusion in MODEL_STUDIES else _shapes(fusion, given)
        live = _measure(fusion, given, notes, self._shapes)
        names = [case.name for case in self._shapes] if given.shape or given.quant else None
        runs = [_narrowed(run, names, given) if run.fusion == fusion else run for run in runs]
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
    run = partial(
        measure,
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
    if given.quick and set(parts) <= {"check"}:
        return run()
    with redirect_stderr(_ProgressStream()):
        return run()


class _ProgressStream(io.StringIO):
    """Passes text on to a notebook's stderr. Progress bars only write to a terminal."""

    def __init__(self) -> None:
        super().__init__()
        self._stream = sys.stderr

    def isatty(self) -> bool:
        return True

    def write(self, text: str) -> int:
        written = self._stream.write(text)
        self._stream.flush()
        return written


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


def _narrowed(run: Run, cases: list[str] | None, given: Parameters) -> Run:
    """The run with only the timings of these cases, and of the chosen token counts."""
    if run.bench is None:
        return run
    timings = [
        timing
        for timing in run.bench.timings
        if (cases is None or timing.case in cases)
        and (not given.tokens or timing.tokens in _listed(given.tokens))
    ]
    return replace(run, bench=replace(run.bench, timings=timings) if timings else None)


def _checked(parameters: Mapping[str, Any]) -> Parameters:
    _refuse_unknown(parameters, _names(Parameters))
    try:
        return msgspec.convert(parameters, Parameters)
    except msgspec.ValidationError as error:
        raise InputError(f"a parameter has the wrong type: {error}") from None


def _parameters(variables: Mapping[str, Any], known: Sequence[str]) -> dict[str, Any]:
    """The parameters among a notebook's variables.

    papermill only warns of a misspelt name. Before the first study, a notebook holds no plain
    values but its parameters, so any other is taken for a misspelling.
    """
    if not any(isinstance(value, Study | Overview) for value in variables.values()):
        plain = (str, int, float, list, type(None))
        names = [name for name, value in variables.items() if isinstance(value, plain)]
        own = [name for name in names if not name.startswith(("_", "PAPERMILL_")) and name != "In"]
        _refuse_unknown(own, known)
    return {name: variables[name] for name in known if name in variables}


def _refuse_unknown(names: Iterable[str], known: Sequence[str]) -> None:
    for name in names:
        if name not in known:
            raise InputError(
                f"{name!r} is no parameter of this notebook, which has {', '.join(known)}. "
                "In JupyterLab, correct it and restart the kernel."
            )


def _names(record: type) -> list[str]:
    return [member.name for member in fields(record)]


def _listed(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list) else [value]
