"""What a run file holds about a model inside an installed engine, with a fusion off and on."""

from dataclasses import dataclass, field

from fusedlib.evidence.kernel_records import check_samples
from fusedlib.evidence.model_records import Divergence, Subject


def verifying(tokens: int) -> str:
    """What stands in brackets after a model's name if its steps verify drafts."""
    return f"verifying {tokens} tokens"


@dataclass(frozen=True)
class ServedStep:
    """A running batch's decode steps. Arms "off", "off_again" and "on" have one sample a round."""

    batch: int
    context: int
    """The sequences' mean length halfway through the rounds."""
    us: dict[str, list[float]]
    """Time per output token (TPOT), with the engine's scheduler, output head and sampler."""
    replay_us: dict[str, list[float]]
    """The bare replay of the model's CUDA graph. Empty where the engine has none for this batch."""
    bytes: int
    """What a step must read: the weights in use, the output head, and the keys and values."""
    experts: float | None = None
    """The distinct experts that a step chose in one MoE layer, on average."""
    lengths: tuple[int, int] | None = None
    """The shortest and longest context, if they differ."""
    skewed: bool = False
    """The routers were changed to favour a few experts."""
    launches: tuple[int, int] | None = None
    """fusedlib's launches that use PDL, and all of them. None if the step stayed the engine's."""

    def __post_init__(self) -> None:
        if not {"off", "on"} <= self.us.keys() or min(self.batch, self.context, self.bytes) <= 0:
            raise ValueError('a served step needs the arms "off" and "on", and sizes above 0')
        check_samples(self.us)
        if self.replay_us:
            check_samples(self.replay_us)


@dataclass(frozen=True)
class Served:
    """One start of an engine, whose CUDA graphs were swapped between the arms."""

    engine: str
    """Its name and version, as in "vllm 0.36.0"."""
    subject: Subject
    """Its notes hold the plugin's log and each engine setting that is not the default."""
    copy_bytes_per_us: float | None = None
    steps: list[ServedStep] = field(default_factory=list)
    ttft_ms: dict[str, list[float]] = field(default_factory=dict)
    """Time to the first token of one prompt of `ttft_tokens`, by arm."""
    ttft_tokens: int = 0
    memory: dict[str, int] = field(default_factory=dict)
    """Bytes that torch held on the GPU, by arm. "on" includes the off arm's graphs."""
    tuned_moe: bool | None = None
    """Whether the engine had a tuned file for these experts, if its kernel reads one."""
    logits: Divergence | None = None
    """The on arm against the off arm, for random weights. A pretrained model gets `Logits`."""
    timeline: dict[str, list[tuple[str, float, float]]] = field(default_factory=dict)
    """By arm, one layer's kernels at the first batch: name, start and end in microseconds."""

    def floor_us(self, step: ServedStep) -> float | None:
        """The time that the step's bytes take at the bandwidth of a plain copy."""
        return self.copy_bytes_per_us and step.bytes / self.copy_bytes_per_us
