"""`measure --engine`: a fusion off and on inside an installed engine."""

import json
from pathlib import Path
from typing import Any

import typer

from fusedlib.cli.options import as_typed, run_file
from fusedlib.errors import InputError


def measure_in_engine(
    engine: str, fusions: list[str] | None, parts: str, out: Path, models: set[Any], **given: Any
) -> bool:
    """Print the results, and return whether any part or the start-up check failed."""
    if engine != "vllm":
        raise InputError(f"--engine must be vllm; got {engine!r}")
    if len(fusions or []) != 1 or len(models) != 1:
        raise InputError("--engine: name one fusion, and one model with --speed-model or --model")
    from fusedlib.kernels import interpret_without_gpu

    interpret_without_gpu()
    from fusedlib.report.render import Document
    from fusedlib.report.served import run_blocks
    from fusedlib.study.installed import measure_in_vllm
    from fusedlib.study.installed.options import EngineOptions

    given = {name: value for name, value in given.items() if value is not None}
    given |= {name: given[name].split(",") for name in ("batches", "skewed") if name in given}
    given["engine_args"] = _json_object(given.get("engine_args", "{}"))
    (fusion,), options = fusions or [], EngineOptions(*models, **given)
    path, names = run_file(out, fusion), [part.strip() for part in parts.split(",")]
    run = measure_in_vllm(fusion, names, options, path, as_typed())
    Document(run_blocks(run)).print()
    typer.echo(f"Wrote {path}")
    return bool(run.skipped or run.served[0].subject.failure)


def _json_object(text: str) -> dict[str, Any]:
    try:
        if isinstance(found := json.loads(text), dict):
            return found
    except (ValueError, RecursionError):
        pass
    raise InputError('--engine-args must be a JSON object, as in {"kv_cache_dtype": "fp8"}')
