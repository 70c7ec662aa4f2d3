"""Which results are set against each other, and which are repeats of one run."""

from collections.abc import Callable, Hashable

from fusedlib.errors import InputError
from fusedlib.evidence.readers import labels
from fusedlib.evidence.readers.arms import Entry, grouped, unsettled
from fusedlib.evidence.readers.names import TIME
from fusedlib.evidence.readers.result import Result

_STEADY = ("total_input_tokens", "total_output_tokens", "output_throughput", "request_throughput")
_STEADY_TIMES = (TIME, "mean_tpot_ms", "mean_e2el_ms", "mean_ttft_ms")
_WIDEST_SCATTER = 1.5


def distinct(entries: list[Entry], notes: list[str]) -> list[Entry]:
    """Each run once, though a folder may hold its JSON, its log and its samples."""
    kept, copies, first = [], [], dict[Hashable, Result]()
    for entry in (entry for entry in entries if entry.arm):
        result = entry.result
        keys = ("duration", "output_throughput", "mean_ttft_ms", "mean_tpot_ms")
        marks = [round(result.figures[key], 2) for key in keys if key in result.figures]
        marks += sorted(round(s.accuracy, 4) for n, s in result.scores.items() if n != "numeric")
        twin = first.setdefault((entry.arm, *marks), result)
        if (
            twin.file == result.file
            or differing([twin, result])
            or (result.figures and len(marks) < 3)
        ):
            kept.append(entry)
            continue
        twin.settings |= result.settings
        twin.figures, twin.date = result.figures | twin.figures, twin.date or result.date
        if any(score.answers for score in result.scores.values()):
            twin.scores = result.scores
        copies.append(f"{twin.name} and {result.name}")
    if copies:
        more = f", and {len(copies) - 1} more such pairs" if copies[1:] else ""
        notes.append(f"Two files that hold one run count once: {copies[0]}{more}.")
    return kept


def differing(results: list[Result]) -> list[str]:
    """The settings for which these results state different values."""
    stated: dict[str, set[float | str]] = {}
    for result in results:
        for key, value in result.settings.items():
            stated.setdefault(key, set()).add(value)
    return [key for key, values in stated.items() if len(values) > 1]


def workloads(entries: list[Entry]) -> list[list[Entry]]:
    """The finest split that sets off runs against on runs. What has no partner stands alone."""
    _labels_as_sections(entries)
    groups, rest = list[list[Entry]](), entries
    for level in range(4):
        if level == 3 and groups:
            break
        found = grouped(rest, _key(level, rest))
        groups += [group for group in found if _has_both(group)]
        rest = [entry for group in found if not _has_both(group) for entry in group]
    groups += grouped(rest, _key(0, rest))
    for group in groups:
        for arm in ("off", "on"):
            _require_repeats([entry for entry in group if entry.arm == arm and not entry.listed])
    return sorted(groups, key=lambda group: min(entry.number for entry in group))


def require_one_workload(group: list[Entry]) -> None:
    """Refuse to pool unnumbered runs that lie as far apart in both arms as workloads do."""
    if all(entry.listed or entry.result.round is not None for entry in group):
        return
    arms = [[e.result.figures for e in group if e.arm == arm] for arm in ("off", "on")]
    known = [k for k in (*_STEADY, *_STEADY_TIMES) if all(k in e.result.figures for e in group)]
    for key in [key for key in known if key in _STEADY] or known[:1]:
        seen = [[figures[key] for figures in arm] for arm in arms if arm]
        if all(max(got) > _WIDEST_SCATTER * min(got) > 0 for got in seen):
            raise InputError(
                f"{group[0].result.file}: {key} runs from {min(seen[0]):g} to {max(seen[0]):g} "
                "within one arm, so these look like different workloads. Give each a heading or a "
                "column on the left; if they are repeats, number the runs or pass --paired"
            )


def _key(level: int, entries: list[Entry]) -> Callable[[Result], Hashable]:
    """What the results of one comparison share. Each level asks less than the one before."""
    stated = [set(entry.result.settings) for entry in entries]
    common = sorted(set.intersection(*stated) if stated else ())
    keys: list[Callable[[Result], Hashable]] = [
        lambda r: (r.section, frozenset(r.settings.items()), frozenset(r.offered)),
        lambda r: (r.section, *(r.settings[key] for key in common)),
        lambda r: (r.settings.get("task"), *(r.settings[key] for key in common)),
        lambda r: r.settings.get("task"),
    ]
    return keys[level]


def _has_both(group: list[Entry]) -> bool:
    return len({entry.arm for entry in group}) == 2


def _labels_as_sections(entries: list[Entry]) -> None:
    """A label that both arms have names no arm: it tells their workloads apart."""
    off, on = ({e.result.label for e in entries if e.arm == arm} for arm in ("off", "on"))
    shared = set() if labels.are_repeats(off & on) else off & on
    for result in (entry.result for entry in entries if entry.result.label in shared):
        result.label, result.section = "", (*result.section, result.label)


def _require_repeats(arm: list[Entry]) -> None:
    """Refuse to pool results whose words differ in more than a run's number.

    The log of each run may have its own text far above its figures, and that is allowed.
    """
    results = [entry.result for entry in arm]
    logs = len({result.file for result in results}) == len(results)
    names: dict[str, set[str]] = {}
    for result in results:
        own = [f"={result.label}"] if result.label else []
        own += [] if logs else [f" ={' '.join(result.section)}"]
        for key, _, value in (tag.partition("=") for tag in (*own, *result.tags)):
            names.setdefault(key, set()).add(value)
    if not all(map(labels.are_repeats, names.values())):
        raise unsettled(f"results with different labels would share the {arm[0].arm} arm", arm)
