"""What every reader gives: one run of one tool, with the words that stood around it."""

import re
from dataclasses import dataclass, field
from pathlib import PurePath

from fusedlib.evidence.accuracy import Score

_SECRET = re.compile(
    r"(?:key|secret|password|passwd|auth(?:orization)?|credentials?|_token)[\"']?\s*[=:].*"
    r"|\btoken[\"']?\s*[=:]\s*\S.*|(?:api[-_ ]?key|bearer|-token|password)\s.*"
    r"|\b(?:sk|hf|gh[opsu]|xox[a-z])[-_][\w-]{8,}|://\S+|[a-z0-9]{20,}",
    re.IGNORECASE,
)


@dataclass
class Result:
    """A serving run has figures; an evaluation has scores."""

    line: int
    label: str = ""
    """The column header or heading that may name the arm."""
    section: str = ""
    """The other headings. Results under different ones are not repeats of each other."""
    tags: tuple[str, ...] = ()
    """Unknown fields as "key=value". They can be matched, but may be private."""
    settings: dict[str, float | str] = field(default_factory=dict)
    figures: dict[str, float] = field(default_factory=dict)
    """Under the keys of `vllm bench serve`'s JSON."""
    scores: dict[str, Score] = field(default_factory=dict)
    file: PurePath = field(default_factory=PurePath)
    index: int = 0
    """Its place among the file's results."""


def quotable(text: str) -> str:
    """A user's words, cut short and without anything that looks like a key or an address."""
    text = "".join(c if c.isprintable() else " " for c in text[:200])
    text = _SECRET.sub("[hidden]", text)
    return text if len(text) <= 80 else text[:77] + "..."
