"""The plain PyTorch between the GEMMs, which Inductor compiles on a GPU.

Each function is compiled once for a model, for any token count, and shared by every layer and arm.
A whole model would take minutes to compile, and Inductor fuses across no GEMM or attention anyway.
"""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.nn import functional

from fusedlib.ops.experts.peers import mix
from fusedlib.ops.grouped_topk.reference import grouped_topk as plain_grouped_topk
from fusedlib.ops.linear.peers import swiglu
from fusedlib.ops.mla_norm_quant.reference import mla_norm_quant as plain_mla_norm_quant
from fusedlib.ops.rms_norm_quant.reference import rms_norm_quant as plain_rms_norm_quant
from fusedlib.peers import inductor as forms
from fusedlib.reference.formats import Format, Quantized
from fusedlib.reference.norm import rms_norm as plain_rms_norm
from fusedlib.reference.quant import quantize
from fusedlib.reference.rotary import rotate

P = ParamSpec("P")
T = TypeVar("T")


def compiled(function: Callable[P, T], **options: Any) -> Callable[P, T]:
    """Positional arguments are tensors [tokens, ...]; keywords keep their shape or value."""

    @wraps(function)
    def call(*tensors: Any, **constants: Any) -> T:
        run = inductor(function, **options) if tensors[0].is_cuda else function
        return run(*tensors, **constants)

    return call


@cache
def inductor(function: Callable[..., T], **options: Any) -> Callable[..., T]:
    """`function` compiled with only the first dimension of its positional arguments left open."""
    from torch import _dynamo
    from torch.fx.experimental import _config as shapes

    # A graph holds a kernel or two, so a pool of compiling processes costs more than it saves.
    options["compile_threads"] = 1
    optimized = torch.compile(function, fullgraph=True, dynamic=False, options=options)

    def call(*tensors: Tensor, **constants: Any) -> T:
        for tensor in tensors:
            _dynamo.maybe_mark_dynamic(tensor, 0)
        # Each model's widths are a recompile; a batch of one token must not be.
        with _dynamo.config.patch(recompile_limit=256), shapes.patch(backed_size_oblivious=True):  # type: ignore[attr-defined]
            return optimized(*tensors, **constants)

    return call


@compiled
def dense(x: Tensor) -> Tensor:
    """Inductor's copy of a few rows is faster than eager PyTorch's."""
    return x.clone(memory_format=torch.contiguous_format)


@compiled
def quant(x: Tensor, *, format: Format) -> Quantized:
    return quantize(x.flatten(1), format)


@compiled
def add_norm(
    x: Tensor, residual: Tensor, *, weight: Tensor, eps: float, gemma: bool = False
) -> tuple[Tensor, Tensor]:
    summed = x + residual
    return plain_rms_norm(summed, weight, eps, gemma), summed


@compiled
def add_norm_quant(x: Tensor, residual: Tensor, **options: Any) -> Quantized:
    return plain_rms_norm_quant(x, residual=residual, **options)


@compiled
def norm(x: Tensor, *, weight: Tensor, eps: float, gemma: bool = False) -> Tensor:
    return plain_rms_norm(x, weight, eps, gemma)


@compiled
def mla_norm_quant(q: Tensor, kv: Tensor, **options: Any) -> tuple[Quantized, Tensor]:
    return plain_mla_norm_quant(q, kv, **options)


@compiled
def rope(positions: Tensor, heads: Tensor, *, table: Tensor) -> Tensor:
    """q and k go through as one tensor of heads, so that they share a launch."""
    return rotate(positions, heads.float(), table, "neox").to(heads.dtype)


norm_rope = compiled(forms.norm_rope)


@compiled
def rope_tail(
    positions: Tensor, q: Tensor, k: Tensor, *, table: Tensor, style: str
) -> tuple[Tensor, Tensor]:
    """Rotate all of k, and as many of q's last channels. k goes through as one more head."""
    first = q.shape[-1] - k.shape[-1]
    x = torch.cat([q, functional.pad(k, (first, 0))], 1).float()
    channels = torch.arange(x.shape[-1], device=x.device)
    turned = forms.turn(lambda i: x[..., i], channels, positions, table, style, first).to(q.dtype)
    return turned[:, :-1], turned[:, -1:, first:]


@compiled
def grouped_topk(logits: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
    return plain_grouped_topk(logits, **options)


@compiled
def silu_mul(gate_up: Tensor, *, format: Format | None = None) -> Any:
    """SiLU(gate) * up, quantised if a format is given."""
    y = swiglu(gate_up)
    return quantize(y, format) if format else y


mix_experts = compiled(mix)
