"""The commands that run kernels: check, measure and doctor."""

from pathlib import Path
from typing import Annotated, Any

import typer

from fusedlib.cli.installed import measure_in_engine
from fusedlib.cli.options import Jobs, Out, Tokens, as_typed, counts, limits, run_file
from fusedlib.errors import InputError, Unavailable
from fusedlib.evidence.model_records import MODEL_STUDIES

_FUSIONS = "A fusion's name, or your own as module:FUSION. By default, each built-in one."
Fusions = Annotated[list[str] | None, typer.Argument(help=_FUSIONS)]
Kernel = Annotated[str | None, typer.Option(help="Yours: module:function or file.py:function.")]
Timeout = Annotated[float | None, typer.Option(help="Seconds for a check of yours. [default: 60]")]
_CASES = "A case, a model, or a config: org/model, a folder or a config.json. Repeatable."
Cases = Annotated[list[str] | None, typer.Option("--case", "--shape", help=_CASES)]
_RANKS = "Use one of this many ranks' shapes."
Ranks = Annotated[int | None, typer.Option("--tp", "--tensor-parallel", help=_RANKS)]
Quant = Annotated[str | None, typer.Option(help="Only the cases with this quantisation.")]
Dtype = Annotated[str, typer.Option(help="bfloat16, float16 or float32.")]
_PARTS = "check,bench,step,logits,serving"
_BATCHES = "With --engine: batches, each as in 8, 8x4096 or 8x256-4096. [default: 1,8,32]"
Backend = Annotated[str | None, typer.Option(help="triton, aiter or reference.")]


def check(
    fusions: Fusions = None,
    cases: Cases = None,
    tp: Ranks = None,
    quant: Quant = None,
    tokens: Tokens = None,
    dtype: Dtype = "bfloat16",
    backend: Backend = None,
    kernel: Kernel = None,
    timeout: Timeout = None,
) -> None:
    """Judge each back end, or your kernel, against the float64 oracle. A failure exits with 1."""
    from fusedlib.results import check

    failed = False
    for spec, name in _chosen(fusions, kernel, cases, quant, tp).items():
        result = check(
            spec, kernel, cases=cases, quant=quant, tokens=counts(tokens), dtype=dtype,
            backend=backend, timeout=timeout, tensor_parallel=tp, command=as_typed(),
        )  # fmt: skip
        typer.echo(f"{name}\n")
        result.document().print()
        failed |= not result.passed
    raise typer.Exit(failed)


