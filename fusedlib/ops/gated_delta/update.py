"""The update of the recurrent state, and the gated norm of what q reads from it."""

from dataclasses import dataclass

import triton
import triton.language as tl

from fusedlib.kernels.target import block, narrow, scatter, wait
from fusedlib.ops.gated_delta import reference
from fusedlib.ops.gated_delta.blocks import DeltaPlan, last_accepted, wait_if

L2_EPS = tl.constexpr(reference.L2_EPS)


@dataclass(frozen=True, eq=False)
class UpdatePlan(DeltaPlan):
    key_heads: int
    key_dim: int
    tile_rows: int
    """If that is less than a head, the norm is left to its own kernel."""
    band: int
    """Rows that the program's threads cover together."""
    runs: int
    run: int
    """A row of the state is cut into runs of this length, which few lanes then have to add up."""


@block
def places(ROWS: tl.constexpr, P: tl.constexpr) -> tl.tuple:
    """The rows and columns of a tile in the order of its loads, which `banded` takes apart.

    Triton deals a band's runs to the threads, so that a thread holds a part of every run of a row.
    """
    i = tl.arange(0, ROWS * P.runs)[:, None]
    row = i // (P.runs * P.band) * P.band + i % P.band
    return row, i // P.band % P.runs * P.run + tl.arange(0, P.run)[None, :]


@block
def banded(tile: tl.tensor, P: tl.constexpr) -> tl.tensor:
    BANDS: tl.constexpr = tile.shape[0] // (P.runs * P.band)
    return tl.reshape(tile, (BANDS, P.runs, P.band, P.run))


@block
def row_sums(tile: tl.tensor) -> tl.tensor:
    return tl.sum(tl.sum(tile, 1), 2)


@block
def gated_norm(
    read: tl.tensor, factors: tl.tensor, live: tl.tensor, eps: tl.tensor, P: tl.constexpr
) -> tl.tensor:
    mean = tl.sum(tl.sum(read * read, 0), 0) * (1.0 / P.value_dim)
    return tl.where(live, read * tl.rsqrt(mean + eps) * factors, 0.0)


@block
def load_token(
    prepared: tl.tuple, token: tl.tensor, head: tl.tensor, row: tl.tensor, P: tl.constexpr
) -> tl.tuple:
    """A head's q, k, v, decay and beta, and the factors that follow its norm."""
    KEYS: tl.constexpr = P.key_heads * P.key_dim
    mixed_ptr, gates_ptr, factors_ptr = prepared
    mixed_ptr += token * P.channels
    column = places(P.band, P)[1]
    q_ptr = mixed_ptr + head // (P.heads // P.key_heads) * P.key_dim + column
    q = banded(tl.load(q_ptr, column < P.key_dim, 0.0), P)
    k = banded(tl.load(q_ptr + KEYS, column < P.key_dim, 0.0), P)
    v = tl.load(mixed_ptr + 2 * KEYS + head * P.value_dim + row, row < P.value_dim, 0.0)
    place = token * P.heads + head
    factors = tl.load(factors_ptr + place * P.value_dim + row, row < P.value_dim, 0.0)
    return q, k, v, tl.load(gates_ptr + 2 * place), tl.load(gates_ptr + 2 * place + 1), factors


@triton.jit(do_not_specialize=["slots_stride", "accepted_stride"])
def delta_update_kernel(
    mixed_ptr: tl.tensor,
    gates_ptr: tl.tensor,
    factors_ptr: tl.tensor,
    state_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    accepted_ptr: tl.tensor,
    out_ptr: tl.tensor,
    state_strides: tl.tuple,
    slots_stride: tl.int32,
    accepted_stride: tl.int32,
    eps: tl.tensor,
    P: tl.constexpr,
) -> None:
    """One program per P.tile_rows rows of a head's state, which stay in registers for all tokens.

    Rows do not depend on each other until the norm. The state is read once, and written once for
    each token, as the next step may follow any of them.
    """
    SLICES: tl.constexpr = (P.value_dim + P.tile_rows - 1) // P.tile_rows
    EACH: tl.constexpr = P.each
    program, prepared = tl.program_id(0).to(tl.int64), (mixed_ptr, gates_ptr, factors_ptr)
    request, head = program // (SLICES * P.heads), program // SLICES % P.heads
    first = tl.program_id(0) % SLICES * P.tile_rows
    row, column = places(P.tile_rows, P)
    inside = (first + row < P.value_dim) & (column < P.key_dim)
    state_ptr += head * state_strides[1] + (first + row).to(tl.int64) * state_strides[2] + column
    row = (
        first
        + tl.arange(0, P.tile_rows // P.band)[:, None] * P.band
        + tl.arange(0, P.band)[None, :]
    )
    slots_ptr += request * slots_stride
    wait_if(not P.constant, P)

    slots: tl.tuple = ()
    for i in tl.static_range(EACH):
        slots += (tl.load(slots_ptr + i).to(tl.int64),)
    source, live = slots[0], slots[0] > 0
    if accepted_ptr is not None:
        last = last_accepted(accepted_ptr, accepted_stride, request)
        source = tl.load(slots_ptr + last, live, 0).to(tl.int64)
    state = tl.load(state_ptr + source * state_strides[0], inside & (source > 0), 0.0)
    wait_if(P.constant, P)

    ahead = load_token(prepared, request * EACH, head, row, P)
    tl.debug_barrier()  # in a small tile, another warp may read what this one overwrites
    for i in tl.static_range(EACH):
        q, k, v, decay, beta, factors = ahead
        if i + 1 < EACH:
            ahead = load_token(prepared, request * EACH + i + 1, head, row, P)
        inverse_k = tl.rsqrt(row_sums(k * k) + L2_EPS)
        wide = banded(state, P).to(tl.float32) * decay
        change = tl.fma(row_sums(wide * k), -inverse_k, v) * (beta * inverse_k)
        wide = tl.fma(change[:, None, :, None], k, wide)
        state = narrow(tl.reshape(wide, state.shape), state_ptr.dtype.element_ty)
        tl.store(state_ptr + slots[i] * state_strides[0], state, inside & live & (slots[i] > 0))
        read = row_sums(wide * q) * tl.rsqrt((row_sums(q * q) + L2_EPS) * P.key_dim)
        read = tl.where(row < P.value_dim, read, 0.0)
        place = out_ptr + ((request * EACH + i) * P.heads + head) * P.value_dim + row
        if SLICES == 1:
            out = gated_norm(read, factors, live, eps, P)
            tl.store(place, narrow(out, out_ptr.dtype.element_ty), row < P.value_dim)
        else:
            scatter(place, read, row < P.value_dim, P)


@triton.jit(do_not_specialize=["slots_stride"])
def delta_norm_kernel(
    read_ptr: tl.tensor,
    factors_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    out_ptr: tl.tensor,
    slots_stride: tl.int32,
    eps: tl.tensor,
    P: tl.constexpr,
) -> None:
    """One program per head of a token, where several programs have updated that head's state."""
    program, row = tl.program_id(0).to(tl.int64), tl.arange(0, P.tile_rows)[None, :]
    place, inside = program * P.value_dim + row, row < P.value_dim
    wait(P)
    live = tl.load(slots_ptr + program // (P.heads * P.each) * slots_stride) > 0
    read, factors = (
        tl.load(read_ptr + place, inside, 0.0),
        tl.load(factors_ptr + place, inside, 0.0),
    )
    out = gated_norm(read, factors, live, eps, P)
    tl.store(out_ptr + place, narrow(out, out_ptr.dtype.element_ty), inside)
