"""The command that starts a study of a user's own op."""

import keyword
import os
import re
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from fusedlib.errors import InputError
from fusedlib.evidence.files import read_text, write_text
from fusedlib.evidence.fingerprint import built_in_hash
from fusedlib.evidence.kernel_records import LAYOUTS
from fusedlib.evidence.model_records import MODEL_STUDIES
from fusedlib.paths import PACKAGE

_PLACEHOLDER = "my_op"


def new(
    name: Annotated[str, typer.Argument(help="The op's name, as in silu_mul.")],
    folder: Annotated[Path, typer.Option(help="Where the files go.")] = Path(),
    quantize: Annotated[
        bool, typer.Option("--quantize", help="Start from an op that gives FP8 codes and scales.")
    ] = False,
) -> None:
    """Write a working study of a new op: kernel, reference, Fusion, notebook and test."""
    if not re.fullmatch(r"[A-Za-z]\w{0,39}", name, re.ASCII) or keyword.iskeyword(name):
        raise InputError(f"name: {name!r} must be a Python name of up to 40 letters, digits and _")
    homes = [PACKAGE / "template", *[PACKAGE / "template" / "quantized"] * quantize]
    sources = [path for home in homes for path in sorted(home.glob(f"*{_PLACEHOLDER}*"))]
    targets = {folder / path.name.replace(_PLACEHOLDER, name): path for path in sources}
    if existing := [str(target) for target in targets if os.path.lexists(target)]:
        raise InputError(f"nothing was written, since these exist: {', '.join(existing)}")
    module = find_spec(name)
    if name in (*MODEL_STUDIES, LAYOUTS) or built_in_hash(name) or (module and module.origin):
        raise InputError(f"name: fusedlib or an installed module already uses {name!r}")
    for target, source in targets.items():
        write_text(target, read_text(source).replace(_PLACEHOLDER, name))
        typer.echo(f"Wrote {target}")
    typer.echo(f"Next, in that folder: fusedlib check {name}:FUSION")
