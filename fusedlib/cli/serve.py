"""The commands that measure the fusions in other settings: servers, block and layouts."""

from pathlib import Path
from typing import Annotated

import typer

from fusedlib.cli.options import Jobs, Out, Tokens, as_typed, counts, limits, run_file

_TARGET = "The {} arm: a URL, or a launch command with {{port}} in it."


def servers(
    off: Annotated[str, typer.Option(help=_TARGET.format("off"))],
    on: Annotated[str, typer.Option(help=_TARGET.format("on"))],
    fusion: Annotated[str, typer.Option(help="The study that the run belongs to.")] = "all",
    parts: Annotated[str, typer.Option(help="Of serving and gsm8k.")] = "serving",
    out: Out = Path("runs"),
    together: Annotated[bool, typer.Option(help="Keep both up, if they fit at once.")] = False,
    workload: Annotated[str | None, typer.Option(help="A pull request's, by fusion.")] = None,
    scale: Annotated[float | None, typer.Option(help="Shorten its requests by this.")] = None,
    prompts: Annotated[int | None, typer.Option(help="Requests in a serving run.")] = None,
    rounds: Annotated[int | None, typer.Option(help="Serving runs per arm.")] = None,
    goodput: Annotated[list[str] | None, typer.Option(help="As in ttft:500. Repeatable.")] = None,
    problems: Annotated[int | None, typer.Option(help="GSM8K problems; by default all.")] = None,
    vocab: Annotated[int | None, typer.Option(help="Prompts use token ids below this.")] = None,
    model: Annotated[str | None, typer.Option(help="By default, the first one listed.")] = None,
    api_key: Annotated[str | None, typer.Option(help="Or set FUSEDLIB_API_KEY.")] = None,
    start_timeout: Annotated[float | None, typer.Option(help="Seconds to come up.")] = None,
    timeout: Annotated[float | None, typer.Option(help="Seconds of silence in a reply.")] = None,
    wiring_only: Annotated[bool, typer.Option(help="Never show the times as speed.")] = False,
    seed: int = 0,
) -> None:
    """Compare a fusion off and on in two real servers, and write a run file."""
    from fusedlib.study.serving.servers import compare_servers

    path = run_file(out, fusion)
    taken = path.exists()
    try:
        compare_servers(
            off, on, fusion=fusion, parts=[part.strip() for part in parts.split(",")], out=path,
            command=as_typed(), together=together, workload=workload, scale=scale, prompts=prompts,
            rounds=rounds, goodput=limits(goodput), problems=problems, vocab=vocab, model=model,
            api_key=api_key, start_timeout=start_timeout, timeout=timeout, wiring_only=wiring_only,
            seed=seed,
        )  # fmt: skip
    finally:
        if path.exists() and not taken:
            typer.echo(f"Wrote what finished to {path}. See it with: fusedlib summary {path}")


def block(
    tokens: Tokens = None,
    out: Out = Path("runs"),
    jobs: Jobs = 1,
) -> None:
    """Time a compiled FP8 block with and without the torch.compile pass, and write a run file."""
    from fusedlib.plugins.compile import FusionPass
    from fusedlib.study.benchmarks.block import NAME, TOKENS, measure_block

    path, sizes = run_file(out, NAME), counts(tokens) or TOKENS
    measure_block(FusionPass().options, sizes, jobs=jobs, out=path, command=as_typed())
    typer.echo(f"Wrote {path}")


def layouts(
    tokens: Tokens = None,
    out: Out = Path("runs"),
    jobs: Jobs = 1,
) -> None:
    """Time every op on untuned shapes, in float16, strided and at odd widths."""
    from fusedlib.study.benchmarks.layouts import LAYOUTS, TOKENS, measure_layouts

    path = run_file(out, LAYOUTS)
    measure_layouts(counts(tokens) or TOKENS, jobs=jobs, out=path, command=as_typed())
    typer.echo(f"Wrote {path}")
