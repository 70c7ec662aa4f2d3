"""torch.compile of plain PyTorch: the reference, or a form that compiles to faster kernels."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor

from fusedlib.peers import Adapter
from fusedlib.peers.loading import loader, need
from fusedlib.reference import norm, routing

_OPTIONS = {
    "combo_kernels": True,  # independent work, such as q and k, shares one launch
    "triton.enable_pdl": True,
    "assert_indirect_indexing": False,  # no other peer checks its positions
}


@loader("Inductor")
def load() -> str:
    need(torch.cuda.is_available(), "Inductor is timed on a GPU only")
    return str(torch.__version__)


def rope(
    positions: Tensor,
    q: Tensor,
    k: Tensor | None,
    table: Tensor,
    *,
    style: str = "neox",
    offsets: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """New tensors: a rotation in place would compile to this kernel and then a copy back."""
    angles = table[positions if offsets is None else positions + offsets]

    def turn(x: Tensor) -> Tensor:
        return _rotate(x.float(), angles, style).to(x.dtype)

    return turn(q), None if k is None else turn(k)


def qk_norm_rope(
    positions: Tensor,
    qkv: Tensor,
    table: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    *,
    num_q_heads: int,
    num_kv_heads: int,
    eps: float,
    style: str = "neox",
) -> Tensor:
    """All heads at once, so that no concatenation splits the kernel."""
    heads = qkv.unflatten(1, (-1, len(q_weight))).float()
    index = torch.arange(heads.shape[1], device=qkv.device)[:, None]
    weighted = heads * torch.where(index < num_q_heads, q_weight, k_weight)
    inverse_rms = torch.rsqrt(heads.square().mean(-1, keepdim=True) + eps)
    turned = _rotate(weighted, table[positions], style) * inverse_rms
    return torch.where(index < num_q_heads + num_kv_heads, turned, heads).to(qkv.dtype).flatten(1)


def _rotate(x: Tensor, angles: Tensor, style: str) -> Tensor:
    """One pointwise expression: each channel times cos, plus its partner times a signed sin."""
    rotary_dim = angles.shape[1]
    axis, shape = (-2, (2, -1)) if style == "neox" else (-1, (-1, 2))
    cos, sin = (half[:, None].unsqueeze(axis) for half in angles.float().chunk(2, -1))
    sign = (torch.arange(2, device=x.device) * 2 - 1).view(shape)
    pairs = x[..., :rotary_dim].unflatten(-1, shape)
    turned = (pairs * cos + pairs.flip(axis) * sign * sin).flatten(-2)
    return turned if rotary_dim == x.shape[-1] else torch.cat([turned, x[..., rotary_dim:]], -1)


@cache
def _compile(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, fullgraph=True, dynamic=False, options=dict(_OPTIONS))


@contextmanager
def _one_graph_per_shape() -> Iterator[None]:
    """Dynamo stops at eight shapes, and recompiles when a check turns deterministic mode on."""
    limits = {"recompile_limit": sys.maxsize, "accumulated_recompile_limit": sys.maxsize}
    mode = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode(0)
    try:
        with torch.no_grad(), torch._dynamo.config.patch(limits):
            yield
    finally:
        torch.set_deterministic_debug_mode(mode)


def _adapter(function: Callable[..., Any]) -> Adapter:
    def adapt(*args: Any, **options: Any) -> Callable[[], Any]:
        load()
        compiled = _compile(function)

        def launch() -> Any:
            with _one_graph_per_shape():
                return compiled(*args, **options)

        return launch

    return adapt


ADAPTERS = {
    "rms_norm_quant": {"inductor": _adapter(norm.rms_norm_quant)},
    "mla_norm_quant": {"inductor": _adapter(norm.mla_norm_quant)},
    "rope": {"inductor": _adapter(rope)},
    "qk_norm_rope": {"inductor": _adapter(qk_norm_rope)},
    # Inductor fuses the stable sort, which makes it faster than a form with torch.topk.
    "grouped_topk": {"inductor": _adapter(routing.grouped_topk)},
}
