"""All that `advise` finds, and its JSON."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fusedlib.advice import blocks
from fusedlib.advice.forecast import Shape
from fusedlib.advice.records import Estimate, Records
from fusedlib.advice.savings import Saving, savings
from fusedlib.advice.step import TracedStep
from fusedlib.errors import InputError
from fusedlib.models import Model, step_bytes
from fusedlib.models.configs import is_local
from fusedlib.plugins.rules import TEXT_ONLY

ENGINES = {
    "vllm": ("vllm serve", "--tensor-parallel-size"),
    "sglang": ("sglang serve --model-path", "--tp-size"),
}
SWITCH = "FUSEDLIB_FUSIONS=decode_layer"
_DRAFTS = " --speculative-config.method ngram --speculative-config.num_speculative_tokens {}"


class ModelFindings:
    def __init__(
        self,
        model: Model,
        records: Records,
        engine: str,
        batches: Sequence[int],
        context: int,
        tokens: int,
    ) -> None:
        self.model, self.records, self.batches, self.context = model, records, batches, context
        self.engine, self.tokens = engine, tokens
        self.refusals = {name: blocks.refusal(model, name, tokens) for name in ENGINES}
        self.refusal = self.refusals[engine]
        self.refused_images = blocks.refused_images(model)
        self.blocks = {
            name: [] if why else blocks.blocks(model, name) for name, why in self.refusals.items()
        }
        self.fusions = blocks.single_fusions(model)
        self.steps: list[Estimate] = []
        self.sweep: list[Estimate] = []
        """These batches, the recorded ones and the powers of two, up to the plugin's limit."""
        self.no_floor: str | None = None
        try:
            shape = Shape(model, engine, tokens)
            self.steps = [records.estimate(shape, batch, context) for batch in batches]
            sizes = {*batches, *(2**power for power in range(shape.limit.bit_length()))}
            sizes |= {sample.point.step.batch for sample in records.samples}
            taken = (size for size in sorted(sizes) if size * tokens <= shape.limit)
            self.sweep = [records.estimate(shape, size, context) for size in taken]
        except InputError as error:  # a model that gains nothing needs no floor to say so
            if not (self.refusal and model.get("hidden_size") and model.heads):
                raise
            self.no_floor = str(error)

    @property
    def gigabytes(self) -> float:
        """The weights and the cache of the largest batch on one GPU."""
        sizes = step_bytes(self.model, max(self.batches), self.context, self.model.experts)
        return sum(sizes.values()) / 1e9

    @property
    def losses(self) -> list[Estimate]:
        return [step for step in self.sweep if step.loses]

    @property
    def max_batch(self) -> int | None:
        """The largest batch that gains, if a larger one loses; 0 if some lose and none gains."""
        largest = max((step.batch for step in self.sweep if step.gains), default=0)
        return largest if any(step.batch > largest for step in self.losses) else None

    def floors(self, batch: int) -> dict[str, float]:
        sizes = (
            step_bytes(self.model, batch, self.context, tokens=self.tokens) if self.steps else {}
        )
        return {kind: size / self.records.bandwidth for kind, size in sizes.items()}

    def launch(self, engine: str) -> str | None:
        """One engine's runs say nothing about where the other's kernels catch up."""
        most = self.max_batch if engine == self.engine else None
        if self.refusals[engine] or most == 0:
            return None
        limit = f" FUSEDLIB_MAX_BATCH={most * self.tokens}" if most else ""
        return f"{SWITCH}{limit} {self._serve(engine)}"

    def proof(self) -> str | None:
        """The command that measures the gain on the user's own GPU."""
        if self.refusal:
            return None
        if (
            self.engine == "vllm"
            and self.model.ranks == self.tokens == 1
            and not self.refused_images
        ):
            batches = ",".join(map(str, self.batches))
            options = f"--engine vllm --batches {batches} --context {self.context}"
            return f"fusedlib measure decode_layer --model {self._name} {options}"
        serve = f"{self._serve(self.engine)} --host 127.0.0.1 --port {{port}}"
        arms = f'--off "$SERVE" --on "{SWITCH} $SERVE"'
        return f"SERVE={shlex.quote(serve)}\nfusedlib servers --fusion decode_layer {arms}"

    def _serve(self, engine: str) -> str:
        command, ranks = ENGINES[engine]
        line = f"{command} {self._name}" + f" {ranks} {self.model.ranks}" * (self.model.ranks > 1)
        line += f" {TEXT_ONLY}" * bool(self.refused_images and engine == "vllm")
        return line + _DRAFTS.format(self.tokens - 1) * (self.tokens > 1)

    @property
    def _name(self) -> str:
        source = self.model.source
        path = Path(source).expanduser()
        return shlex.quote(
            str(path.parent if path.is_file() else path) if is_local(source) else source
        )

    def to_json(self) -> dict[str, Any]:
        return {
            "model": self.model.source,
            "refusal": self.refusal,
            "blocks": [group._asdict() for group in self.blocks[self.engine]],
            "fusions": self.fusions,
            "steps": [step._asdict() for step in self.steps],
            "losses": [step._asdict() for step in self.losses],
            "max_batch": self.max_batch,
            "launch": self.launch(self.engine),
            "proof": self.proof(),
        }


class TraceFindings:
    def __init__(self, step: TracedStep, model: ModelFindings | None) -> None:
        self.step = step
        self.batch = step.batch or (model.batches[0] if model else None)
        floors = model.floors(self.batch or 1) if model else {}
        self.savings: list[Saving] = savings(step, floors)
        self.too_fast = [row.kind for row in self.savings if row.us < 0.8 * (row.floor_us or 0)]
        """Classes that beat their floor, as when the model or its settings are not the trace's."""

    def to_json(self) -> dict[str, Any]:
        step = self.step
        return {
            "step_us": step.step_us,
            "classes": step.classes,
            "steps": len(step.periods),
            "device": step.device,
            "batch": self.batch,
            "savings": [row._asdict() for row in self.savings],
            "layer": [step.kernels[index]._asdict() for index in step.layer],
        }
