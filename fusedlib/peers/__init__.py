"""Other libraries' kernels for the same fusions: found and loaded, or refused with the reason.

An adapter takes the op's own arguments, does its set-up, and returns a callable that only launches
kernels. It may overwrite its inputs, and raises Unavailable for a call that it cannot serve.
"""

from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import Any

from fusedlib.errors import Unavailable

LIBRARIES = ("vllm", "flashinfer", "aiter", "sglang", "inductor", "pytorch")

Adapter = Callable[..., Callable[[], Any]]


def adapters(fusion: str) -> dict[str, Adapter]:
    """Every peer of a fusion by its arm's name, whether or not its library is installed."""
    return {
        arm: adapter
        for library in LIBRARIES
        for arm, adapter in _peer(library).ADAPTERS.get(fusion, {}).items()
    }


def status() -> dict[str, str]:
    """Each library's version, or the reason why it cannot run here."""
    return {library: str(_load(library)) for library in LIBRARIES}


def versions() -> dict[str, str]:
    """The versions of the libraries that can run here."""
    return {library: found for library in LIBRARIES if isinstance(found := _load(library), str)}


def _peer(library: str) -> ModuleType:
    return import_module(f"{__name__}.{library}")


def _load(library: str) -> str | Unavailable:
    try:
        return _peer(library).load()
    except Unavailable as reason:
        return reason
