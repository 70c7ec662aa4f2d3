"""A study's options, and how each of its parts is measured."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import torch

from fusedlib import peers
from fusedlib.arguments import check_choice, count
from fusedlib.errors import InputError, Unavailable
from fusedlib.evidence.fingerprint import built_in_hashes, executed
from fusedlib.evidence.kernel_records import OURS, Bench, Check
from fusedlib.evidence.model_records import (
    DECODE_LAYER,
    Logits,
    Overhead,
    Scores,
    Serving,
    Step,
)
from fusedlib.evidence.run import Run
from fusedlib.fusions import Case, Fusion
from fusedlib.ops import calls
from fusedlib.ops.dispatch import BACKENDS
from fusedlib.study.benchmarks.bench import ROUNDS, TOKENS, Contest, bench, host_cost
from fusedlib.study.benchmarks.timing import copy_bandwidth
from fusedlib.study.checks.awkward import PLAIN
from fusedlib.study.checks.check import Kernel, backend_kernels, check
from fusedlib.study.environment import default_device, environment
from fusedlib.study.gpu_lock import gpu_turn

if TYPE_CHECKING:
    from fusedlib.study.models.model import ModelMeasurement, Record

KERNEL_PARTS = ("check", "bench")
PARTS = (*KERNEL_PARTS, "step", "logits", "gsm8k", "serving", "overhead")
DEFAULT_PARTS = ("check", "bench", "step", "logits", "serving")
DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
MAX_TOKENS = 2**20

_CHECK_TOKENS = {"cpu": (2,), "cuda": (5, 48, 700, 6000)}
_LARGEST_INTERPRETED = 67
"""Past the tiles of fusedlib's kernels. The interpreter pays by the row, so one case gets it."""
TIMED_PARTS = ("step", "serving", "overhead")
_LISTS = {
    Step: "steps",
    Logits: "logits",
    Scores: "scores",
    Serving: "serving",
    Overhead: "overhead",
}


@dataclass(frozen=True)
class Options:
    cases: Sequence[str | Case] = ()
    """Names of cases or models, or configs: a Hugging Face name, a folder or a config.json.

    By default every case is timed, and checks also take the fusion's variants.
    """
    tensor_parallel: int | None = None
    """Use one of this many ranks' shapes, for the named cases and for a seeded speed model."""
    quant: str | None = None
    """Only the cases with this quantisation."""
    tokens: Sequence[int] = ()
    dtype: str = "bfloat16"
    backend: str | None = None
    """By default every back end is checked, and Triton is timed."""
    model: str | None = None
    """The pretrained model for logits and GSM8K: a hub name or a folder."""
    jobs: int = 1
    """Processes that compile the benchmark side by side."""
    seed: int = 0
    timeout: float = 60
    """Seconds that one check of a user's kernel may take, compiling included."""

    def __post_init__(self) -> None:
        check_choice("dtype", self.dtype, tuple(DTYPES))
        check_choice("backend", self.backend, (None, "auto", *BACKENDS))
        count("jobs", self.jobs, 1)
        if self.tensor_parallel is not None:
            count("tensor_parallel", self.tensor_parallel, 1)
        if count("seed", self.seed, 0) >= 2**32:
            raise InputError(f"seed must be below 2**32; got {self.seed}")
        if not isinstance(self.timeout, int | float) or not 0 < self.timeout <= 86400:
            raise InputError(f"timeout must be above 0 and at most a day; got {self.timeout!r}")
        if not isinstance(self.tokens, Sequence) or isinstance(self.tokens, str):
            raise InputError(f"tokens must be a list of counts; got {self.tokens!r}")
        for tokens in self.tokens:
            if count("tokens", tokens, 1) > MAX_TOKENS:
                raise InputError(f"tokens must be at most {MAX_TOKENS}; got {tokens}")

    @property
    def setup(self) -> str:
        usual = (Options.dtype, None, "auto", "triton")
        return ", ".join(str(name) for name in (self.dtype, self.backend) if name not in usual)


