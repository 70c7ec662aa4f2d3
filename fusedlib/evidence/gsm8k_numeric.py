"""GSM8K answers compared as numbers. lm_eval compares strings, so it marks "29.00" wrong for 29."""

import re
from decimal import Decimal

_NUMBER = re.compile(r"(?:(?<![\w)])-)?\$?\d[\d,]*(?:\.\d+)?")


def numeric_match(reply: str, gold: str) -> bool:
    """Whether both give one number: the first after "####" if there is one, else the last."""
    answer = _final_number(reply)
    return answer is not None and answer == _final_number(gold)


def _final_number(text: str) -> Decimal | None:
    found = _NUMBER.findall(text.partition("####")[2])[:1] or _NUMBER.findall(text)[-1:]
    return Decimal(found[0].replace("$", "").replace(",", "")) if found else None
