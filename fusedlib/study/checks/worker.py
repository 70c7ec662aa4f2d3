"""A process in which a user's kernel may crash or hang without harming the caller.

Importing torch takes seconds, so a server does that once and forks each worker. multiprocessing's
own fork server would run the user's script again, and could not receive a notebook's functions.
"""

import io
import linecache
import marshal
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from multiprocessing.connection import Connection, Pipe
from multiprocessing.reduction import recv_handle, send_handle
from types import CodeType
from typing import Any

import cloudpickle
import torch

from fusedlib.errors import FusedlibError, InputError, Unavailable
from fusedlib.study.checks.check import raised

_JIT_OPTIONS = ("do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline")
_servers: list[subprocess.Popen[bytes]] = []
_idle_servers: list[Connection] = []


class Broke(FusedlibError):
    """The work "raised", "crashed" or "hung". The message starts with that word."""


class Worker:
    """Holds a copy of `subject` in another process, which is replaced only if it dies."""

    def __init__(self, subject: Any) -> None:
        if sys.platform == "win32":
            raise Unavailable("your kernel is run in a forked process, which Windows cannot make")
        try:
            self._subject = _dumps(subject)
        except Exception as error:
            raise InputError(
                f"kernel: it cannot be sent to a worker process ({error}). "
                "Put it in a module, and pass it as 'module:function'"
            ) from error
        self._links: tuple[Connection, Connection] | None = None

    def call(self, function: Callable[..., Any], *args: Any, timeout: float | None = None) -> Any:
        """`function(subject, *args)`. FusedlibError passes through; other trouble is `Broke`."""
        late: tuple[str, Any] = "spoilt", f"hung: no answer within the timeout of {timeout} s"
        try:
            link = self._links[1] if self._links else self._start()
            link.send_bytes(_dumps((function, args)))
            outcome, value = link.recv() if link.poll(timeout) else late
        except (EOFError, ConnectionError):
            status = self.stop()
            how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            raise Broke(f"crashed the process: {how}") from None
        except BaseException:
            if self._links:
                self._links[0].close()  # this ends the server, which kills its worker
                self._links = None
            raise
        if outcome == "spoilt":
            self.stop()
            raise Broke(value)
        if outcome == "raised":
            raise value
        return value

    def stop(self) -> int:
        """End the process, and return its exit status."""
        if self._links is None:
            return 0
        (server, _), self._links = self._links, None
        with suppress(EOFError, ConnectionError):
            server.send("stop")
            status = server.recv()
            _idle_servers.append(server)
            return status
        return -signal.SIGKILL

    def _start(self) -> Connection:
        # An idle server has nothing to say, so one that can be read from has died.
        _idle_servers[:] = [server for server in _idle_servers if not server.poll()]
        server = _idle_servers.pop() if _idle_servers else _start_server()
        link, theirs = Pipe()
        with theirs:
            send_handle(server, theirs.fileno(), 0)
        self._links = server, link
        # Triton reads a kernel's source, which for a notebook cell exists only in this cache.
        cells = {
            name: entry for name, entry in linecache.cache.copy().items() if entry[1:2] == (None,)
        }
        link.send((sys.path, os.getcwd(), dict(os.environ), cells, self._subject))  # noqa: PTH109
        if problem := link.recv():
            self.stop()
            raise InputError(f"kernel: loading it in a worker process {problem}")
        return link


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """A jitted function holds locks and compiled code, so it is made anew from its source."""
        if (kind := type(value)) is CodeType:  # cloudpickle would drop the name of its source file
            return marshal.loads, (marshal.dumps(value),)
        if kind.__module__ not in ("triton.runtime.jit", "triton.runtime.interpreter") or not (
            function := getattr(value, "fn", None)
        ):
            return super().reducer_override(value)
        home, name = function.__module__, function.__name__
        if home != "__main__" and getattr(sys.modules.get(home), name, None) is value:
            return _imported, (home, name)
        if kind.__name__ == "ConstexprFunction":
            return kind, (function,)
        options = {key: getattr(value, key) for key in _JIT_OPTIONS if hasattr(value, key)}
        return partial(import_module("triton").jit, **options), (function,)


def _imported(module: str, name: str) -> Any:
    return getattr(import_module(module), name)


def _dumps(value: Any) -> bytes:
    buffer = io.BytesIO()
    _Pickler(buffer).dump(value)
    return buffer.getvalue()


def _start_server() -> Connection:
    ours, theirs = Pipe()
    code = f"import sys; sys.path[:] = {list(map(str, sys.path))!r}; import {__name__} as worker"
    code += f"; worker._serve({theirs.fileno()})"
    interpret = {} if torch.cuda.is_available() else {"TRITON_INTERPRET": "1"}
    with theirs:  # in a session of its own, Ctrl-C reaches only the caller
        _servers.append(
            subprocess.Popen(
                [sys.executable, "-u", "-c", code],
                env=os.environ | interpret,
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        )
    return ours


def _serve(descriptor: int) -> None:
    """Fork one worker at a time, until the caller goes away. Nothing here may touch the GPU."""
    caller = Connection(descriptor)
    if find_spec("triton"):
        from fusedlib.study.interpreter import mend

        mend()
    with suppress(EOFError, ConnectionError):
        while True:
            with Connection(recv_handle(caller)) as link:
                worker = multiprocessing.get_context("fork").Process(target=_work, args=[link])
                worker.start()
            try:
                caller.recv()
            finally:
                worker.kill()
                worker.join()
            caller.send(worker.exitcode)


def _work(link: Connection) -> None:
    path, folder, environment, cells, payload = link.recv()
    sys.path[:] = path
    os.chdir(folder)
    os.environ.update(environment)
    linecache.cache.update(cells)
    try:
        subject = pickle.loads(payload)
    except Exception as error:
        return link.send(raised(error))
    link.send(None)
    with suppress(EOFError):
        while True:
            function, args = link.recv()
            link.send(_outcome(partial(function, subject, *args)))
    return None


def _outcome(work: Callable[[], Any]) -> tuple[str, Any]:
    try:
        outcome = "returned", work()
    except Exception as error:
        outcome = "raised", error if isinstance(error, FusedlibError) else Broke(raised(error))
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError as error:  # after an illegal access, this process cannot use the GPU again
        return "spoilt", f"crashed on the GPU: {str(error).splitlines()[0]}"
    return outcome
