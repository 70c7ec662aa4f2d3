"""What a heading, a column header or a file name says about the results under it."""

import re
from collections.abc import Sequence
from typing import Literal

Arm = Literal["off", "on"]

# The first tier that matches decides, so "with fusion disabled" and "without fused norm" are off.
# "on" counts only at the end, since "results on H100" names no arm.
_TIERS = [
    tuple(re.compile(rf"\b(?:{words})\b") for words in tier)
    for tier in (
        ("before|baseline", "after"),
        ("off|disabled?", r"on(?=(?: (?:\d+|run|round|trial|arm))*(?: ?\(|$))|enabled?"),
        ("without|w o|wo|no|non|unfused|unpatched|main|master|upstream|old|original", "(?!)"),
        ("(?!)", "with|w|fused|patched|pr|new|feat|optimi[sz]ed"),
    )
]
_MODEL = re.compile(
    r"(?:[\w.-]+/)?(?:llama|qwen|deepseek|mi[sx]tral|gemma|glm|gpt|phi|kimi|\S*-\d+b\b)[\w.-]*",
    re.IGNORECASE,
)
_REPEAT = re.compile(r"(?:run|round|trial|repeat|iteration|pair)\W*\d+", re.IGNORECASE)
_CHATTER = re.compile(
    r"^(?:tip|warning|info|error|fatal|starting|skipping|burstiness|(?:in|out)put tokens)\b"
    r"|\d\d:\d\d[:,<]|^export |^namespace\(|gen_kwargs"
    r"|^\W*(?:bash|text|console|shell|json|details|summary)\W*$|%\||\.\.\.$"
    r"|^(?!with|w/|before|after|baseline).*(?<!\S)--\w",
    re.IGNORECASE,
)


def arm_of(label: str) -> Arm | None:
    """The arm that these words name, if they name just one."""
    return _tier_and_arm(label)[1]


def _tier_and_arm(label: str) -> tuple[int, Arm | None]:
    words = " ".join(re.findall(r"[^\W\d_]+|\d+|\(", label[:200].lower()))
    for tier, (off, on) in enumerate(_TIERS):
        is_off, is_on = bool(off.search(words)), bool(on.search(words))
        if is_off or is_on:
            return tier, None if is_off and is_on else "off" if is_off else "on"
    return len(_TIERS), None


def model_in(text: str) -> str:
    """The first word that looks like a model's name, or ""."""
    words = re.findall(r"[\w./-]+", text[:200])
    return next((word for word in words if _MODEL.fullmatch(word) and not arm_of(word)), "")


def heading(line: str) -> str:
    """The line without its decoration, or "" if it is a command, a log line or long prose."""
    if len(line) > 120 or _CHATTER.search(line):
        return ""
    text = re.sub(r"</?(?:summary|details|b|strong|h\d)>", "", line).strip(' \t*_`=-:|,;"')
    return "" if len(text.split()) > 12 or _REPEAT.fullmatch(text) else text


def place(headings: Sequence[str], label: str, section: str) -> tuple[str, str]:
    """The label and section that hold after these headings. Each lasts until it is replaced."""
    rest = list(headings)
    if arms := [text for text in rest if arm_of(text)]:
        label = min(reversed(arms), key=lambda text: _tier_and_arm(text)[0])
        rest.remove(label)
    elif rest and not model_in(rest[-1]):
        label = rest.pop()
    return label, ", ".join(rest[-3:]) or section


def stem(label: str) -> str:
    """What is left of a label without its run number or time stamp."""
    return re.sub(r"[\W\d_]+", " ", _REPEAT.sub("", label[:200].lower())).strip()
