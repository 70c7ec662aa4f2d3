"""`fusedlib audit`: the verdict on other tools' results."""

import json
import shlex
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fusedlib import __version__
from fusedlib.cli.options import Json, Markdown, one_form
from fusedlib.errors import InputError


def audit(
    results: Annotated[
        list[Path] | None,
        Argument(
            metavar="OFF [ON]",
            help="Files or folders; - is standard input. Two are the off and the on arm. "
            "In one, or in more than two, labels such as before and after tell the arms apart.",
        ),
    ] = None,
    off: Annotated[
        list[str] | None,
        Option(metavar="LABEL", help="A label, file name or number of the off arm; repeatable."),
    ] = None,
    on: Annotated[list[str] | None, Option(metavar="LABEL", help="The same for on.")] = None,
    only: Annotated[
        list[str] | None, Option(metavar="LABEL", help="Keep just the results with this label.")
    ] = None,
    metric: Annotated[
        str | None, Option(help="Read the tables that name no metric as this one.")
    ] = None,
    paired: Annotated[
        bool, Option("--paired", help="Run i of each arm comes from the same round.")
    ] = False,
    primary: Annotated[str | None, Option(help="The metric that decides speed.")] = None,
    max_concurrency: Annotated[
        int | None, Option(help="The client's cap, where the results leave it out.")
    ] = None,
    prefix_cache: Annotated[
        bool | None, Option(help="Whether a run could reuse an earlier run's prompts.")
    ] = None,
    as_json: Json = False,
    markdown: Markdown = False,
) -> None:
    """Judge vLLM, SGLang and lm_eval results, or tables pasted from a pull request. No GPU."""
    one_form(as_json, markdown)
    if not (results or off or on):
        raise InputError("give the results to audit: fusedlib audit OFF [ON]")

    from fusedlib.evidence import audit as evidence
    from fusedlib.evidence.readers.quoting import quotable
    from fusedlib.report.audit import AuditDocument
    from fusedlib.report.document import Block, Caption, Code, Heading

    found = evidence.audit(
        *(Path("/dev/stdin") if path == Path("-") else path for path in results or []),
        off=off or (),
        on=on or (),
        only=only or (),
        metric=metric,
        paired=paired,
        primary=primary,
        max_concurrency=max_concurrency,
        prefix_cache=prefix_cache,
    )
    if as_json:
        print(json.dumps(found.to_json(), indent=2))
    elif markdown:
        lead: list[Block] = [
            Heading("Audit of the off and on results", 2),
            Code(shlex.join(["fusedlib", *map(quotable, sys.argv[1:])]), "shell"),
            Caption(f"fusedlib {__version__} judged these figures, and measured none of them."),
        ]
        print(AuditDocument(found, lead, fold=True).markdown(), end="")
    else:
        AuditDocument(found).print()
