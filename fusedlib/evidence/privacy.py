"""Keeping a machine's paths, users and host names out of what gets shared."""

import re

KEY_NAMES = "key|keys|token|secret|password|credentials"
"""A pattern for the last word of a setting whose value is a secret."""
_PATH = re.compile(
    r"""(?:(?<![\w.~/<)\]}*\\-])/(?!v1/)|file:///|(?<!\w)[A-Za-z]:[\\/]+)"""
    r"""((?:[^\W\d][\w.@+~-]*|\.\w[\w.-]*)[\\/]+[\w.@+~-][\w.@+~\\/-]*)"""
)
_FROM_AFAR = re.compile(r"(?<![\w.~/-])(?:(?:\.\./){2,}|~(?=[A-Za-z_][\w.-]*/[\w.]))")
"""Such a relative path may lead through a home folder, or name its owner."""
_LOGIN = re.compile(r"(?<![\w.-])[^\W\d][\w.-]*@(?!\d+(?![\w.]))\w[\w.-]+(?:(?::|\s)[^\s$#]*[$#])?")


def without_paths(text: str) -> str:
    """Each absolute path cut to its last name, which a home folder does not keep."""

    def shorten(path: re.Match[str]) -> str:
        *parents, name = re.split(r"[\\/]+", path[1].rstrip("\\/"))
        return "~" if parents[-1].lower() in ("home", "users") else f".../{name}"

    return _PATH.sub(shorten, _FROM_AFAR.sub("/home/", text))


def anonymous(text: str) -> str:
    """The text without absolute paths, and without the user@host of a shell prompt."""
    return without_paths(_LOGIN.sub("...", text))
