"""Reading users' files within a size limit, and writing ours whole or not at all."""

import os
from pathlib import Path

from fusedlib.errors import InputError

MAX_BYTES = 256 * 2**20


def read_text(path: Path) -> str:
    """The file's UTF-8 text, without a byte-order mark and with Unix line ends."""
    try:
        if path.stat().st_size <= MAX_BYTES:
            with path.open(encoding="utf-8-sig") as file:
                if len(text := file.read(MAX_BYTES + 1)) <= MAX_BYTES:  # a pipe states no size
                    return text
        raise InputError(f"{path}: larger than the limit of {MAX_BYTES >> 20} MiB")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path}: not UTF-8 text; save it as UTF-8") from None


def check_new(out: Path) -> None:
    """Refuse now a run file that could not be saved once a long measurement has ended."""
    if os.path.lexists(out):
        raise InputError(f"out: {out} exists, and a run file is never overwritten")
    folder = next(parent for parent in out.absolute().parents if os.path.lexists(parent))
    if not (os.access(folder, os.W_OK | os.X_OK) and folder.is_dir()):
        raise InputError(f"out: {out} cannot be written: {folder} is not a writable folder")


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
