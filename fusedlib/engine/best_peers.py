"""The fastest mix of peers for a dense FP8 layer's glue, raced in a whole step on an H100.

It is `unfused` with Inductor's dependent launch on, so the peers form a chain of their own.
"""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from fusedlib.engine import unfused
from fusedlib.engine.unfused import compiled
from fusedlib.errors import Unavailable
from fusedlib.kernels.capture import mark_ours
from fusedlib.peers import inductor, vllm
from fusedlib.peers.calls import Activation
from fusedlib.reference.formats import Format

_INDUCTOR_SILU_TOKENS = 64
"""Inductor's SiLU-mul + quant beats vLLM's at 32 tokens, and loses at 256."""
_EXACT_ROPE_TOKENS = 32


def _chained(function: Any) -> Any:
    return compiled(function.__wrapped__, **{"triton.enable_pdl": True})


add_norm_quant = _chained(unfused.add_norm_quant)
quant = _chained(unfused.quant)
_silu_mul = _chained(unfused.silu_mul)


def silu_mul(gate_up: Tensor, *, format: Format) -> Any:
    if gate_up.is_cuda and len(gate_up) > _INDUCTOR_SILU_TOKENS and not format.group:
        with suppress(Unavailable):  # vLLM is missing, or lacks this width
            return vllm.unfused_silu_mul_quant(Activation(gate_up, format))()
    return _silu_mul(gate_up, format=format)


def _rope_cache(*, positions: Tensor, qkv: Tensor, slots: Tensor, **options: Any) -> Tensor:
    """Only q is returned, so k is stored nowhere but in the cache."""
    kv_heads = options["key_cache"].shape[1]
    q, k, v = qkv.split([qkv.shape[1] - 2 * kv_heads, kv_heads, kv_heads], 1)
    return inductor.rope_cache(positions, q, k, v, slots=slots, **options)[0]


def _any_count(positions: Tensor, qkv: Tensor, slots: Tensor, **options: Any) -> Tensor:
    """Positional arguments leave the token count open, where keywords fix it."""
    return _rope_cache(positions=positions, qkv=qkv, slots=slots, **options)


def rope_cache(positions: Tensor, qkv: Tensor, slots: Tensor, **options: Any) -> Tensor:
    """Inductor makes one kernel of this only for a known token count, so small ones get theirs."""
    if qkv.is_cuda and len(qkv) <= _EXACT_ROPE_TOKENS:
        exact = unfused.inductor(_rope_cache, **inductor.OPTIONS)
        q = exact(positions=positions, qkv=qkv, slots=slots, **options)
    else:
        q = compiled(_any_count, **inductor.OPTIONS)(positions, qkv, slots, **options)
    if q.is_cuda and not torch.version.hip:
        mark_ours(
            "late", None
        )  # it releases early as ours do, so attention starts early in both arms
    return q
