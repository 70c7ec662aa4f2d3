"""Reading users' files within a size limit, and writing ours whole or not at all."""

import io
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from fusedlib.errors import InputError

MAX_BYTES = 64 * 2**20
"""Parsed, the worst JSON of this size takes under 2 GB."""


def read_bytes(path: Path) -> bytes:
    """The whole file, or an InputError that names it."""
    try:
        if path.stat().st_size <= MAX_BYTES:
            with path.open("rb") as file:
                if len(content := file.read(MAX_BYTES + 1)) <= MAX_BYTES:  # a pipe states no size
                    return content
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    raise InputError(f"{path}: larger than the limit of {MAX_BYTES >> 20} MiB")


def read_text(path: Path) -> str:
    """The file's UTF-8 text, without a byte-order mark and with Unix line ends."""
    try:
        return io.TextIOWrapper(io.BytesIO(read_bytes(path)), "utf-8-sig").read()
    except UnicodeDecodeError:
        raise InputError(f"{path}: not UTF-8 text; save it as UTF-8") from None


@contextmanager
def reserved(out: str | Path | None) -> Iterator[None]:
    """Hold a new run file's name while it is measured, or refuse it before the work begins."""
    from filelock import FileLock, Timeout

    with ExitStack() as held:
        if out is not None:
            path = Path(out).absolute()
            folder = next(parent for parent in path.parents if os.path.lexists(parent))
            if not (os.access(folder, os.W_OK | os.X_OK) and folder.is_dir()):
                raise InputError(f"out: {out} cannot be written: {folder} is not a writable folder")
            for made in reversed(path.parents[: path.parents.index(folder)]):
                held.callback(_remove_if_empty, made)  # the lock makes them
            lock = path.with_name(f".{path.name}.lock")
            try:
                held.enter_context(FileLock(lock, blocking=False))
            except Timeout:
                raise InputError(f"out: another measurement is writing {out}") from None
            except OSError as error:
                raise InputError(f"out: {out} cannot be written: {error.strerror}") from None
            held.callback(lock.unlink, missing_ok=True)
            if os.path.lexists(path):
                raise InputError(f"out: {out} exists, and a run file is never overwritten")
        yield


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def write_text(path: Path, text: str) -> None:
    """Replace the file in one step, so that an interruption leaves the old one intact."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_text(text, encoding="utf-8")
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"{path}: cannot be written: {error.strerror}") from None
