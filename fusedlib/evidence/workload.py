"""The random workload of `vllm bench serve`, and those of the five pull requests."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from fusedlib.errors import InputError

MAX_TOKENS = 10**8
"""The most tokens that one run may ask for, in and out together."""
GOODPUT_LIMITS = ("ttft", "tpot", "e2el")


@dataclass(frozen=True)
class Request:
    """A prompt to continue for exactly `output_len` tokens, past any end-of-sequence token."""

    prompt: Sequence[int]
    output_len: int
    arrival: float = 0.0
    """Seconds after the start of the run."""


@dataclass(frozen=True)
class Workload:
    """Random prompts whose lengths are uniform within ±`range_ratio` of those asked."""

    prompts: int
    input_len: int
    output_len: int
    range_ratio: float = 0.0
    request_rate: float = math.inf
    """Requests a second; infinity sends them all at once."""
    burstiness: float = 1.0
    """The gamma shape of the gaps between arrivals: 1 is Poisson, infinity is even spacing."""
    max_concurrency: int | None = None
    goodput: Mapping[str, float] = field(default_factory=dict)
    """Limits in milliseconds on "ttft", "tpot" and "e2el"."""
    seed: int = 0
    special_tokens: int = 0
    """How many tokens the tokenizer adds, which vLLM takes off the input length."""
    legacy: bool = False
    """Draw lengths as vLLM did from April 2025 to 0.10.1."""
    name: str = "random"

    def __post_init__(self) -> None:
        for name in ("prompts", "input_len", "output_len", "max_concurrency"):
            value = getattr(self, name)
            if value is not None and (not isinstance(value, int) or value < 1):
                raise InputError(f"{name} must be a whole number of at least 1, not {value!r}")
        for name in ("request_rate", "burstiness"):
            if not getattr(self, name) > 0:
                raise InputError(f"{name} must be above 0, not {getattr(self, name)}")
        if not isinstance(self.seed, int) or not 0 <= self.seed < 2**32:
            raise InputError(f"seed must be a whole number from 0 to 2**32 - 1, not {self.seed!r}")
        if not 0 <= self.range_ratio < 1:
            raise InputError(
                f"range_ratio must be at least 0 and below 1, not {self.range_ratio}; "
                "0 gives fixed lengths"
            )
        for name, limit in self.goodput.items():
            if name not in GOODPUT_LIMITS or not 0 <= limit < math.inf:
                raise InputError(
                    f"goodput takes milliseconds for {', '.join(GOODPUT_LIMITS)}, "
                    f"not {name}:{limit}"
                )
        if self.prompts * (self.input_len + self.output_len) > MAX_TOKENS:
            raise InputError(f"prompts: the workload is over the limit of {MAX_TOKENS:,} tokens")

    def scaled(self, scale: float) -> "Workload":
        """The same requests, `scale` times as long. They arrive sooner, to keep the load."""
        if not 0 < scale <= 1:
            raise InputError(f"scale must be above 0 and at most 1, not {scale}")
        return replace(
            self,
            input_len=max(2, round(self.input_len * scale)),
            output_len=max(2, round(self.output_len * scale)),
            request_rate=self.request_rate / scale,
        )

    def lengths(self) -> tuple[list[int], list[int]]:
        """Each request's input and output length."""
        inputs, outputs, _ = self._draw(1)
        return inputs, outputs

    def arrivals(self) -> list[float]:
        """When each request is due. As in vLLM, the last one falls at prompts / request_rate."""
        gaps = np.ones(self.prompts)
        if self.burstiness < math.inf:
            gaps = np.random.RandomState(self.seed).gamma(self.burstiness, size=self.prompts)
        return (np.cumsum(gaps) / gaps.sum() * self.prompts / self.request_rate).tolist()

    def requests(self, token_ids: Sequence[int]) -> list[Request]:
        """The requests, with prompts that count up through `token_ids` from a random offset."""
        ids = np.asarray(token_ids)
        drawn = zip(*self._draw(len(ids)), self.arrivals(), strict=True)
        return [
            Request(ids[(offset + i + np.arange(length)) % len(ids)].tolist(), output_len, arrival)
            for i, (length, output_len, offset, arrival) in enumerate(drawn)
        ]

    def settings(self) -> dict[str, float | str | None]:
        """The workload under the names of `vllm bench serve`'s options, ready for JSON."""
        rate, burstiness = (
            value if value < math.inf else "inf" for value in (self.request_rate, self.burstiness)
        )
        return {
            "num_prompts": self.prompts,
            "random_input_len": self.input_len,
            "random_output_len": self.output_len,
            "random_range_ratio": self.range_ratio,
            "request_rate": rate,
            "burstiness": burstiness,
            "max_concurrency": self.max_concurrency,
            "seed": self.seed,
            "goodput": " ".join(f"{name}:{ms:g}" for name, ms in self.goodput.items()) or None,
        }

    def _draw(self, vocabulary: int) -> tuple[list[int], list[int], list[int]]:
        old, new = np.random.RandomState(self.seed), np.random.default_rng(self.seed)

        def between(low: int, high: int) -> list[int]:
            draw = old.randint if self.legacy else new.integers
            return np.asarray(draw(low, max(low, high) + 1, self.prompts)).tolist()

        def around(length: int) -> list[int]:
            # In binary floating point, as vLLM does: 1000 * (1 - 0.9) is just under 100.
            low, high = length * (1 - self.range_ratio), length * (1 + self.range_ratio)
            return between(max(1, int(low)), int(high) if self.legacy else math.ceil(high))

        inputs = around(self.input_len - self.special_tokens)
        return inputs, around(self.output_len), between(0, vocabulary - 1)


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload(500, 1000, 1000, range_ratio=0.9, name="rms_norm_quant"),
        Workload(50, 1000, 1000, request_rate=10, name="rope"),
        Workload(500, 1000, 1000, 0.9, special_tokens=1, legacy=True, name="grouped_topk"),
        Workload(100, 2048, 1024, name="qk_norm_rope"),
        Workload(8, 8000, 1000, max_concurrency=4, name="mla_norm_quant"),
    )
}
"""Each pull request's workload, under the name of its fusion."""


def choose_workload(
    workload: str | Workload,
    scale: float,
    prompts: int | None,
    goodput: Mapping[str, float],
    seed: int,
) -> Workload:
    """A workload or a preset, scaled, with each option that was given in place of its own."""
    if isinstance(workload, str) and workload not in WORKLOADS:
        raise InputError(f"workload: {workload!r} is not one of {', '.join(WORKLOADS)}")
    base = WORKLOADS[workload] if isinstance(workload, str) else workload
    return replace(
        base.scaled(scale),
        prompts=base.prompts if prompts is None else prompts,
        goodput=goodput or base.goodput,
        seed=seed or base.seed,
    )
