"""The many spellings of a metric's name and of a number."""

import math
import re
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from fusedlib.errors import InputError
from fusedlib.evidence.readers.result import quotable

SETTINGS = {
    "num_prompts": ["num prompts", "prompts"],
    "request_rate": ["request rate", "traffic request rate", "request rate configured", "qps"],
    "burstiness": ["burstiness"],
    "max_concurrency": ["max concurrency", "max request concurrency", "max reqeuest concurrency"],
    "random_input_len": ["random input len", "input len", "input length", "isl"],
    "random_output_len": ["random output len", "output len", "output length", "osl"],
    "random_range_ratio": ["random range ratio"],
}
SCORES = {
    "strict-match": ["strict", "strict match"],
    "flexible-extract": ["flexible", "flexible extract"],
    "accuracy": ["accuracy", "acc", "exact match", "gsm8k"],
}
_FIGURES = {
    "completed": ["completed", "successful requests"],
    "failed": ["failed", "failed requests"],
    "duration": ["duration", "benchmark duration"],
    "total_input_tokens": ["total input token"],
    "total_output_tokens": ["total output token", "total generated token"],
    "request_throughput": ["request throughput"],
    "request_goodput": ["request goodput", "goodput"],
    "input_throughput": ["input throughput", "input token throughput"],
    "output_throughput": ["output throughput", "output token throughput"],
    "total_token_throughput": ["total throughput", "total token throughput"],
    "max_output_tokens_per_s": ["peak output token throughput"],
    "max_concurrent_requests": ["peak concurrent requests", "max concurrent requests"],
    "total_output_tokens_retokenized": [
        "total output token retokenized",
        "total generated token retokenized",
    ],
}
_KEYS = {
    frozenset(name.split()): key
    for key, names in (SETTINGS | SCORES | _FIGURES).items()
    for name in names
}
_SYNONYMS = {"thpt": "throughput", "tput": "throughput", "tokens": "token", "tok": "token"}
_SYNONYMS |= {"avg": "mean", "average": "mean", "maximum": "max", "e2e": "e2el"}
_SECONDS = {"s": 1.0, "sec": 1.0, "ms": 1e-3, "us": 1e-6, "\u03bcs": 1e-6}
_RATE_UNIT = r"(?:tok|tokens?|req|requests?)/s(?:ec)?|rps"
_LATENCY = re.compile(r"(mean|median|std|max|p\d\d?(?:\.\d{1,3})?) (ttft|tpot|itl|e2el)")
_MISSING = re.compile(r"[-\u2013\u2014]*|n/?a|nan|none|null|not set", re.IGNORECASE)
_NUMBER = re.compile(
    r"[~≈]?(?P<value>[-+]?(?:(?:[1-9]\d{0,2}(?:[, '\u2019]\d{3})+|\d+)(?:\.\d*)?|\.\d+)"
    rf"(?:e[-+]?\d+)?|inf(?:inity)?) ?(?P<unit>%|{'|'.join(_SECONDS)}|{_RATE_UNIT})?"
    r"(?: ?(?:±|\+/?-) ?(?P<error>\d*\.?\d+)%?)?(?: ?\([^()]*\))?[^\w.,%]*",
    re.IGNORECASE,
)


class Name(NamedTuple):
    key: str
    unit: str


@lru_cache(maxsize=4096)
def metric(label: str) -> Name | None:
    """The metric that a row label or JSON key names. Labels match whole, in any word order."""
    if len(label) > 80:
        return None
    text = re.sub(r"\b(out|in)put tok\w*/s", r"\1put throughput", label.lower())
    text = re.sub(rf"{_RATE_UNIT}|(?:higher|lower) is better", " ", text)
    words = {_SYNONYMS.get(w, w) for w in re.findall(r"p\d+\.\d+|[^\W_]+", text)}
    unit = min(words & _SECONDS.keys(), default="")
    words -= {unit, "latency"}
    if words & {"strict", "flexible", "accuracy"}:
        words -= {"gsm8k"}
    for order in (sorted(words), sorted(words, reverse=True)):
        if match := _LATENCY.fullmatch(" ".join(order)):
            return Name(f"{match[1]}_{match[2]}_ms", unit)
    key = _KEYS.get(frozenset(words))
    return Name(key, unit) if key else None


def is_missing(cell: str) -> bool:
    return bool(_MISSING.fullmatch(cell))


def is_number(cell: str) -> bool:
    """Whether the cell reads as a number, with a decimal point or a decimal comma."""
    return len(cell) < 80 and any(_NUMBER.fullmatch(text) for text in (cell, _swap_marks(cell)))


def with_decimal_points(cells: Iterable[str]) -> dict[str, str]:
    """Each cell of one table, respelt if the table as a whole uses decimal commas."""
    numbers = [cell for cell in cells if is_number(cell)]
    commas = not all(map(_NUMBER.fullmatch, numbers))
    if commas and all(_NUMBER.fullmatch(_swap_marks(cell)) for cell in numbers):
        return {cell: _swap_marks(cell) for cell in numbers}
    return {}


def number(cell: str, name: Name) -> tuple[float, float | None]:
    """The cell's value in the metric's own unit, and the error that follows a ± sign."""
    match = _NUMBER.fullmatch(cell) if len(cell) < 80 else None
    unit = ((match and match["unit"]) or name.unit).lower()
    if not match or (unit == "%" and name.key not in SCORES):
        hint = "; write every number with a decimal point" if "," in cell else ""
        raise InputError(f"{name.key} is {quotable(cell)!r}, which is not a number{hint}")
    scale = 0.01 if unit == "%" else 1.0
    if unit in _SECONDS and (name.key == "duration" or name.key.endswith("_ms")):
        scale = _SECONDS[unit] / _SECONDS["s" if name.key == "duration" else "ms"]
    value = float(re.sub(r"[, '\u2019]", "", match["value"])) * scale
    if math.isinf(value) and name.key not in SETTINGS:
        raise InputError(f"{name.key} is infinite")
    return value, float(match["error"]) * scale if match["error"] else None


def _swap_marks(cell: str) -> str:
    return cell.translate({ord(","): ".", ord("."): ","})
