"""Finds the code in the README and the manual, and lets bash expand the shell blocks."""

import re
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
NEEDS = ("GPU", "vLLM", "SGLang")

# With an empty PATH, bash hands every program to this function, which writes it down.
_RECORDER = r"""
set -eu
command_not_found_handle() {
    for name in $(compgen -e); do printf '%s=%s\0' "$name" "${!name}"; done >> "$log"
    { printf '\1%s\1' "$needs"; printf '%s\0' "$@"; printf '\2'; } >> "$log"
}
log=$1
"""


class Block(NamedTuple):
    page: Path
    line: int
    language: str
    """Empty for an indented block."""
    text: str
    output: str | None
    """The text block directly under it."""

    @property
    def where(self):
        return f"{self.page.name}:{self.line}"

    @property
    def needs(self):
        return needs(self.text.partition("\n")[0]) if self.text.startswith("#") else set()


class Command(NamedTuple):
    variables: dict[str, str]
    words: list[str]
    needs: set[str]


def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def blocks(page):
    found = tokens(page)
    return [
        Block(page, t.map[0] + 1, t.info, t.content, after.content if _is_text(after) else None)
        for t, after in zip(found, [*found[1:], None], strict=True)
        if t.type in ("fence", "code_block") or (t.type == "html_block" and "<pre" in t.content)
    ]


def spans(page):
    """The code inside sentences and tables."""
    inline = (child for token in tokens(page) for child in token.children or [])
    return [child.content for child in inline if child.type == "code_inline"]


def needs(line):
    """What a comment such as "# needs vLLM and a GPU" asks for."""
    comment = re.search(r"(?:^|\s)# needs (.*)", line)
    return {need for need in NEEDS if comment and need in comment[1]}


def commands(block):
    """The programs that a shell block starts, after variables, functions and quotes. None runs."""
    script = _RECORDER
    for line in block.text.replace("\\\n", "").replace(".venv/bin/", "").splitlines():
        script += f"needs='{' '.join(block.needs | needs(line))}'\n{line}\n"
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        log.touch()
        bash = [shutil.which("bash"), "--norc", "-c", script, block.where, log]
        subprocess.run(bash, cwd=folder, env={"PATH": folder}, check=True, timeout=10)
        records = [record.split("\1") for record in log.read_text().split("\2")[:-1]]
        assert list(Path(folder).iterdir()) == [log], f"{block.where}: redirections are not run"
    return [
        Command(_variables(exported), words.split("\0")[:-1], set(asked.split()))
        for exported, asked, words in records
    ]


def launches(program):
    """Each documented launch of this server, also as an arm of `fusedlib servers`."""
    found = []
    for block in (b for page in PAGES for b in blocks(page) if b.language == "sh"):
        for command in commands(block):
            found.append(command)
            if command.words[:2] == ["fusedlib", "servers"]:
                arms = [command.words[command.words.index(arm) + 1] for arm in ("--off", "--on")]
                found += commands(block._replace(text="\n".join(arms)))
    return [command for command in found if command.words[0] == program]


def _is_text(token):
    return token is not None and token.info == "text"


def _variables(exported):
    pairs = (pair.partition("=") for pair in exported.split("\0")[:-1])
    return {name: value for name, _, value in pairs if name not in ("PATH", "PWD", "SHLVL")}
