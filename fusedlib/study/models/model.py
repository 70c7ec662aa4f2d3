"""A whole model with a fusion off and on: one decode step, logits, GSM8K and serving."""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig

from fusedlib.engine import Arm, Engine, Ops, fused_ops
from fusedlib.engine.loaded import check_positive
from fusedlib.errors import InputError, Unavailable
from fusedlib.evidence.metrics import Reply
from fusedlib.evidence.model_records import DECODE_LAYER, Logits, Overhead, Scores, Serving, Step
from fusedlib.evidence.workload import Request, Workload, choose_workload
from fusedlib.ops.fp8_linear import KERNEL_TOKENS
from fusedlib.study.models import gsm8k
from fusedlib.study.models.logits import encode, measure_logits
from fusedlib.study.serving import Runs, Serve, serving_rounds
from fusedlib.study.step import StepTimer, measure_overhead, off_and_on

PARTS = ("step", "logits", "gsm8k", "serving", "overhead")

Record = Step | Logits | Scores | Serving | Overhead

_CUTS = {"GLM-4.6": (24, 8), "DeepSeek-R1": (8, 4)}
"""Layers and tensor-parallel size that fit these models on one 80 GB card."""
_SMALL = {"vocab_size": 256, "hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 4}
_TINY: dict[str, dict[str, Any]] = {
    "tiny-Qwen3": {"model_type": "qwen3", "num_attention_heads": 4, "num_key_value_heads": 2},
    "tiny-DeepSeek-V3": {
        "model_type": "deepseek_v3",
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
        "first_k_dense_replace": 4,
    },
}
"""Seeded stand-ins with the real head and latent widths, for ops that no small model has."""
_QUANTISING = {
    "rms_norm_quant",
    "mla_norm_quant",
    "silu_mul_quant",
    "fp8_linear",
    "all",
    DECODE_LAYER,
}
STEP_CONTEXT = 1024


@dataclass(frozen=True)
class ModelOptions:
    """What to run. The default models and workload are those of the fusion "all"."""

    accuracy_model: str = "ibm-granite/granite-3.1-1b-a400m-instruct"
    """For logits and GSM8K: a hub name, a folder, "tiny-Qwen3" or "tiny-DeepSeek-V3"."""
    speed_model: str = "Qwen3-14B"
    """For the step and serving: the name of a seeded model, a hub name or a folder."""
    layers: int | None = None
    tensor_parallel: int | None = None
    """With `layers`, cuts a seeded speed model. By default it is cut only to fit 80 GB."""
    dtype: torch.dtype = torch.bfloat16
    quant: str = "auto"
    backend: str | None = None
    """By default Triton, except on the CPU for GSM8K, serving and all of "decode_layer"."""
    logit_prompts: int | None = None
    logit_tokens: int | None = None
    """Tokens compared in each prompt. By default all of 64 on a GPU, and 9 of 4 on the CPU."""
    problems: int = 200
    resume: Path | None = None
    """A folder that keeps GSM8K replies. By default they are kept only until the run ends."""
    workload: str | Workload = "rms_norm_quant"
    scale: float = 0.05
    prompts: int | None = None
    """Serve this many requests in place of the workload's own number."""
    goodput: Mapping[str, float] = field(default_factory=dict)
    slots: int = 32
    """The most requests that decode together. The step is timed at this batch and at 1."""
    rounds: int = 6
    seconds: float | None = None
    """Serve as many more rounds as fit in this time."""
    seed: int = 0


class ModelMeasurement:
    """The parts of one fusion's study, of which the timed ones share one engine.

    `ops` maps a fusion's name to the on arm's callable; by default fusedlib's own.
    """

    def __init__(self, fusion: str, options: ModelOptions, ops: Ops | None = None) -> None:
        check_positive(slots=options.slots, rounds=options.rounds, problems=options.problems)
        check_positive(logit_prompts=options.logit_prompts, logit_tokens=options.logit_tokens)
        self.fusion, self.options, self.ops = fusion, options, ops
        self.workload = choose_workload(
            options.workload, options.scale, options.prompts, options.goodput, options.seed
        )

    def run(self, part: str) -> Iterator[Record]:
        """Yield the part's records as they finish. Raises Unavailable if it cannot run here."""
        if part not in PARTS:
            raise InputError(f"part: {part!r} is not one of {', '.join(PARTS)}")
        return getattr(self, f"_{part}")()

    def warm_up(self, part: str = "serving") -> None:
        """Load the speed model, compile and capture, so that a timed part starts at once."""
        if part == "step":
            _ = self._step_timers
            return
        for arm in self._speed_arms.values():
            arm.warm_up()

    def _accuracy_engine(self, slots: int) -> Engine:
        options = self.options
        # FP8 linears amplify any rounding into noise that hides small faults, so a fusion that
        # does not feed them is compared without them.
        plain = options.quant == "auto" and self.fusion not in _QUANTISING
        return Engine(
            named_model(options.accuracy_model),
            quant=None if plain else options.quant,
            dtype=options.dtype,
            slots=slots,
            context=2048,
            seed=options.seed,
        )

    @cached_property
    def speed_engine(self) -> Engine:
        options, workload = self.options, self.workload
        if not torch.cuda.is_available():
            raise Unavailable("timing a model needs a GPU")
        layers, ranks = _CUTS.get(options.speed_model, (None, 1))
        longest = max(map(sum, zip(*workload.lengths(), strict=True)))
        return Engine(
            options.speed_model,
            quant=options.quant,
            dtype=options.dtype,
            slots=min(options.slots, workload.prompts, workload.max_concurrency or options.slots),
            context=max(longest, STEP_CONTEXT + options.slots + 64),  # room for the overhead part
            layers=layers if options.layers is None else options.layers,
            tensor_parallel=ranks if options.tensor_parallel is None else options.tensor_parallel,
            seed=options.seed,
        )

    @cached_property
    def _speed_arms(self) -> dict[str, Arm]:
        engine = self.speed_engine
        return off_and_on(engine, self._on(engine, "auto"))

    @cached_property
    def _step_timers(self) -> list[StepTimer]:
        batches = sorted({1, self.speed_engine.slots})
        return [StepTimer(self._speed_arms, batch, STEP_CONTEXT) for batch in batches]

    def _on(self, engine: Engine, backend: str) -> Ops:
        names = engine.fusions if self.fusion == "all" else [self.fusion]
        return self.ops or fused_ops(names, backend=self.options.backend or backend)

    def _step(self) -> Iterator[Step]:
        for timer in self._step_timers:
            yield timer.measure(rounds=30)

    def _logits(self) -> Iterator[Logits]:
        engine, options = self._accuracy_engine(slots=1), self.options
        prompts, tokens = (4, 9) if engine.device.type == "cpu" else (64, None)
        if self.fusion == "fp8_linear":  # more tokens at once would go to a library
            tokens = tokens or KERNEL_TOKENS
        yield measure_logits(
            engine,
            self._on(engine, "triton"),
            prompts=options.logit_prompts or prompts,
            tokens=options.logit_tokens or tokens,
        )

    def _gsm8k(self) -> Iterator[Scores]:
        gsm8k.check_problems(self.options.problems)
        engine = self._accuracy_engine(min(self.options.slots, self.options.problems))
        if not engine.pretrained:
            raise Unavailable(f"GSM8K needs a pretrained model, and {engine.name} is seeded")
        arms = {"off": engine.arm(), "on": engine.arm(self._on(engine, "auto"))}
        folder = self.options.resume or Path.home() / ".cache" / "fusedlib" / "gsm8k"
        files = {name: folder / f"{name}-{_behaviour(engine, arms[name])}.json" for name in arms}
        off, on = (
            gsm8k.answer_problems(
                _completer(engine, arm), self.options.problems, resume=files[name], label=name
            )
            for name, arm in arms.items()
        )
        yield Scores(arms["on"].subject(), off, on)
        if self.options.resume is None:
            for file in files.values():
                file.unlink(missing_ok=True)

    def _serving(self) -> Iterator[Serving]:
        options = self.options
        yield from measure_serving(self._speed_arms, self.workload, options.rounds, options.seconds)

    def _overhead(self) -> Iterator[Overhead]:
        yield measure_overhead(
            self.speed_engine, batch=self.speed_engine.slots, context=STEP_CONTEXT
        )


def named_model(name: str) -> Any:
    """What `Engine` takes for this name."""
    return (
        AutoConfig.for_model(**_TINY[name], **_SMALL, name_or_path=name) if name in _TINY else name
    )


def measure_serving(
    arms: Mapping[str, Arm], workload: Workload, rounds: int = 6, seconds: float | None = None
) -> Iterator[Serving]:
    """Serve with one engine's arms "off", "on" and "off_again", and yield one record.

    After an error or Ctrl-C the record still comes, with the finished rounds, and then the error.
    """
    on, engine = arms["on"], arms["on"].engine
    runs: Runs = {}
    failure = ""
    try:
        for finished in serving_rounds(
            _server(arms["off"]),
            _server(on),
            workload,
            range(engine.vocab_size),
            off_again=_server(arms["off_again"]),
            rounds=rounds,
            seconds=seconds,
        ):
            runs = finished
    except Exception as error:
        failure = f"the engine raised {type(error).__name__}"
        raise
    finally:
        if runs:
            settings = {**workload.settings(), "slots": engine.slots}
            yield Serving(replace(on.subject(), failure=failure), workload.name, settings, runs)


def _server(arm: Arm) -> Serve:
    def serve(requests: Sequence[Request], concurrency: int | None) -> list[Reply]:
        return [
            Reply(reply.sent, reply.times, len(request.prompt), len(reply.tokens))
            for request, reply in zip(requests, arm.serve(requests, concurrency), strict=True)
        ]

    return serve


def _completer(engine: Engine, arm: Arm) -> gsm8k.Complete:
    decode = partial(engine.tokenizer.decode, clean_up_tokenization_spaces=False)

    def complete(
        prompts: Sequence[str], stops: Sequence[str], done: Callable[[int, str], None]
    ) -> None:
        recent = max(map(len, stops))  # a token holds at least one character

        def stop(tokens: list[int]) -> bool:
            tail = decode(tokens[-recent:])
            return tokens[-1] in engine.eos_ids or any(word in tail for word in stops)

        def finish(index: int, tokens: list[int]) -> None:
            done(index, decode(tokens, skip_special_tokens=True))

        arm.generate([encode(engine, p) for p in prompts], gsm8k.MAX_NEW_TOKENS, stop, finish)

    return complete


def _behaviour(engine: Engine, arm: Arm) -> str:
    """A hash of the arm's logits on one text, so that a changed model or kernel resumes nothing."""
    logits = arm.logits(encode(engine, gsm8k.read_problems("test")[0]["question"]))
    return hashlib.sha256(logits.cpu().numpy().tobytes()).hexdigest()[:16]
