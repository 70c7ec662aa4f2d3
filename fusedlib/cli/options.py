"""Options that several commands share, and how their values are read."""

import secrets
import shlex
import sys
from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer

from fusedlib.errors import InputError

Tokens = Annotated[str | None, typer.Option(help="Token counts, as in 1,64,1024.")]
Out = Annotated[Path, typer.Option(help="A folder, or a new .json file.")]
Jobs = Annotated[int, typer.Option(help="Processes that compile the benchmark.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]
Markdown = Annotated[bool, typer.Option("--markdown", help="Print Markdown, for a pull request.")]


def one_form(as_json: bool, markdown: bool) -> None:
    if as_json and markdown:
        raise InputError("--json and --markdown: choose one")


def counts(text: str | None, option: str = "--tokens") -> list[int] | None:
    try:
        return None if text is None else [int(word) for word in text.split(",")]
    except ValueError:
        raise InputError(f"{option}: {text!r} is not a list such as 1,64,1024") from None


def limits(pairs: list[str] | None) -> dict[str, float] | None:
    try:
        return {name: float(ms) for name, ms in (p.split(":") for p in pairs)} if pairs else None
    except ValueError:
        raise InputError(f"--goodput: {pairs} is not of the form ttft:500") from None


def as_typed() -> str:
    return shlex.join(["fusedlib", *sys.argv[1:]])


def run_file(out: Path, name: str) -> Path:
    """`out`, or a name in it that no other measurement takes, even one begun in the same second."""
    stamp = f"{datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(3)}"
    return out if out.suffix == ".json" else out / f"{name}-{stamp}.json"
