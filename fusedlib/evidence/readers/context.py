"""What the lines above a table say about it: headings, and the commands that produced it."""

import re
from dataclasses import dataclass, field, replace

from fusedlib.evidence.readers import labels, values
from fusedlib.evidence.readers.names import SETTINGS, metric
from fusedlib.evidence.readers.result import Result, Unread
from fusedlib.evidence.readers.scan import Lines

_MODEL = re.compile(
    r"(?:\bpretrained'?(?:=|: ')|[(, ]model=|--model(?:-path)?[ =](?!vllm\b|sglang\b|hf\b|local-)"
    r"|\bvllm serve )['\"]?([\w./~][\w./~-]{1,200})"
)
_FLAG = re.compile(r"--([\w-]{1,40})[ =](inf|[0-9]{1,9}(?:\.[0-9]{1,9})?)(?!\S)")
_SIZES = {
    "tp": re.compile(r"(?<!\S)--?(?:tp|tensor[-_]parallel)(?:[-_]size)?[ =]([0-9]{1,4})(?!\S)"),
    "bs": re.compile(r"(?<!\S)--batch(?:[-_]size)?[ =]([0-9]{1,9})(?!\S| \d)"),
}
_LIMIT = re.compile(r"\blimit: ([0-9]{2,9})(?:\.0)?,")
_FINISHED = re.compile(r"100%\|[^|]{0,300}\| *([0-9]{1,9})/")
_FIGURE = re.compile(r"(?<![\w.#/=-])[-+]?\d[\d.,]*(?:[x%]|[mu\u03bc]?s)?(?![\w/-]|\.\w)")


@dataclass
class Context:
    """It lasts from table to table, until new headings replace it."""

    unread: Unread
    headings: tuple[str, ...] = ()
    stated: dict[str, float | str] = field(default_factory=dict)
    waiting: Lines = field(default_factory=list)

    def see(self, lines: Lines) -> None:
        self.waiting += lines
        self.note(lines)

    def note(self, lines: Lines) -> None:
        figures = [n for n, line in lines if _FIGURE.search(_without_sizes(line))]
        if figures:
            self.unread.add("numbers outside the tables that were read", *figures)

    def place(self, results: list[Result], table: int) -> list[Result]:
        """The results of one table, each with its label, section and workload."""
        new = [text for _, line in self.waiting if (text := labels.heading(line))]
        self.headings = labels.outline(self.headings, new)
        self.stated = ({} if new else self.stated) | _stated(self.waiting)
        asked = [int(n) for _, line in self.waiting for n in _FINISHED.findall(line)]
        self.waiting = []
        for result in results:
            words = [*self.headings, *result.section]
            result.settings = labels.settings_in(words) | self.stated | result.settings
            result.label, result.section = labels.label_and_section(self.headings, result.section)
            result.table = table
        timed = max(results, key=lambda result: len(result.figures))
        for result in results:
            if result.scores and (problems := _problems(result, timed, asked)):
                result.scores = {
                    name: replace(score, problems=problems) if score.error is None else score
                    for name, score in result.scores.items()
                }
        return results


def _without_sizes(line: str) -> str:
    return labels.bare(line[:200]) + line[200:]


def _stated(lines: Lines) -> dict[str, float | str]:
    """The settings on which the commands agree."""
    found: dict[str, set[float | str]] = {}
    for _, line in lines:
        for key, pattern in {"model_id": _MODEL, **_SIZES}.items():
            for text in pattern.findall(line):
                found.setdefault(key, set()).add(text)
        limits = [("num-prompts", limit) for limit in _LIMIT.findall(line)]
        for flag, value in (*_FLAG.findall(line), *limits):
            if (name := metric(flag)) and name.key in SETTINGS:
                found.setdefault(name.key, set()).add(values.number(value, name).value)
    return {key: got.pop() for key, got in found.items() if len(got) == 1}


def _problems(result: Result, timed: Result, progress: list[int]) -> int | None:
    """An evaluation's questions: its column, its rate times its time, its bar, or its command."""
    for key in ("questions", "problems", "samples"):
        if re.fullmatch("[1-9][0-9]{0,8}", stated := str(result.settings.get(key))):
            return int(stated)
    if result.settings.get("workload") != "evaluation":
        return None
    counted = timed.figures.get("request_throughput", 0) * timed.figures.get("duration", 0)
    asked = counted or sum(progress[-1:]) or float(result.settings.get("num_prompts", 0))
    return round(asked) if 1 <= asked < 1e9 else None
