"""A fusion off and on in real servers, written to the same run file as the embedded engine's."""

import math
import os
import random
import signal
import sys
import tempfile
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, fields, replace
from functools import partial
from pathlib import Path
from typing import Any

from fusedlib import __version__
from fusedlib.arguments import check_choice, count
from fusedlib.errors import InputError, Unavailable
from fusedlib.evidence.files import check_new
from fusedlib.evidence.fingerprint import built_in_hash
from fusedlib.evidence.metrics import Reply
from fusedlib.evidence.model_records import Answer, Scores, Serving, Subject
from fusedlib.evidence.run import Run
from fusedlib.evidence.workload import WORKLOADS, Request, Workload, choose_workload
from fusedlib.study.environment import environment
from fusedlib.study.models import gsm8k
from fusedlib.study.serving import Runs, serving_rounds
from fusedlib.study.serving.client import Client
from fusedlib.study.serving.secrets import Secrets, words
from fusedlib.study.serving.server import Server

PARTS = ("serving", "gsm8k")

_FRESH_TOKENS = 4
_WARM_UP_TOKENS = 16


@dataclass(frozen=True)
class ServerOptions:
    workload: str | Workload | None = None
    """By default the fusion's own pull request's."""
    scale: float = 1.0
    prompts: int | None = None
    goodput: Mapping[str, float] = field(default_factory=dict)
    rounds: int = 6
    problems: int = gsm8k.PROBLEMS
    vocab: int = 30_000
    """Prompts are token ids below this."""
    model: str | None = None
    """By default the first one that the servers list."""
    together: bool = False
    """Keep both launched servers up. By default each run has a new launch to itself."""
    wiring_only: bool = False
    """The servers' times mean nothing, as on a CPU, so no report may show them as speed."""
    api_key: str | None = field(default=None, repr=False)
    """By default FUSEDLIB_API_KEY. A launched server's own key comes first."""
    start_timeout: float = 1800
    timeout: float = 600
    seed: int = 0

    def __post_init__(self) -> None:
        for name, least in {"rounds": 1, "problems": 1, "vocab": 16}.items():
            count(name, getattr(self, name), least)
        if self.vocab > 10**7:
            raise InputError(f"vocab must be at most 10,000,000; got {self.vocab}")
        for name in ("start_timeout", "timeout"):
            if not 0 < getattr(self, name) < math.inf:
                raise InputError(f"{name} must be above 0 seconds; got {getattr(self, name)}")


def compare_servers(
    off: str,
    on: str,
    *,
    fusion: str = "all",
    parts: Iterable[str] = ("serving",),
    out: str | Path | None = None,
    command: str | None = None,
    **options: Any,
) -> Run:
    """Compare two servers, each a launch command with {port} in it or a URL.

    fusion: the study that the run belongs to; it also picks the workload.
    out: a new file, rewritten after each round. Launched servers' logs go beside it.
    options: the fields of `ServerOptions`.
    """
    if sys.platform == "win32":
        raise Unavailable("servers are watched and stopped by POSIX signals, which Windows lacks")
    parts = list(dict.fromkeys([parts] if isinstance(parts, str) else parts))
    for part in parts or [""]:
        check_choice("parts", part, PARTS)
    check_choice("fusion", fusion, ("all", *WORKLOADS))
    options = {name: value for name, value in options.items() if value is not None}
    if unknown := options.keys() - {option.name for option in fields(ServerOptions)}:
        raise InputError(f"{min(unknown)} is not an option of compare_servers")
    given = ServerOptions(**options)
    if "gsm8k" in parts:
        gsm8k.check_problems(given.problems)
    study = _Study(
        {"off": off, "on": on}, fusion, given, None if out is None else Path(out), command
    )
    with _terminable(), ExitStack() as cleanup:
        cleanup.callback(study.save)
        for server in study.servers.values():
            cleanup.callback(server.stop)
        for part in parts:
            getattr(study, part)()
    return study.run


