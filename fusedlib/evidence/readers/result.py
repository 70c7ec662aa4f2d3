"""What every reader gives: runs with the words that stood around them, and what was not read."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import PurePath

from fusedlib.evidence.accuracy import Score
from fusedlib.evidence.readers.names import SCORES, SETTINGS, Name
from fusedlib.evidence.readers.values import Number

_MOST_NOTES, _MOST_PLACES = 40, 12


@dataclass
class Result:
    """A timed run has figures; an evaluation has scores."""

    line: int
    label: str = ""
    """The one title or heading that may name the arm."""
    section: tuple[str, ...] = ()
    """The other titles and headings. Results under different ones are not repeats."""
    tags: tuple[str, ...] = ()
    """Other fields as "key=value". They can be matched, but may be private."""
    settings: dict[str, float | str] = field(default_factory=dict)
    figures: dict[str, float] = field(default_factory=dict)
    """Under the keys of `vllm bench serve`'s JSON."""
    resolution: dict[str, float] = field(default_factory=dict)
    """One unit of each figure's last printed digit."""
    scores: dict[str, Score] = field(default_factory=dict)
    offered: set[str] = field(default_factory=set)
    """The metrics that its table has a cell for, even an empty one."""
    claims: list[Number] = field(default_factory=list)
    """The speed-ups printed beside it."""
    date: str = ""
    launch: str = ""
    """Which start of the server it came from, where its file says so."""
    round: int | None = None
    file: PurePath = field(default_factory=PurePath)
    name: str = ""
    """The file as an audit shows it."""
    table: int = 0
    """The line on which its table or JSON value starts."""
    index: int = 0
    """Its place among the file's results."""

    def add(self, name: Name, number: Number) -> None:
        """A concurrency is the client's cap if it is printed whole, and else a measured mean."""
        key = "max_concurrency" if name.key == "concurrency" and number.step == 1 else name.key
        if key in SCORES:
            self.scores[key] = Score(number.value, number.error, number.problems)
        elif key in SETTINGS:
            self.settings[key] = number.value
        else:
            self.figures[key], self.resolution[key] = number.value, number.step


class Unread:
    """Every figure that an audit passes over: why, and where."""

    def __init__(self) -> None:
        self.places: dict[str, dict[str, set[int]]] = {}
        self.file = ""

    def add(self, why: str, *lines: int) -> None:
        self.places.setdefault(why, {}).setdefault(self.file, set()).update(lines)

    def notes(self) -> Iterator[str]:
        for why, files in list(self.places.items())[:_MOST_NOTES]:
            places = [f"{file}{_lines(lines)}" for file, lines in files.items()]
            yield f"Not read: {_some(places, '; ')}: {why}."
        if len(self.places) > _MOST_NOTES:
            yield f"Not read: {len(self.places) - _MOST_NOTES:,} more rows, columns or fields."


def _lines(lines: set[int]) -> str:
    starts, ends = (sorted(n for n in lines if n + step not in lines) for step in (-1, 1))
    spans = [f"{a}" if a == b else f"{a} to {b}" for a, b in zip(starts, ends, strict=True)]
    return f", line{'s' * (len(lines) > 1)} {_some(spans, ', ')}" if lines else ""


def _some(items: list[str], separator: str) -> str:
    more = len(items) - _MOST_PLACES
    return separator.join(items[:_MOST_PLACES]) + (f" and {more:,} more" if more > 0 else "")
