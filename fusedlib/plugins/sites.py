"""What a plugin says about its work: each place that it fused, or left and why."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from fusedlib.errors import InputError

_PLACES_SHOWN = 3


class Site(NamedTuple):
    fusion: str
    where: str
    reason: str | None = None
    """Why it was left; None if it was fused."""


class Left(Exception):
    """A site stays unfused. The message says why."""


def leave_if(reasons: dict[str, object]) -> None:
    for reason, holds in reasons.items():
        if holds:
            raise Left(reason)


class Report(list[Site]):
    @property
    def fused(self) -> list[Site]:
        return [site for site in self if site.reason is None]

    @property
    def left(self) -> list[Site]:
        return [site for site in self if site.reason is not None]

    def launched(self, calls: Counter[tuple[str, str]], why_not: str) -> "Report":
        """A hook may never be called, so the sites of a fusion that never ran count as left."""
        ran = {fusion for fusion, _ in +calls}
        return Report(
            s if s.reason or s.fusion in ran else s._replace(reason=why_not) for s in self
        )

    def __repr__(self) -> str:
        places = defaultdict(list)
        for site in self.fused + self.left:
            places[site.fusion, site.reason].append(site.where)
        lines = [] if self.fused else ["Nothing was fused."]
        for (fusion, reason), found in places.items():
            shown = ", ".join(found[:_PLACES_SHOWN]) + ", ..." * (len(found) > _PLACES_SHOWN)
            line = f"{fusion}: {'left' if reason else 'fused'} {len(found)} ({shown})"
            lines.append(f"{line}: {reason}" if reason else line)
        return "\n".join(lines)


def chosen(fusions: str | Iterable[str] | None, known: Sequence[str]) -> list[str]:
    """The fusions that were asked for, in the order of `known`; by default, all of those."""
    names = [fusions] if isinstance(fusions, str) else list(known if fusions is None else fusions)
    if not names or any(name not in known for name in names):
        raise InputError(f"fusions must be one or more of {', '.join(known)}; got {names}")
    return [name for name in known if name in names]
