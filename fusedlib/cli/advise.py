"""`fusedlib advise`: what a model would gain, from its config or a profiler trace."""

import gc
import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fusedlib.cli.options import Json, Markdown, counts, one_form


def advise(
    model: Annotated[
        str | None, Argument(help="A hub name, a folder, a config.json or a name in data/models.")
    ] = None,
    device: Annotated[
        str | None,
        Option(help="A GPU, or its bandwidth as in 1.8TB/s. [default: the trace's, or H200]"),
    ] = None,
    batches: Annotated[str, Option(help="Sequences that decode together.")] = "1,8,32",
    context: Annotated[int, Option(help="Tokens in each sequence.")] = 1024,
    tokens: Annotated[
        int, Option(help="Tokens of each sequence in a step: 1, plus its speculative drafts.")
    ] = 1,
    tp: Annotated[int, Option("--tp", help="Tensor parallel size.")] = 1,
    engine: Annotated[str, Option(help="vllm or sglang.")] = "vllm",
    trace: Annotated[
        list[Path] | None,
        Option(help="A torch profiler trace, .json or .json.gz; twice to compare."),
    ] = None,
    runs: Annotated[
        list[Path] | None, Option(help="Run files or folders in place of the recorded; repeatable.")
    ] = None,
    as_json: Json = False,
    markdown: Markdown = False,
) -> None:
    """Say what a model would gain, and where a traced decode step's time goes. No GPU."""
    one_form(as_json, markdown)
    sizes = counts(batches, "--batches") or []

    # The imports and the staleness check build many lasting objects and almost no garbage.
    # Collecting them, now and at exit, took a quarter of the command's time.
    gc.disable()
    try:
        from fusedlib import advice

        found = advice.advise(
            model, device=device, batches=sizes, context=context, tensor_parallel=tp,
            engine=engine, tokens=tokens, trace=trace or (), runs=runs or (),
        )  # fmt: skip
    finally:
        gc.freeze()
        gc.enable()
    if as_json:
        print(json.dumps(found.to_json(), indent=2))
    else:
        found.print_as(markdown)
