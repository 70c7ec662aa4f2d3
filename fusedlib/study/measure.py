"""One study from start to end: the parts that were asked for, gathered in a run."""

from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from fusedlib.arguments import check_choice
from fusedlib.errors import InputError, Unavailable
from fusedlib.evidence.files import reserved
from fusedlib.evidence.model_records import MODEL_STUDIES
from fusedlib.evidence.run import Run
from fusedlib.fusions import Fusion
from fusedlib.kernels import interpret_without_gpu
from fusedlib.ops.catalog import FUSIONS, find_fusion
from fusedlib.study.checks.check import Kernel
from fusedlib.study.checks.yours import YourStudy
from fusedlib.study.parts import DEFAULT_PARTS, KERNEL_PARTS, PARTS, TIMED_PARTS, Measurement
from fusedlib.study.progress import visible_progress

__all__ = ["KERNEL_PARTS", "measure"]


def measure(
    fusion: str | Fusion,
    *,
    kernel: Kernel | str | None = None,
    parts: Iterable[str] = DEFAULT_PARTS,
    out: str | Path | None = None,
    command: str | None = None,
    **options: Any,
) -> Run:
    """Measure a fusion, or a model with several on: "all" standalone ones, or "decode_layer".

    kernel: a user's callable, or "module:function", to study in place of the fusion's own op.
    parts: of PARTS. One that cannot run on this machine is listed in `Run.skipped`, with why.
    out: a new file. It is rewritten after each part, so an interruption keeps those that ended.
    options: the fields of `parts.Options`, and of `model.ModelOptions`.
    """
    interpret_without_gpu()
    parts = list(dict.fromkeys([parts] if isinstance(parts, str) else parts))
    for part in parts:
        check_choice("parts", part, PARTS)
    found = None if fusion in MODEL_STUDIES else find_fusion(fusion)
    if found is None and kernel is not None:
        raise InputError(f'kernel: name the one fusion that it computes, not "{fusion}"')
    if found and not found.speed_model and tuple(parts) == DEFAULT_PARTS:
        parts = list(KERNEL_PARTS)
    options = {name: value for name, value in options.items() if value is not None}
    sharded = options.get("cases") or set(parts) & set(TIMED_PARTS)
    if options.get("tensor_parallel", 1) != 1 and not sharded:
        raise InputError("tensor_parallel: name the model whose shapes it divides")
    label = repr(fusion) if isinstance(fusion, str) else "FUSION"
    command = command or _as_typed(label, kernel, {"parts": parts, **options})

    with reserved(out), visible_progress(), ExitStack() as stack:
        if found and (kernel is not None or not any(found.op is f.op for f in FUSIONS.values())):
            yours = YourStudy(found, kernel, label, options, command)
            stack.callback(yours.worker.stop)
            study: Measurement = yours
        else:
            study = Measurement(found, options, command, str(fusion))
        for part in parts:
            try:
                study.take(part)
            except Unavailable as reason:
                study.run.skipped[part] = str(reason)
            finally:
                if out is not None and study.run.measured:
                    study.run.save(out)
    return study.run


def _as_typed(fusion: str, kernel: Kernel | str | None, options: dict[str, Any]) -> str:
    words = [fusion, *(f"{name}={value!r}" for name, value in options.items())]
    if kernel is not None:
        name = repr(kernel) if isinstance(kernel, str) else getattr(kernel, "__name__", "...")
        words.insert(1, f"kernel={name}")
    return f"fusedlib.measure({', '.join(words)})"
