"""MoE routing: scores, the best groups, the best experts and their weights."""

from dataclasses import dataclass
from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedlib.kernels.launch import Plan, Release, bucket, launch, row_stride, schedule
from fusedlib.kernels.select_blocks import TAKEN, WORST, take_best, to_key, top_two
from fusedlib.kernels.target import at_least, block, fast_exp, fast_inverse, larger, prefetch, wait

UNDERFLOW = tl.constexpr(-104.0)  # float32's exp is 0 from here down, so these logits tie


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
    """Width of the vectors that hold the scores. At most 8 of them cover the experts."""
    tile_groups: int
    tile_out: int


@block
def softmax_terms(row_ptr: tl.tensor, P: tl.constexpr) -> tl.tuple:
    """The row's largest logit, and the inverse of its sum of exponentials."""
    SLOTS: tl.constexpr = (P.experts + P.lanes - 1) // P.lanes
    logits: tl.tuple = ()
    top = tl.full((P.lanes,), WORST, tl.float32)
    for i in tl.static_range(SLOTS):
        ids = i * P.lanes + tl.arange(0, P.lanes)
        logits += (tl.load(row_ptr + ids, ids < P.experts, WORST).to(tl.float32),)
        top = larger(top, logits[i])
    top = to_key(tl.max(to_key(top), 0)).to(tl.float32, bitcast=True)  # to_key undoes itself
    total = fast_exp(logits[0] - top, P)
    for i in tl.static_range(1, SLOTS):
        total += fast_exp(logits[i] - top, P)
    return top, fast_inverse(tl.sum(total, 0), P)


@block
def score(logits: tl.tensor, terms: tl.tuple, P: tl.constexpr) -> tl.tensor:
    if P.softmax:
        scores = fast_exp(logits - terms[0], P) * terms[1]
    else:
        scores = fast_inverse(1.0 + fast_exp(-logits, P), P)
    return scores


@block
def load_choice(
    row_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    ids: tl.tensor,
    real: tl.tensor,
    terms: tl.tuple,
    P: tl.constexpr,
) -> tl.tensor:
    """Numbers that order the experts as their biased scores do, with NaN last."""
    logits = tl.load(row_ptr + ids, real, WORST).to(tl.float32)
    if bias_ptr is not None:
        bias = tl.load(bias_ptr + ids, real, 0.0).to(tl.float32)
        choice = at_least(score(logits, terms, P) + bias, WORST)
    elif P.softmax:  # choosing need not wait for the sum
        choice = at_least(logits - terms[0] + 0.0, UNDERFLOW)
    else:
        choice = at_least(score(logits, terms, P), WORST)
    return choice


@block
def best_groups(
    row_ptr: tl.tensor, bias_ptr: tl.tensor, terms: tl.tuple, P: tl.constexpr
) -> tl.tensor:
    """The kept groups, one a lane. Each group is scored by its share of the warp's lanes."""
    SIZE: tl.constexpr = P.experts // P.groups
    GROUPS: tl.constexpr = P.tile_groups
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

    if bias_ptr is None:
        scores = tl.max(best, 1)
    else:
        leader, runner_up = top_two(best, second)
        scores = at_least(leader + runner_up, WORST)
    # Spread over the whole warp again, since only a full warp reduces in one instruction.
    keys = tl.reshape(tl.broadcast_to(to_key(scores)[:, None], (GROUPS, STEP)), (GROUPS * STEP,))
    ids = tl.arange(0, GROUPS * STEP) // STEP  # groups that only pad lose every tie
    return take_best((keys,), (ids,), P.kept_groups, P.lanes)


@block
def route(row_ptr: tl.tensor, bias_ptr: tl.tensor, OUT: tl.constexpr, P: tl.constexpr) -> tl.tuple:
    """One token's expert ids and their weights, as vectors of OUT.

    Scores are recomputed from logits in L1, which is cheaper than moving them between lanes.
    """
    SIZE: tl.constexpr = P.experts // P.groups
    terms = softmax_terms(row_ptr, P) if P.softmax else None
    if P.groups > 1:
        kept = best_groups(row_ptr, bias_ptr, terms, P)
    keys: tl.tuple = ()
    candidates: tl.tuple = ()
    for i in tl.static_range((SIZE * P.kept_groups + P.lanes - 1) // P.lanes):
        ids = i * P.lanes + tl.arange(0, P.lanes)
        real = ids < P.kept_groups * SIZE
        if P.groups > 1:
            ids = tl.gather(kept, tl.minimum(ids // SIZE, P.lanes - 1), 0) * SIZE + ids % SIZE
        choice = load_choice(row_ptr, bias_ptr, ids, real, terms, P)
        keys += (tl.where(real, to_key(choice), TAKEN),)
        candidates += (ids,)
    ids = take_best(keys, candidates, P.top_k, OUT)

    if P.softmax and P.renormalize and bias_ptr is None:
        terms = (terms[0], 1.0)  # type: ignore[index]  # the sum cancels, so it is not computed
    weights = score(tl.load(row_ptr + ids).to(tl.float32), terms, P)
    weights = tl.where(tl.arange(0, OUT) < P.top_k, at_least(weights, 0.0), 0.0)  # NaN weighs 0
    if P.renormalize:
        weights *= fast_inverse(tl.sum(weights, 0) + 1e-20, P)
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
    mine = first + tl.arange(0, P.rows)[:, None]
    prefetch(logits_ptr + mine * logits_stride, P.experts, mine < tokens, P)
    if bias_ptr is not None:
        prefetch(bias_ptr, P.experts, first == 0, P)
    wait(P)

    OUT: tl.constexpr = P.tile_out
    lane = tl.arange(0, OUT)
    for i in range(P.rows):
        token = first if P.rows == 1 else tl.minimum(first + i, tokens - 1)  # repeats the last
        if padding_ptr is not None:
            padded = tl.load(padding_ptr + token * padding_stride)
        ids, weights = route(logits_ptr + token * logits_stride, bias_ptr, OUT, P)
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
    rows = 2 if tokens > 4096 and groups == 1 else 1
    # Dependent launch halves the rate at which programs start, which is what limits many tokens.
    release: Release = "at once" if tokens <= 512 else "after the wait" if tokens <= 2048 else None
    return RouterPlan(
        **schedule(device, 1, release, prefetch=tokens <= 512),
        experts=experts,
        groups=groups,
        kept_groups=kept_groups,
        top_k=top_k,
        shared=shared,
        softmax=softmax,
        renormalize=renormalize,
        rows=rows,
        lanes=triton.next_power_of_2(max(32, groups, triton.cdiv(experts, 8))),
        tile_groups=triton.next_power_of_2(groups),
        tile_out=triton.next_power_of_2(top_k + shared),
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
        (logits.stride(0), row_stride(padding), tokens, scale, shared_weight),
        p,
    )
    return weights, ids
