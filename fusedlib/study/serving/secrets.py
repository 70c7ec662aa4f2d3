"""Finding the keys that a study is given, to keep them out of everything that it writes."""

import json
import os
import re
import shlex
from collections.abc import Iterable, Iterator
from urllib.parse import quote, unquote

HIDDEN = "***"

_NAME = r"(?<![a-z])(?:(?:api|access)?_?keys?|token|secret|passw(?:or)?d|credentials?|auth\w*)"
_NAMED = re.compile(rf"{_NAME}$", re.IGNORECASE)
_IN_JSON = re.compile(rf"""{_NAME}["']\s*:\s*\[?["']([^"']+)""", re.IGNORECASE)
_IN_LOG = re.compile(
    r"""(api[-_]?keys?["']?\s*[:=]\s*|bearer\s+)(\[[^\]]*\]|"[^"]*"|'[^']*'|[^\s,]+)""",
    re.IGNORECASE,
)
_URL = re.compile(r"""\w+://[^\s"']+""")
_SHORTEST_GUESSED = 8
"""A shorter value in the environment or a query is a switch, such as 1 or true."""


class Secrets:
    """The keys in the environment, and in commands and URLs."""

    def __init__(self, texts: Iterable[str] = (), keys: Iterable[str | None] = ()) -> None:
        found = {key for key in keys if key}
        for name, text in os.environ.items():
            if _NAMED.search(name) and len(text) >= _SHORTEST_GUESSED:
                found.add(text)
            found.update(key for key in _in_urls(text) if len(key) >= _SHORTEST_GUESSED)
        for text in texts:
            found.update(_in_words(words(text)))
        forms = (str, quote, lambda key: json.dumps(key)[1:-1], lambda key: repr(key)[1:-1])
        written = {form(line) for key in found for line in key.splitlines() for form in forms}
        self._keys = sorted(filter(None, written), key=len, reverse=True)

    def hide(self, text: str) -> str:
        for key in self._keys:
            text = text.replace(key, HIDDEN)
        return _IN_LOG.sub(rf"\1{HIDDEN}", text)

    def hide_command(self, command: str) -> str:
        """The command as typed, less its keys. If quoting splits one, it is quoted afresh."""
        hidden = self.hide(command)
        given = words(hidden)
        clean = [self.hide_command(word) if word != hidden else word for word in given]
        return hidden if clean == given else shlex.join(clean)


def words(command: str) -> list[str]:
    """A command as a shell would split it; one with an open quote, at its spaces."""
    try:
        return shlex.split(command.replace("\\\n", " "))
    except ValueError:
        return command.split()


def _in_words(command: list[str]) -> Iterator[str]:
    option = ""
    for word in command:
        name, assigns, given = word.partition("=")
        if word.startswith("--"):
            option = name
        elif _NAMED.search(option):  # --api-key takes several
            yield word
        if assigns and _NAMED.search(name) and re.fullmatch(r"[\w.-]+", name):
            yield given
        yield from _IN_JSON.findall(word)
        yield from _in_urls(word)
        if (inner := words(word))[1:]:  # a command within a command, as after bash -c
            yield from _in_words(inner)


def _in_urls(text: str) -> Iterator[str]:
    for found in _URL.findall(text):
        login = found.partition("://")[2].rpartition("@")[0]
        key = login.partition(":")[2] or login
        yield from (key, unquote(key))
        for pair in found.partition("?")[2].split("&"):
            name, _, key = pair.partition("=")
            if _NAMED.search(name) or len(key) >= _SHORTEST_GUESSED:
                yield from (key, unquote(key))
