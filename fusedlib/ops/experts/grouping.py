"""Sorting a step's (token, expert) pairs into a compact list of jobs, one expert each."""

from dataclasses import dataclass
from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedlib.kernels.launch import Plan, bucket, launch, schedule
from fusedlib.kernels.target import wait


@dataclass(frozen=True, eq=False)
class GroupingPlan(Plan):
    experts: int
    bins: int
    top_k: int
    pairs: int
    size: int
    """Pairs per job."""


@triton.jit(do_not_specialize=["pairs", "jobs"])
def grouping_kernel(
    ids_ptr: tl.tensor,
    owners_ptr: tl.tensor,
    members_ptr: tl.tensor,
    ids_stride: tl.tensor,
    pairs: tl.int32,
    jobs: tl.int32,
    P: tl.constexpr,
) -> None:
    """One program per expert. Each counts every expert's pairs, and so knows where its own go."""
    expert, pair = tl.program_id(0), tl.arange(0, P.pairs)
    wait(P)
    ids = tl.load(ids_ptr + pair // P.top_k * ids_stride + pair % P.top_k, pair < pairs, -1)
    real, mine = (ids >= 0) & (ids < P.experts), ids == expert
    needs = tl.cdiv(tl.histogram(tl.where(real, ids, 0), P.bins, mask=real), P.size)
    first = tl.sum(tl.where(tl.arange(0, P.bins) < expert, needs, 0), 0)
    count, rank = tl.sum(mine.to(tl.int32), 0), tl.cumsum(mine.to(tl.int32), 0) - 1
    tl.store(members_ptr + first * P.size + rank, pair, mine)
    tl.store(owners_ptr + first + rank // P.size, expert, mine & (rank % P.size == 0))
    place = count + tl.arange(0, P.size)
    tl.store(members_ptr + first * P.size + place, -1, place < tl.cdiv(count, P.size) * P.size)
    spare = tl.sum(needs, 0) + pair
    tl.store(owners_ptr + spare, -1, (spare < jobs) & (expert == 0))


@cache
def plan(device: torch.device, pairs: int, experts: int, top_k: int, size: int) -> GroupingPlan:
    return GroupingPlan(
        **schedule(device, 1 if pairs <= 256 else 4, "at once", prefetch=False),
        experts=experts,
        bins=max(bucket(experts), 64),
        top_k=top_k,
        pairs=max(pairs, 32),
        size=size,
    )


def group_pairs(ids: Tensor, experts: int, size: int) -> tuple[Tensor, Tensor]:
    """Each job's expert [jobs], and its pairs [jobs, size] as indices into the flattened ids.

    An expert with more than `size` pairs gets adjacent jobs, which share its weights through L2.
    Spare jobs come last and have expert -1; spare places in a job have pair -1.
    """
    pairs = ids.numel()
    jobs = min(pairs, (pairs + experts * (size - 1)) // size)
    owners, members = ids.new_empty(jobs), ids.new_empty(jobs, size)
    p = plan(ids.device, bucket(pairs), experts, ids.shape[1], size)
    launch(grouping_kernel, experts, (ids, owners, members), (ids.stride(0), pairs, jobs), p)
    return owners, members
