"""The run file: raw samples from one machine, with all that is needed to repeat them."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from datetime import datetime
from pathlib import Path

from fusedlib.errors import InputError
from fusedlib.evidence.files import read_text, write_text
from fusedlib.evidence.fingerprint import built_in_hash
from fusedlib.evidence.kernel_records import Bench, Check
from fusedlib.evidence.migration import from_format_1
from fusedlib.evidence.model_records import Answer, Logits, Overhead, Scores, Serving, Step
from fusedlib.evidence.privacy import without_paths
from fusedlib.evidence.served_records import Served
from fusedlib.paths import recorded_folders

FORMAT = 2


@dataclass(frozen=True)
class Environment:
    """Where, when and how a run was made."""

    device: str
    interpreted: bool
    """Kernels ran in Triton's interpreter, so the run says nothing about speed."""
    versions: dict[str, str]
    command: str
    created: str
    """ISO 8601, in UTC."""
    seed: int

    def __post_init__(self) -> None:
        datetime.fromisoformat(self.created)


@dataclass(frozen=True)
class Run:
    """One command's measurements. A part that was not measured is empty."""

    fusion: str
    """A fusion's name, or "all" for a model with every fusion that applies to it."""
    environment: Environment
    kernel_hashes: dict[str, str]
    """The fingerprint of each op and adapter that the run executed."""
    checks: list[Check] = field(default_factory=list)
    bench: Bench | None = None
    steps: list[Step] = field(default_factory=list)
    logits: list[Logits] = field(default_factory=list)
    scores: list[Scores] = field(default_factory=list)
    serving: list[Serving] = field(default_factory=list)
    overhead: list[Overhead] = field(default_factory=list)
    served: list[Served] = field(default_factory=list)
    unpaired: dict[str, list[Answer]] = field(default_factory=dict)
    """One arm's GSM8K answers, under its name, if the other arm did not finish."""
    skipped: dict[str, str] = field(default_factory=dict)
    """Why each part that was asked for is missing."""
    setup: str = ""
    """The benchmark's dtype and back end, where they are not bfloat16 and Triton."""
    format: int = FORMAT

    @property
    def measured(self) -> bool:
        """Whether any part holds a result."""
        model = (self.steps, self.logits, self.scores, self.serving, self.overhead)
        return any((self.checks, self.bench, self.served, self.unpaired, *model))

    def case_name(self, case: str) -> str:
        """Another dtype or back end makes a case of its own."""
        return f"{case} ({self.setup})" if self.setup else case

    @property
    def timed(self) -> bool:
        """Whether it says anything about speed, which the interpreter's time never does."""
        parts = (self.bench, self.steps, self.serving, self.overhead, self.served)
        return any(parts) and not self.environment.interpreted

    @property
    def changed(self) -> set[str]:
        """The ops and adapters that this run executed and that have changed since, or are gone."""
        return {name for name, found in self.kernel_hashes.items() if built_in_hash(name) != found}

    @property
    def stale(self) -> bool:
        return bool(self.changed)

    def save(self, path: str | Path) -> None:
        """Write the file whole or not at all. It holds no absolute path."""
        text = json.dumps(_shareable(asdict(self)), separators=(",", ":"), allow_nan=False)
        write_text(Path(path), text + "\n")


def _shareable(value: object) -> object:
    if isinstance(value, dict):
        return {key: _shareable(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_shareable, value))
    return without_paths(value) if isinstance(value, str) else value


@dataclass(frozen=True)
class _Header:
    format: int


def load_run(path: str | Path) -> Run:
    """Read a run file. Any fault in it is an InputError that names the file."""
    import msgspec  # only readers need it: a measuring machine may lack it

    text = read_text(Path(path))
    try:
        version = msgspec.json.decode(text, type=_Header).format
        if not 1 <= version <= FORMAT:
            raise InputError(f"{path}: run format {version}; this fusedlib reads 1 to {FORMAT}")
        run = msgspec.json.decode(text, type=Run)
        return from_format_1(run) if version == 1 else run
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(f"{path}: damaged, or not a fusedlib run file: {error}") from None


def load_runs(paths: Iterable[str | Path] = ()) -> list[Run]:
    """Read run files and folders in turn, a folder's newest run first; by default the recorded."""
    runs: list[Run] = []
    for path in [Path(p) for p in paths] or recorded_folders():
        files = sorted(path.glob("*.json")) if path.is_dir() else [path]
        if not files:
            raise InputError(f"{path}: the folder holds no run file")
        runs += sorted(map(load_run, files), key=lambda run: run.environment.created, reverse=True)
    return runs