class _Study:
    def __init__(
        self,
        targets: dict[str, str],
        fusion: str,
        options: ServerOptions,
        out: Path | None,
        command: str | None,
    ) -> None:
        self.options, self.out = options, out
        chosen = options.workload or (fusion if fusion in WORKLOADS else "rms_norm_quant")
        self.workload = choose_workload(
            chosen, options.scale, options.prompts, options.goodput, options.seed
        )
        key = options.api_key or os.environ.get("FUSEDLIB_API_KEY")
        self.secrets = Secrets(targets.values(), [key])
        waits = {"start_timeout": options.start_timeout, "timeout": options.timeout}
        self.servers = {
            arm: Server(
                arm, target, self.secrets, log=out and out.with_suffix(f".{arm}.log"), api_key=key,
                model=options.model, **waits,
            )
            for arm, target in targets.items()
        }  # fmt: skip
        if out:
            check_new(out)
            out.parent.mkdir(parents=True, exist_ok=True)  # for the logs
        self.ids = range(options.vocab // 10, options.vocab)  # low ids are often special
        self.started: set[str] = set()
        self.runs: Runs = {}
        self.answers: dict[str, list[Answer]] = {}
        self.seeded = any("dummy" in words(t.replace("=", " ")) for t in targets.values())
        self.run = Run(fusion, self._environment(command), {})

    def _environment(self, command: str | None) -> Any:
        off, on = self.servers.values()
        call = f"fusedlib.compare_servers({off.shown!r}, {on.shown!r}, ...)"
        shown = self.secrets.hide_command(command) if command else call
        made = environment(shown, self.options.seed)
        hosts = dict.fromkeys(
            made.device if server.launched else f"the server at {server.client.url.host}"
            for server in (off, on)
        )
        # The servers have environments of their own, so this one's torch says nothing of them.
        versions = {"fusedlib": __version__, "python": made.versions["python"]}
        wiring = self.options.wiring_only
        return replace(made, device=" and ".join(hosts), versions=versions, interpreted=wiring)

    def serving(self) -> None:
        off, on = (partial(self._serve, arm) for arm in self.servers)
        for runs in serving_rounds(off, on, self.workload, self.ids, rounds=self.options.rounds):
            self.runs = runs
            self.save()

    def gsm8k(self) -> None:
        for arm in self.servers:
            with self._up(arm) as client, tempfile.TemporaryDirectory() as folder:
                resume = Path(folder) / "replies.json"
                found = gsm8k.answer_problems(
                    client.complete, self.options.problems, resume=resume, label=arm
                )
            self.answers[arm] = [replace(a, text=self.secrets.hide(a.text)) for a in found]

    def save(self) -> None:
        """Put what has finished in the run, and write it."""
        if not self.runs and len(self.answers) < 2:
            return
        subject = self._subject()
        settings = {**self.workload.settings(), "engine": "HTTP servers"}
        serving = [Serving(subject, self.workload.name, settings, self.runs)] if self.runs else []
        scores = [Scores(subject, *self.answers.values())] if len(self.answers) == 2 else []
        ran = [name for name, calls in subject.kernel_calls.items() if calls]
        hashes = {name: found for name in ran if (found := built_in_hash(name))}
        self.run = replace(self.run, serving=serving, scores=scores, kernel_hashes=hashes)
        if self.out:
            self.run.save(self.out)

    def _subject(self) -> Subject:
        on = self.servers["on"]
        notes = [f"{arm} server: {server.shown}" for arm, server in self.servers.items()]
        if self.options.together or not on.launched:
            notes.append("one launch served every round, so the noise floor omits launches")
        if not on.calls:
            notes.append("kernel calls were not counted")
        model = self.secrets.hide(str(on.client.model))
        return Subject(model, not self.seeded, list(on.calls), dict(on.calls), notes)

    @contextmanager
    def _up(self, arm: str) -> Iterator[Client]:
        server = self.servers[arm]
        if arm not in self.started:
            server.start()
            self.started.add(arm)
            models = {other.client.model for other in self.servers.values() if other.client.model}
            if len(models) > 1:
                raise InputError(
                    self.secrets.hide(f"the servers differ in model: {sorted(models)}")
                )
        with server.watched() as client:
            yield client
        if server.launched and not self.options.together:
            server.stop()
            self.started.remove(arm)

    def _serve(self, arm: str, requests: Sequence[Request], limit: int | None) -> list[Reply]:
        cold = arm not in self.started
        with self._up(arm) as client:
            if cold:
                short = [Request(r.prompt, min(r.output_len, _WARM_UP_TOKENS)) for r in requests]
                client.serve(self._unseen(short), limit, _FRESH_TOKENS)
            return client.serve(self._unseen(requests), limit, _FRESH_TOKENS)

    def _unseen(self, requests: Sequence[Request]) -> list[Request]:
        """The requests with new first tokens, so that no prefix cache holds any of them.

        They are not seeded: a server at a URL may remember an earlier study too.
        """
        unseen, draw = [], random.SystemRandom().choices
        for request in requests:
            start = draw(self.ids, k=min(_FRESH_TOKENS, len(request.prompt)))
            unseen.append(replace(request, prompt=[*start, *request.prompt[_FRESH_TOKENS:]]))
        return unseen


@contextmanager
def _terminable() -> Iterator[None]:
    """Clean up after `kill` or a closed terminal as after Ctrl-C."""
    main = threading.current_thread() is threading.main_thread()
    with ExitStack() as restore:
        for number in (signal.SIGTERM, signal.SIGHUP) if main else ():
            if signal.getsignal(number) is signal.SIG_DFL:
                restore.callback(signal.signal, number, signal.SIG_DFL)
                signal.signal(number, lambda number, _: sys.exit(128 + number))
        yield
