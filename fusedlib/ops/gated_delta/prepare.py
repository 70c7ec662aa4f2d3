"""All that comes before the recurrent state: the convolution and its cache, and the gates."""

from dataclasses import dataclass

import triton
import triton.language as tl

from fusedlib.kernels.matrix_blocks import add_pairs, keep_order
from fusedlib.kernels.norm_blocks import norm_factors
from fusedlib.kernels.target import block
from fusedlib.ops.gated_delta.blocks import DeltaPlan, last_accepted, wait_if


@dataclass(frozen=True, eq=False)
class PreparePlan(DeltaPlan):
    hidden: int
    gemma: bool
    head_gemma: bool
    taps: int
    taps_stride: int
    tile_hidden: int
    tile_taps: int
    tile_tokens: int
    tile_channels: int
    tile_z: int


@block
def softplus(x: tl.tensor) -> tl.tensor:
    """Slow heads lie far below 0, where 1 + exp(x) would round much of their decay away."""
    e = tl.exp(-tl.abs(x))
    return tl.where(x > 0, x, 0.0) + tl.where(e < 0.002, e - 0.5 * e * e, tl.log(1.0 + e))


@triton.jit(do_not_specialize=["slots_stride", "accepted_stride"])
def delta_prepare_kernel(
    qkvz_ptr: tl.tensor,
    x_ptr: tl.tensor,
    conv_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    accepted_ptr: tl.tensor,
    taps_ptr: tl.tensor,
    ba_ptr: tl.tensor,
    a_log_ptr: tl.tensor,
    dt_bias_ptr: tl.tensor,
    norm_ptr: tl.tensor,
    head_norm_ptr: tl.tensor,
    mixed_ptr: tl.tensor,
    gates_ptr: tl.tensor,
    factors_ptr: tl.tensor,
    qkvz_stride: tl.tensor,
    x_stride: tl.tensor,
    conv_strides: tl.tuple,
    ba_stride: tl.tensor,
    slots_stride: tl.int32,
    accepted_stride: tl.int32,
    eps: tl.tensor,
    P: tl.constexpr,
) -> None:
    """One program per head of a token, which finds that head's decay and beta.

    It also takes a share of the token's z, and of its request's channels: it convolves those for
    all the request's tokens, so no other program touches their part of the cache.
    """
    TAPS: tl.constexpr = P.taps
    VALUES: tl.constexpr = P.heads * P.value_dim
    program = tl.program_id(0).to(tl.int64)
    token, head, request = program // P.heads, program % P.heads, program // (P.heads * P.each)
    column, tap = tl.arange(0, P.tile_hidden), tl.arange(0, P.tile_taps)[None, :]
    own = program % (P.heads * P.each) * P.tile_channels + tl.arange(0, P.tile_channels)
    channel, step = own[None, :], tl.arange(0, P.tile_tokens).to(tl.int64)[:, None]
    value = head * P.tile_z + tl.arange(0, P.tile_z)
    in_x, in_z = column < P.hidden, value < VALUES
    wait_if(not P.constant, P)

    slot = tl.load(slots_ptr + request * slots_stride).to(tl.int64)
    last = last_accepted(accepted_ptr, accepted_stride, request)
    b_row = tl.load(ba_ptr + head * ba_stride + column, in_x, 0.0)
    a_row = tl.load(ba_ptr + (P.heads + head) * ba_stride + column, in_x, 0.0)
    norm = 1.0 if norm_ptr is None else norm_factors(norm_ptr + column, in_x, P.gemma)
    head_norm = norm_factors(head_norm_ptr + value % P.value_dim, in_z, P.head_gemma)
    a_log = tl.load(a_log_ptr + head).to(tl.float32)
    biases = tl.load(dt_bias_ptr + column, column < P.heads, 0.0).to(tl.float32)
    taps_ptr += own[:, None] * P.taps_stride + tap
    taps = tl.load(taps_ptr, (own[:, None] < P.channels) & (tap < TAPS), 0.0).to(tl.float32)
    inside = (step < P.each) & (channel < P.channels)
    live = inside & (slot > 0)
    conv_ptr += slot * conv_strides[0] + step * conv_strides[1] + channel * conv_strides[2]
    cached: tl.tuple = ()
    for i in tl.static_range(TAPS - 1):  # tap i of token t reads input t + i, from the oldest
        earlier = live & (step + i < TAPS - 1)
        cached += (tl.load(conv_ptr + (last + i) * conv_strides[1], earlier, 0.0),)
    weights: tl.tuple = ()
    mixed = tl.full((P.tile_tokens, P.tile_channels), 0.0, tl.float32)
    for i in tl.static_range(TAPS):
        weights += (tl.sum(tl.where(tap == i, taps, 0.0), 1)[None, :],)
        if i < TAPS - 1:
            mixed = tl.fma(cached[i].to(tl.float32), weights[i], mixed)
    bias = tl.sum(tl.where(column == head, biases, 0.0), 0)
    b_row, a_row = b_row.to(tl.float32) * norm, a_row.to(tl.float32) * norm
    tl.debug_barrier()  # another thread may overwrite what this one has read of the cache
    wait_if(P.constant, P)

    x = tl.load(x_ptr + token * x_stride + column, in_x, 0.0).to(tl.float32)
    z = tl.load(qkvz_ptr + token * qkvz_stride + P.channels + value, in_z, 0.0).to(tl.float32)
    new: tl.tuple = ()
    for i in tl.static_range(TAPS):
        source = step + (i + 1 - TAPS)
        new_ptr = qkvz_ptr + (request * P.each + source) * qkvz_stride + channel
        new += (tl.load(new_ptr, live & (source >= 0), 0.0).to(conv_ptr.dtype.element_ty),)
    keep_order(P)

    # The cache keeps all but the oldest input of the first token, and then the other tokens.
    for i in tl.static_range(TAPS):
        mixed = tl.fma(new[i].to(tl.float32), weights[i], mixed)
        kept_ptr = conv_ptr + tl.full((), i - 1, tl.int64) * conv_strides[1]
        if i == TAPS - 1:
            tl.store(kept_ptr, new[i], live)
        elif i > 0:
            tl.store(kept_ptr, cached[i], live & (step == 0))
    mixed_ptr += (request * P.each + step) * P.channels + channel
    tl.store(mixed_ptr, mixed * tl.sigmoid(mixed), inside)
    tl.store(factors_ptr + token * VALUES + value, z * tl.sigmoid(z) * head_norm, in_z)
    b, a = add_pairs(x * b_row, x * a_row, 0)
    scale = 1.0 if norm_ptr is None else tl.rsqrt(tl.sum(x * x, 0) * (1.0 / P.hidden) + eps)
    tl.store(gates_ptr + 2 * program, tl.exp(-tl.exp(a_log) * softplus(a * scale + bias)))
    tl.store(gates_ptr + 2 * program + 1, tl.sigmoid(b * scale))
