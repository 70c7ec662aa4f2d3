"""What fusing could save in a traced step, class by class."""

from typing import NamedTuple

from fusedlib.advice.kernels import GLUE
from fusedlib.advice.step import TracedStep


class Saving(NamedTuple):
    kind: str
    us: float
    launches: int
    floor_us: float | None
    at_most_us: float | None
    """None where that is unknown, or where fusing does not help."""


def savings(step: TracedStep, floors: dict[str, float]) -> list[Saving]:
    """The largest first. Glue could vanish into its neighbours, and the rest reach its floor."""
    found = []
    for kind, us in step.classes.items():
        floor = floors.get(kind) or None
        most = None if floor is None else max(us - floor, 0)
        most = us if kind in GLUE else step.launch_gaps_us if kind == "idle" else most
        launches = sum(kernel.kind == kind for kernel in step.kernels)
        found.append(Saving(kind, us, launches, floor, most))
    return sorted(found, key=lambda row: (-(row.at_most_us or 0), -row.us))
