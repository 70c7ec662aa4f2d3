"""Finding a peer library, and turning its failure to load into a reason."""

import os
import shutil
import site
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial, wraps
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import NoReturn

import torch

from fusedlib.errors import Unavailable
from fusedlib.paths import PACKAGE

TARGET = PACKAGE.parent / ".peers"
"""Where `make peers` installs. It is searched last, so the environment's own packages win."""


def need(condition: object, reason: str) -> None:
    if not condition:
        raise Unavailable(reason)


def no_adapter(kernels: str) -> Callable[..., NoReturn]:
    """An arm for a peer that exists but is not timed, so that every table shows the gap."""
    return partial(_refuse, f"fusedlib has no adapter for {kernels}")


def _refuse(reason: str, /, *_: object, **__: object) -> NoReturn:
    raise Unavailable(reason)


def loader(title: str) -> Callable[[Callable[[], str]], Callable[[], str]]:
    """Run a library's loader, which returns its version, once: its failure is remembered too."""

    def decorate(load: Callable[[], str]) -> Callable[[], str]:
        @cache
        def outcome() -> tuple[bool, str]:
            try:
                with _contained():
                    return True, load()
            except Unavailable as reason:
                return False, str(reason)
            except Exception as error:  # these imports probe the machine, and raise anything
                cause = error.__cause__ or error
                return False, f"{title} failed to load: {type(cause).__name__}: {cause}"

        @wraps(load)
        def version() -> str:
            need(*outcome())
            return outcome()[1]

        return version

    return decorate


def locate(package: str, advice: str = "run `make peers`") -> Path:
    """A package's folder, found without importing it."""
    if TARGET.is_dir() and str(TARGET) not in sys.path:
        site.addsitedir(str(TARGET))
    spec = find_spec(package)
    if spec is None or spec.origin is None:
        raise Unavailable(f"{package} is not installed: {advice}")
    return Path(spec.origin).parent


def version_for_nvidia(package: str, distribution: str) -> str:
    """The version of an installed package that runs on NVIDIA GPUs only."""
    locate(package)
    version = metadata.version(distribution)
    has_gpu = torch.version.cuda and torch.cuda.is_available()
    need(has_gpu, f"{package} {version} is installed, but needs an NVIDIA GPU")
    return version


def require_compiler(title: str) -> None:
    """Check for the tools with which a library builds its CUDA kernels on first use."""
    from torch.utils.cpp_extension import CUDA_HOME

    nvcc = CUDA_HOME and Path(CUDA_HOME, "bin", "nvcc").is_file()
    need(nvcc, f"{title} builds its kernels with nvcc: install the CUDA toolkit, or set CUDA_HOME")
    if shutil.which("ninja") is None:
        os.environ["PATH"] = os.pathsep.join([*os.get_exec_path(), str(TARGET / "bin")])
    need(shutil.which("ninja"), f"{title} builds its kernels with ninja: run `make peers`")


@contextmanager
def _contained() -> Iterator[None]:
    """Importing SGLang moves Triton's and Inductor's caches, and FlashInfer warns by the page."""
    before = set(os.environ)
    try:
        with warnings.catch_warnings(record=True):
            yield
    finally:
        for name in set(os.environ) - before:
            del os.environ[name]
