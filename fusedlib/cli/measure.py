"""The commands that run kernels: check, measure and doctor."""

import shlex
import sys
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fusedlib.errors import InputError, Unavailable

if TYPE_CHECKING:
    from fusedlib.evidence.run import Run

Fusions = Annotated[list[str] | None, typer.Argument(help="By default, each of the five.")]
Cases = Annotated[list[str] | None, typer.Option("--case", help="A case or model. Repeatable.")]
Quant = Annotated[str | None, typer.Option(help="Only the cases with this quantisation.")]
Tokens = Annotated[str | None, typer.Option(help="Token counts, as in 1,64,1024.")]
Dtype = Annotated[str, typer.Option(help="bfloat16, float16 or float32.")]
Backend = Annotated[str | None, typer.Option(help="triton, aiter or reference.")]


def check(
    fusions: Fusions = None,
    cases: Cases = None,
    quant: Quant = None,
    tokens: Tokens = None,
    dtype: Dtype = "bfloat16",
    backend: Backend = None,
) -> None:
    """Judge each back end against the float64 oracle. Exits with status 1 on a failure."""
    from fusedlib.report import checks
    from fusedlib.report.document import Heading, Paragraph
    from fusedlib.report.render import Document
    from fusedlib.study.measure import measure

    failed = False
    for name in _names(fusions):
        run = measure(
            name, parts=["check"], cases=cases, quant=quant, tokens=_counts(tokens), dtype=dtype,
            backend=backend, command=_command(),
        )  # fmt: skip
        if all(found.status == "skipped" for found in run.checks):
            why = run.checks[0].detail if run.checks else run.skipped["check"]
            raise Unavailable(f"nothing of {name} was checked: {why}")
        outcome = Paragraph(checks.sentence(run, run))
        Document([Heading(name), checks.by_input(run.checks), *checks.failures([run]), outcome]).print()
        failed |= _failed(run)
    raise typer.Exit(failed)


def measure(
    fusions: Annotated[
        list[str] | None,
        typer.Argument(help='By default, each of the five. "all" is a model with all of them on.'),
    ] = None,
    parts: Annotated[
        str, typer.Option(help="Of check, bench, step, logits, gsm8k, serving and overhead.")
    ] = "check,bench,step,logits,serving",
    out: Annotated[Path, typer.Option(help="A folder, or a new .json file.")] = Path("runs"),
    cases: Cases = None,
    quant: Quant = None,
    tokens: Tokens = None,
    dtype: Dtype = "bfloat16",
    backend: Backend = None,
    jobs: Annotated[int, typer.Option(help="Processes that compile the benchmark.")] = 1,
    seed: int = 0,
    model: Annotated[str | None, typer.Option(help="For logits and GSM8K: name or folder.")] = None,
    logit_prompts: Annotated[int | None, typer.Option(help="Prompts for logits.")] = None,
    logit_tokens: Annotated[int | None, typer.Option(help="Tokens of each to compare.")] = None,
    problems: Annotated[int | None, typer.Option(help="GSM8K problems.")] = None,
    resume: Annotated[Path | None, typer.Option(help="A folder that keeps GSM8K replies.")] = None,
    speed_model: Annotated[str | None, typer.Option(help="For the step and serving.")] = None,
    layers: Annotated[int | None, typer.Option(help="Cut a seeded model to this many.")] = None,
    tp: Annotated[int | None, typer.Option(help="Use one of this many ranks' shapes.")] = None,
    workload: Annotated[str | None, typer.Option(help="A pull request's, by fusion.")] = None,
    scale: Annotated[float | None, typer.Option(help="Shorten its requests by this.")] = None,
    prompts: Annotated[int | None, typer.Option(help="Requests in a serving run.")] = None,
    slots: Annotated[int | None, typer.Option(help="Requests that decode together.")] = None,
    rounds: Annotated[int | None, typer.Option(help="Serving runs per arm.")] = None,
    seconds: Annotated[float | None, typer.Option(help="Add rounds to fill this time.")] = None,
    goodput: Annotated[list[str] | None, typer.Option(help="As in ttft:500. Repeatable.")] = None,
) -> None:
    """Take measurements and write a run file for each fusion."""
    from fusedlib.study.measure import measure

    names = _names(fusions)
    if out.suffix == ".json" and len(names) > 1:
        raise InputError("--out: a file holds one fusion; name a folder for several")
    failed = False
    for name in names:
        path = out if out.suffix == ".json" else out / f"{name}-{datetime.now():%Y%m%d-%H%M%S}.json"
        run = measure(
            name, parts=[part.strip() for part in parts.split(",")], out=path, command=_command(),
            cases=cases, quant=quant, tokens=_counts(tokens), dtype=dtype, backend=backend,
            jobs=jobs, seed=seed, model=model, problems=problems, resume=resume,
            speed_model=speed_model, layers=layers, tensor_parallel=tp, workload=workload,
            scale=scale, prompts=prompts, slots=slots, rounds=rounds, seconds=seconds,
            goodput=_limits(goodput), logit_prompts=logit_prompts, logit_tokens=logit_tokens,
        )  # fmt: skip
        for part, reason in run.skipped.items():
            typer.echo(f"{name}: skipped {part}: {reason}", err=True)
        if not run.measured:
            raise Unavailable(f"nothing of {name} could be measured, so no file was written")
        typer.echo(f"Wrote {path}" + (", with failed checks" if _failed(run) else ""))
        failed |= _failed(run)
    raise typer.Exit(failed)


def doctor() -> None:
    """Show the device, the back ends and the peers, and why each missing one is missing."""
    from fusedlib import ops, peers
    from fusedlib.kernels import interpret_without_gpu
    from fusedlib.study import environment

    interpret_without_gpu()
    found, status = environment.versions(), peers.status()
    triton = "in the interpreter, for checks only" if environment.interpreted() else "on the GPU"
    rows = {
        "device": environment.device_name(),
        **found,
        "back end auto": "{}, since {}".format(*ops.choose_backend(environment.default_device())),
        "back end triton": triton if "triton" in found else "Triton is not installed",
        "back end aiter": status["aiter"],
        **{f"peer {library}": state for library, state in status.items()},
    }
    for name, value in rows.items():
        typer.echo(f"{name:<17}{value}")


def _names(fusions: list[str] | None) -> list[str]:
    from fusedlib.fusions import FUSIONS, find_fusion

    return [name if name == "all" else find_fusion(name).name for name in fusions or FUSIONS]


def _counts(text: str | None) -> list[int] | None:
    try:
        return None if text is None else [int(word) for word in text.split(",")]
    except ValueError:
        raise InputError(f"--tokens: {text!r} is not a list such as 1,64,1024") from None


def _limits(pairs: list[str] | None) -> dict[str, float] | None:
    try:
        return {name: float(ms) for name, ms in (p.split(":") for p in pairs)} if pairs else None
    except ValueError:
        raise InputError(f"--goodput: {pairs} is not of the form ttft:500") from None


def _command() -> str:
    return shlex.join(["fusedlib", *sys.argv[1:]])


def _failed(run: "Run") -> bool:
    return any(found.status == "failed" for found in run.checks)
