"""Every op's `Fusion`, by name."""

from importlib import import_module
from importlib.util import find_spec

from fusedlib.errors import InputError
from fusedlib.fusions import Fusion
from fusedlib.loading import load
from fusedlib.ops import OPS

FUSIONS: dict[str, Fusion] = {
    name: import_module(cases).FUSION
    for name in OPS
    if find_spec(cases := f"fusedlib.ops.{name}.cases")
}


def find_fusion(fusion: str | Fusion) -> Fusion:
    """A built-in fusion by its name, or a user's own: the value, or "module:NAME"."""
    if isinstance(fusion, str) and ":" in fusion:
        if not isinstance(found := load(fusion), Fusion):
            raise InputError(f"{fusion} is a {type(found).__name__}, not a Fusion")
        return found
    if isinstance(fusion, Fusion):
        return fusion
    if not isinstance(fusion, str) or fusion not in FUSIONS:
        known = ", ".join(FUSIONS)
        raise InputError(f"fusion must be one of {known}, or module:NAME; got {fusion!r}")
    return FUSIONS[fusion]
