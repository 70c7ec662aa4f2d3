"""Reading users' files within a size limit, and writing ours whole or not at all."""

import os
from pathlib import Path

from fusedlib.errors import InputError

MAX_BYTES = 256 * 2**20


def read_text(path: Path) -> str:
    """The file's UTF-8 text, without a byte-order mark and with Unix line ends."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path}: larger than the limit of {MAX_BYTES >> 20} MiB")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path}: not UTF-8 text; save it as UTF-8") from None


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
