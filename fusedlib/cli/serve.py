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
    input_len: Annotated[int | None, typer.Option(help="Prompt tokens of each request.")] = None,
    output_len: Annotated[int | None, typer.Option(help="Generated tokens of each.")] = None,
    concurrency: Annotated[str | None, typer.Option(help="Judge each, as in 1,8,32.")] = None,
    waves: Annotated[int | None, typer.Option(help="Requests per unit of concurrency.")] = None,
    scale: Annotated[float | None, typer.Option(help="Shorten its requests by this.")] = None,
    prompts: Annotated[int | None, typer.Option(help="Requests in a serving run.")] = None,
    rounds: Annotated[int | None, typer.Option(help="Serving runs per arm.")] = None,
    control: Annotated[bool, typer.Option(help="Run the off arm twice a round.")] = True,
    goodput: Annotated[list[str] | None, typer.Option(help="As in ttft:500. Repeatable.")] = None,
    problems: Annotated[int | None, typer.Option(help="GSM8K problems; by default all.")] = None,
    vocab: Annotated[int | None, typer.Option(help="Prompts use token ids below this.")] = None,
    model: Annotated[str | None, typer.Option(help="By default, the first one listed.")] = None,
    calls: Annotated[Path | None, typer.Option(help="An on URL's FUSEDLIB_CALLS_DIR.")] = None,
    device: Annotated[str | None, typer.Option(help="The servers' GPU, to record.")] = None,
    engine: Annotated[str | None, typer.Option(help="Their name and version, to record.")] = None,
    random_weights: Annotated[bool, typer.Option(help="Record that the weights are.")] = False,
    api_key: Annotated[str | None, typer.Option(help="Or set FUSEDLIB_API_KEY.")] = None,
    start_timeout: Annotated[float | None, typer.Option(help="Seconds to come up.")] = None,
    timeout: Annotated[float | None, typer.Option(help="Seconds to wait for a token.")] = None,
    wiring_only: Annotated[bool, typer.Option(help="Never show the times as speed.")] = False,
    seed: int = 0,
) -> None:
    """Compare a fusion off and on in two real servers, write a run file and show the verdict."""
    from fusedlib.evidence.files import reserved
    from fusedlib.report.servers import servers_document
    from fusedlib.study.serving.servers import run_study

    path, chosen = run_file(out, fusion), [part.strip() for part in parts.split(",")]
    with reserved(path):
        try:
            run = run_study(
                off, on, fusion, chosen, path, as_typed(), together=together, workload=workload,
                input_len=input_len, output_len=output_len, waves=waves, scale=scale,
                concurrency=counts(concurrency, "--concurrency"), prompts=prompts, rounds=rounds,
                control=control, goodput=limits(goodput), problems=problems, vocab=vocab,
                model=model, calls=calls, device=device, engine=engine, api_key=api_key,
                random_weights=random_weights, start_timeout=start_timeout, timeout=timeout,
                wiring_only=wiring_only, seed=seed,
            )  # fmt: skip
        finally:
            if path.exists():
                typer.echo(f"Wrote what finished to {path}. See it with: fusedlib summary {path}")
    servers_document(run).print()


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
