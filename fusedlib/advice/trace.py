"""Streaming the GPU's events out of a trace of torch's profiler."""

import codecs
import contextlib
import gzip
import math
import zlib
from array import array
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import ijson
import numpy as np

from fusedlib.errors import InputError

MAX_BYTES = 2**30
MAX_EVENTS = 4_000_000
_HEADER_BYTES = 2**18
_ON_GPU = ("kernel", "gpu_memcpy", "gpu_memset")


class Trace(NamedTuple):
    """One GPU's events in the order of their start, as columns. Times are in µs."""

    device: str | None
    names: list[str]
    name: np.ndarray
    """An index into `names`."""
    start: np.ndarray
    end: np.ndarray
    stream: np.ndarray
    launch: np.ndarray
    """The host call behind the event. A CUDA graph's kernels share one; 0 if unknown."""
    blocks: np.ndarray
    """The grid's first size."""


def read_trace(path: Path) -> Trace:
    """The events of the busiest GPU in a .json or .json.gz file."""
    names: dict[str, int] = defaultdict(lambda: len(names))
    rows: dict[str, array] = defaultdict(lambda: array("d"))
    try:
        with _opened(path) as file:
            header = file.read(_HEADER_BYTES)
        with _opened(path) as file:
            prefix = "item" if header.lstrip().startswith(b"[") else "traceEvents.item"
            for count, event in enumerate(
                filter(_on_gpu, ijson.items(file, prefix, use_float=True))
            ):
                if count == MAX_EVENTS:
                    raise InputError(f"{path}: more than the limit of {MAX_EVENTS:,} GPU events")
                rows[str(event.get("pid"))].extend([names[str(event.get("name"))], *_row(event)])
    except EOFError:
        raise InputError(f"{path}: the file is cut short; wait until it is written") from None
    except ijson.JSONError as error:
        if "premature EOF" in str(error):
            raise InputError(f"{path}: the file is cut short; wait until it is written") from None
        raise InputError(f"{path}: not a trace in UTF-8 JSON, or a damaged one") from None
    except (OSError, zlib.error) as error:
        raise InputError(f"{path}: {getattr(error, 'strerror', None) or error}") from None
    except _BadEvent as error:
        raise InputError(f"{path}: GPU event {count + 1} is damaged: {error}") from None
    if not rows:
        raise InputError(
            f"{path}: the trace has no GPU events. Profile with CUDA activities on, "
            "and take a GPU worker's file, not the API server's"
        )
    table = np.frombuffer(max(rows.values(), key=len)).reshape(-1, 6)
    name, *columns = table[np.lexsort((table[:, 2], table[:, 1]))].T
    return Trace(_device(header), list(names), name.astype(int), *columns)


class _BadEvent(Exception):
    pass


def _on_gpu(event: Any) -> bool:
    return isinstance(event, dict) and str(event.get("cat")).lower() in _ON_GPU


def _row(event: dict[str, Any]) -> list[float]:
    try:
        start, length, args = float(event["ts"]), float(event["dur"]), event.get("args") or {}
        stream, launch = float(args.get("stream", 0)), float(args.get("correlation", 0))
        blocks = float((args.get("grid") or [0])[0])
    except (AttributeError, LookupError, TypeError, ValueError):
        raise _BadEvent("its ts, dur or args is missing or no number") from None
    if not (math.isfinite(start + length) and length >= 0):
        raise _BadEvent(f"it starts at {start} and lasts {length}")
    return [start, start + length, stream, launch, blocks]


class _Limited:
    """A stream that ends in an error once it passes the limit."""

    def __init__(self, file: Any, path: Path) -> None:
        self.file, self.path, self.left = file, path, MAX_BYTES

    def take(self, size: int) -> None:
        self.left -= size
        if self.left < 0:
            raise InputError(
                f"{self.path}: larger than the limit of {MAX_BYTES >> 20} MiB, unpacked. "
                "Profile fewer steps, or without Python stacks"
            )

    def read(self, size: int) -> bytes:
        data = self.file.read(size) if size else b""
        self.take(len(data))
        return data


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[_Limited]:
    with path.open("rb") as raw:
        packed = raw.peek(2).startswith(b"\x1f\x8b")
        _Limited(raw, path).take(path.stat().st_size)
        file: Any = gzip.open(raw) if packed else raw  # noqa: SIM115
        # The profiler writes the bytes of Python's names as it finds them.
        yield _Limited(codecs.EncodedFile(file, "utf-8", "utf-8-sig", "replace"), path)


def _device(header: bytes) -> str | None:
    with contextlib.suppress(ijson.JSONError):
        return str(next(ijson.items(header, "deviceProperties.item.name"), "")) or None
    return None
