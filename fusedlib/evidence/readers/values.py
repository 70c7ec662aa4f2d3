"""The many spellings of a number and of a date."""

import math
import re
from collections.abc import Iterable
from decimal import Decimal
from typing import NamedTuple

from fusedlib.errors import InputError
from fusedlib.evidence.readers import names
from fusedlib.evidence.readers.names import SCORES, SECONDS, SETTINGS, TIME, Name
from fusedlib.evidence.readers.quoting import quotable

_MISSING = re.compile(r"[-\u2013\u2014]*|#?n/?a|nan|none|null|not set", re.IGNORECASE)
_TIME_UNIT = "|".join(sorted(SECONDS, key=len, reverse=True))
_NUMBER = re.compile(
    r"[~≈']?(?P<value>[-+]?(?:(?:[1-9]\d{0,2}(?:[, '\u2019]\d{3})+|\d+)(?:\.\d*)?|\.\d+)"
    r"(?:e[-+]?\d{1,3})?|inf(?:inity)?)"
    rf" ?(?:(?P<open>\()?(?P<unit>[%x\xd7]|{_TIME_UNIT}|{names.TOKEN_RATE}|{names.REQUEST_RATE})"
    r"(?(open)\)))?"
    rf"(?: ?(?:±|\+/?-) ?(?P<error>\d*\.?\d+) ?(?P<after>%|{_TIME_UNIT})?)?"
    r"(?P<aside> ?\([^()]*\)| ?[↑↓▲▼] ?[-+]?[\d.]+ ?%)?[^\w.,%]*",
    re.IGNORECASE,
)
_EITHER = re.compile(r"[~≈+-]?[1-9]\d{0,2}[.,]\d{3}(?![\d.,e])", re.IGNORECASE)
_SHARE = re.compile(r"(?:([0-9]{1,3}(?:\.[0-9]{1,9})?) ?%? ?\()?([0-9]{1,7}) ?/ ?([0-9]{1,7})\)?")
_DATE = re.compile(r"(20\d\d)[-/.]?(\d\d)[-/.]?(\d\d)[-T_ ](\d\d?)[-:]?(\d\d)(?:[-:]?(\d\d))?")


class Number(NamedTuple):
    """In the metric's own unit."""

    value: float
    step: float
    """One unit of the last printed digit."""
    error: float | None
    problems: int | None = None


def is_missing(cell: str) -> bool:
    return bool(_MISSING.fullmatch(cell))


def is_number(cell: str) -> bool:
    """Whether the cell reads as a number, with a decimal point or a decimal comma."""
    return _match_either_mark(cell) is not None


def unit_of(cell: str) -> str:
    match = _match_either_mark(cell)
    return (match["unit"] or match["after"] or "").lower().replace("\xd7", "x") if match else ""


def has_aside(cell: str) -> bool:
    """Whether another figure follows the number, as in "5.2 (+3%)"."""
    match = _match_either_mark(cell)
    return bool(match and re.search(r"\d", match["aside"] or "") and not _counted(cell))


def is_ambiguous(cell: str) -> bool:
    """Whether it is a thousand times larger in another locale, as 1.021 is."""
    return bool(_EITHER.match(cell))


def decimal_marks(cells: Iterable[str]) -> set[str]:
    """The decimal marks that these numbers prove: 12.5 proves the point, and 1.021 nothing."""
    marks = set()
    for cell in cells:
        point, comma = _match(cell), _match(swap_marks(cell))
        if bool(point) != bool(comma):
            marks.add("." if point else ",")
    return marks


def swap_marks(cell: str) -> str:
    return cell.translate({ord(","): ".", ord("."): ","})


def number(cell: str, name: Name) -> Number:
    """The cell as a value of this metric. A unit in the cell outranks one in the label."""
    match = _match(cell)
    if name.key in SCORES and (counted := _counted(cell)):
        return counted
    unit = unit_of(cell) or name.unit
    if not match or not _suits(unit, name.key):
        hint = "; write every number with a decimal point" if "," in cell else ""
        raise InputError(f"{name.key} is {quotable(cell)!r}, which is not a value of it{hint}")
    own = {"duration": "s", TIME: "us"}.get(name.key, "ms")
    scale = SECONDS[unit] / SECONDS[own] if unit in SECONDS else 0.01 if unit == "%" else 1.0
    printed = Decimal(re.sub(r"[, '\u2019]", "", match["value"]))
    value, exponent = float(printed) * scale, printed.as_tuple().exponent
    if math.isinf(value) and name.key not in SETTINGS:
        raise InputError(f"{name.key} is infinite")
    step = 10.0 ** min(exponent, 300) * scale if isinstance(exponent, int) else 0.0
    return Number(value, step, float(match["error"]) * scale if match["error"] else None)


def date_in(text: str) -> str:
    """A year-first date with its time, as ISO text; or ""."""
    match = _DATE.search(text)
    parts = [int(part or 0) for part in match.groups()] if match else []
    return "{}-{:02}-{:02}T{:02}:{:02}:{:02}".format(*parts) if parts else ""


def _counted(cell: str) -> Number | None:
    """A score as "1250/1319" or "90% (27/30)". Alone, 94/95 may be two percentages."""
    if not (match := _SHARE.fullmatch(cell)) or int(match[2]) > int(match[3]):
        return None
    asked = int(match[3])
    share = int(match[2]) / max(asked, 1)
    agrees = match[1] and any(abs(float(match[1]) / scale - share) < 0.006 for scale in (1, 100))
    return Number(share, 0.0, None, asked) if (agrees if match[1] else asked > 100) else None


def _match(cell: str) -> re.Match[str] | None:
    return _NUMBER.fullmatch(cell) if len(cell) < 100 else None


def _match_either_mark(cell: str) -> re.Match[str] | None:
    return _match(cell) or _match(swap_marks(cell))


def _suits(unit: str, key: str) -> bool:
    if unit in SECONDS:
        return names.is_time(Name(key))
    if re.fullmatch(names.REQUEST_RATE, unit):
        return key.startswith("request_")
    if re.fullmatch(names.TOKEN_RATE, unit):
        return key.endswith(("throughput", "per_s")) and not key.startswith("request_")
    return key in SCORES if unit == "%" else not unit and key != TIME
