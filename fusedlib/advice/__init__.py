"""What a model would gain from fusedlib, and where a traced step's time goes. It needs no GPU."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fusedlib.advice import pages
from fusedlib.advice.devices import find_device, known_device
from fusedlib.advice.findings import ENGINES, ModelFindings, TraceFindings
from fusedlib.advice.records import Records
from fusedlib.advice.step import traced_step
from fusedlib.errors import InputError
from fusedlib.evidence.run import load_runs
from fusedlib.models import Model
from fusedlib.models.fields import MAX_SIZE
from fusedlib.report.render import Document

DEFAULT_DEVICE = "H200"
Source = str | os.PathLike[str]


class Advice(Document):
    """Shows as tables in a notebook, and keeps its figures at hand."""

    def __init__(
        self, model: ModelFindings | None, traces: list[TraceFindings], records: Records
    ) -> None:
        self.model, self.traces, self.records = model, traces, records
        self.steps = model.steps if model else []
        blocks = list(pages.model_blocks(model)) if model else []
        super().__init__([*blocks, *pages.trace_blocks(traces, model)])

    def profile(self) -> Document:
        """The traces alone."""
        return Document(pages.trace_blocks(self.traces, self.model))

    def validation(self) -> Document:
        """The forecast's errors, with each recorded model left out in turn."""
        return Document(pages.left_out_blocks(self.records))

    def to_json(self) -> dict[str, Any]:
        records, traces = self.records, [trace.to_json() for trace in self.traces]
        found: dict[str, Any] = {"steps": [], "launch": None}
        if self.model:
            found = {
                "device": records.device.name,
                "engine": records.engine,
                "stale": any(run.stale for run in records.runs),
            }
            found |= self.model.to_json()
            found["left_out"] = [row._asdict() | {"error": row.error} for row in records.left_out]
        return found | {"trace": traces[0] if traces else None, "traces": traces}


def advise(
    model: Source | None = None,
    *,
    device: str | None = None,
    batches: Sequence[int] = (1, 8, 32),
    context: int = 1024,
    tokens: int = 1,
    tensor_parallel: int = 1,
    engine: str = "vllm",
    trace: Source | Sequence[Source] = (),
    runs: Sequence[Source] = (),
) -> Advice:
    """Advice on a model (a hub name, a folder or a config), on one or two traces, or on both.

    `device` is a GPU's name or its bandwidth, as in "1.8TB/s": by default the trace's, or an H200.
    `tokens` are those of each sequence in a step: with speculative decoding, 1 plus its drafts.
    `runs` are run files or folders to forecast from, in place of the recorded ones.
    """
    paths = [trace] if isinstance(trace, str | os.PathLike) else list(trace or ())
    if not (model or paths):
        raise InputError("give a model, a trace, or both")
    if len(paths) > 2:
        raise InputError(f"trace: give one, or two to compare, not {len(paths)}")
    if engine not in ENGINES:
        raise InputError(f"engine must be {' or '.join(ENGINES)}, not {engine!r}")
    if not isinstance(batches, Sequence) or not batches:
        raise InputError(f"batches must be a list such as [1, 8, 32], not {batches!r}")
    sizes = [("context", context), ("tokens", tokens), ("tensor_parallel", tensor_parallel)]
    for name, size in [*sizes, *(("batches", batch) for batch in batches)]:
        if type(size) is not int or not 0 < size <= 16 * MAX_SIZE:
            raise InputError(f"{name} must be from 1 to {16 * MAX_SIZE:,}, not {size!r}")

    steps = [traced_step(Path(path)) for path in paths]
    traced = steps[0].device if steps and model else None
    if traced and not device and not known_device(traced):
        raise InputError(
            f"device: the trace's {traced!r} is unknown; give its bandwidth, as in 1.8TB/s"
        )
    files = [runs] if isinstance(runs, str | os.PathLike) else runs
    recorded = load_runs(map(Path, files)) if model else []
    records = Records(recorded, find_device(device or traced or DEFAULT_DEVICE), engine)
    found = None
    if model:
        described = Model(os.fspath(model), tensor_parallel)
        found = ModelFindings(described, records, engine, batches, context, tokens)
    return Advice(found, [TraceFindings(step, found) for step in steps], records)
