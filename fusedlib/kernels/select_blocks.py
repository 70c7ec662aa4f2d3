"""Picking the best few of many scores within one warp, exactly, with ties to the lower id."""

import triton.language as tl

from fusedlib.kernels.target import INTERPRETED, block

TAKEN = tl.constexpr(-(2**31))  # below the key of every float
NO_ID = tl.constexpr(2**31 - 1)
WORST = tl.constexpr(float("-inf"))


@block
def to_key(x: tl.tensor) -> tl.tensor:
    """An integer that orders as the float does. A warp finds the largest in one instruction."""
    bits = x.to(tl.int32, bitcast=True)
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@block
def _merge_two(a: tl.tensor, a2: tl.tensor, b: tl.tensor, b2: tl.tensor) -> tl.tuple:
    return tl.maximum(a, b), tl.maximum(tl.minimum(a, b), tl.maximum(a2, b2))


@block
def top_two(best: tl.tensor, second: tl.tensor) -> tl.tuple:
    """Each row's two largest values, from each column's two largest."""
    if INTERPRETED:  # it is slow at custom reductions
        leader, where = tl.max(best, 1, return_indices=True)
        leads = tl.arange(0, best.shape[1])[None, :] == where[:, None]
        runner_up = tl.max(tl.where(leads, second, best), 1)
    else:
        leader, runner_up = tl.reduce((best, second), 1, _merge_two)
    return leader, runner_up


@block
def _ahead(keys: tl.tuple, ids: tl.tuple, A: tl.constexpr, B: tl.constexpr) -> tl.tensor:
    return (keys[A] > keys[B]) | ((keys[A] == keys[B]) & (ids[A] < ids[B]))


@block
def _exchange(keys: tl.tuple, ids: tl.tuple, FLIP: tl.constexpr) -> tl.tuple:
    """One layer of a sorting network: slots i and i ^ FLIP put their better one first."""
    SLOTS: tl.constexpr = len(keys)
    new_keys: tl.tuple = ()
    new_ids: tl.tuple = ()
    for i in tl.static_range(SLOTS):
        if i ^ FLIP < SLOTS:
            stay = (
                _ahead(keys, ids, i, i ^ FLIP) if i < i ^ FLIP else _ahead(keys, ids, i ^ FLIP, i)
            )
            new_keys += (tl.where(stay, keys[i], keys[i ^ FLIP]),)
            new_ids += (tl.where(stay, ids[i], ids[i ^ FLIP]),)
        else:
            new_keys += (keys[i],)
            new_ids += (ids[i],)
    return new_keys, new_ids


@block
def take_best(keys: tl.tuple, ids: tl.tuple, COUNT: tl.constexpr, OUT: tl.constexpr) -> tl.tensor:
    """A vector of OUT whose entry i is the id with the i-th largest key.

    Each lane first sorts its own slots, so that a round only compares the lanes' heads.
    """
    SLOTS: tl.constexpr = len(keys)
    for stage in tl.static_range(3):  # a bitonic sort of up to 8 slots
        if 1 << stage < SLOTS:
            keys, ids = _exchange(keys, ids, (2 << stage) - 1)
            for step in tl.static_range(stage):
                keys, ids = _exchange(keys, ids, 1 << (stage - 1 - step))

    winners = tl.full((OUT,), 0, tl.int32)
    for rank in tl.range(COUNT, loop_unroll_factor=COUNT if COUNT <= 16 else 1):
        winner = tl.min(tl.where(keys[0] == tl.max(keys[0], 0), ids[0], NO_ID), 0)
        winners = tl.where(tl.arange(0, OUT) == rank, winner, winners)
        won = ids[0] == winner
        next_keys: tl.tuple = ()
        next_ids: tl.tuple = ()
        for i in tl.static_range(SLOTS - 1):
            next_keys += (tl.where(won, keys[i + 1], keys[i]),)
            next_ids += (tl.where(won, ids[i + 1], ids[i]),)
        keys = next_keys + (tl.where(won, TAKEN, keys[SLOTS - 1]),)  # noqa: RUF005
        ids = next_ids + (ids[SLOTS - 1],)  # noqa: RUF005
    return winners
