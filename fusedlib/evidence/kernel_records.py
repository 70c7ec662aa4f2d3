"""What a run file holds about a kernel on its own: checks and raw timing samples."""

from dataclasses import dataclass, field
from typing import Literal

Mode = Literal["alone", "between_gemms"]

OURS = "fusedlib"
"""The arm under study. Any other arm is a peer, named "library" or "library/variant"."""
COMPILED = f"{OURS}/compiled"
"""The same op, called through torch.compile."""
YOURS = "yours"
"""A user's own kernel. Where it was timed it is the arm under study, and OURS is one more peer."""
LAYOUTS = "layouts"
"""Stands for the fusion in a run that times every op on untuned shapes and layouts."""


@dataclass(frozen=True)
class Check:
    """One back end on one input, judged against the float64 oracle."""

    backend: str
    case: str
    input: str
    """The awkward input that was applied, or "plain"."""
    tokens: int
    status: Literal["passed", "failed", "skipped"]
    error: float | None = None
    """The worst error as a share of what is allowed: above 1 fails."""
    detail: str = ""
    """Where and how it failed, or why it was skipped."""
    shape: str = ""
    """On plain input, each argument: a tensor's dtype and shape, or an option's value."""
    tolerance: str = ""
    """On plain input, what the judge allows each output."""


@dataclass(frozen=True)
class Timing:
    """Every arm on one input. Sample i of each arm comes from the same interleaved round."""

    case: str
    tokens: int
    mode: Mode
    bytes: int
    """The fewest bytes that one call must read and write."""
    us: dict[str, list[float]]
    missing: dict[str, str] = field(default_factory=dict)
    """Why each arm that is absent from `us` was not timed."""

    def __post_init__(self) -> None:
        if self.tokens < 1 or self.bytes < 1:
            raise ValueError("a timing needs at least one token and one byte")
        # Between GEMMs a sample is a difference, which noise can push below zero.
        check_samples(self.us, positive=self.mode == "alone")


@dataclass(frozen=True)
class HostCost:
    """Host microseconds per call with no CUDA graph.

    Arms: "fusedlib" (eager), "fusedlib/compiled", "triton" (a bare launch of our kernel on
    ready-made outputs) and the peers.
    """

    case: str
    us: dict[str, list[float]]

    def __post_init__(self) -> None:
        check_samples(self.us)


@dataclass(frozen=True)
class Bench:
    """A microbenchmark, with the ceiling that was measured beside it."""

    copy_bytes_per_us: float
    """Copy bandwidth, counting bytes read and bytes written."""
    timings: list[Timing]
    host: HostCost | None = None

    def __post_init__(self) -> None:
        if self.copy_bytes_per_us <= 0:
            raise ValueError("the copy bandwidth must be positive")


@dataclass(frozen=True)
class LaunchCount:
    """fusedlib's launches in one CUDA graph, and how many use programmatic dependent launch."""

    early: int
    total: int
    late: list[str] = field(default_factory=list)
    """The kernels, after the first launch, that had to wait for another kernel to end."""
    drained: int = 0
    """Launches that go without PDL by design."""

    @property
    def breaks(self) -> int:
        return max(self.total - self.early - self.drained - 1, 0)

    def __str__(self) -> str:
        counts = f"{self.early} of {self.total} launches use PDL"
        if not (self.early and self.breaks):
            return counts
        places = "1 place" if self.breaks == 1 else f"{self.breaks} places"
        return f"{counts}: the chain is broken in {places}, before {', '.join(self.late)}"


def check_samples(us: dict[str, list[float]], positive: bool = True) -> None:
    """Raise ValueError, which a reader reports with the file's name, unless the rounds pair up."""
    if len(lengths := {len(samples) for samples in us.values()}) != 1 or 0 in lengths:
        raise ValueError("every arm needs the same number of samples, and at least one")
    if positive and min(map(min, us.values())) <= 0:
        raise ValueError("a time must be positive")
