"""Turns the JSON of vLLM, SGLang and lm_eval into results.

Only known fields are taken, since the rest (`server_info`, `model_args`) can hold keys.
"""

import hashlib
import math
import re
from collections.abc import Iterator
from typing import Any

from fusedlib.errors import InputError
from fusedlib.evidence.accuracy import Score
from fusedlib.evidence.gsm8k_numeric import numeric_match
from fusedlib.evidence.readers import values
from fusedlib.evidence.readers.result import Result, quotable
from fusedlib.evidence.readers.values import Name, is_missing, is_number, metric, number

SHARES = ("exact_match", "acc", "acc_norm", "math_verify", "pass@1", "pass_at_1")
"""lm_eval's metrics that count right answers."""

_DEEPEST = 3


def score_name(share: str, filter_name: str) -> str:
    """A score goes by its filter, as in "strict-match", or by its metric where it has none."""
    if filter_name in ("none", ""):
        return share
    return quotable(filter_name) + ("" if share == "exact_match" else f" {share}")


def read_record(value: object, line: int, label: str = "", depth: int = 0) -> Iterator[Result]:
    """The results in a JSON value: one run, a list of runs, or runs under their labels."""
    if isinstance(value, dict):
        if scored := list(_evaluations(value, line, label)):
            yield from scored
        elif any(key in value for key in ("output_throughput", "mean_ttft_ms", "mean_tpot_ms")):
            yield _serving(value, line, label)
        elif depth < _DEEPEST:
            for key, inner in value.items():
                yield from read_record(inner, line, f"{label} {key[:200]}".strip(), depth + 1)
    elif isinstance(value, list) and depth < _DEEPEST:
        for inner in value:
            yield from read_record(inner, line, label, depth + 1)


def _serving(record: dict[str, Any], line: int, label: str) -> Result:
    result = Result(line, _text(record, "label") or _text(record, "tag") or label)
    tags = []
    for key, value in record.items():
        name = metric(key)
        if name is None or name.key in values.SCORES:
            if isinstance(value, str | bool) and key != "date":
                tags.append(f"{key[:200]}={str(value)[:200]}")
        elif (amount := _number(value, *name)) is not None:
            (result.settings if name.key in values.SETTINGS else result.figures)[name.key] = amount
        elif name.key == "max_concurrency":
            result.settings[name.key] = math.inf
    texts = {
        "model_id": _text(record, "model_id") or _text(record, "server_info", "model_path"),
        "dataset_name": _text(record, "dataset_name"),
    }
    result.settings |= {key: text for key, text in texts.items() if text}
    result.tags = tuple(tags)
    return result


def _evaluations(record: dict[str, Any], line: int, label: str) -> Iterator[Result]:
    arguments = _get(record, "config", "model_args")
    if isinstance(arguments, str):
        arguments = dict(pair.partition("=")[::2] for pair in arguments.split(","))
    tasks = record.get("results")
    for task, row in tasks.items() if isinstance(tasks, dict) else ():
        count = _number(_get(record, "n-samples", task, "effective"), "n-samples")
        scores = {}
        for key in row if isinstance(row, dict) else ():
            share, comma, filter_name = key.partition(",")
            value = _number(row[key], share) if share in SHARES and comma else None
            if value is not None:
                error = _number(row.get(f"{share}_stderr,{filter_name}"), "stderr")
                problems = int(count) if count else None
                scores[score_name(share, filter_name)] = Score(value, error, problems)
        settings = {
            "task": task,
            "model_id": _text(arguments, "pretrained") or _text(arguments, "model"),
            "n-shot": _number(_get(record, "n-shot", task), "n-shot"),
            "task_hashes": _text(record, "task_hashes", task),
        }
        if scores:
            known = {key: v for key, v in settings.items() if v is not None and v != ""}
            yield Result(line, label, settings=known, scores=scores)


class Samples:
    """Gathers the lines of one `lm_eval --log_samples` file: one for each problem and filter."""

    def __init__(self) -> None:
        self.answers: dict[str, dict[int, bool]] = {}
        self.prompts: dict[int, str] = {}

    def add(self, record: dict[str, Any]) -> None:
        doc_id = _number(record["doc_id"], "doc_id")
        if doc_id is None or not doc_id.is_integer():
            raise InputError("doc_id is not a whole number")
        problem = int(doc_id)
        for share in (share for share in SHARES if share in record):
            answers = self.answers.setdefault(score_name(share, _text(record, "filter")), {})
            if problem in answers:
                raise InputError("a problem appears twice; give each run's samples as its own file")
            given = record[share]
            right = given if isinstance(given, bool) else _number(given, share)
            if right not in (0, 1):
                raise InputError(f"{share} is neither 0 nor 1")
            answers[problem] = bool(right)
        _, marker, gold = _text(record, "target").rpartition("#### ")
        if marker and problem not in self.prompts:
            right = numeric_match(_text(record, "resps", 0, 0), gold)
            self.answers.setdefault("numeric", {})[problem] = right
        self.prompts[problem] = _text(record, "prompt_hash")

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


def _get(value: Any, *path: str | int) -> object:
    try:
        for step in path:
            value = value[step]
    except (LookupError, TypeError):
        return None
    return value


def _text(value: object, *path: str | int) -> str:
    found = _get(value, *path)
    return found if isinstance(found, str) else ""


def _number(value: object, key: str, unit: str = "") -> float | None:
    """A JSON field as a number, or None where the tool left it out."""
    text = str(value).strip() if isinstance(value, int | float | str | None) else "?"
    if is_missing(text):
        return None
    if not is_number(text):
        raise InputError(f"{key} is not a number")
    return number(text, Name(key, unit))[0]
