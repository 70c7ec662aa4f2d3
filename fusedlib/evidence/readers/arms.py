"""Decides which results are the off arm and which the on arm, or asks."""

import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from fusedlib.errors import InputError
from fusedlib.evidence.readers import labels
from fusedlib.evidence.readers.labels import OTHER, Arm
from fusedlib.evidence.readers.names import SETTINGS
from fusedlib.evidence.readers.quoting import quotable
from fusedlib.evidence.readers.result import Result

_LISTED = 16
_FACTS = {*SETTINGS, "model_id", "task", "dataset_name"}
"""Settings that make another workload, even where the user calls them arms."""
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
    listed: bool = False
    """It is one of several that the user named for its arm, and so a repeat by their word."""

    @property
    def names(self) -> list[str]:
        """All that it may be called, in lower case."""
        result = self.result
        paths = [result.file.stem, *result.file.parts, str(result.file)]
        names = [result.label, *result.tags, *paths, *result.section, *_settings(result)]
        return [name.lower() for name in names]

    @property
    def title(self) -> str:
        result = self.result
        line = f" line {result.line}" if result.line > 1 else ""
        return quotable(result.label) or result.name + line


def grouped(entries: Iterable[Entry], key: Callable[[Result], Hashable]) -> list[list[Entry]]:
    groups: dict[Hashable, list[Entry]] = {}
    for entry in entries:
        groups.setdefault(key(entry.result), []).append(entry)
    return list(groups.values())


def matching(entries: Sequence[Entry], label: str, option: str) -> list[Entry]:
    """The entries with this number or name, or else those that have it as a word."""
    wanted = label.strip().lower()
    names = {entry.number: set(entry.names) for entry in entries}
    shared = set.intersection(*names.values())

    def called(entry: Entry) -> bool:
        return any(wanted in (n, n.partition("=")[2]) for n in names[entry.number] - shared)

    found = (
        [entry for entry in entries if str(entry.number) == wanted.removeprefix("#")]
        or [entry for entry in entries if called(entry)]
        or [e for e in entries if _has_word(e.result.label, wanted)]
        or [e for e in entries if any(_has_word(name, wanted) for name in e.names)]
    )
    if not wanted or not found:
        raise unsettled(f"{option} {quotable(label)!r} matches no result", entries)
    return found


def choose(entries: Sequence[Entry], options: dict[Arm, list[str]]) -> None:
    """Apply --off and --on. What names an arm no longer tells workloads apart."""
    picks = [
        (arm, label.strip().lower(), matching(entries, label, f"--{arm}"))
        for arm, given in options.items()
        for label in given
    ]
    for arm, wanted, found in picks:
        for entry in found:
            if entry.arm == OTHER[arm]:
                raise unsettled(f"--off and --on both match result {entry.number}", entries)
            entry.arm, entry.chosen = arm, True
            entry.listed = len(options[arm]) > 1
            _relabel(entry.result, wanted)
        if (key := wanted.partition("=")[0]) not in _FACTS:
            for entry in entries:
                entry.result.settings.pop(key, None)


def assign(
    entries: Sequence[Entry], given: Sequence[Arm], two_sources: bool, notes: list[str]
) -> None:
    """Set the arm of the timed runs, or of the evaluations. One that is left out keeps None.

    given: the arms that the user named.
    """
    if any(entry.chosen for entry in entries):
        rest = [entry for entry in entries if not entry.chosen]
        for entry in rest if len(given) == 1 else ():
            entry.arm = OTHER[given[0]]
        if rest and len(given) == 2:
            notes.append(f"Left out: {len(rest)} of the results match neither --off nor --on.")
    elif not (two_sources and _by_position(entries)):
        _by_name(entries, notes)
    arms: dict[object, Arm | None] = {}
    for entry in entries:
        result = entry.result
        if entry.arm and isinstance(result.file, Path):
            place = (result.file.resolve(), result.index)
            if arms.setdefault(place, entry.arm) != entry.arm:
                raise InputError(f"{result.file}: the same results are in both arms")


def unsettled(problem: str, entries: Sequence[Entry]) -> InputError:
    """The question that lists the results and names the options that choose among them."""
    lines = []
    for entry in entries[:_LISTED]:
        result = entry.result
        words = [quotable(text) for text in (result.label, *result.section[-2:]) if text]
        about = ", ".join([*map(repr, words), f"{result.file} line {result.line}"])
        about += "".join(f", {s}" for s in _settings(result) if s.partition("=")[0] in _SHOWN)
        lines.append(f"  {entry.number}: {about}")
    if len(entries) > _LISTED:
        lines.append(f"  and {len(entries) - _LISTED} more")
    tags = Counter(tag for entry in entries for tag in set(entry.result.tags))
    keys = {quotable(tag.partition("=")[0]) for tag, count in tags.items() if count < len(entries)}
    if keys:
        lines.append(f"They differ in {', '.join(sorted(keys)[:8])}: KEY=VALUE is a label too.")
    fix = "Name the arms with --off and --on, by label or by number, or narrow them with --only."
    return InputError("\n".join([f"{problem}. {fix}", *lines]))


