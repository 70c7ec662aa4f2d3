"""How much of a user's words and paths may stand in an audit, which is made to be shared."""

import re

from fusedlib.evidence.privacy import anonymous

_SECRET = re.compile(
    r"(?:key|secret|password|passwd|auth(?:orization)?|credentials?|_token(?!s))\w*[\"']?\s*[=:].*"
    r"|\btoken[\"']?\s*[=:]\s*\S.*|(?:api[-_ ]?key|bearer|-token|password)\s.*"
    r"|\b(?:sk|hf|gh[opsu]|xox[a-z])[-_][\w-]{8,}|://\S+|[a-z0-9]{20,}"
    r"|\b\d{1,3}(?:\.\d{1,3}){3}\b|\bhost(?:name)?\s*[=:]\s*\S+",
    re.IGNORECASE,
)
_ASSIGNMENT = re.compile(r"\b([A-Z][A-Z\d]*_[A-Z\d_]+=)(?!\d{1,3}\b)\S+")


def quotable(text: str) -> str:
    """The words cut short, with no key, address, user, host or absolute folder."""
    text = "".join(c if c.isprintable() else " " for c in text[:200])
    text = _ASSIGNMENT.sub(r"\1[hidden]", anonymous(text))
    text = _SECRET.sub("[hidden]", text)
    return text if len(text) <= 80 else text[:77] + "..."
