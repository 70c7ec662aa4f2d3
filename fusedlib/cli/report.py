"""The commands that read run files: report, summary, compare and lab."""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from fusedlib.cli.options import Json, Markdown, one_form
from fusedlib.errors import InputError, Unavailable
from fusedlib.evidence.files import read_text, write_text
from fusedlib.paths import NOTEBOOKS

Runs = Annotated[
    list[Path] | None,
    typer.Argument(help="Run files, or folders of them. By default, the recorded runs."),
]
Device = Annotated[str | None, typer.Option(help="Lead with this device, as in H200.")]


def report(
    runs: Runs = None,
    out: Annotated[Path, typer.Option(help="The folder for the pages.")] = Path("reports"),
    study: Annotated[
        list[str] | None, typer.Option(help="Only this notebook, and the overview. Repeatable.")
    ] = None,
    parameter: Annotated[
        list[str] | None,
        typer.Option("--parameter", "-p", help="NAME=VALUE, as in tokens=1,64. Repeatable."),
    ] = None,
    device: Device = None,
) -> None:
    """Run the notebooks and write them as offline HTML. With no run file, a GPU measures live."""
    _require("papermill", "ipykernel", "nbconvert", "plotly", "latex2mathml")
    from fusedlib.report.build import build_report

    parameters = dict(map(_parameter, parameter or [])) | ({"device": device} if device else {})
    typer.echo(f"Wrote {build_report(out, runs or [], study or [], parameters)}")


def summary(
    runs: Runs = None,
    as_json: Json = False,
    markdown: Markdown = False,
    full: Annotated[bool, typer.Option("--full", help="Every section of every run.")] = False,
    every_point: Annotated[bool, typer.Option("--all", help="--full, with each time.")] = False,
    fusion: Annotated[list[str] | None, typer.Option(help="Only its runs. Repeatable.")] = None,
    model: Annotated[str | None, typer.Option(help="Only runs of a model with this name.")] = None,
    device: Device = None,
) -> None:
    """Show the results in run files. With no argument, the recorded ones on one screen."""
    from fusedlib.evidence.run import load_runs
    from fusedlib.evidence.summary import Summary, selected
    from fusedlib.report.brief import brief_document
    from fusedlib.report.summary import summary_document

    one_form(as_json, markdown)
    found = Summary(selected(load_runs(runs or []), fusion or [], model), device=device)
    if as_json:
        typer.echo(json.dumps(found.to_json(), indent=1))
    elif runs or markdown or full or every_point or fusion or model:
        summary_document(found, every_point).print_as(markdown)
    else:
        brief_document(found).print()


def compare(
    a: Annotated[Path, typer.Argument(help="The earlier run file.")],
    b: Annotated[Path, typer.Argument(help="The later one.")],
    tolerance: Annotated[float, typer.Option(help="The change in time to let pass.")] = 0.03,
    fail: Annotated[
        bool, typer.Option("--fail-on-regression", help="Exit with status 1 if B regressed.")
    ] = False,
    markdown: Markdown = False,
) -> None:
    """Set two run files side by side."""
    from fusedlib.evidence import compare as evidence
    from fusedlib.evidence.run import load_run
    from fusedlib.report.summary import comparison_document

    runs = load_run(a), load_run(b)
    try:
        comparison = evidence.compare(*runs, tolerance)
    except InputError as error:
        raise InputError(f"{a} against {b}: {error}") from None
    comparison_document(*runs, comparison).print_as(markdown)
    if fail and comparison.regressed:
        raise typer.Exit(1)


def lab(
    jupyter: Annotated[
        list[str] | None, typer.Argument(help="After --, options for JupyterLab.")
    ] = None,
    folder: Annotated[Path, typer.Option(help="Where the copies go.")] = Path("notebooks"),
) -> None:
    """Copy the notebooks into a folder, keeping any that are there, and open JupyterLab on it."""
    _require("jupyterlab", "plotly")
    for source in sorted(NOTEBOOKS.glob("*.ipynb")):
        if not os.path.lexists(folder / source.name):
            write_text(folder / source.name, read_text(source))
            typer.echo(f"Copied {folder / source.name}")
    command = [sys.executable, "-m", "jupyterlab", f"--ServerApp.root_dir={folder}"]
    command += jupyter or []
    if sys.platform == "win32":  # its execv returns to the shell, and splits paths at spaces
        raise typer.Exit(subprocess.call(command))
    os.execv(sys.executable, command)


def _require(*modules: str) -> None:
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise Unavailable(
                f"{module} is missing. It comes with fusedlib's notebooks extra: "
                'in the checkout, run pip install ".[notebooks]"'
            )


def _parameter(text: str) -> tuple[str, Any]:
    """The value is read as YAML, and one with commas as a list."""
    import yaml

    name, equals, value = text.partition("=")
    if not equals:
        raise InputError(f"--parameter: {text!r} is not of the form NAME=VALUE")
    try:
        listed = "," in value and not value.startswith("[")
        parsed = yaml.safe_load(f"[{value}]" if listed else value)
    except yaml.YAMLError:
        raise InputError(f"--parameter {name}: cannot read the value {value!r}") from None
    return name, None if parsed == "None" else parsed
