"""Registering an op with torch, and finding the back end that serves a call."""

import warnings
from collections.abc import Callable
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from fusedlib.arguments import check_choice
from fusedlib.errors import Unavailable
from fusedlib.ops import calls, find
from fusedlib.ops.replay import replaying

BACKENDS = ("triton", "aiter", "reference")
SHAPES = "shapes only"
"""The back end of a traced call, which allocates the outputs and computes nothing."""

_library = torch.library.Library("fusedlib", "FRAGMENT")


def register(name: str, body: Callable[..., Any], mutates: tuple[str, ...] = ()) -> Any:
    """Make `body` torch.ops.fusedlib.<name>. It takes tensors first and the back end last.

    Returns a function that goes through the op whenever something may be tracing. A plain eager
    call skips torch's dispatcher, which would cost as much as launching the kernel.
    """
    schema = torch.library.infer_schema(body, mutates_args=mutates)
    _library.define(
        name + schema, tags=(torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag)
    )
    op = getattr(torch.ops.fusedlib, name).default
    tensors = [a.name for a in op._schema.arguments if "Tensor" in str(a.type)]
    key = (name.rstrip("_"), "triton")

    def count() -> None:
        calls[key] += 1

    run = replaying(body, len(tensors), [tensors.index(name) for name in mutates], count)
    _library.impl(name, run, "CompositeExplicitAutograd")
    _library.impl(name, torch.library.fallthrough_kernel, "Autograd")

    @torch.library.register_fake(f"fusedlib::{name}", lib=_library)
    def _(*args: Any) -> Any:
        check_backend(args[-1])
        return body(*args[:-1], SHAPES)

    def call(*args: Any) -> Any:
        if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack():
            return op(*args)
        if (type(args[0]) is not Tensor or args[0].is_meta) and isinstance(args[0], Tensor):
            return op(*args)
        return run(*args)

    return call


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


def implementation(
    fusion: str, backend: str, device: torch.device, shapes: Callable[..., Any]
) -> Callable[..., Any]:
    """The function that runs a call on 2-D inputs. `shapes` serves traced calls."""
    if backend == SHAPES:
        return shapes
    check_backend(backend)
    return _find(fusion, backend, device)


@cache
def _find(fusion: str, backend: str, device: torch.device) -> Callable[..., Any]:
    name, reason = choose_backend(device, backend)
    if backend == "auto" and name == "reference" and device.type == "cuda":
        warnings.warn(f"fusedlib runs {fusion} in plain PyTorch: {reason}", stacklevel=2)
    if name == "triton":
        _require_triton(device)
    key = (fusion.rstrip("_"), name)
    if name == "aiter":
        function = getattr(import_module("fusedlib.peers.aiter"), fusion)
    else:
        function = find(fusion, "kernel" if name == "triton" else name)
    if name != "triton":
        function = torch.no_grad()(function)

    def counted(*args: Any, **options: Any) -> Any:
        result = function(*args, **options)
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