def _has_word(text: str, word: str) -> re.Match[str] | None:
    return re.search(rf"(?<![^\W_]){re.escape(word)}(?![^\W_]|\.\d)", text, re.IGNORECASE)


def _relabel(result: Result, wanted: str) -> None:
    """Make the words that the user named the label: of "V1 after", the section keeps "V1"."""
    texts = [*result.section, result.label]
    for place, text in reversed(list(enumerate(texts))):
        if match := _has_word(text, wanted):
            rest = f"{text[: match.start()]} {text[match.end() :]}".strip(" _-,()")
            texts[place] = "" if rest.isdigit() else rest
            result.label, result.section = match[0], tuple(filter(None, texts))
            return


def _settings(result: Result) -> list[str]:
    return [f"{k}={v}" if isinstance(v, str) else f"{k}={v:g}" for k, v in result.settings.items()]


def _by_position(entries: Sequence[Entry]) -> bool:
    """OFF, then ON; unless a source labels both arms itself, or the other has no such results."""
    sides = [[entry for entry in entries if entry.source == source] for source in (0, 1)]
    if any(len(set(_said(side, []).values())) == 2 for side in sides):
        return False
    if not all(sides) and len(entries) > 1:
        return False
    said = _said(entries, None)
    if all(sides) and any(said.get(e.number) == ("on", "off")[e.source] for e in entries):
        raise unsettled("OFF comes first and ON second, but the names say otherwise", entries)
    for entry in entries:
        entry.arm = said.get(entry.number) or ("on" if entry.source else "off")
    return True


def _by_name(entries: Sequence[Entry], notes: list[str]) -> None:
    said = _said(entries, notes)
    workloads = grouped(entries, lambda r: frozenset(r.settings.items()))
    alike = all(labels.are_repeats([_words(entry) for entry in same]) for same in workloads)
    if len(said) == len(entries) and (len(set(said.values())) == 2 or alike):
        for entry in entries:
            entry.arm = said[entry.number]
        return
    if said or len(workloads) < len(entries):
        raise unsettled("the arms cannot be told apart", entries)
    for entry in entries:
        entry.arm = "on"
    a, b = entries[0].result.settings, entries[-1].result.settings
    same = all(a.get(key) == b.get(key) for key in ("model_id", "task"))
    if len(entries) == 2 and same and any(a[key] != b[key] for key in a.keys() & b.keys()):
        entries[0].arm = "off"
        notes.append("Nothing names the arms. They are in file order: either gives this verdict.")


def _words(entry: Entry) -> str:
    return " ".join([*entry.result.section, entry.result.label])


def _said(entries: Sequence[Entry], notes: list[str] | None) -> dict[int, Arm]:
    """The arm that each entry's names give. With `notes`, also by elimination."""
    said: dict[int, Arm] = {}
    for scope, name in _side_by_side(entries):
        if all(entry.number in said for entry in scope):
            continue
        arms, other = labels.arms_of({name(entry.result) for entry in scope})
        if other and notes is None:
            arms = {label: arm for label, arm in arms.items() if arm != arms[other]}
        note = f"{quotable(other)!r} is taken as {arms.get(other)}, since the other arm is named."
        if other and notes is not None and note not in notes:
            notes.append(note)
        for entry in scope:
            if arm := arms.get(name(entry.result)):
                said.setdefault(entry.number, arm)
    return said


def _side_by_side(
    entries: Sequence[Entry],
) -> Iterator[tuple[Sequence[Entry], Callable[[Result], str]]]:
    """Results whose names are read against each other, and which name: the nearest first."""
    scopes: list[Callable[[Result], Hashable]] = [
        lambda r: (r.file, r.table),
        lambda r: (r.file, r.section),
        lambda r: None,
    ]
    for key in scopes:
        yield from ((scope, lambda r: r.label) for scope in grouped(entries, key))
    if len(entries) == 1:
        yield entries, lambda r: r.file.stem
    names: list[Callable[[Result], str]] = [_switch, lambda r: r.file.stem]
    deepest = max((len(entry.result.file.parts) for entry in entries), default=0)
    names += [_folder(up) for up in range(2, deepest + 1)]
    for name in names:  # a name that all share, such as the folder "main", tells none apart
        if len({name(entry.result) for entry in entries}) > 1:
            yield entries, name


def _folder(up: int) -> Callable[[Result], str]:
    return lambda result: "".join(result.file.parts[-up:][:1])


def _switch(result: Result) -> str:
    """The metadata whose value is an arm, as in "fusion=on"."""
    pairs = (tag.partition("=") for tag in result.tags)
    return " ".join(f"{key} {value}" for key, _, value in pairs if labels.arm_of(value))
