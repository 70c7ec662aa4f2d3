"""What a run file holds about a whole model with a fusion off and on."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Subject:
    """The model that was run, and the proof of what its on arm executed."""

    model: str
    pretrained: bool
    """False for seeded weights."""
    fusions: list[str]
    kernel_calls: dict[str, int]
    """Real kernel launches in the on arm, by fusion. 0 means "kernel not exercised"."""
    notes: list[str] = field(default_factory=list)
    """Cuts to the model (fewer layers, one rank's shapes) and layers left unfused, with why."""

    @property
    def idle(self) -> list[str]:
        """The fusions whose kernel never ran."""
        return [name for name in self.fusions if not self.kernel_calls.get(name)]


@dataclass(frozen=True)
class Step:
    """Graph replays of one decode step. Arms "off", "off_again" and "on" are interleaved."""

    subject: Subject
    batch: int
    context: int
    us: dict[str, list[float]]
    unfused_us: float | None = None
    """Time that the off arm spends per step in the ops that the fusion replaces."""
    fused_us: float | None = None
    """Time that the on arm spends per step in their replacement."""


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


@dataclass(frozen=True)
class Divergence:
    """How far one arm's logits lie from the off arm's on the same tokens; one entry a prompt."""

    mean_kl: list[float]
    worst_kl: list[float]
    top1_agreement: list[float]


@dataclass(frozen=True)
class Logits:
    """The on arm against the off arm, beside a harmless change against the off arm."""

    subject: Subject
    tokens: int
    on: Divergence
    control: Divergence
    control_change: str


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


@dataclass(frozen=True)
class Serving:
    """Interleaved serving runs. Each is a dict with the keys of `vllm bench serve`'s JSON."""

    subject: Subject
    workload: str
    settings: dict[str, float | str | None]
    runs: dict[str, list[dict[str, float]]]
    """By arm: "off", "on" and "off_again". Entry i of each arm comes from round i."""
