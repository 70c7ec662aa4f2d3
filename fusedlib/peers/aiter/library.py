"""Loading AMD's aiter: whole on ROCm, and only its Triton kernels on any other GPU."""

import os
import sys
from importlib import import_module, metadata
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from fusedlib.errors import Unavailable
from fusedlib.peers.loading import loader, locate, need

GUIDE = "see https://github.com/ROCm/aiter#installation"


@loader("aiter")
def load() -> str:
    folder = locate("aiter", GUIDE)
    need((folder / "ops").is_dir(), f"{folder} is PyPI's unrelated aiter, not AMD's: {GUIDE}")
    need(torch.cuda.is_available(), "aiter is installed, but needs a GPU")
    # Importing aiter overwrites this setting, which then breaks the log of every later compile.
    config = import_module("torch._dynamo.config")
    with config.patch(ignore_logging_functions=config.ignore_logging_functions):
        if on_rocm():
            import_module("aiter")
        else:
            _import_triton_only()
    found = next(iter(metadata.distributions(name="amd-aiter")), None)
    return "source checkout" if found is None else found.version


def on_rocm() -> bool:
    return torch.version.hip is not None


def entry(name: str) -> Any:
    """A function of aiter by its path under aiter.ops, such as "topk.grouped_topk"."""
    version = load()
    module, _, function = f"aiter.ops.{name}".rpartition(".")
    try:
        return getattr(import_module(module), function)
    except (ImportError, AttributeError) as error:
        raise Unavailable(f"aiter ({version}) has no usable {name}: {error}") from error


def fp8_dtype() -> torch.dtype:
    """The one FP8 type that aiter writes on this GPU."""
    load()
    return sys.modules["aiter"].dtypes.fp8


def need_reachable(*tensors: Tensor | None) -> None:
    """Check that aiter is here, and that its kernels can address these tensors."""
    load()
    for x in (x for x in tensors if x is not None):
        need(_on_gpu(x), f"aiter runs on a GPU, not on {x.device.type} tensors")
        span = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
        reach = max(span + 1, x.numel()) * x.element_size()
        need(reach < 2**31, "aiter's 32-bit offsets cannot reach past 2 GiB of a tensor")


def _on_gpu(x: Tensor) -> bool:
    return x.is_cuda


def _import_triton_only() -> None:
    """Without its HIP half aiter has no `dtypes`, from which its Triton half takes defaults."""
    os.environ.setdefault("AITER_TRITON_ONLY", "1")
    dtypes = ModuleType("aiter.utility.dtypes")
    vars(dtypes).update(fp8=torch.float8_e4m3fn)
    sys.modules.setdefault(dtypes.__name__, dtypes)
    vars(import_module("aiter")).setdefault("dtypes", dtypes)

    # The RoPE launchers pass waves_per_eu=0, AMD's "no hint", which other Triton targets reject.
    for kernel in vars(import_module("aiter.ops.triton._triton_kernels.rope.rope")).values():
        if hasattr(kernel, "run"):
            kernel.run = _without_wave_hint(kernel.run)


def _without_wave_hint(run: Any) -> Any:
    return lambda *args, waves_per_eu=0, **options: run(*args, **options)
