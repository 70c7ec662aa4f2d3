"""The many spellings of a metric's name."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

TIME = "time_us"
"""A time with no other name, such as a kernel's."""

SETTINGS = {
    "num_prompts": ["num prompts", "prompts", "num requests", "num questions"],
    "request_rate": ["request rate", "traffic request rate", "request rate configured", "qps"],
    "burstiness": ["burstiness"],
    "max_concurrency": ["max concurrency", "max request concurrency", "max reqeuest concurrency"],
    "random_input_len": ["random input len", "random input", "input len", "input length", "isl"],
    "random_output_len": [
        "random output len",
        "random output",
        "output len",
        "output length",
        "osl",
    ],
    "random_range_ratio": ["random range ratio"],
    "n-shot": ["n shot", "num fewshot", "num shots"],
}
SCORES = {
    "strict-match": ["strict"],
    "flexible-extract": ["flexible"],
    "accuracy": ["accuracy", "acc", "exact match", "score", "pass 1", "mean accuracy"],
    "acc_norm": ["acc norm"],
}
COUNTS = {
    "completed": ["completed", "successful requests"],
    "failed": ["failed", "failed requests"],
    "total_input_tokens": ["total input token", "total num prompt token"],
    "total_output_tokens": [
        "total output token",
        "total generated token",
        "total num output token",
    ],
    "total_output_tokens_retokenized": [
        "total output token retokenized",
        "total generated token retokenized",
    ],
}
_FIGURES = {
    "duration": ["duration", "benchmark duration", "elapsed time"],
    "concurrency": ["concurrency", "conc"],
    "request_throughput": ["request throughput"],
    "request_goodput": ["request goodput", "goodput", "request goodput throughput"],
    "input_throughput": ["input throughput", "input token throughput"],
    "output_throughput": [
        *("output throughput", "output token throughput", "token throughput", "throughput")
    ],
    "total_token_throughput": ["total throughput", "total token throughput"],
    "max_output_tokens_per_s": ["peak output token throughput", "max output token throughput"],
    "max_concurrent_requests": ["peak concurrent requests", "max concurrent requests"],
}
_KEYS = {
    frozenset(name.split()): key
    for key, names in (SETTINGS | SCORES | COUNTS | _FIGURES).items()
    for name in names
}
_SYNONYMS = {"thpt": "throughput", "tput": "throughput", "tokens": "token", "tok": "token"}
_SYNONYMS |= {"avg": "mean", "average": "mean", "maximum": "max", "e2e": "e2el", "out": "output"}

SECONDS = {"s": 1.0, "sec": 1.0, "seconds": 1.0, "ms": 1e-3, "msec": 1e-3, "ns": 1e-9}
SECONDS |= {"us": 1e-6, "usec": 1e-6, "\u03bcs": 1e-6}
SECONDS |= {"milliseconds": 1e-3, "microseconds": 1e-6, "nanoseconds": 1e-9}
_PER_SECOND = r"(?: ?/ ?|[ _]per[ _])s(?:ec(?:ond)?)?\b"
TOKEN_RATE = rf"tok(?:en)?s?{_PER_SECOND}|\btps\b"
REQUEST_RATE = rf"(?:req(?:uest)?|question)s?{_PER_SECOND}|\brps\b"

_STATISTIC = re.compile(r"mean|median|std|min|max|p\d\d?(?:\.\d{1,3})?")
_TASK = re.compile(
    r"(?<![^\W_])(?:gsm8k(?:[ _-](?:cot|platinum))?|mmlu(?:[ _-]pro)?|gpqa(?:[ _-]diamond)?"
    r"|arc[ _-](?:easy|challenge|[ce])|aime ?\d*|math[ _-]?500|humaneval\+?|mbpp\+?|ifeval|bbh"
    r"|hellaswag|winogrande|truthfulqa|piqa|boolq|lambada|mmmu|ceval|cmmlu|agieval|mgsm"
    r"|triviaqa|openbookqa|longbench|ruler|livecodebench|chartqa|docvqa|musr)(?![^\W_])"
)
_OTHER_QUANTITY = re.compile(
    r"(?<![^\W_])(?<!\d )(?:len(?:gth)?|invalid|ppl|perplexity|loss|kld?|divergence|wer|errors?"
    r"|correct|counts?|questions|problems|samples|tokens|time|latency)(?![^\W_])(?![ =:]*\d)",
    re.IGNORECASE,
)
_OTHER_UNIT = re.compile(r"[(\[](?:[kmgt]i?b(?:/s)?|[gt]flop/?s?)[)\]]", re.IGNORECASE)
_TIMES_IN = re.compile(
    rf"\b(?:tim(?:e|es|ings?)|latenc(?:y|ies))(?: is| are)?,? \(?in ({'|'.join(SECONDS)})\b"
)
_LONGEST = 100


