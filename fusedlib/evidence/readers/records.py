"""Turns the JSON of vLLM, SGLang and lm_eval into results.

Only known fields are shown, since the rest (`server_info`, `model_args`) can hold keys.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from fusedlib.errors import InputError
from fusedlib.evidence.readers import lm_eval, values
from fusedlib.evidence.readers.fields import as_number, get, text_at
from fusedlib.evidence.readers.names import SCORES, TIME, Name, metric
from fusedlib.evidence.readers.quoting import quotable
from fusedlib.evidence.readers.result import Result, Unread

_DEEPEST = 3
_TIMED = re.compile(r".*_(?:throughput|ttft_ms|tpot_ms|itl_ms|e2el_ms|us)")
_APART = ("percentiles", "date", "launch")
_OFFLINE = {
    "avg_latency": Name("mean_e2el_ms", "s"),
    "tokens_per_second": Name("total_token_throughput"),
}
"""Keys of `vllm bench latency` and `throughput` that mean more than they say."""


def read_record(
    value: object, line: int, unread: Unread, keys: tuple[str, ...] = (), depth: int = 0
) -> Iterator[Result]:
    """The results in a JSON value: one run, a list of runs, or runs under their labels."""
    if isinstance(value, dict):
        if scored := list(lm_eval.read_totals(value, line, unread)):
            yield from (replace(result, section=keys) for result in scored)
            return
        names = {key: _OFFLINE.get(key) or metric(key) for key in value}
        known = [name.key for name in names.values() if name and name != Name(TIME)]
        if any(_TIMED.fullmatch(key) or key in SCORES for key in known):
            yield from _run(value, names, Result(line, section=keys), unread)
            return
    if isinstance(value, dict) and depth < _DEEPEST:
        for key, inner in value.items():
            yield from read_record(inner, line, unread, (*keys, key[:200]), depth + 1)
    elif isinstance(value, list) and depth < _DEEPEST:
        for inner in value:
            yield from read_record(inner, line, unread, keys, depth + 1)
    elif isinstance(value, dict | list) or _is_figure(value):
        unread.add("JSON that holds no known metric", line)


def _run(
    record: dict[str, Any], names: dict[str, Name | None], result: Result, unread: Unread
) -> Iterator[Result]:
    fields = [(key, names[key], value) for key, value in record.items() if key not in _APART]
    if isinstance(percentiles := record.get("percentiles"), dict):
        fields += [(p, metric(f"p{p} latency (s)"), value) for p, value in percentiles.items()]
    unknown, tasks = [], set()
    for key, name, value in fields:
        if name is None or name == Name(TIME):
            if isinstance(value, str | bool):
                result.tags += (f"{key[:200]}={str(value)[:200]}",)
            elif _is_figure(value) or (value and isinstance(value, dict | list)):
                unknown.append(quotable(key))
        elif (number := as_number(value, name)) is not None:
            if name.key in result.offered:
                raise InputError(f"{name.key} appears twice")
            result.offered.add(name.key)
            result.add(name, number)
            tasks |= {name.task} - {""}
        elif name.key == "max_concurrency":
            result.settings[name.key] = math.inf
    if unknown:
        unread.add(f"no known metric: {', '.join(unknown[:40])}", result.line)
    texts = {
        "model_id": text_at(record, "model_id") or text_at(record, "server_info", "model_path"),
        "dataset_name": text_at(record, "dataset_name"),
    }
    result.settings |= {key: text for key, text in texts.items() if text}
    result.section += tuple(filter(None, [text_at(record, "label") or text_at(record, "tag")]))
    result.date = values.date_in(str(get(record, "date"))[:80])
    result.launch = str(record.get("launch", ""))[:80]
    if result.figures:
        yield replace(result, scores={})
    if result.scores:
        task = text_at(record, "task") or ", ".join(sorted(tasks))
        yield replace(
            result, figures={}, settings=result.settings | ({"task": task} if task else {})
        )


def _is_figure(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)
