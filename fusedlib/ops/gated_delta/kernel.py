"""A Gated DeltaNet step in two launches: the convolution and gates, then the state and norm."""

from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor
from triton import cdiv

from fusedlib.kernels.launch import bucket, launch, row_stride, schedule
from fusedlib.kernels.target import target
from fusedlib.ops.gated_delta.prepare import PreparePlan, delta_prepare_kernel
from fusedlib.ops.gated_delta.update import UpdatePlan, delta_norm_kernel, delta_update_kernel
from fusedlib.reference.weights import Norm

_LARGEST_TILE = 128 * 128
"""Elements of the state that fit in the registers of eight warps, beside q and k."""


def tile_rows(device: torch.device, pairs: int, each: int, value_dim: int, key_dim: int) -> int:
    """The launch rule, for so many pairs of a request and a head. It has not been timed.

    Cutting a head into slices gives more SMs work, but costs a launch for the norm. A state that
    loads during the kernel before and is stored once does not repay that. A verify step's does.
    """
    slices = target(device).processors // max(pairs, 1) if each > 1 else 1
    rows = max(bucket(cdiv(value_dim, max(slices, 1))), min(bucket(value_dim), 32))
    return min(rows, _LARGEST_TILE // bucket(key_dim))


@cache
def prepare_plan(device: torch.device, **sizes: Any) -> PreparePlan:
    """A thread has 16 columns of x, and at least two of everything else."""
    tile_hidden, tokens = bucket(max(sizes["hidden"], sizes["heads"])), bucket(sizes["each"])
    warps = min(max(tile_hidden // 512, 1), 16)
    share = cdiv(sizes["channels"], sizes["heads"] * sizes["each"])
    return PreparePlan(
        **schedule(device, warps, "after the wait", prefetch=False),
        **sizes,
        tile_hidden=tile_hidden,
        tile_taps=bucket(sizes["taps"]),
        tile_tokens=tokens,
        tile_channels=max(bucket(share), 64 * warps // tokens),
        tile_z=max(bucket(sizes["value_dim"]), 64 * warps),
    )


@cache
def update_plans(device: torch.device, **sizes: Any) -> tuple[UpdatePlan, UpdatePlan]:
    """For the update, and for the norm if that is apart."""
    width = bucket(sizes["key_dim"])
    runs: dict[str, Any] = {"runs": cdiv(width, 32), "run": min(width, 32)}
    runs["band"] = min(sizes["tile_rows"], 32)
    registers = 128 if sizes["each"] == 1 else None  # so that one program loads as another stores
    update = UpdatePlan(**schedule(device, 8, "at once", False, registers), **sizes, **runs)
    return update, replace(update, warps=1, registers=None, tile_rows=bucket(sizes["value_dim"]))


def gated_delta(
    qkvz: Tensor,
    x: Tensor,
    conv_cache: Tensor,
    state_cache: Tensor,
    slots: Tensor,
    *,
    conv_weight: Tensor,
    ba_weight: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    head_norm: Norm,
    norm: Norm | None,
    accepted: Tensor | None,
    constant: bool,
) -> Tensor:
    (_, heads, value_dim, key_dim), (channels, taps) = state_cache.shape, conv_weight.shape
    tokens, pairs, each = len(x), len(slots) * heads, max(len(x), 1) // max(len(slots), 1)
    sizes: dict[str, Any] = {"each": each, "heads": heads, "value_dim": value_dim}
    sizes |= {"channels": channels, "constant": constant}
    norm_weight, eps, gemma = norm or (None, 0.0, False)
    mixed, gates, factors = (
        x.new_empty(tokens, width, dtype=torch.float32)
        for width in (channels, 2 * heads, heads * value_dim)
    )
    weights = (conv_weight, ba_weight, a_log, dt_bias, norm_weight, head_norm.weight)
    strides = (qkvz.stride(0), x.stride(0), conv_cache.stride(), ba_weight.stride(0))
    index_strides = (slots.stride(0), row_stride(accepted))
    prepare = prepare_plan(
        x.device, hidden=x.shape[1], gemma=gemma, head_gemma=head_norm.gemma, taps=taps,
        taps_stride=conv_weight.stride(0), **sizes,
    )  # fmt: skip
    launch(
        delta_prepare_kernel,
        tokens * heads,
        (qkvz, x, conv_cache, slots, accepted, *weights, mixed, gates, factors),
        (*strides, *index_strides, eps),
        prepare,
    )

    rows = tile_rows(x.device, bucket(len(slots)) * heads, each, value_dim, key_dim)
    key_heads = (channels - heads * value_dim) // (2 * key_dim)
    update, finish = update_plans(
        x.device, key_heads=key_heads, key_dim=key_dim, tile_rows=rows, **sizes
    )
    out = x.new_empty(factors.shape)
    read = out if rows >= value_dim else torch.empty_like(factors)
    launch(
        delta_update_kernel,
        pairs * cdiv(value_dim, rows),
        (mixed, gates, factors, state_cache, slots, accepted, read),
        (state_cache.stride()[:3], *index_strides, head_norm.eps),
        update,
    )
    if read is not out:
        scalars = (slots.stride(0), head_norm.eps)
        launch(delta_norm_kernel, tokens * heads, (read, factors, slots, out), scalars, finish)
    return out
