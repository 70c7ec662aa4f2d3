"""What a run file holds about a whole model with a fusion off and on."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from fusedlib.evidence.kernel_records import LaunchCount, check_samples

STANDALONE = ("rms_norm_quant", "rope", "grouped_topk", "qk_norm_rope", "mla_norm_quant")
"""The fusions that each replace one site of a server's own layers. "all" switches them on."""
DECODE_LAYER = "decode_layer"
CHAIN_OPS = ("linear", "decode_attention", "experts", "gated_delta")
"""The ops that a model runs only inside DECODE_LAYER."""
FLASH_ARMS = ("off, flash", "on, flash")
"""Further arms of DECODE_LAYER's steps, with FlashAttention in place of fusedlib's attention."""
LAUNCH_PROBE, PROBE_KERNELS = "launch probe", 200
"""A further arm of any step: this many trivial kernels, which time the GPU's launch latency."""
MODEL_STUDIES = ("all", DECODE_LAYER)

MAX_KL = 1000.0
"""Also stands for NaN and infinite logits, which a run file cannot hold."""


@dataclass(frozen=True)
class Subject:
    """The model that was run, and the proof of what its on arm executed."""

    model: str
    pretrained: bool
    """False for random weights."""
    fusions: list[str]
    kernel_calls: dict[str, int]
    """Real kernel launches in the on arm, by fusion. 0 means "kernel not exercised"."""
    notes: list[str] = field(default_factory=list)
    """Remarks for readers, such as the layers that were left unfused, with why."""
    failure: str = ""
    """The fault that ended the study early, if one did."""
    baseline: Literal["unfused", "best_peers", "server"] = "unfused"
    """The off arm: the embedded engine's plain path or best mix of peers, or a real server."""
    attention: str = ""
    """The embedded engine's decode attention on a GPU: "triton" or "flash"."""
    cuts: dict[str, str] = field(default_factory=dict)
    """How the model was made smaller: "fewer layers" and "one rank", each with its details."""

    @property
    def idle(self) -> list[str]:
        """The fusions whose kernel never ran."""
        return [name for name in self.fusions if not self.kernel_calls.get(name)]


@dataclass(frozen=True)
class Step:
    """Graph replays of one decode step. Arms "off", "off_again" and "on" are interleaved.

    A waterfall's further arms are named "+fusion", each with the fusions before it on too.
    FLASH_ARMS and LAUNCH_PROBE may stand beside them.
    """

    subject: Subject
    batch: int
    context: int
    us: dict[str, list[float]]
    unfused_us: float | None = None
    """Time that the off arm spends per step in the ops that the fusion replaces."""
    fused_us: float | None = None
    """Time that the on arm spends per step in their replacement."""
    floor_us: dict[str, float] = field(default_factory=dict)
    """The parts of the fastest step that the memory allows: weights, attention and head."""
    prefill: bool = False
    """The step is not a decode step, but one chunk of `context` prompt tokens."""
    chain: LaunchCount | None = None
    """fusedlib's launches in the on arm's graph."""

    def __post_init__(self) -> None:
        _check_arms(self.us)
        check_samples(self.us)
        sites = [us for us in (self.unfused_us, self.fused_us) if us is not None]
        if min([self.batch, self.context, *sites, *self.floor_us.values()]) <= 0:
            raise ValueError("a step's batch, context and times must be above 0")


@dataclass(frozen=True)
class Overhead:
    """What the engine's scheduler adds to the bare replay of a decode step."""

    subject: Subject
    batch: int
    context: int
    served_us: list[float]
    """Gaps between tokens while the whole batch decodes."""
    replay_us: list[float]
    host_us: dict[str, list[float]]
    """Host time per step, waits for the device aside, by the number of queued requests."""

    def __post_init__(self) -> None:
        check_samples({"served": self.served_us})
        check_samples({"replay": self.replay_us})
        check_samples(self.host_us)


@dataclass(frozen=True)
class Divergence:
    """How far one arm's logits lie from the off arm's on the same tokens; one entry a prompt."""

    mean_kl: list[float]
    worst_kl: list[float]
    top1_agreement: list[float]

    def __post_init__(self) -> None:
        if not 0 < len(self.mean_kl) == len(self.worst_kl) == len(self.top1_agreement):
            raise ValueError("a divergence needs each of its figures for every prompt")
        if not all(0 <= kl <= MAX_KL for kl in self.mean_kl + self.worst_kl):
            raise ValueError(f"a KL must lie from 0 to {MAX_KL}")
        if not all(0 <= share <= 1 for share in self.top1_agreement):
            raise ValueError("top-1 agreement must lie from 0 to 1")


@dataclass(frozen=True)
class Logits:
    """The on arm against the off arm, beside a harmless change against the off arm."""

    subject: Subject
    tokens: int
    on: Divergence
    control: Divergence
    control_change: str
    baseline: str = "the off arm"
    """What both are compared with, if it is something else."""
    context: int = 0
    """One more than the highest position that was compared; 0 if that was not recorded."""

    def __post_init__(self) -> None:
        if not len(self.on.mean_kl) == len(self.control.mean_kl) <= self.tokens:
            raise ValueError("the on arm and the control need the same prompts, each with a token")


@dataclass(frozen=True)
class Answer:
    """One arm's reply to one GSM8K problem."""

    problem: int
    text: str
    correct: dict[str, bool]
    """By filter: "strict-match", "flexible-extract" and "numeric"."""


@dataclass(frozen=True)
class Scores:
    """Paired GSM8K answers."""

    subject: Subject
    off: list[Answer]
    on: list[Answer]

    def __post_init__(self) -> None:
        off, on = ([answer.problem for answer in arm] for arm in (self.off, self.on))
        if not off or off != on or len(set(off)) < len(off):
            raise ValueError("both arms must answer the same problems, once each")
        filters = {frozenset(answer.correct) for answer in self.off + self.on}
        if len(filters) > 1 or not all(filters):
            raise ValueError("every answer must be scored by the same filters")


@dataclass(frozen=True)
class Serving:
    """Interleaved serving runs. Each is a dict with the keys of `vllm bench serve`'s JSON."""

    subject: Subject
    workload: str
    settings: dict[str, float | str | None]
    runs: dict[str, list[dict[str, float]]]
    """By arm: "off", "on" and "off_again". Entry i of each arm comes from round i."""

    def __post_init__(self) -> None:
        _check_arms(self.runs)
        throughputs = {
            arm: [run.get("output_throughput", 0) for run in runs]
            for arm, runs in self.runs.items()
        }
        check_samples(throughputs)


def _check_arms(arms: Mapping[str, object]) -> None:
    if not {"off", "on"} <= arms.keys():
        raise ValueError('a comparison needs the arms "off" and "on"')
