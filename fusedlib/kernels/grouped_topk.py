"""MoE routing: scores, the best groups, the best experts and their weights."""

from dataclasses import dataclass
from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedlib.kernels.launch import TUNE, Plan, bucket, launch, schedule
from fusedlib.kernels.target import block, prefetch, prefetch_span, wait

TAKEN = tl.constexpr(-(2**31))  # below the key of every float
NO_ID = tl.constexpr(2**31 - 1)
WORST = tl.constexpr(float("-inf"))


@dataclass(frozen=True, eq=False)
class RouterPlan(Plan):
    experts: int
    groups: int
    kept_groups: int
    top_k: int
    shared: int
    softmax: bool
    renormalize: bool
    rows: int
    """Tokens per program, one after another."""
    lanes: int


@block
def to_key(x: tl.tensor) -> tl.tensor:
    """An integer that orders as the float does. A warp finds the largest in one instruction."""
    bits = x.to(tl.int32, bitcast=True)
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@block
def nan_last(x: tl.tensor) -> tl.tensor:
    return tl.where(x == x, x, WORST)


@block
def softmax_terms(row_ptr: tl.tensor, P: tl.constexpr) -> tl.tuple:
    """The row's largest logit, and the inverse of its sum of exponentials."""
    logits: tl.tuple = ()
    top = tl.full((P.lanes,), WORST, tl.float32)
    SLOTS: tl.constexpr = (P.experts + P.lanes - 1) // P.lanes
    for i in tl.static_range(SLOTS):
        ids = i * P.lanes + tl.arange(0, P.lanes)
        logits += (tl.load(row_ptr + ids, ids < P.experts, WORST).to(tl.float32),)
        top = tl.maximum(top, logits[i])
    top = to_key(tl.max(to_key(top), 0)).to(tl.float32, bitcast=True)  # its own inverse
    total = tl.exp(logits[0] - top)
    for i in tl.static_range(1, SLOTS):
        total += tl.exp(logits[i] - top)
    return top, 1.0 / tl.sum(total, 0)


@block
def load_scores(
    row_ptr: tl.tensor, ids: tl.tensor, real: tl.tensor, terms: tl.tuple, P: tl.constexpr
) -> tl.tensor:
    logits = tl.load(row_ptr + ids, real, 0.0).to(tl.float32)
    return tl.exp(logits - terms[0]) * terms[1] if P.softmax else 1.0 / (1.0 + tl.exp(-logits))


@block
def load_choice(
    row_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    ids: tl.tensor,
    real: tl.tensor,
    terms: tl.tuple,
    P: tl.constexpr,
) -> tl.tensor:
    """The scores that choose experts: biased, with NaN last."""
    choice = load_scores(row_ptr, ids, real, terms, P)
    if bias_ptr is not None:
        choice += tl.load(bias_ptr + ids, real, 0.0).to(tl.float32)
    return nan_last(choice)


@block
def take_best(keys: tl.tuple, ids: tl.tuple, COUNT: tl.constexpr, P: tl.constexpr) -> tl.tensor:
    """Lane i of the result holds the id with the i-th largest key. The lower id wins a tie."""
    lane = tl.arange(0, P.lanes)
    SLOTS: tl.constexpr = len(keys)
    winners = tl.full((P.lanes,), 0, tl.int32)
    for rank in tl.range(COUNT, loop_unroll_factor=min(COUNT, 8)):
        best = keys[0]
        for i in tl.static_range(1, SLOTS):
            best = tl.maximum(best, keys[i])
        best = tl.max(best, 0)
        tied = tl.where(keys[0] == best, ids[0], NO_ID)
        for i in tl.static_range(1, SLOTS):
            tied = tl.minimum(tied, tl.where(keys[i] == best, ids[i], NO_ID))
        winner = tl.min(tied, 0)
        winners = tl.where(lane == rank, winner, winners)
        left: tl.tuple = ()
        for i in tl.static_range(SLOTS):
            left += (tl.where(ids[i] == winner, TAKEN, keys[i]),)
        keys = left
    return winners


@block
def best_groups(
    row_ptr: tl.tensor, bias_ptr: tl.tensor, terms: tl.tuple, P: tl.constexpr
) -> tl.tensor:
    """The kept groups, one a lane. Each group is scored by its share of the warp's lanes."""
    SIZE: tl.constexpr = P.experts // P.groups
    GROUPS: tl.constexpr = triton.next_power_of_2(P.groups)
    STEP: tl.constexpr = 4 * P.lanes // GROUPS
    group = tl.arange(0, GROUPS)[:, None]
    best = tl.full((GROUPS, STEP), WORST, tl.float32)
    second = best
    for first in tl.static_range(0, SIZE, STEP):
        member = first + tl.arange(0, STEP)[None, :]
        real = (group < P.groups) & (member < SIZE)
        choice = load_choice(row_ptr, bias_ptr, group * SIZE + member, real, terms, P)
        choice = tl.where(real, choice, WORST)
        second = second if first == 0 else tl.maximum(second, tl.minimum(best, choice))
        best = choice if first == 0 else tl.maximum(best, choice)

    score = tl.max(best, 1)
    if bias_ptr is not None:
        leads = best == score[:, None]
        runner_up = tl.max(tl.where(leads, second, best), 1)
        score = nan_last(score + tl.where(tl.sum(leads.to(tl.int32), 1) > 1, score, runner_up))
    # Spread over the whole warp again, since only a full warp reduces in one instruction.
    keys = tl.reshape(tl.broadcast_to(to_key(score)[:, None], (GROUPS, STEP)), (GROUPS * STEP,))
    ids = tl.arange(0, GROUPS * STEP) // STEP  # groups that only pad lose every tie
    return take_best((keys,), (ids,), P.kept_groups, P)