class Name(NamedTuple):
    """A metric under its key in `vllm bench serve`'s JSON, with what its label says about it."""

    key: str
    unit: str = ""
    task: str = ""


@lru_cache(maxsize=4096)
def metric(label: str) -> Name | None:
    """The metric that a label or a JSON key names. Labels match whole, in any word order."""
    if len(label) > _LONGEST:
        return None
    text = re.sub(r"(?:higher|lower) is better", " ", label.lower())
    text = re.sub(r"(\d+)(?:%|th) percentile", r"p\1", text)
    text = re.sub(TOKEN_RATE, " token throughput ", text)
    text = re.sub(REQUEST_RATE, " " if "rate" in text else " request throughput ", text)
    if "/" in text:  # any other rate, such as GB/s
        return None
    tasks = _TASK.findall(text)
    words = {_SYNONYMS.get(w, w) for w in re.findall(r"p\d+\.\d+|[^\W_]+", _TASK.sub(" ", text))}
    if "throughput" in words:
        words -= {"speed"}
    if words & {"strict", "flexible"}:
        words -= {"exact", "match", "extract", "accuracy", "acc"}
    key = _KEYS.get(frozenset(words)) if words or not tasks else "accuracy"
    if key in SCORES and len(tasks) < 2:
        return Name(key, "%" * ("%" in text), "".join(tasks))
    if tasks or "%" in text or text.strip() == "s":
        return None
    unit = min(words & SECONDS.keys(), default="")
    key = _KEYS.get(frozenset(words - {unit})) or _latency(words - {unit}, unit)
    return Name(key, unit) if key else None


def is_statistic(word: str) -> bool:
    return bool(_STATISTIC.fullmatch(_SYNONYMS.get(word.lower(), word.lower())))


def is_no_score(text: str) -> bool:
    """Whether the words name another quantity, as in "Acc Length" or "WikiText PPL"."""
    return bool(_OTHER_QUANTITY.search(text[:200]))


def has_other_unit(text: str) -> bool:
    """Whether the words state a unit that no known metric has, as in "Memory (GB)"."""
    return bool(_OTHER_UNIT.search(text[:200]))


def stated_unit(text: str) -> str:
    """The one unit of a sentence such as "All times are in seconds"; or ""."""
    units = set(_TIMES_IN.findall(text.lower()))
    return units.pop() if len(units) == 1 else ""


def is_time(name: Name) -> bool:
    return name.key == "duration" or name.key.endswith(("_ms", "_us"))


def with_statistic(name: Name, words: Iterable[str]) -> Name:
    """A latency whose row says which statistic it is, as "P99" does under "TTFT"."""
    stated = [word.lower() for word in words if _STATISTIC.fullmatch(word.lower())]
    return name._replace(key=name.key.replace("mean_", f"{stated[0]}_")) if stated else name


def _latency(words: set[str], unit: str) -> str | None:
    """A latency that states no statistic is a mean."""
    statistics = [word for word in words if _STATISTIC.fullmatch(word)] or ["mean"]
    rest = words - {*statistics, "latency"}
    if len(statistics) > 1:
        return None
    if len(rest) == 1 and rest < {"ttft", "tpot", "itl", "e2el"}:
        return f"{statistics[0]}_{rest.pop()}_ms"
    if words == {statistics[0], "latency"}:
        return f"{statistics[0]}_e2el_ms"
    if words == {"total", "latency"}:
        return "duration"
    return TIME if words <= {"time", "latency"} and (words or unit) else None


@lru_cache(maxsize=4096)
def split_title(title: str) -> tuple[Name | None, str]:
    """A title's metric and its other words: "PR TTFT (ms)" gives mean TTFT and "PR"."""
    if (name := metric(title)) or len(title) > _LONGEST:
        return name, "" if name else title
    words = re.findall(r"[^\s()\[\]_:]+", title)
    scaled = {"k", "K", "M", "1000"} & set(words) and "/" in title
    if scaled or re.search(r"(?:/|per) ?(?:ms|min|minute|h|hr|hour)\b", title):  # another unit
        return None, title
    for size in range(1, min(len(words), 9)):
        for start in range(len(words) - size + 1):
            rest = " ".join(words[:start] + words[start + size :])
            if name := metric("(s)" if rest == "s" and "(s)" in title else rest):
                other = " ".join(words[start : start + size]).strip(",")
                if name.key in SCORES and is_no_score(other):
                    return None, title
                if _STATISTIC.match(name.key) and is_statistic(other):  # as in "mean (P99)"
                    return None, title
                return name, other
    return None, title
