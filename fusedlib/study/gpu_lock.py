"""Lets several fusedlib processes share a GPU without spoiling each other's timings."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch


@contextmanager
def gpu_turn(*, timed: bool) -> Iterator[None]:
    """Untimed work, such as compiling, runs side by side. Timed work waits to be alone."""
    if not torch.cuda.is_available() or sys.platform == "win32":  # which has no Triton to time
        yield
        return
    import fcntl

    folder = Path.home() / ".cache" / "fusedlib"
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / f"gpu-{torch.cuda.get_device_properties().uuid}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX if timed else fcntl.LOCK_SH)
        try:
            yield
        finally:
            torch.cuda.empty_cache()
