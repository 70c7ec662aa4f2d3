"""A fusion off and on in real servers, written to the same run file as the embedded engine's."""

import os
import random
import signal
import sys
import tempfile
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import Any

from fusedlib import __version__
from fusedlib.arguments import check_choice
from fusedlib.errors import InputError, Unavailable
from fusedlib.evidence.files import reserved
from fusedlib.evidence.fingerprint import PLUGINS, built_in_hashes
from fusedlib.evidence.metrics import Reply
from fusedlib.evidence.model_records import MODEL_STUDIES, Answer, Scores, Serving, Subject
from fusedlib.evidence.privacy import without_paths
from fusedlib.evidence.run import Environment, Run
from fusedlib.evidence.workload import WORKLOADS, Request
from fusedlib.ops import OPS
from fusedlib.study.environment import environment
from fusedlib.study.models import gsm8k
from fusedlib.study.serving import serve_round, take_turns
from fusedlib.study.serving.client import Client
from fusedlib.study.serving.options import ServerOptions
from fusedlib.study.serving.secrets import Secrets, harmless, words
from fusedlib.study.serving.server import FUSIONS_VARIABLE, Server, ServerFailed

PARTS = ("serving", "gsm8k")

_FRESH_TOKENS = 4
_WARM_UP_TOKENS = 16

_UNFINISHED = "it did not finish: {}"
_KILLED = "the study was killed, or is still running"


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
    with reserved(out):
        path = None if out is None else Path(out)
        return run_study(off, on, fusion, parts, path, command, **options)


