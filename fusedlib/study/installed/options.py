"""What to measure in an installed engine."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from fusedlib.arguments import count
from fusedlib.errors import InputError
from fusedlib.evidence.privacy import KEY_NAMES

PARTS = ("step", "logits", "gsm8k")
ARMS = ("off", "on", "off_again")

SETTLING_STEPS, TIMED_STEPS = 2, 12
"""Decode steps in one arm's turn. vLLM schedules a step ahead, so a swap takes two to show."""

_SECRET = re.compile(
    rf'"[^"]*(?:(?:{KEY_NAMES})":\s*["[{{]|://[^"/]*@|://[^"]*\?)',
    re.IGNORECASE,
)
"""In JSON: a text under a name such as hf_token, or a URL with a login or a query."""


class Load(NamedTuple):
    """A batch of sequences, whose contexts are spread evenly from `shortest` to `longest`."""

    batch: int
    shortest: int
    longest: int
    skewed: bool = False

    @property
    def contexts(self) -> list[int]:
        spread, gaps = self.longest - self.shortest, max(self.batch - 1, 1)
        return [self.longest - spread * index // gaps for index in range(self.batch)]

    def __str__(self) -> str:
        longest = f"-{self.longest}" * (self.longest > self.shortest)
        return f"{self.batch}x{self.shortest}{longest}" + " skewed" * self.skewed


@dataclass(frozen=True)
class EngineOptions:
    model: str
    """A name in data/models or a folder with only a config, for random weights; or a checkpoint."""
    batches: Sequence[int | str] = (1, 8, 32)
    """Each a batch, BATCHxCONTEXT, or BATCHxSHORTEST-LONGEST for mixed lengths."""
    context: int = 1024
    skewed: Sequence[int | str] = ()
    """Further batches, timed with routers that favour a few experts."""
    rounds: int = 6
    layers: int | None = None
    tensor_parallel: int = 1
    """Time one of this many ranks' shapes, on one GPU."""
    drafts: int = 0
    """Time speculative verify steps, with so many random draft tokens for each request."""
    logit_prompts: int = 32
    logit_tokens: int | None = None
    """By default 320 for each prompt of a pretrained model, and 32 with random weights."""
    problems: int = 1319
    trace: Path | None = None
    """A folder for a profiler trace of each arm."""
    engine_args: dict[str, Any] = field(default_factory=dict)
    backend: str = "auto"
    seed: int = 0

    def __post_init__(self) -> None:
        for name in ("context", "rounds", "tensor_parallel", "logit_prompts", "problems"):
            count(name, getattr(self, name), 1)
        for name in ("layers", "logit_tokens"):
            if getattr(self, name) is not None:
                count(name, getattr(self, name), 1)
        count("drafts", self.drafts, 0)
        if _SECRET.search(json.dumps(self.engine_args, default=str)):
            raise InputError(
                "engine_args go into the run file, so they may hold no key or token; "
                "pass it in the environment, as in HF_TOKEN"
            )
        if not self.loads:
            raise InputError("batches: name at least one")

    @property
    def steps(self) -> int:
        """The tokens that each sequence gains while its batch is timed."""
        return self.rounds * len(ARMS) * (SETTLING_STEPS + TIMED_STEPS)

    @property
    def loads(self) -> list[Load]:
        plain = [self._load("batches", text) for text in self.batches]
        return plain + [self._load("skewed", text)._replace(skewed=True) for text in self.skewed]

    def _load(self, name: str, text: int | str) -> Load:
        sizes = re.fullmatch(r"(\d{1,4})(?:x(\d{1,7})(?:-(\d{1,7}))?)?", str(text).strip())
        if sizes:
            shortest = int(sizes[2] or self.context)
            load = Load(int(sizes[1]), shortest, int(sizes[3] or shortest))
        if not sizes or not load.batch or load.longest < load.shortest:
            raise InputError(f"{name}: {text!r} is not of the form 8, 8x4096 or 8x256-4096")
        if load.shortest <= self.steps // 2:
            raise InputError(
                f"{name}: {self.rounds} rounds need a context above {self.steps // 2}; got {load}"
            )
        return load
