"""What a benchmark's raw samples say: each library's time, and ours against the others'."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import geometric_mean

from fusedlib.evidence.kernel_records import OURS, YOURS, Bench, Mode, Timing
from fusedlib.evidence.statistics import Estimate, median

DECODE_TOKENS = 64
"""Up to this many tokens a call counts as a decode step's."""
LOSS = 0.03
"""Taking this much longer than the fastest peer counts as a loss."""


@dataclass(frozen=True)
class Point:
    """One input's median microseconds, for the fastest variant of each library."""

    fusion: str
    timing: Timing
    floor_us: float
    """What the fewest bytes take at the copy bandwidth of the same run."""
    us: dict[str, Estimate]

    @property
    def subject(self) -> str:
        return subject(self.timing)

    @property
    def fastest_peer(self) -> str | None:
        peers = [name for name in self.us if name != self.subject]
        return min(peers, key=lambda name: self.us[name].value, default=None)

    @property
    def is_loss(self) -> bool:
        peer = self.fastest_peer
        if peer is None or self.subject not in self.us:
            return False
        return self.us[self.subject].value > self.us[peer].value + LOSS * abs(self.us[peer].value)

    @property
    def bandwidth_share(self) -> float | None:
        ours = self.us.get(self.subject)
        return self.floor_us / ours.value if ours and ours.value > 0 else None

    @property
    def below_floor(self) -> list[str]:
        """The libraries that seem to move their bytes faster than a copy does."""
        return [name for name, time in self.us.items() if time.value < self.floor_us]

    def speedup(self, peer: str | None = None) -> Estimate | None:
        """A peer's time over ours; by default the fastest peer's."""
        theirs, ours = self.us.get(peer or self.fastest_peer or ""), self.us.get(self.subject)
        return ratio(theirs, ours) if theirs and ours else None


def subject(timing: Timing) -> str:
    """The arm under study: a user's kernel where the run has one, and else fusedlib's."""
    return YOURS if YOURS in timing.us | timing.missing else OURS


def points(fusion: str, bench: Bench) -> list[Point]:
    return [
        Point(fusion, timing, timing.bytes / bench.copy_bytes_per_us, by_library(timing.us))
        for timing in bench.timings
    ]


def by_library(us: Mapping[str, Sequence[float]]) -> dict[str, Estimate]:
    slowest_first = sorted(us, key=lambda arm: -median(us[arm]).value)
    return {arm.partition("/")[0]: median(us[arm]) for arm in slowest_first}


def ratio(top: Estimate, bottom: Estimate) -> Estimate | None:
    """The ratio of two times. Its interval spans both of theirs, so it errs on the wide side.

    A time between GEMMs is a difference, which noise can push to 0 or below. It then has no ratio.
    """
    if min(top.value, bottom.value) <= 0:
        return None
    a, b = top.interval, bottom.interval
    interval = (a[0] / b[1], a[1] / b[0]) if a and b and min(a[0], b[0]) > 0 else None
    return Estimate(top.value / bottom.value, interval)


def in_mode(found: Sequence[Point], mode: Mode) -> list[Point]:
    return [point for point in found if point.timing.mode == mode]


def decode_speedups(found: Sequence[Point], peer: str | None = None) -> list[Estimate]:
    """The speed-up at each decode size at which the peer was timed."""
    small = [point for point in found if point.timing.tokens <= DECODE_TOKENS]
    return [speedup for point in small if (speedup := point.speedup(peer))]


def geomean(ratios: Sequence[Estimate]) -> Estimate | None:
    """The geometric mean of ratios, and of the ends of their intervals."""
    if not ratios:
        return None
    value = geometric_mean(found.value for found in ratios)
    intervals = [found.interval for found in ratios if found.interval]
    if len(intervals) < len(ratios):
        return Estimate(value)
    low, high = map(geometric_mean, zip(*intervals, strict=True))
    return Estimate(value, (low, high))


def at_largest(found: Sequence[Point]) -> list[Point]:
    most = max((point.timing.tokens for point in found), default=0)
    return [point for point in found if point.timing.tokens == most]
