"""Decides which results are the off arm and which the on arm, or says what would settle it."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fusedlib.errors import InputError
from fusedlib.evidence.readers.labels import Arm, arm_of, stem
from fusedlib.evidence.readers.result import Result, quotable

_OTHER: dict[Arm, Arm] = {"off": "on", "on": "off"}
_LISTED = 16
_SHOWN = ("num_prompts", "request_rate", "random_input_len", "random_output_len")


@dataclass
class Entry:
    """A result with its place among all that were read."""

    result: Result
    number: int
    source: int
    arm: Arm | None = None
    chosen: bool = False
    """The user named it with --off or --on."""

    @property
    def names(self) -> list[str]:
        """All that it may be called, most telling first."""
        result = self.result
        paths = [result.file.stem, *reversed(result.file.parts), str(result.file)]
        return [result.label, *result.tags, *paths, result.section]

    @property
    def title(self) -> str:
        result = self.result
        line = f" line {result.line}" if result.line > 1 else ""
        return quotable(result.label or "/".join(result.file.parts[-2:]) + line)


def matching(entries: Sequence[Entry], label: str, option: str) -> set[int]:
    """The numbers of the entries called `label`, or else of those that have it as a word."""
    wanted = label.strip().lower()
    if wanted.removeprefix("#") in (numbers := {str(entry.number) for entry in entries}):
        return {int(text) for text in numbers & {wanted.removeprefix("#")}}
    among = re.compile(rf"(?<![^\W_]){re.escape(wanted)}(?![^\W_]|\.\d)")
    names = {e.number: [name.lower() for name in (*e.names, *_settings(e))] for e in entries}
    exact = [n for n, own in names.items() if any(wanted in (t, t.partition("=")[2]) for t in own)]
    loose = [n for n, own in names.items() if any(map(among.search, own))]
    if not wanted or not (exact or loose):
        raise unsettled(f"{option} {quotable(label)!r} matches no result", entries)
    return set(exact or loose)


def assign(
    entries: Sequence[Entry], picked: dict[Arm, set[int]], two_sources: bool, notes: list[str]
) -> None:
    """Set the arm of the serving runs, or of the evaluations. One that is left out keeps None."""
    if any(entry.number in numbers for entry in entries for numbers in picked.values()):
        _by_option(entries, picked, notes)
    elif not (two_sources and _by_position(entries)):
        _by_label(entries, notes)
    arms: dict[object, Arm | None] = {}
    for entry in entries:
        result = entry.result
        if entry.arm and isinstance(result.file, Path):
            place = (result.file.resolve(), result.index)
            if arms.setdefault(place, entry.arm) != entry.arm:
                raise InputError(f"{result.file}: the same results are in both arms")


def require_alike(arm: Sequence[Entry]) -> None:
    """Refuse to pool results as repeats when their labels differ in more than a number."""
    results = [entry.result for entry in arm if not entry.chosen]
    tags = [tag.partition("=") for r in results for tag in (f"={r.label}", *r.tags)]
    kinds = {(key, stem(value)) for key, _, value in tags if stem(value)}
    if len(kinds) > len(dict(kinds)):
        raise unsettled(f"results with different labels would share the {arm[0].arm} arm", arm)


def unsettled(problem: str, entries: Sequence[Entry]) -> InputError:
    """The error that lists the results and names the options that choose among them."""
    lines = []
    for entry in entries[:_LISTED]:
        result = entry.result
        words = [quotable(text) for text in (result.label, result.section) if text]
        about = ", ".join([*map(repr, words), f"{result.file} line {result.line}"])
        about += "".join(f", {s}" for s in _settings(entry) if s.partition("=")[0] in _SHOWN)
        lines.append(f"  {entry.number}: {about}")
    if len(entries) > _LISTED:
        lines.append(f"  and {len(entries) - _LISTED} more")
    tags = Counter(tag for entry in entries for tag in set(entry.result.tags))
    keys = {quotable(tag.partition("=")[0]) for tag, count in tags.items() if count < len(entries)}
    if keys:
        lines.append(f"They differ in {', '.join(sorted(keys)[:8])}: KEY=VALUE is a label too.")
    fix = "Name the arms with --off and --on, by label or by number, or narrow them with --only."
    return InputError("\n".join([f"{problem}. {fix}", *lines]))


def _settings(entry: Entry) -> list[str]:
    settings = entry.result.settings.items()
    return [f"{k}={v}" if isinstance(v, str) else f"{k}={v:g}" for k, v in settings]


def _by_option(entries: Sequence[Entry], picked: dict[Arm, set[int]], notes: list[str]) -> None:
    for entry in entries:
        arms = [arm for arm, numbers in picked.items() if entry.number in numbers]
        if len(arms) > 1:
            raise unsettled(f"--off and --on both match result {entry.number}", entries)
        if arms:
            entry.arm, entry.chosen = arms[0], True
        elif len(picked) == 1:
            entry.arm = _OTHER[next(iter(picked))]
    if left := sum(entry.arm is None for entry in entries):
        notes.append(f"Left out: {left} of the results match neither --off nor --on.")


def _by_position(entries: Sequence[Entry]) -> bool:
    """OFF, then ON; unless a file labels both arms itself, or the other has no such results."""
    sides = [[entry for entry in entries if entry.source == source] for source in (0, 1)]
    if any({"off", "on"} <= {arm_of(entry.result.label) for entry in side} for side in sides):
        return False
    if not all(sides) and len(entries) > 1:
        return False
    said = _said(entries)
    if all(sides) and all(said[e.number] == ("on", "off")[e.source] for e in entries):
        raise unsettled("OFF comes first, but the labels say that the on arm does", entries)
    for entry in entries:
        entry.arm = "on" if entry.source else "off"
    return True


def _by_label(entries: Sequence[Entry], notes: list[str]) -> None:
    said = _said(entries)
    for entry in entries:
        entry.arm = said[entry.number]
    named = {entry.arm for entry in entries if entry.arm}
    rest = [entry for entry in entries if not entry.arm]
    if not rest:
        return
    others = {stem(entry.result.label or entry.result.file.stem) for entry in rest}
    labelled = {bool(entry.result.label) for entry in entries}
    workloads = {frozenset(entry.result.settings.items()) for entry in entries}
    models = {entry.result.settings.get("model_id") for entry in entries}
    if len(named) == len(others) == len(labelled) == 1:
        arm = _OTHER[named.pop()]
        notes.append(f"{rest[0].title!r} is taken as {arm}, since the other arm is named.")
        for entry in rest:
            entry.arm = arm
    elif named or len(workloads) < len(entries):
        raise unsettled("the arms cannot be told apart", entries)
    else:
        for entry in entries:
            entry.arm = "on"
        if len(entries) == 2 and len(models) == 1 and _settings_clash(*entries):
            entries[0].arm = "off"
            notes.append(
                "Nothing names the arms. They are in file order: either gives this verdict."
            )


def _settings_clash(first: Entry, second: Entry) -> bool:
    a, b = first.result.settings, second.result.settings
    return a.get("task") == b.get("task") and any(a[key] != b[key] for key in a.keys() & b.keys())


def _said(entries: Sequence[Entry]) -> dict[int, Arm | None]:
    """The arm that each entry's names give. A name that all of them share tells none apart."""
    shared = set.intersection(*(set(entry.names) for entry in entries))
    said: dict[int, Arm | None] = {}
    for entry in entries:
        result = entry.result
        switches = [tag for tag in result.tags if tag.partition("=")[2].isalpha()]
        names = [result.label, *switches, result.file.stem, *reversed(result.file.parts[:-1])]
        arms = (arm_of(name.rpartition("=")[2]) for name in names if name not in shared)
        own = result.label or (result.file.stem if len(entries) == 1 else "")
        said[entry.number] = next(filter(None, arms), None) or arm_of(own)
    return said