@block
def route(row_ptr: tl.tensor, bias_ptr: tl.tensor, P: tl.constexpr) -> tl.tuple:
    """One token's expert ids and their weights, one a lane.

    Scores are recomputed from logits in L1, which is cheaper than moving them between lanes.
    """
    SIZE: tl.constexpr = P.experts // P.groups
    lane = tl.arange(0, P.lanes)
    terms = softmax_terms(row_ptr, P) if P.softmax else None
    if P.groups > 1:
        kept = best_groups(row_ptr, bias_ptr, terms, P)
    keys: tl.tuple = ()
    candidates: tl.tuple = ()
    for i in tl.static_range((SIZE * P.kept_groups + P.lanes - 1) // P.lanes):
        ids = i * P.lanes + lane
        real = ids < P.kept_groups * SIZE
        if P.groups > 1:
            ids = tl.gather(kept, tl.minimum(ids // SIZE, P.lanes - 1), 0) * SIZE + ids % SIZE
        choice = load_choice(row_ptr, bias_ptr, ids, real, terms, P)
        keys += (tl.where(real, to_key(choice), TAKEN),)
        candidates += (ids,)
    ids = take_best(keys, candidates, P.top_k, P)
    weights = tl.where(lane < P.top_k, load_scores(row_ptr, ids, lane < P.top_k, terms, P), 0.0)
    if P.renormalize:
        weights /= tl.sum(weights, 0) + 1e-20
    return ids, weights


@triton.jit(do_not_specialize=["tokens"])
def grouped_topk_kernel(
    logits_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    padding_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    logits_stride: tl.tensor,
    padding_stride: tl.tensor,
    tokens: tl.int32,
    scale: tl.tensor,
    shared_weight: tl.tensor,
    P: tl.constexpr,
) -> None:
    """One warp per program and token, with no shared memory and no barrier."""
    first = tl.program_id(0).to(tl.int64) * P.rows
    mine = tl.minimum(first + tl.arange(0, P.rows), tokens - 1)[:, None]
    prefetch_span(logits_ptr + mine * logits_stride, P.experts, P)
    if bias_ptr is not None:
        prefetch_span(bias_ptr, P.experts, P)
    if padding_ptr is not None:
        prefetch(padding_ptr + mine * padding_stride, P)
    wait(P)

    lane = tl.arange(0, P.lanes)
    for i in range(P.rows):
        token = tl.minimum(first + i, tokens - 1)  # a spare turn repeats the last token
        if padding_ptr is not None:
            padded = tl.load(padding_ptr + token * padding_stride)
        ids, weights = route(logits_ptr + token * logits_stride, bias_ptr, P)
        weights = tl.where(lane < P.top_k, weights * scale, shared_weight)
        ids = tl.where(lane < P.top_k, ids, P.experts - P.top_k + lane)
        if padding_ptr is not None:
            weights, ids = tl.where(padded, 0.0, weights), tl.where(padded, -1, ids)
        slots = token * (P.top_k + P.shared) + lane
        tl.store(weights_ptr + slots, weights, lane < P.top_k + P.shared)
        tl.store(ids_ptr + slots, ids, lane < P.top_k + P.shared)


@cache
def plan(
    device: torch.device,
    tokens: int,
    experts: int,
    groups: int,
    kept_groups: int,
    top_k: int,
    shared: int,
    softmax: bool,
    renormalize: bool,
) -> RouterPlan:
    """The launch rule."""
    if kept_groups == groups:
        groups = kept_groups = 1
    rows = TUNE.get("rows", min(max(tokens // 4096, 1), 8))
    return RouterPlan(
        **schedule(device, 1, overlap=True),
        experts=experts,
        groups=groups,
        kept_groups=kept_groups,
        top_k=top_k,
        shared=shared,
        softmax=softmax,
        renormalize=renormalize,
        rows=rows,
        lanes=triton.next_power_of_2(max(32, groups, top_k + shared)),
    )


def grouped_topk(
    logits: Tensor,
    *,
    top_k: int,
    scoring: str,
    num_groups: int,
    topk_groups: int,
    bias: Tensor | None,
    renormalize: bool,
    scale: float,
    num_shared: int,
    shared_weight: float,
    padding: Tensor | None,
) -> tuple[Tensor, Tensor]:
    tokens, experts = logits.shape
    weights = logits.new_empty(tokens, top_k + num_shared, dtype=torch.float32)
    ids = torch.empty_like(weights, dtype=torch.int32)
    p = plan(
        logits.device, bucket(tokens), experts, num_groups, topk_groups, top_k, num_shared,
        scoring == "softmax", renormalize,
    )  # fmt: skip
    launch(
        grouped_topk_kernel,
        -(-tokens // p.rows),
        (logits, bias, padding, weights, ids),
        (logits.stride(0), 0 if padding is None else padding.stride(0)),
        (tokens, scale, shared_weight),
        p,
    )
    return weights, ids
