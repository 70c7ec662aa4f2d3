"""Recording only what is known to be harmless in a command, and hiding the rest in its log."""

import json
import os
import re
import shlex
from collections.abc import Iterable
from pathlib import PurePath
from urllib.parse import quote, unquote

from fusedlib.evidence.privacy import KEY_NAMES, without_paths

HIDDEN = "***"

_ALWAYS = re.compile(r"|[01]|true|false|\{port\}|localhost|127\.0\.0\.1|0\.0\.0\.0", re.IGNORECASE)
_PROGRAM = re.compile(r"fusedlib|vllm|sglang|serve|python[\d.]*|uv|run|env|exec|(ba|z)?sh")
_OPTION = re.compile(r"--[a-z][a-z\d_.+-]*|-[a-zA-Z]{1,2}\d?(\.[a-z\d_.+]+)?")
_NAMES_A_SETTING = re.compile(
    r"model(-path)?|served-model-name|tokenizer|quantization|load-format|[mq]|(.*-)?dtype"
    r"|.*-backend|(cc|(compilation|kernel|attention|speculative)-config)(\..*)?|hf-overrides"
)
_NAMES_A_NUMBER = re.compile(
    r"port|seed|[tpde]p|(max|num)-.*|.*-(size|len|length|bytes|utilization|fraction(-static)?)"
    r"|.*-visible-devices|.*-num-threads"
)
_NAMES_A_KEY = re.compile(rf"(.*-)?({KEY_NAMES})")
_PLAIN = re.compile(r"(?!.*://)[\w.,/+~-]+")
_URL = re.compile(r"(https?)://(?:.*@)?([^:/?#]*)(:\d+(?=[/?#]|$))?.*", re.IGNORECASE | re.DOTALL)
_JSON_VALUE = re.compile(r""""(?:[^"\\]|\\.)*"(\s*:)?""")
_IN_LOG = re.compile(
    r"""((?:api[-_]?keys?|authorization)["']?\s*[:=]\s*(?:(?:basic|bearer)\s+)?|bearer\s+)"""
    r"""(\[[^\]]*\]|"[^"]*"|'[^']*'|[^\s,]+)""",
    re.IGNORECASE,
)
_SEPARATORS = re.compile(r"""[\s"',;:=@?&#{}\[\]]+""")
_SHORTEST_GIVEN, _SHORTEST_INHERITED = 4, 8
"""A shorter value is a switch or a count, whose removal would only garble a log."""


class Secrets:
    """Whatever the environment, commands and URLs hold that is not known to be harmless."""

    def __init__(self, commands: Iterable[str] = (), keys: Iterable[str | None] = ()) -> None:
        given: list[str] = []
        shown = " ".join(_redact(command, given) for command in commands)
        pieces = [piece for text in given for piece in (text, *_SEPARATORS.split(text))]
        found = {piece for piece in pieces if len(piece) >= _SHORTEST_GIVEN}
        for text in os.environ.values():
            parts = [text, *re.findall(r"[:=/]([^:=/@&\s]+)(?=[@&]|$)", text) * ("://" in text)]
            if not (text.startswith("/") and os.path.lexists(text.partition(":")[0])):
                found |= {part for part in parts if len(part) >= _SHORTEST_INHERITED}
        harmless = set(_SEPARATORS.split(shown))
        found = {text for text in found - harmless if not _ALWAYS.fullmatch(text)}
        found |= {key for key in keys if key}
        forms = (str, quote, unquote, lambda key: json.dumps(key)[1:-1], lambda k: repr(k)[1:-1])
        written = {form(line) for key in found for line in key.splitlines() for form in forms}
        patterns = [
            re.escape(key) if len(key) >= _SHORTEST_INHERITED else rf"(?<!\w){re.escape(key)}(?!\w)"
            for key in sorted(filter(str.strip, written), key=len, reverse=True)
        ]
        self._pattern = re.compile("|".join(patterns) or "(?!)")

    def hide(self, text: str) -> str:
        """A server's output, which may repeat its command, its environment or a request."""
        return _IN_LOG.sub(rf"\1{HIDDEN}", self._pattern.sub(HIDDEN, text))


