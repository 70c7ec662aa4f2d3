"""The options of a comparison of two servers, and the workloads that they describe."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from fusedlib.arguments import count
from fusedlib.errors import InputError
from fusedlib.evidence.model_records import DECODE_LAYER
from fusedlib.evidence.workload import WORKLOADS, Workload, choose_workload
from fusedlib.study.models.gsm8k import PROBLEMS

_DECODE, _DECODE_CONCURRENCY = Workload(1, 1000, 500, name="decode"), (1, 8, 32)


@dataclass(frozen=True)
class ServerOptions:
    workload: str | Workload | None = None
    """By default the fusion's own pull request's; for decode_layer, a sweep of concurrency."""
    input_len: int | None = None
    output_len: int | None = None
    concurrency: Sequence[int] = ()
    """Serve the workload at each of these caps, and judge each."""
    waves: int = 4
    """With `concurrency`, a run has this many times as many requests, unless `prompts` is given."""
    scale: float = 1.0
    prompts: int | None = None
    goodput: Mapping[str, float] = field(default_factory=dict)
    rounds: int = 6
    control: bool = True
    """Run the off arm a second time in each round."""
    problems: int = PROBLEMS
    vocab: int = 30_000
    """Prompts are token ids below this."""
    model: str | None = None
    """By default the first one that the servers list."""
    together: bool = False
    """Keep both launched servers up. By default each run has a new launch to itself."""
    wiring_only: bool = False
    """The servers' times mean nothing, as on a CPU, so no report may show them as speed."""
    calls: str | Path | None = None
    """The FUSEDLIB_CALLS_DIR of an on server at a URL."""
    device: str | None = None
    engine: str | None = None
    random_weights: bool = False
    """With `device` and `engine`, what a URL does not tell. They change no measurement."""
    api_key: str | None = field(default=None, repr=False)
    """By default FUSEDLIB_API_KEY. A launched server's own key comes first."""
    start_timeout: float = 1800
    timeout: float = 600
    seed: int = 0

    def __post_init__(self) -> None:
        for name, least in {"rounds": 1, "waves": 1, "problems": 1, "vocab": 16}.items():
            count(name, getattr(self, name), least)
        if self.vocab > 10**7:
            raise InputError(f"vocab must be at most 10,000,000; got {self.vocab}")
        for name in ("start_timeout", "timeout"):
            if not 0 < getattr(self, name) < math.inf:
                raise InputError(f"{name} must be above 0 seconds; got {getattr(self, name)}")

    def workloads(self, fusion: str) -> list[Workload]:
        """The workload at each concurrency."""
        decode = fusion == DECODE_LAYER and not self.workload
        preset = fusion if fusion in WORKLOADS else "rms_norm_quant"
        base = choose_workload(
            _DECODE if decode else self.workload or preset, 1, self.prompts, self.goodput, self.seed
        )
        given = {"input_len": self.input_len, "output_len": self.output_len}
        if lengths := {name: length for name, length in given.items() if length is not None}:
            base = replace(base, **lengths, range_ratio=0.0, name="random")  # type: ignore[arg-type]
        base = base.scaled(self.scale)
        caps = [self.concurrency] if isinstance(self.concurrency, int) else self.concurrency
        caps = sorted(
            {count("concurrency", cap, 1) for cap in caps or _DECODE_CONCURRENCY * decode}
        )
        if caps and self.prompts and self.prompts < caps[-1]:
            raise InputError(f"prompts: {self.prompts} cannot fill a concurrency of {caps[-1]}")
        return [
            replace(base, max_concurrency=cap, prompts=self.prompts or self.waves * cap)
            for cap in caps
        ] or [base]