def run_study(
    off: str,
    on: str,
    fusion: str,
    parts: Iterable[str],
    out: Path | None,
    command: str | None,
    **options: Any,
) -> Run:
    """`compare_servers`, for a caller that has reserved `out`."""
    if sys.platform == "win32":
        raise Unavailable("servers are watched and stopped by POSIX signals, which Windows lacks")
    parts = list(dict.fromkeys([parts] if isinstance(parts, str) else parts))
    for part in parts or [""]:
        check_choice("parts", part, PARTS)
    check_choice("fusion", fusion, tuple(dict.fromkeys([*MODEL_STUDIES, *WORKLOADS, *OPS])))
    options = {name: value for name, value in options.items() if value is not None}
    if unknown := options.keys() - {option.name for option in fields(ServerOptions)}:
        raise InputError(f"{min(unknown)} is not an option of compare_servers")
    given = ServerOptions(**options)
    if "gsm8k" in parts:
        gsm8k.check_problems(given.problems)
    study = _Study({"off": off, "on": on}, fusion, given, out, command)
    # Each save says so until the part ends, since SIGKILL leaves no time to say it then.
    study.run.skipped.update(dict.fromkeys(parts, _UNFINISHED.format(_KILLED)))
    with _terminable(), ExitStack() as cleanup:
        cleanup.callback(study.save)
        for server in study.servers.values():
            cleanup.callback(server.stop)
        for part in parts:
            study.take(part)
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
        self.workloads = options.workloads(fusion)
        key = options.api_key or os.environ.get("FUSEDLIB_API_KEY")
        self.secrets = Secrets(targets.values(), [key])
        waits = {"start_timeout": options.start_timeout, "timeout": options.timeout}
        calls = {"on": Path(options.calls)} if options.calls else {}
        self.servers = {
            arm: Server(
                arm, target, self.secrets, log=out and out.with_suffix(f".{arm}.log"), api_key=key,
                model=options.model, calls=calls.get(arm), **waits,
            )
            for arm, target in targets.items()
        }  # fmt: skip
        inherits = self.servers["off"].launched and FUSIONS_VARIABLE not in targets["off"]
        if inherits and os.environ.get(FUSIONS_VARIABLE):
            raise InputError(
                f"off: the server would inherit {FUSIONS_VARIABLE} from this environment; "
                "set it in the on command only"
            )
        self.ids = range(options.vocab // 10, options.vocab)  # low ids are often special
        self.started: set[str] = set()
        self.runs: dict[str, list[list[dict[str, float]]]] = {}
        """By arm, round and workload."""
        self.answers: dict[str, list[Answer]] = {}
        self.failure = ""
        dummy = any("dummy" in words(target.replace("=", " ")) for target in targets.values())
        self.pretrained = not (dummy or options.random_weights)
        self.run = Run(fusion, self._environment(command), {})

    def _environment(self, command: str | None) -> Environment:
        off, on = self.servers.values()
        call = f"fusedlib.compare_servers({off.shown!r}, {on.shown!r}, ...)"
        made = environment(harmless(command) if command else call, self.options.seed)
        hosts = dict.fromkeys(made.device if s.launched else "a server at a URL" for s in (off, on))
        # The servers have environments of their own, so this one's torch says nothing of them.
        versions = {"fusedlib": __version__, "python": made.versions["python"]}
        versions |= {"server": self.options.engine} if self.options.engine else {}
        device, wiring = self.options.device or " and ".join(hosts), self.options.wiring_only
        return replace(made, device=device, versions=versions, interpreted=wiring)

    def take(self, part: str) -> None:
        try:
            getattr(self, part)()
        except BaseException as error:
            failed = error if isinstance(error, ServerFailed) else None
            why = failed.brief if failed else "the study was stopped"
            self.run.skipped.update(dict.fromkeys(self.run.skipped, _UNFINISHED.format(why)))
            if failed and (part == "serving" or failed.arm == "on"):
                self.failure = why
            raise
        del self.run.skipped[part]
        self.save()

    def serving(self) -> None:
        arms = ("off", "on", "off_again")[: 2 + self.options.control]
        for runs in take_turns(self._round, arms, self.options.rounds):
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
            self.save()

    def save(self) -> None:
        """Put what has finished in the run, and write it."""
        if not self.runs and not self.answers:
            return
        subject, paired = self._subject(), len(self.answers) == 2
        serving = [
            Serving(
                subject,
                workload.name,
                {**workload.settings(), "engine": self.options.engine or "HTTP servers"},
                {arm: [found[index] for found in rounds] for arm, rounds in self.runs.items()},
            )
            for index, workload in enumerate(self.workloads if self.runs else [])
        ]
        ran = [name for name, calls in subject.kernel_calls.items() if calls]
        ran += self._plugins() if ran else []
        self.run = replace(
            self.run,
            serving=serving,
            scores=[Scores(subject, *self.answers.values())] if paired else [],
            unpaired={} if paired else dict(self.answers),
            kernel_hashes=built_in_hashes(ran),
        )
        if self.out:
            self.run.save(self.out)

    def _plugins(self) -> Sequence[str]:
        """Whose plugin ran. A URL does not say, so without `engine` it may have been either."""
        for text in self.options.engine or "", self.servers["on"].shown:
            if named := [name for name in PLUGINS if name in text.lower()]:
                return named
        return PLUGINS

    def _subject(self) -> Subject:
        calls = dict(self.servers["on"].calls)
        notes = [f"{arm} server: {server.shown}" for arm, server in self.servers.items()]
        if not calls:
            notes.append("kernel calls were not counted")
        model = self.secrets.hide(without_paths(str(self.servers["off"].client.model)))
        return Subject(model, self.pretrained, list(calls), calls, notes, self.failure, "server")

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
        server.require_plugin()
        with server.watched() as client:
            yield client
        if server.launched and not self.options.together:
            server.stop()
            self.started.remove(arm)

    def _round(self, name: str, index: int) -> list[dict[str, float]]:
        """One arm's run of each workload, all on one launch."""
        arm = name.removesuffix("_again")
        cold = arm not in self.started or (index == 0 and arm == name)
        with self._up(arm) as client:
            serve = partial(self._serve, client)
            for workload in self.workloads if cold else []:
                requests = workload.requests(self.ids)
                short = [Request(r.prompt, min(r.output_len, _WARM_UP_TOKENS)) for r in requests]
                serve(short, workload.max_concurrency)
            launch = {"launch": self.servers[arm].starts}
            return [serve_round(name, serve, w, self.ids, index) | launch for w in self.workloads]

    def _serve(self, client: Client, requests: Sequence[Request], limit: int | None) -> list[Reply]:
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
    """Clean up after `kill`, Ctrl-\\ or a closed terminal as after Ctrl-C."""
    main = threading.current_thread() is threading.main_thread()
    with ExitStack() as restore:
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT) if main else ():
            if signal.getsignal(number) is signal.SIG_DFL:
                restore.callback(signal.signal, number, signal.SIG_DFL)
                signal.signal(number, lambda number, _: sys.exit(128 + number))
        yield
