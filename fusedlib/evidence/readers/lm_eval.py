"""lm_eval's printed table, its results file and its logs of samples."""

import hashlib
import re
from collections.abc import Iterator
from typing import Any

from fusedlib.errors import InputError
from fusedlib.evidence.accuracy import Score
from fusedlib.evidence.gsm8k_numeric import numeric_match
from fusedlib.evidence.readers import labels, values
from fusedlib.evidence.readers.fields import field_number, get, text_at
from fusedlib.evidence.readers.names import Name
from fusedlib.evidence.readers.quoting import quotable
from fusedlib.evidence.readers.result import Result, Unread
from fusedlib.evidence.readers.scan import Table
from fusedlib.evidence.readers.tables import at_line

SHARES = ("exact_match", "acc", "acc_norm", "math_verify", "pass@1", "pass_at_1")
"""lm_eval's metrics that count right answers."""

_KEYS = {"tasks", "task", "groups", "version", "filter", "n-shot", "metric", ""}
_SCORE = Name("accuracy")


def _score_name(share: str, filter_name: str) -> str:
    """A score goes by its filter, as in "strict-match", or by its metric where it has none."""
    if filter_name in ("none", ""):
        return share
    return quotable(filter_name) + ("" if share == "exact_match" else f" {share}")


def _no_share(name: str) -> str:
    return f"{quotable(name)!r} does not count right answers"


def is_printed(table: Table) -> bool:
    titles = {title.lower() for title in table.header}
    return (
        "metric" in titles
        and bool(titles & {"filter", "n-shot", "stderr", "value"})
        and bool(titles & {"tasks", "task", "groups", "filter"})
    )


def read_printed(table: Table, unread: Unread) -> list[Result]:
    """The printed table, also with a value and an error column for each arm."""
    found: dict[tuple[str, str, str], Result] = {}
    task = ""
    for line, row in table.rows:
        titles, cells = table.header, row
        if len(row) != len(titles):  # a paste lost the empty cells, which are on the left
            titles, cells = ([c for c in r if c.strip("↑↓±_")] for r in (titles, row))
        pairs = list(zip(reversed(titles), reversed(cells), strict=False))[::-1]
        cell = {title.lower(): text for title, text in pairs}
        task = (cell.get("tasks") or cell.get("task") or cell.get("groups") or task).strip("- ")
        if cell.get("metric") not in SHARES:
            unread.add(_no_share(cell.get("metric", "")), line)
            continue
        name = _score_name(cell["metric"], cell.get("filter", "none"))
        errors = {_arm(title): text for title, text in pairs if "stderr" in title.lower()}
        for title, text in pairs:
            if title.lower() in _KEYS or "stderr" in title.lower():
                continue
            if not ("value" in title.lower() or labels.names_arm(title)):
                unread.add(f"the column {quotable(title)!r} is neither a value nor an arm", line)
                continue
            arm, shots = _arm(title), cell.get("n-shot", "")
            result = Result(line, section=(arm,) if arm else (), settings={"task": task})
            result.settings |= {"n-shot": float(shots)} if re.fullmatch("[0-9]+", shots) else {}
            result = found.setdefault((task, arm, shots), result)
            with at_line(line):
                if name in result.scores:
                    raise InputError(f"{name} appears twice; give each run a table of its own")
                result.scores[name] = _printed_score(text, errors.get(arm, "").lstrip("± "))
    return list(found.values())


def _printed_score(*cells: str) -> Score:
    commas = values.decimal_marks(cells) == {","}
    value, error = map(values.swap_marks, cells) if commas else cells
    score = values.number(value, _SCORE)
    missing = values.is_missing(error)
    return Score(score.value, score.error if missing else values.number(error, _SCORE).value)


def _arm(title: str) -> str:
    return re.sub("value|stderr", "", title, flags=re.IGNORECASE).strip(" ()_")


def read_totals(record: dict[str, Any], line: int, unread: Unread) -> Iterator[Result]:
    """An evaluation for each task of a results file."""
    arguments = get(record, "config", "model_args")
    if isinstance(arguments, str):
        arguments = dict(pair.partition("=")[::2] for pair in arguments.split(","))
    tasks = record.get("results")
    for task, row in tasks.items() if isinstance(tasks, dict) else ():
        count = field_number(get(record, "n-samples", task, "effective"), "n-samples")
        scores = {}
        for key in row if isinstance(row, dict) else ():
            share, comma, filter_name = key.partition(",")
            if comma and share not in SHARES and not share.endswith("_stderr"):
                unread.add(_no_share(share), line)
            elif comma and share in SHARES and (value := field_number(row[key], share)) is not None:
                error = field_number(row.get(f"{share}_stderr,{filter_name}"), "stderr")
                problems = int(count) if count else None
                scores[_score_name(share, filter_name)] = Score(value, error, problems)
        settings = {
            "task": task,
            "model_id": text_at(arguments, "pretrained") or text_at(arguments, "model"),
            "n-shot": field_number(get(record, "n-shot", task), "n-shot"),
            "task_hashes": text_at(record, "task_hashes", task),
        }
        if scores:
            known = {key: v for key, v in settings.items() if v is not None and v != ""}
            yield Result(line, settings=known, scores=scores)


class Samples:
    """Gathers the lines of one `lm_eval --log_samples` file: one for each problem and filter."""

    def __init__(self) -> None:
        self.answers: dict[str, dict[int, bool]] = {}
        self.prompts: dict[int, str] = {}

    def add(self, record: dict[str, Any]) -> None:
        doc_id = field_number(record["doc_id"], "doc_id")
        if doc_id is None or not doc_id.is_integer():
            raise InputError("doc_id is not a whole number")
        problem = int(doc_id)
        for share in (share for share in SHARES if share in record):
            answers = self.answers.setdefault(_score_name(share, text_at(record, "filter")), {})
            if problem in answers:
                raise InputError("a problem appears twice; give each run's samples as its own file")
            given = record[share]
            right = given if isinstance(given, bool) else field_number(given, share)
            if right not in (0, 1):
                raise InputError(f"{share} is neither 0 nor 1")
            answers[problem] = bool(right)
        _, marker, gold = text_at(record, "target").rpartition("#### ")
        if marker and problem not in self.prompts:
            right = numeric_match(text_at(record, "resps", 0, 0), gold)
            self.answers.setdefault("numeric", {})[problem] = right
        self.prompts[problem] = text_at(record, "prompt_hash")

    def results(self, file_name: str) -> Iterator[Result]:
        if not self.answers:
            return
        result = Result(1, scores={name: Score.of(got) for name, got in self.answers.items()})
        if all(self.prompts.values()):
            listed = ascii(sorted(self.prompts.items())).encode()
            result.settings["prompt_hash"] = hashlib.sha256(listed).hexdigest()
        if named := re.fullmatch(r"samples_(.+)_\d{4}-\d\d-\d\dT[\d.-]+jsonl", file_name):
            result.settings["task"] = named[1]
        yield result
