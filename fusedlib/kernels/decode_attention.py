"""A decode step's grouped-query attention over a slot cache, as one more link of the chain."""

import math
from dataclasses import dataclass
from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedlib.kernels.launch import Plan, bucket, launch, schedule
from fusedlib.kernels.target import loop_bound, narrow, peek, prefetch, release, target, wait


@dataclass(frozen=True, eq=False)
class AttentionPlan(Plan):
    key_heads: int
    group: int
    """Query heads that share a key head."""
    tile_heads: int
    width: int
    parts: int
    """Programs per key head of a sequence. They take its tiles of keys in turn."""
    tile_keys: int
    stages: int
    notice: int
    """How many keys before its last a program lets the next kernel start; 0 for at once."""


@dataclass(frozen=True, eq=False)
class MergePlan(Plan):
    width: int
    parts: int


@triton.jit
def attention_kernel(
    q_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    out_ptr: tl.tensor,
    log_sums_ptr: tl.tensor,
    q_token_stride: tl.tensor,
    q_head_stride: tl.tensor,
    cache_head_stride: tl.tensor,
    log2_scale: tl.tensor,
    P: tl.constexpr,
) -> None:
    """P.parts programs per key head of a sequence. Every key and value is read once.

    Each writes the softmax-weighted mean of its own values; with several parts, in float32 and
    with the base-2 logarithm of its weights' sum.
    """
    part, pair = tl.program_id(0) % P.parts, tl.program_id(0) // P.parts
    sequence, head = (pair // P.key_heads).to(tl.int64), (pair % P.key_heads).to(tl.int64)
    keys_ptr += head * cache_head_stride
    values_ptr += head * cache_head_stride
    member, channel = tl.arange(0, P.tile_heads), tl.arange(0, P.width)[None, :]
    key = tl.arange(0, P.tile_keys)
    if P.early:
        likely_start, likely_length = peek(starts_ptr + sequence), peek(lengths_ptr + sequence)
        ahead = (part * P.tile_keys + key)[:, None]
        ahead_offsets = (likely_start.to(tl.int64) + ahead) * P.width
        prefetch(keys_ptr + ahead_offsets, P.width, ahead < likely_length, P)
        prefetch(values_ptr + ahead_offsets, P.width, ahead < likely_length, P)
    wait(P)

    start, length = tl.load(starts_ptr + sequence).to(tl.int64), tl.load(lengths_ptr + sequence)
    q_ptr += sequence * q_token_stride + (head * P.group + member[:, None]) * q_head_stride
    q = tl.load(q_ptr + channel, member[:, None] < P.group, 0.0)
    top = tl.full((P.tile_heads,), float("-inf"), tl.float32)
    sums = tl.full((P.tile_heads, P.tile_keys), 0.0, tl.float32)
    total = tl.full((P.tile_heads, P.width), 0.0, tl.float32)
    STEP: tl.constexpr = P.parts * P.tile_keys
    for first in tl.range(
        loop_bound(part * P.tile_keys), loop_bound(length), STEP, num_stages=P.stages
    ):
        real = first + key < length
        offsets = (start + first + key[:, None]) * P.width + channel
        k = tl.load(keys_ptr + offsets, real[:, None], 0.0)
        v = tl.load(values_ptr + offsets, real[:, None], 0.0)
        if P.notice:  # noqa: SIM102
            if first + P.notice * P.parts >= length:
                release(P)
        scores = tl.where(real[None, :], tl.dot(q, tl.trans(k)) * log2_scale, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, shrink = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)[:, None]
        sums, top = sums * shrink + weights, new_top
        total = tl.dot(narrow(weights, v.dtype), v, total * shrink)

    weight = tl.maximum(tl.sum(sums, 1), 1.0)  # 0 only in a part with no keys; the top key adds 1
    rows = (pair.to(tl.int64) * P.group + member) * P.parts + part
    mean = narrow(total / weight[:, None], out_ptr.dtype.element_ty)
    tl.store(out_ptr + rows[:, None] * P.width + channel, mean, member[:, None] < P.group)
    if log_sums_ptr is not None:
        tl.store(log_sums_ptr + rows, top + tl.log2(weight), member < P.group)


@triton.jit
def merge_kernel(
    means_ptr: tl.tensor, log_sums_ptr: tl.tensor, out_ptr: tl.tensor, P: tl.constexpr
) -> None:
    """One program per query head of a sequence, which weighs its parts in a fixed order."""
    row, channel = tl.program_id(0).to(tl.int64), tl.arange(0, P.width)
    wait(P)
    log_sums: tl.tuple = ()
    means: tl.tuple = ()
    for part in tl.static_range(tl.constexpr(P.parts)):
        log_sums += (tl.load(log_sums_ptr + row * P.parts + part),)
        means += (tl.load(means_ptr + (row * P.parts + part) * P.width + channel),)
    top = log_sums[0]
    for part in tl.static_range(1, tl.constexpr(P.parts)):
        top = tl.maximum(top, log_sums[part])
    total, weights = tl.full((P.width,), 0.0, tl.float32), 0.0
    for part in tl.static_range(tl.constexpr(P.parts)):
        weight = tl.exp2(log_sums[part] - top)
        total, weights = total + means[part] * weight, weights + weight
    tl.store(out_ptr + row * P.width + channel, narrow(total / weights, out_ptr.dtype.element_ty))


@cache
def plan(
    device: torch.device, sequences: int, key_heads: int, group: int, width: int
) -> tuple[AttentionPlan, MergePlan]:
    """The launch rule: split the keys while that leaves each program an SM of its own.

    The pipeline takes the shared memory that an SM has for one program, or for each of two.
    Were there room for more, programs that start early would crowd onto a few SMs.
    """
    gpu, pairs = target(device), sequences * key_heads
    parts = min(max(bucket(gpu.processors // pairs + 1) // 2, 1), 8)
    crowded = pairs > gpu.processors
    tile_keys = 64 if crowded or gpu.shared_bytes < 2**17 else 128
    attention = AttentionPlan(
        **schedule(device, tile_keys // 16, "itself" if parts <= 2 else "at once", prefetch=True),
        key_heads=key_heads,
        group=group,
        tile_heads=max(bucket(group), 16),
        width=width,
        parts=parts,
        tile_keys=tile_keys,
        stages=4 if crowded and gpu.shared_bytes > 2**17 else 3,
        notice=384 if parts <= 2 else 0,
    )
    merge = MergePlan(**schedule(device, 4, "at once", prefetch=False), width=width, parts=parts)
    return attention, merge


def decode_attention(
    q: Tensor, keys: Tensor, values: Tensor, starts: Tensor, lengths: Tensor, scale: float
) -> Tensor:
    """q [sequences, heads, width] against each sequence's `lengths` rows from its `starts` on.

    keys and values are [rows, key heads, width] with one layout, in which a head's rows are
    adjacent. The width is a power of two, from 16. starts and lengths are int32.
    """
    (sequences, heads, width), key_heads = q.shape, keys.shape[1]
    p, merge = plan(q.device, bucket(sequences), key_heads, heads // key_heads, width)
    out = means = q.new_empty(q.shape)
    log_sums = None
    if p.parts > 1:
        means = q.new_empty(sequences, heads, p.parts, width, dtype=torch.float32)
        log_sums = means.new_empty(means.shape[:-1])
    launch(
        attention_kernel,
        sequences * key_heads * p.parts,
        (q, keys, values, starts, lengths, means, log_sums),
        (*q.stride()[:2], keys.stride(1), scale * math.log2(math.e)),
        p,
    )
    if p.parts > 1:
        launch(merge_kernel, sequences * heads, (means, log_sums, out), (), merge)
    return out
