"""One arm's server: a URL that is already up, or a command to start, watch and stop."""

import json
import os
import re
import signal
import socket
import subprocess
import tempfile
import threading
import time
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import IO

import psutil
from yarl import URL

from fusedlib.errors import FusedlibError, InputError
from fusedlib.evidence.files import read_text
from fusedlib.study.serving.client import Client, RequestFailed
from fusedlib.study.serving.secrets import Secrets, harmless, words

CALLS_VARIABLE = "FUSEDLIB_CALLS_DIR"
"""Names a folder in which each worker of a plugin keeps <pid>.json: kernel launches by fusion."""
FUSIONS_VARIABLE = "FUSEDLIB_FUSIONS"

_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
_SHELL_WORDS = {"|", "||", "&", "&&", ";", ">", ">>", "<", "2>&1"}
_TAIL_LINES = 20
_GRACE_SECONDS = 30
_CLOCK_SLACK = 0.05


class ServerFailed(FusedlibError):
    """`brief` says what happened without the server's own words, so a run file may hold it."""

    def __init__(self, arm: str, brief: str, message: str) -> None:
        super().__init__(message)
        self.arm, self.brief = arm, brief


class Server:
    """`target` is a URL, or a command in which {port} stands for a free port on loopback."""

    def __init__(
        self,
        arm: str,
        target: str,
        secrets: Secrets,
        *,
        log: Path | None = None,
        api_key: str | None = None,
        model: str | None = None,
        calls: Path | None = None,
        start_timeout: float = 1800,
        timeout: float = 600,
    ) -> None:
        self.arm, self.secrets, self.log, self.start_timeout = arm, secrets, log, start_timeout
        self.launched = not re.match(r"\s*https?://", target, re.IGNORECASE)
        self.shown = harmless(target)
        self.starts = 0
        self._calls: Counter[str] = Counter()
        self._calls_folder, self._since = calls, 0.0
        inherited = f"{FUSIONS_VARIABLE}={os.environ.get(FUSIONS_VARIABLE, '')} "
        *_, switched = re.findall(rf"""{FUSIONS_VARIABLE}=["']?(\w*)""", inherited + target)
        self._needs_plugin = bool(calls or (self.launched and switched))
        self._process: subprocess.Popen[bytes] | None = None
        self._watching = ExitStack()
        self._tail: deque[str] = deque(maxlen=_TAIL_LINES)
        url = URL()
        if self.launched:
            self._environment, self._command = self._parse(target)
            api_key = self._own_key() or api_key
        else:
            with suppress(ValueError):
                url = URL(target.strip())
            if not url.host:
                raise InputError(f"{arm}: {self.shown} is not a valid URL")
        self.client = Client(url, api_key, timeout, model)

    def _parse(self, target: str) -> tuple[dict[str, str], list[str]]:
        command, environment = words(target), {}
        while command and _ASSIGNMENT.match(command[0]):
            name, _, environment[name] = command.pop(0).partition("=")
        if not command or "{port}" not in target:
            raise InputError(
                f"{self.arm}: give an http(s) URL, or a command with {{port}} where the server's "
                f"port goes, as in 'vllm serve MODEL --port {{port}}'; got {self.shown!r}"
            )
        if found := _SHELL_WORDS.intersection(command):
            raise InputError(
                f"{self.arm}: the command runs without a shell, so {min(found)} cannot"
            )
        return environment, command

    def _own_key(self) -> str | None:
        given = [part for word in self._command for part in word.split("=", word.startswith("--"))]
        if "--api-key" in given[:-1]:
            return given[given.index("--api-key") + 1]
        return {**os.environ, **self._environment}.get("VLLM_API_KEY")

    def start(self) -> None:
        """Launch it if it is a command, and wait until it lists its model."""
        self.starts += 1
        if self.launched:
            self._launch()
        deadline = time.monotonic() + self.start_timeout
        while True:
            try:
                models = replace(self.client, timeout=min(10, self.start_timeout)).models()
                break
            except RequestFailed as error:
                starting = error.status in (502, 503) or (self.launched and error.status is None)
                if not starting or (self._process and self._process.poll() is not None):
                    raise self._failure("did not come up", error) from None
                if time.monotonic() > deadline:
                    what = f"did not come up within {self.start_timeout:g} s"
                    raise self._failure(what, error) from None
            finally:
                self._note_family(self._process)
            time.sleep(0.1)
        self.client.model = self.client.model or next(iter(models), None)
        if self.client.model not in models:
            raise InputError(self.secrets.hide(f"model: the {self.arm} server has only {models}"))

    @property
    def calls(self) -> Counter[str]:
        """The kernel launches that the plugin counted, over all of this server's launches."""
        total = self._calls.copy()
        for path in self._call_files():
            try:
                total.update({name: int(n) for name, n in json.loads(read_text(path)).items()})
            except (ValueError, TypeError, AttributeError, OverflowError) as error:
                raise InputError(f"{path}: not a plugin's kernel counts: {error}") from None
        return total

    def require_plugin(self) -> None:
        """Stop if fusions were asked for and nothing took them up: the arms would be the same."""
        if self._needs_plugin and not self._call_files():
            raise InputError(
                f"{self.arm}: fusedlib's plugin did not load in the server, or wrote no counts to "
                f"{CALLS_VARIABLE}. Install fusedlib in the server's environment, and list it in "
                "VLLM_PLUGINS or SGLANG_PLUGINS if you set them"
            )

    def _call_files(self) -> list[Path]:
        found = self._calls_folder.glob("[0-9]*.json") if self._calls_folder else []
        return [path for path in found if path.stat().st_mtime >= self._since]

    @contextmanager
    def watched(self) -> Iterator[Client]:
        """The client, with its failures explained by the server's state and log."""
        try:
            yield self.client
        except RequestFailed as error:
            raise self._failure("failed a request", error) from None

    def stop(self) -> None:
        """End a launched server and every process that it started. A second Ctrl-C kills them."""
        process, self._process = self._process, None
        if process is None:
            return
        try:
            self._note_family(process)
            self._signal(process, signal.SIGTERM)
            self._wait(_GRACE_SECONDS)
        finally:
            self._signal(process, signal.SIGKILL)
            self._watching.close()
            process.wait()
            self._wait(_GRACE_SECONDS)  # a GPU's memory is free only once its process is gone
            self._reader.join(1)
            with self._counts:
                self._calls, self._calls_folder = self.calls, None

    def _launch(self) -> None:
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self.client.url = URL(f"http://127.0.0.1:{port}")
        self._counts = tempfile.TemporaryDirectory(prefix="fusedlib-calls-")
        self._family: set[psutil.Process] = set()
        self._tail.clear()
        own = {name: text.replace("{port}", str(port)) for name, text in self._environment.items()}
        self._calls_folder = Path(own.get(CALLS_VARIABLE, self._counts.name))
        self._since = time.time() - _CLOCK_SLACK  # a folder of the user's may hold older counts
        try:
            log = self.log and self.log.open("a", encoding="utf-8", buffering=1)
            self._process = subprocess.Popen(
                [word.replace("{port}", str(port)) for word in self._command],
                env={
                    **os.environ,
                    "PYTHONUNBUFFERED": "1",
                    CALLS_VARIABLE: self._counts.name,
                    **own,
                },
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        except OSError as error:
            self._counts.cleanup()
            why = f"{self.arm}: the server cannot start: {error.filename}: {error.strerror}"
            raise InputError(self.secrets.hide(why)) from None
        watchdog = subprocess.Popen(
            ["/bin/sh", "-c", f"read _; kill -s TERM -- -{self._process.pid}"],
            stdin=subprocess.PIPE,  # it closes when this process dies, even by SIGKILL
            start_new_session=True,
        )
        self._watching.callback(self._watching.enter_context(watchdog).kill)
        self._reader = threading.Thread(target=self._read, args=(self._process.stdout, log))
        self._reader.daemon = True
        self._reader.start()

    def _read(self, output: IO[bytes], log: IO[str] | None) -> None:
        with output:
            for raw in output:
                line = self.secrets.hide(raw.decode(errors="replace"))
                self._tail.append(line.rstrip()[-400:])
                if log:
                    with suppress(OSError):  # a full disk must not block the server's output
                        log.write(line)
        if log:
            log.close()

    def _note_family(self, process: subprocess.Popen[bytes] | None) -> None:
        """Remember the workers, which may leave the process group or outlive their parent."""
        if process and process.poll() is None:
            with suppress(psutil.Error):
                parent = psutil.Process(process.pid)
                self._family |= {parent, *parent.children(recursive=True)}

    def _signal(self, process: subprocess.Popen[bytes], number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, number)
        for member in self._family:
            with suppress(psutil.Error, ProcessLookupError):
                if os.getpgid(member.pid) != process.pid:
                    member.send_signal(number)

    def _wait(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while any(map(_alive, self._family)) and time.monotonic() < deadline:
            time.sleep(0.02)

    def _failure(self, what: str, error: RequestFailed) -> ServerFailed:
        brief = f"the {self.arm} server {what}"
        said = self.secrets.hide(error.said)[:400]
        lines = [": ".join(filter(None, [brief, str(error), said]))]
        if self._process:
            self._reader.join(0.5)  # a dying server's last words
            with suppress(subprocess.TimeoutExpired):  # its output closes just before it exits
                status = self._process.wait(0.5)
                brief += f" and exited with status {status}"
                lines.append(f"It exited with status {status}.")
            lines.append(f"The last lines of {self.log or 'its log'}:")
            lines += [f"  {line}" for line in list(self._tail) or ["(it wrote none)"]]
        return ServerFailed(self.arm, brief, "\n".join(lines))


def _alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