class Measurement:
    """Checks all options first, then adds one part at a time to `run`."""

    ops: Mapping[str, Kernel] | None = None
    """What a model's on arm calls; by default fusedlib's own ops."""

    def __init__(
        self, fusion: Fusion | None, given: dict[str, Any], command: str, name: str = "all"
    ) -> None:
        """With no fusion it is a study of whole models only, which `name` names."""
        own = {field.name for field in fields(Options)}
        self._fusion = fusion
        self.options = Options(**{name: given[name] for name in given.keys() & own})
        self.dtype = DTYPES[self.options.dtype]
        if fusion:
            named, ranks = self.options.cases, self.options.tensor_parallel
            found = fusion.select(named, self.options.quant, True, ranks)
            self.options = replace(self.options, cases=found if named else ())
        self._model_options = {name: given[name] for name in given.keys() - own}
        name = fusion.name if fusion else name
        self.run = Run(name, environment(command, self.options.seed), {})
        if self._model_options:
            _ = self.model

    @property
    def fusion(self) -> Fusion:
        if self._fusion is None:
            raise Unavailable("each fusion has its own checks and benchmark")
        return self._fusion

    @cached_property
    def model(self) -> "ModelMeasurement":
        from fusedlib.study.models.layer import LayerStudy  # transformers is slow to import
        from fusedlib.study.models.model import ModelMeasurement, ModelOptions

        options, given = self.options, self._model_options
        if unknown := given.keys() - {field.name for field in fields(ModelOptions)}:
            raise InputError(f"{min(unknown)} is not an option of measure")
        chosen: dict[str, Any] = {"dtype": self.dtype, "backend": options.backend}
        for name in ("speed_model", "accuracy_model", "workload"):
            chosen[name] = getattr(self._fusion, name, None)
        chosen["tensor_parallel"] = options.tensor_parallel
        chosen["accuracy_model"] = options.model or chosen["accuracy_model"]
        if options.quant in ("fp8_per_token", "fp8_per_group"):
            chosen["quant"] = options.quant
        chosen = {name: value for name, value in chosen.items() if value is not None} | given
        kind = LayerStudy if self.run.fusion == DECODE_LAYER else ModelMeasurement
        return kind(self.run.fusion, ModelOptions(seed=options.seed, **chosen), self.ops)

    def take(self, part: str) -> None:
        before = calls.copy()
        try:
            self._take(part)
        finally:
            self._exercised(*executed(calls - before))

    def _take(self, part: str) -> None:
        if part == "check":
            checks = self._check()
            plain = [found for found in checks if found.input == PLAIN.name]
            if all(found.status == "skipped" for found in plain):
                raise Unavailable("; ".join(list(dict.fromkeys(c.detail for c in plain))[:3]))
            self.run.checks.extend(checks)
        elif part == "bench":
            self._require_gpu()
            self.run = replace(self.run, bench=self._bench(), setup=self.options.setup)
        else:
            if self._fusion and not self._fusion.speed_model:
                raise Unavailable(f"the engine has no place for {self._fusion.name} in a model")
            if part in TIMED_PARTS:
                self._require_gpu()
            for record in self._records(part):
                getattr(self.run, _LISTS[type(record)]).append(record)
                launched = [name for name, times in record.subject.kernel_calls.items() if times]
                self._exercised("engine", *(launched if self.ops is None else ()))

    def _check(self) -> list[Check]:
        options = self.options
        kernels = backend_kernels(self.fusion, [options.backend] if options.backend else BACKENDS)
        cases, tokens = self._checked_sizes()
        self._exercised(self.fusion.name, f"{self.fusion.name}/reference")
        with gpu_turn(timed=False):
            return check(
                self.fusion, kernels, cases, default_device(), tokens, self.dtype, options.seed,
                self._largest(_LARGEST_INTERPRETED),
            )  # fmt: skip

    def _largest(self, tokens: int) -> int | None:
        """One more token count for one case, where the interpreter's default counts apply."""
        if self.options.tokens or default_device().type != "cpu":
            return None
        return min(tokens, max(self.fusion.tokens, default=tokens))

    def _checked_sizes(self) -> tuple[list[Case], Sequence[int]]:
        cases = self.fusion.select(self.options.cases, self.options.quant, variants=True)
        if self.fusion.large and not self.options.cases and default_device().type == "cpu":
            cases = [case for case in cases if case in self.fusion.variants]
        most = self.fusion.most_tokens or MAX_TOKENS
        usual = sorted({min(tokens, most) for tokens in _CHECK_TOKENS[default_device().type]})
        return cases, self.options.tokens or usual

    def _bench(self) -> Bench:
        points = self._points({OURS: self._timed_form()})
        timings = bench(points, self.options.jobs)
        host = host_cost(points[0])
        self.run.environment.versions.update(peers.versions())
        return Bench(self._copy_bandwidth(), timings, host)

    def _timed_form(self) -> Kernel:
        return list(backend_kernels(self.fusion, [self.options.backend or "auto"]).values())[-1]

    def _points(self, kernels: Mapping[str, Kernel]) -> list[Contest]:
        options = self.options
        point = partial(Contest, self.fusion, kernels, dtype=self.dtype, seed=options.seed)
        cases = self.fusion.select(options.cases, options.quant)
        counts = options.tokens or self.fusion.tokens or TOKENS
        return [point(case, tokens) for case in cases for tokens in counts]

    def _copy_bandwidth(self) -> float:
        with gpu_turn(timed=True):
            return copy_bandwidth(ROUNDS)

    def _records(self, part: str) -> Iterator["Record"]:
        if part in TIMED_PARTS:
            with gpu_turn(timed=False):
                self.model.warm_up(part)
        with gpu_turn(timed=part in TIMED_PARTS):
            yield from self.model.run(part)

    def _require_gpu(self) -> None:
        if not torch.cuda.is_available():
            raise Unavailable("timing needs a GPU")
        if self.run.environment.interpreted:
            raise Unavailable("TRITON_INTERPRET is set, and interpreter time is not speed")

    def _exercised(self, *names: str) -> None:
        self.run.kernel_hashes.update(built_in_hashes(names))
