"""The command line. Commands import what they need when they run, so that it starts fast."""

import io
import sys
from typing import Annotated

import typer

from fusedlib import __version__
from fusedlib.cli import advise, audit, measure, new, report, serve
from fusedlib.errors import FusedlibError

app = typer.Typer(
    help="Is this fused kernel right, how fast is it, and does a served model gain from it?",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    advise.advise,
    measure.check,
    measure.measure,
    new.new,
    report.report,
    report.summary,
    report.compare,
    serve.servers,
    serve.block,
    serve.layouts,
    audit.audit,
    report.lab,
    measure.doctor,
):
    app.command()(command)


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"fusedlib {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version)
    ] = False,
) -> None:
    pass


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # an ASCII terminal has no µ
    try:
        app(prog_name="fusedlib")
    except FusedlibError as error:
        typer.echo(f"fusedlib: {error}", err=True)
        sys.exit(2)
    except MemoryError:
        typer.echo("fusedlib: this process ran out of memory", err=True)
        sys.exit(2)