def harmless(command: str) -> str:
    """A command or a URL as it may be shared: any word that could be a key becomes HIDDEN."""
    return _redact(command, [])


def words(command: str) -> list[str]:
    """A command as a shell would split it; one with an open quote, at its spaces."""
    try:
        return shlex.split(command.replace("\\\n", " "))
    except ValueError:
        return command.split()


def _redact(command: str, hidden: list[str]) -> str:
    """The harmless form. What it leaves out is added to `hidden`."""
    programs: list[str] = []
    shown, option, pending = [], "", False
    for word in words(command):
        name, equals, value = word.partition("=")
        variable = r"[A-Z][A-Z\d]*_\w*" if programs else r"[A-Za-z_]\w*"
        if pending:  # a key can look like an option or a script
            hidden.append(word)
            text, pending = HIDDEN, False
        elif _OPTION.fullmatch(name):
            option = name.lstrip("-").replace("_", "-")
            text = name + equals + _value(option, value, programs, hidden) if equals else word
            pending = not equals and bool(_NAMES_A_KEY.fullmatch(option))
        elif equals and option in ("", "e", "env") and re.fullmatch(variable, name):
            text = f"{name}={_value(name.lower().replace('_', '-'), value, [], hidden)}"
        elif programs[:1] != ["fusedlib"] and _runs(word, programs):
            programs.append(PurePath(word).name)
            text, option = _path(word), ""
        else:
            served = not option and programs[-2:] in (["vllm", "serve"], ["sglang", "serve"])
            text = _value("model" if served else option, word, programs, hidden)
            option = option if text == HIDDEN else "?"  # a setting takes one value, a key several
        shown.append(shlex.quote(text) if re.search(r"[^\w@%+=:,./*{}~-]", text) else text)
    return " ".join(shown)


def _runs(word: str, programs: list[str]) -> bool:
    """Whether the word is a command's first, a well-known program or a script."""
    known = _PROGRAM.fullmatch(PurePath(word).name) or word.endswith((".py", ".sh"))
    return bool(_PLAIN.fullmatch(word.replace(" ", "") if word[:1] == "/" else word)) and bool(
        known or not programs
    )


def _value(name: str, value: str, programs: list[str], hidden: list[str]) -> str:
    own = programs[:1] == ["fusedlib"]
    if (own and name in ("off", "on")) or (name == "c" and "".join(programs).endswith("sh")):
        return _redact(value, hidden)
    if _ALWAYS.fullmatch(value) or (_NAMES_A_NUMBER.fullmatch(name) and _is_number(value)):
        return value
    if (url := _URL.fullmatch(value)) and (own or not programs) and name in ("", "model"):
        local = _ALWAYS.fullmatch(url[2])
        hidden.append(value.replace(url[2] + (url[3] or ""), " ", 1).partition("//")[2])
        return f"{url[1]}://{url[2] if local else HIDDEN}{url[3] or ''}"
    setting = name == "fusedlib-fusions" or _NAMES_A_SETTING.fullmatch(name)
    if (own and name != "api-key") or (setting and _PLAIN.fullmatch(value.replace(" ", ""))):
        return _path(value)
    if setting and value.startswith("{") and not re.search(r"[^\s\d.,:{}\[\]]", _skeleton(value)):
        hidden += [found[0] for found in _JSON_VALUE.finditer(value) if not found[1]]
        return _JSON_VALUE.sub(lambda found: found[0] if found[1] else f'"{HIDDEN}"', value)
    hidden.append(value)
    return HIDDEN


def _is_number(value: str) -> bool:
    return bool(re.fullmatch(r"[\d.,]+[kKmMgG]?", value))


def _skeleton(text: str) -> str:
    """JSON without its strings and literals."""
    return re.sub("true|false|null", "", _JSON_VALUE.sub("", text))


def _path(word: str) -> str:
    if re.fullmatch(r"~\w[^/]*/?", word):  # a user's home folder itself
        return "~"
    return without_paths(word.replace(" ", "_") if word.startswith("/") else word)