def measure(
    fusions: Annotated[
        list[str] | None,
        typer.Argument(help=f'{_FUSIONS} "all" and "decode_layer" put several in a model.'),
    ] = None,
    parts: Annotated[
        str, typer.Option(help="Of check, bench, step, logits, gsm8k, serving and overhead.")
    ] = _PARTS,
    out: Out = Path("runs"),
    cases: Cases = None,
    tp: Ranks = None,
    quant: Quant = None,
    tokens: Tokens = None,
    dtype: Dtype = "bfloat16",
    backend: Backend = None,
    kernel: Kernel = None,
    timeout: Timeout = None,
    jobs: Jobs = 1,
    seed: int = 0,
    model: Annotated[str | None, typer.Option(help="For logits and GSM8K: name or folder.")] = None,
    logit_prompts: Annotated[int | None, typer.Option(help="Prompts for logits.")] = None,
    logit_tokens: Annotated[int | None, typer.Option(help="Tokens of each to compare.")] = None,
    problems: Annotated[int | None, typer.Option(help="GSM8K problems.")] = None,
    resume: Annotated[Path | None, typer.Option(help="A folder that keeps GSM8K replies.")] = None,
    speed_model: Annotated[str | None, typer.Option(help="For the step and serving.")] = None,
    layers: Annotated[
        int | None, typer.Option(help="Cut a model with random weights to this many.")
    ] = None,
    workload: Annotated[str | None, typer.Option(help="A pull request's, by fusion.")] = None,
    scale: Annotated[float | None, typer.Option(help="Shorten its requests by this.")] = None,
    prompts: Annotated[int | None, typer.Option(help="Requests in a serving run.")] = None,
    slots: Annotated[int | None, typer.Option(help="Requests that decode together.")] = None,
    rounds: Annotated[int | None, typer.Option(help="Serving runs per arm.")] = None,
    seconds: Annotated[float | None, typer.Option(help="Add rounds to fill this time.")] = None,
    goodput: Annotated[list[str] | None, typer.Option(help="As in ttft:500. Repeatable.")] = None,
    engine: Annotated[str | None, typer.Option(help="vllm: use the installed one.")] = None,
    batches: Annotated[str | None, typer.Option(help=_BATCHES)] = None,
    context: Annotated[int | None, typer.Option(help="Of those. [default: 1024]")] = None,
    skewed: Annotated[str | None, typer.Option(help="Batches with skewed routing.")] = None,
    drafts: Annotated[int | None, typer.Option(help="Time verify steps with so many.")] = None,
    engine_args: Annotated[str | None, typer.Option(help="JSON for vLLM's LLM().")] = None,
    trace: Annotated[Path | None, typer.Option(help="A folder for each arm's profile.")] = None,
) -> None:
    """Take measurements and write a run file for each fusion."""
    in_engine = {
        "batches": batches, "context": context, "skewed": skewed, "engine_args": engine_args,
        "drafts": drafts, "trace": trace,
    }  # fmt: skip
    if engine is not None:
        embedded = {
            "case": cases, "quant": quant, "tokens": tokens, "kernel": kernel, "timeout": timeout,
            "resume": resume, "workload": workload, "scale": scale, "prompts": prompts,
            "slots": slots, "seconds": seconds, "goodput": goodput,
            "dtype": None if dtype == "bfloat16" else dtype,
        }  # fmt: skip
        _refuse(embedded, "does not apply with --engine")
        raise typer.Exit(
            measure_in_engine(
                engine, fusions, "step,logits" if parts == _PARTS else parts, out,
                {model, speed_model} - {None}, **in_engine, rounds=rounds, layers=layers,
                tensor_parallel=tp, logit_prompts=logit_prompts, logit_tokens=logit_tokens,
                problems=problems, backend=backend, seed=seed,
            )
        )  # fmt: skip
    _refuse(in_engine, "needs --engine vllm")
    from fusedlib.results import measure

    names = _chosen(fusions, kernel, cases, quant, tp)
    if out.suffix == ".json" and len(names) > 1:
        raise InputError("--out: a file holds one fusion; name a folder for several")
    failed = False
    for spec, name in names.items():
        path = run_file(out, name)
        run = measure(
            spec, kernel, parts=[part.strip() for part in parts.split(",")], out=path,
            command=as_typed(), timeout=timeout,
            cases=cases, quant=quant, tokens=counts(tokens), dtype=dtype, backend=backend,
            jobs=jobs, seed=seed, model=model, problems=problems, resume=resume,
            speed_model=speed_model, layers=layers, tensor_parallel=tp, workload=workload,
            scale=scale, prompts=prompts, slots=slots, rounds=rounds, seconds=seconds,
            goodput=limits(goodput), logit_prompts=logit_prompts, logit_tokens=logit_tokens,
        )  # fmt: skip
        for part, reason in run.skipped.items():
            typer.echo(f"{name}: skipped {part}: {reason}", err=True)
        if not run.measured:
            raise Unavailable(f"nothing of {name} could be measured, so no file was written")
        if kernel or spec != name:
            run.document().print()
        typer.echo(f"Wrote {path}" + ", with failed checks" * bool(run.failures))
        failed |= bool(run.failures)
    raise typer.Exit(failed)


def doctor() -> None:
    """Show the device, the back ends and the peers, and why each missing one is missing."""
    from fusedlib import peers
    from fusedlib.kernels import interpret_without_gpu
    from fusedlib.ops.dispatch import choose_backend
    from fusedlib.study import environment

    interpret_without_gpu()
    found, status = environment.versions(), peers.status()
    triton = "in the interpreter, for checks only" if environment.interpreted() else "on the GPU"
    rows = {
        "device": environment.device_name(),
        **found,
        "back end auto": "{}, since {}".format(*choose_backend(environment.default_device())),
        "back end triton": triton if "triton" in found else "Triton is not installed",
        "back end aiter": status["aiter"],
        **{f"peer {library}": state for library, state in status.items()},
    }
    for name, value in rows.items():
        typer.echo(f"{name:<17}{value}")


def _refuse(options: dict[str, Any], why: str) -> None:
    for name, value in options.items():
        if value is not None:
            raise InputError(f"--{name.replace('_', '-')} {why}")


def _chosen(
    fusions: list[str] | None,
    kernel: str | None,
    cases: list[str] | None,
    quant: str | None,
    tp: int | None,
) -> dict[str, str]:
    """Each fusion as it was typed, with its name. By default, those that have such cases."""
    from fusedlib.kernels import interpret_without_gpu
    from fusedlib.ops.catalog import FUSIONS, find_fusion

    if kernel is not None and len(fusions or []) != 1:
        raise InputError(f"--kernel: name the one fusion that it computes, of {', '.join(FUSIONS)}")
    interpret_without_gpu()  # a user's module may import triton
    names, unfit = {}, {}
    for spec in fusions or FUSIONS:
        found = None if spec in MODEL_STUDIES else find_fusion(spec)
        try:
            if found:
                found.select(cases or (), quant, variants=True, tensor_parallel=tp)
            names[spec] = found.name if found else spec
        except InputError as error:
            unfit[spec] = str(error)
    reasons = [f"{spec}: {why}" for spec, why in unfit.items()]
    if unfit and (fusions or not names):
        shared = len(unfit) > 1 and len(set(unfit.values())) == 1
        raise InputError(unfit.popitem()[1] if shared else "\n".join(reasons))
    for reason in reasons:
        typer.echo(f"skipped {reason}", err=True)
    return names
