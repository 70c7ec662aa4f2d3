"""Finding the back end that serves a call."""

import warnings
from collections.abc import Callable
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch

from fusedlib.arguments import check_choice
from fusedlib.errors import Unavailable
from fusedlib.ops import calls, find

BACKENDS = ("triton", "aiter", "reference")
SHAPES = "shapes only"
"""The back end of a traced call, which allocates the outputs and computes nothing."""


def check_backend(backend: str) -> None:
    check_choice("backend", backend, ("auto", *BACKENDS))


def choose_backend(device: torch.device | str, backend: str = "auto") -> tuple[str, str]:
    """The back end that serves tensors on `device`, and why."""
    check_backend(backend)
    if backend != "auto":
        return backend, "it was asked for by name"
    if torch.device(device).type != "cuda":
        return "reference", "the tensors are not on a CUDA or ROCm GPU"
    if find_spec("triton") is None:
        return "reference", "Triton is not installed"
    return "triton", "the tensors are on a GPU"


@cache
def implementation(function: str, backend: str, device: torch.device) -> Callable[..., Any]:
    """What runs a public function on checked inputs that have one token dimension."""
    name, reason = choose_backend(device, backend)
    if backend == "auto" and name == "reference" and device.type == "cuda":
        warnings.warn(f"fusedlib runs {function} in plain PyTorch: {reason}", stacklevel=2)
    if name == "triton":
        _require_triton(device)
        run = find(function, "kernel")
    elif name == "reference":
        run = torch.no_grad()(find(function, "reference"))
    else:
        run = torch.no_grad()(import_module("fusedlib.peers.aiter.backend").serving(function))
    key = (function.rstrip("_"), name)

    def counted(*args: Any, **options: Any) -> Any:
        result = run(*args, **options)
        calls[key] += 1
        return result

    return counted


def _require_triton(device: torch.device) -> None:
    if find_spec("triton") is None:
        raise Unavailable("backend='triton' needs Triton, which is not installed")
    from fusedlib.kernels.target import INTERPRETED

    if device.type != "cuda" and not (device.type == "cpu" and INTERPRETED):
        raise Unavailable(
            f"backend='triton' cannot run on {device.type} tensors: use a GPU, or set "
            "TRITON_INTERPRET=1 before triton is imported to run CPU tensors in the interpreter"
        )
