"""A text as clean lines and JSON values, without what a logger or a terminal added."""

import json
import re
import unicodedata
from collections.abc import Iterator
from typing import Any

from fusedlib.errors import InputError

MAX_LINES = 200_000
MAX_WIDTH = 100_000
BANNER = re.compile(r"(?:=+ *)?serving benchmark result", re.IGNORECASE)

_MOST_FRAGMENTS = 100
_JSON = re.compile(r'[ \t]*((?:\[\s*)?\{\s*")')
_RESULT_FIELD = re.compile(r'"(?:doc_id|results|completed|duration|\w*(?:put|_ms|latency))"')
_WRAPPED = re.compile(
    r'(?:(?:[^"\n]|"[^"\n]*")*+(?<![^,;\t\n])"[^"]{1,200}"(?![^,;\t\n]))++[^\n]*\n?'
)
"""A row with a line break inside a quoted cell."""
_CLOCK = r"\d\d:\d\d:\d\d(?:[.,]\d+)?(?:Z|[+-]\d\d:?\d\d)?"
_PREFIX = re.compile(
    r"(?: *(?:#+|>|//|[-*•] |\(\w[\w ]* pid=\d+\)"
    r"|\[(?=[^]]{0,60}(?:\d|INFO|WARN))[\w :.,/+-]{1,60}\](?::| )"
    r"|(?:INFO|WARNING|DEBUG)\b:?(?: -)?"
    rf"|(?:(?:\d{{4}}-)?\d\d-\d\d[ T]|[A-Z][a-z]{{2}} +\d\d? )?{_CLOCK}(?: -)?(?= |$)"
    r"|[\w.-]+[-_]\d+ +\|(?= \||$| [^|\d][^|]*$)))*"
)
_NOISE = re.compile(r"\x1b\[[\d;]*[A-Za-z]|\*\*|`|[\u200b\u200e\u200f\ufeff\x00\x1a]|<br ?/?>")
_RAISED = re.compile(r"(?<=\d)(?=[\xb2\xb3\xb9\u2070-\u2089\u2460-\u2473])")
"""A footnote or a power, which normalising would make one more digit of the number before it."""
_PLAIN = str.maketrans("\u2212│┃\u201c\u201d", '-||""')


def lines(text: str) -> Iterator[tuple[int, Any]]:
    """Each line with its number, or the JSON value that starts there."""
    decoder, learnt = json.JSONDecoder(object_pairs_hook=_fields), _banner_prefix(text)
    start, number, fragments = 0, 1, 0
    for _ in range(MAX_LINES + 1):
        if start >= len(text):
            return
        end = text.find("\n", start) + 1 or len(text)
        value = None
        if opening := _JSON.match(text, start):
            try:
                value, end = decoder.raw_decode(text, opening.start(1))
                end += text[end : end + 1] in ("\n", ",")
            except json.JSONDecodeError as error:  # a server's log may hold a piece of JSON
                fragments += 1
                seen = max(end, error.pos)
                if fragments > _MOST_FRAGMENTS or _RESULT_FIELD.search(text, start, seen):
                    raise InputError(f"line {error.lineno}: damaged JSON: {error.msg}") from None
            except InputError as error:
                raise InputError(f"line {number}: {error}") from None
            except (ValueError, RecursionError):
                raise InputError(f"line {number}: JSON too deep, or a number too long") from None
        if value is None:
            end = wrapped.end() if (wrapped := _WRAPPED.match(text, start)) else end
            if end - start > MAX_WIDTH:
                raise InputError(
                    f"line {number}: longer than the limit of {MAX_WIDTH:,} characters"
                )
            line = learnt.sub("", text[start:end].rstrip("\n").replace("\n", " "))
            line = _RAISED.sub("^", line)
            line = _NOISE.sub("", unicodedata.normalize("NFKC", line).translate(_PLAIN))
            value = _PREFIX.sub("", line, count=1).rstrip(" ")
        yield number, value
        number += text.count("\n", start, end)
        start = end
    raise InputError(f"more than the limit of {MAX_LINES:,} lines")


def _banner_prefix(text: str) -> re.Pattern[str]:
    """Whatever a logger put before a block's banner, with any digits in place of its own."""
    at = text.find("= Serving Benchmark Result")
    before = text[text.rfind("\n", 0, max(at, 0)) + 1 : max(at, 0)].rstrip("=").rstrip()
    pieces = re.split(r"\d+", before if len(before) < 200 else "")
    return re.compile("^" + r"\d++".join(map(re.escape, pieces)))


def _fields(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        raise InputError("a JSON object has the same key twice")
    return fields
