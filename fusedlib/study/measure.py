"""One study from start to end: the parts that were asked for, gathered in a run."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from fusedlib import peers
from fusedlib.errors import InputError, Unavailable
from fusedlib.evidence.fingerprint import built_in_hash
from fusedlib.evidence.kernel_records import OURS, Bench
from fusedlib.evidence.model_records import Logits, Overhead, Scores, Serving, Step
from fusedlib.evidence.run import Run
from fusedlib.fusions import Case, Fusion, find_fusion
from fusedlib.kernels import interpret_without_gpu
from fusedlib.ops import BACKENDS
from fusedlib.ops.arguments import check_choice, count
from fusedlib.study.bench import ROUNDS, TOKENS, Point, bench, host_cost
from fusedlib.study.check import backend_kernels, check
from fusedlib.study.environment import default_device, environment
from fusedlib.study.gpu_lock import gpu_turn
from fusedlib.study.timing import copy_bandwidth

if TYPE_CHECKING:
    from fusedlib.study.model import ModelStudy

KERNEL_PARTS = ("check", "bench")
PARTS = (*KERNEL_PARTS, "step", "logits", "gsm8k", "serving", "overhead")
DEFAULT_PARTS = ("check", "bench", "step", "logits", "serving")
DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
MAX_TOKENS = 2**20

_CHECK_TOKENS = {"cpu": (3,), "cuda": (5, 48, 700, 6000)}
_LISTS = {Step: "steps", Logits: "logits", Scores: "scores", Serving: "serving", Overhead: "overhead"}


def measure(
    fusion: str | Fusion,
    *,
    parts: Iterable[str] = DEFAULT_PARTS,
    out: str | Path | None = None,
    command: str | None = None,
    **options: Any,
) -> Run:
    """Measure a fusion, or with "all" a model with every fusion that applies to it.

    parts: of PARTS. One that cannot run on this machine is listed in `Run.skipped`, with why.
    out: a new file. It is rewritten after each part, so an interruption keeps those that ended.
    options: the fields of `Options`, and of `fusedlib.study.model.ModelOptions`.
    """
    interpret_without_gpu()
    parts = list(dict.fromkeys([parts] if isinstance(parts, str) else parts))
    for part in parts:
        check_choice("parts", part, PARTS)
    if out is not None and Path(out).exists():
        raise InputError(f"out: {out} exists, and a run file is never overwritten")
    options = {name: value for name, value in options.items() if value is not None}
    study = Study(None if fusion == "all" else find_fusion(fusion), parts, options, command)
    for part in parts:
        try:
            study.take(part)
        except Unavailable as reason:
            study.run.skipped[part] = str(reason)
        finally:
            if out is not None and study.run.measured:
                study.run.save(out)
    return study.run


@dataclass(frozen=True)
class Options:
    cases: Sequence[str | Case] = ()
    """By default every case is timed, and checks also take the fusion's variants."""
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

    def __post_init__(self) -> None:
        check_choice("dtype", self.dtype, tuple(DTYPES))
        check_choice("backend", self.backend, (None, "auto", *BACKENDS))
        count("jobs", self.jobs, 1)
        count("seed", self.seed, 0)
        if not isinstance(self.tokens, Sequence) or isinstance(self.tokens, str):
            raise InputError(f"tokens must be a list of counts; got {self.tokens!r}")
        for tokens in self.tokens:
            if count("tokens", tokens, 1) > MAX_TOKENS:
                raise InputError(f"tokens must be at most {MAX_TOKENS}; got {tokens}")


