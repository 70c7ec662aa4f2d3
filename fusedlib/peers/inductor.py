"""torch.compile of plain PyTorch: the reference, or a form that compiles to faster kernels."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor

from fusedlib.ops.grouped_topk.reference import grouped_topk
from fusedlib.ops.mla_norm_quant.reference import mla_norm_quant
from fusedlib.ops.rms_norm_quant.reference import rms_norm_quant
from fusedlib.ops.silu_mul_quant.reference import silu_mul_quant
from fusedlib.peers import Adapter
from fusedlib.peers.calls import NormRope, RopeCache
from fusedlib.peers.loading import loader, need

OPTIONS = {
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

    def turned(x: Tensor) -> Tensor:
        return _rotate(x.float(), angles, style).to(x.dtype)

    return turned(q), None if k is None else turned(k)


def qk_norm_rope(*args: Any, **options: Any) -> Tensor:
    """All heads at once, so that no concatenation splits the kernel."""
    call = NormRope(*args, **options)
    heads = call.qkv.unflatten(1, (-1, call.head_dim))
    index = torch.arange(heads.shape[1], device=heads.device)[:, None]
    weight = torch.where(index < call.num_q_heads, call.q_weight, call.k_weight)
    turned = norm_rope(
        call.positions, heads, table=call.table, weight=weight, eps=call.eps, style=call.style
    )
    return torch.where(index < call.num_q_heads + call.num_kv_heads, turned, heads).flatten(1)


def rope_cache(*args: Any, **options: Any) -> tuple[Tensor, ...]:
    """New q and k, and caches of their dtype, with a slot for every token."""
    call = RopeCache(*args, **options)
    positions, table, slots, style = call.positions, call.table, call.slots, call.style

    def turned(x: Tensor, weight: Tensor | None) -> Tensor:
        if weight is None or call.eps is None:
            return rope(positions, x, None, table, style=style)[0]
        rows = weight.expand(x.shape[1], -1)
        return norm_rope(positions, x, table=table, weight=rows, eps=call.eps, style=style)

    q, k = turned(call.q, call.q_weight), turned(call.k, call.k_weight)
    size = call.key_cache.shape[1]
    places = (slots // size, slots % size) if call.key_cache.dim() == 4 else (slots,)
    call.key_cache[places], call.value_cache[places] = k, call.v
    return q, k, call.key_cache, call.value_cache


def norm_rope(
    positions: Tensor,
    heads: Tensor,
    *,
    table: Tensor,
    weight: Tensor,
    eps: float,
    style: str = "neox",
) -> Tensor:
    """Normalise and rotate [tokens, heads, head_dim]. The weight has a row for each head."""
    x = heads.float()
    inverse_rms = torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)
    channels = torch.arange(x.shape[-1], device=x.device)
    turned = turn(
        lambda i: x[..., i] * weight[:, i] * inverse_rms, channels, positions, table, style
    )
    return turned.to(heads.dtype)


def turn(
    read: Callable[[Tensor], Tensor],
    channels: Tensor,
    positions: Tensor,
    table: Tensor,
    style: str = "neox",
    first: int = 0,
) -> Tensor:
    """RoPE from channel `first` on, with each channel reading its own partner.

    Inductor makes one kernel of this. It makes three or more of the reference, which splits a
    head and joins it again, and that would flatter the fused kernels.
    """
    width, half = table.shape[1], table.shape[1] // 2
    lanes = (channels + (-first % width)) % width
    if style == "neox":
        pairs, leads, partners = lanes % half, lanes < half, (lanes + half) % width
    else:
        pairs, leads, partners = lanes // 2, lanes % 2 == 0, lanes + 1 - lanes % 2 * 2
    own, other, rows = read(channels), read(partners + first), positions[:, None, None]
    turned = (
        own * table[rows, pairs] + torch.where(leads, -other, other) * table[rows, pairs + half]
    )
    return torch.where((channels >= first) & (channels < first + width), turned, own)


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
    return torch.compile(function, fullgraph=True, dynamic=False, options=dict(OPTIONS))


@contextmanager
def one_graph_per_shape() -> Iterator[None]:
    """Dynamo stops at eight shapes, and recompiles when a check turns deterministic mode on."""
    limits = {"recompile_limit": sys.maxsize, "accumulated_recompile_limit": sys.maxsize}
    mode = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode(0)
    try:
        with torch.no_grad(), torch._dynamo.config.patch(limits):
            yield
    finally:
        torch.set_deterministic_debug_mode(mode)


def adapter(function: Callable[..., Any]) -> Adapter:
    def adapt(*args: Any, **options: Any) -> Callable[[], Any]:
        load()
        compiled = _compile(function)

        def launch() -> Any:
            with one_graph_per_shape():
                return compiled(*args, **options)

        return launch

    return adapt


def _rope_cache_adapter(*args: Any, **options: Any) -> Callable[[], Any]:
    load()
    call = RopeCache(*args, **options)
    need(call.k_scale is None, "Inductor is timed with caches of q's dtype")
    need(int((call.slots >= 0).sum()) == len(call.q), "Inductor cannot skip a padding token")
    return adapter(rope_cache)(*args, **options)


ADAPTERS = {
    "rms_norm_quant": {"inductor": adapter(rms_norm_quant)},
    "mla_norm_quant": {"inductor": adapter(mla_norm_quant)},
    "rope": {"inductor": adapter(rope)},
    "qk_norm_rope": {"inductor": adapter(qk_norm_rope)},
    # Inductor fuses the stable sort, which makes it faster than a form with torch.topk.
    "grouped_topk": {"inductor": adapter(grouped_topk)},
    "rope_cache": {"inductor": _rope_cache_adapter},
    "silu_mul_quant": {"inductor": adapter(silu_mul_quant)},
}