class Study:
    """Checks all options first, then adds one part at a time to `run`."""

    def __init__(
        self, fusion: Fusion | None, parts: list[str], given: dict[str, Any], command: str | None
    ) -> None:
        own = {field.name for field in fields(Options)}
        self._fusion = fusion
        self.options = Options(**{name: given[name] for name in given.keys() & own})
        self.dtype = DTYPES[self.options.dtype]
        if fusion:
            fusion.select(self.options.cases, self.options.quant, variants=True)
        self._model_options = {name: given[name] for name in given.keys() - own}
        name = fusion.name if fusion else "all"
        if command is None:
            keywords = ", ".join(f"{key}={value!r}" for key, value in given.items())
            command = f"fusedlib.measure({name!r}, parts={parts}, {keywords})".replace(", )", ")")
        self.run = Run(name, environment(command, self.options.seed), {})
        if self._model_options:
            _ = self.model

    @property
    def fusion(self) -> Fusion:
        if self._fusion is None:
            raise Unavailable("each fusion has its own checks and benchmark")
        return self._fusion

    @cached_property
    def model(self) -> "ModelStudy":
        from fusedlib.study.model import ModelOptions, ModelStudy  # transformers is slow to import

        options, given = self.options, self._model_options
        if unknown := given.keys() - {field.name for field in fields(ModelOptions)}:
            raise InputError(f"{min(unknown)} is not an option of measure")
        chosen: dict[str, Any] = {"dtype": self.dtype, "backend": options.backend}
        for name in ("speed_model", "accuracy_model", "workload"):
            chosen[name] = getattr(self._fusion, name, None)
        chosen["accuracy_model"] = options.model or chosen["accuracy_model"]
        if options.quant in ("fp8_per_token", "fp8_per_group"):
            chosen["quant"] = options.quant
        chosen = {name: value for name, value in chosen.items() if value is not None} | given
        return ModelStudy(self.run.fusion, ModelOptions(seed=options.seed, **chosen))

    def take(self, part: str) -> None:
        if part in KERNEL_PARTS:
            self._check() if part == "check" else self._bench()
            self._exercised(self.run.fusion)
            return
        if self._fusion and not self._fusion.speed_model:
            raise Unavailable(f"the engine has no place for {self._fusion.name} in a model")
        timed = part in ("step", "serving", "overhead")
        if timed:
            self._require_gpu()
            with gpu_turn(timed=False):
                self.model.warm_up()
        with gpu_turn(timed=timed):
            for record in self.model.run(part):
                getattr(self.run, _LISTS[type(record)]).append(record)
                self._exercised(*(n for n, calls in record.subject.kernel_calls.items() if calls))

    def _check(self) -> None:
        options, device = self.options, default_device()
        kernels = backend_kernels(self.fusion, [options.backend] if options.backend else BACKENDS)
        cases = self.fusion.select(options.cases, options.quant, variants=True)
        tokens = options.tokens or _CHECK_TOKENS[device.type]
        with gpu_turn(timed=False):
            found = check(self.fusion, kernels, cases, device, tokens, self.dtype, options.seed)
        self.run.checks.extend(found)

    def _bench(self) -> None:
        self._require_gpu()
        options, fusion = self.options, self.fusion
        kernel = list(backend_kernels(fusion, [options.backend or "auto"]).values())[-1]
        point = partial(Point, fusion, {OURS: kernel}, dtype=self.dtype, seed=options.seed)
        cases = fusion.select(options.cases, options.quant)
        points = [point(case, tokens) for case in cases for tokens in options.tokens or TOKENS]
        timings = bench(points, options.jobs)
        host = host_cost(points[0])
        with gpu_turn(timed=True):
            self.run = replace(self.run, bench=Bench(copy_bandwidth(ROUNDS), timings, host))
        self.run.environment.versions.update(peers.versions())

    def _require_gpu(self) -> None:
        if not torch.cuda.is_available():
            raise Unavailable("timing needs a GPU")
        if self.run.environment.interpreted:
            raise Unavailable("TRITON_INTERPRET is set, and interpreter time is not speed")

    def _exercised(self, *fusions: str) -> None:
        self.run.kernel_hashes.update({n: h for n in fusions if (h := built_in_hash(n))})
