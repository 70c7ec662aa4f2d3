"""A Gated DeltaNet layer's decode step, between its input and output projections."""

from typing import Any

import torch
from torch import Tensor

from fusedlib.arguments import FLOATS, as_writable_tokens, check_rows, check_tensor, flag, number
from fusedlib.errors import InputError
from fusedlib.limits import MOST_TOKENS_EACH
from fusedlib.ops.declare import op
from fusedlib.ops.dispatch import SHAPES, implementation
from fusedlib.ops.overlap import check_apart
from fusedlib.ops.weights import checked_norm
from fusedlib.reference.weights import Norm

WIDEST_HEAD = 256
CONV_WIDTHS = range(2, 9)


@op(mutates=("conv_cache", "state_cache"))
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
    norm: Norm | None = None,
    accepted: Tensor | None = None,
    constant: bool = False,
    backend: str = "auto",
) -> Tensor:
    """Convolve q, k and v, update each head's state by the gated delta rule, and read it with q.

    qkvz: [tokens, channels + heads * value_dim]. The channels are q, k and v, and z gates the
        result, which is [tokens, heads * value_dim]. Each request has 1 to 8 adjacent rows.
    x, norm, ba_weight: rms_norm(x) @ ba_weight.T gives each head's b, and then each head's a.
    conv_cache: [slots, positions, channels], with any strides, in qkvz's dtype or float32.
    state_cache: [slots, heads, value_dim, key_dim].
    slots: int32 [requests, columns]. The state after a request's token i goes to the slot in column
        i, and the convolution uses column 0. Slot 0 and negative slots are never read or written.
        A request with one in column 0 is padding, and gives zeros.
    accepted: int32 [requests], how many tokens of the last step count. The default is 1.
    conv_weight, a_log, dt_bias: [channels, width], [heads] and [heads].
    head_norm: normalises each head of the result, before the gate.
    constant: a promise that no earlier kernel of this step writes the weights, the caches, `slots`
        or `accepted`. They are then loaded while the kernel before is still running.

    Only the caches are changed. On the CPU, a slot or count out of range is an error.
    """
    check_rows("qkvz", qkvz)
    check_rows("state_cache", state_cache, FLOATS, qkvz.device)
    if (
        state_cache.dim() != 4
        or not state_cache.numel()
        or max(state_cache.shape[2:]) > WIDEST_HEAD
    ):
        raise InputError(
            "state_cache must be [slots, heads, value_dim, key_dim], not empty, with heads of at "
            f"most {WIDEST_HEAD} channels; got {list(state_cache.shape)}"
        )
    _, heads, value_dim, key_dim = state_cache.shape
    channels = qkvz.shape[-1] - heads * value_dim
    keys = channels - heads * value_dim
    if qkvz.dim() != 2 or keys <= 0 or keys % (2 * key_dim) or heads % (keys // (2 * key_dim)):
        raise InputError(
            f"qkvz must be [tokens, 2 * key_heads * {key_dim} + 2 * {heads * value_dim}], where "
            f"key_heads divides state_cache's {heads} heads; got {list(qkvz.shape)}"
        )
    check_rows("x", x, (qkvz.dtype,), qkvz.device)
    if x.dim() != 2 or x.shape[0] != qkvz.shape[0]:
        raise InputError(f"x must be [{qkvz.shape[0]}, hidden]; got {list(x.shape)}")
    check_rows("ba_weight", ba_weight, FLOATS, x.device, (2 * heads, x.shape[1]))
    check_rows("a_log", a_log, FLOATS, x.device, (heads,))
    check_rows("dt_bias", dt_bias, FLOATS, x.device, (heads,))
    each = _tokens_each(x, slots, accepted)
    _check_convolution(x, conv_weight, conv_cache, channels, each)
    if backend == SHAPES:
        return x.new_empty(x.shape[0], heads * value_dim)

    check_rows("head_norm.weight", head_norm.weight, FLOATS, x.device, (value_dim,))
    head_norm = head_norm._replace(eps=number("head_norm.eps", head_norm.eps, 0))
    norms: dict[str, Any] = {"norm": checked_norm(norm, x), "head_norm": head_norm}
    tensors: dict[str, Any] = {
        "conv_weight": conv_weight, "ba_weight": ba_weight, "a_log": a_log, "dt_bias": dt_bias,
        "accepted": accepted,
    }  # fmt: skip
    as_writable_tokens("state_cache", state_cache, 3)
    as_writable_tokens("conv_cache", conv_cache[..., None], 3)
    caches = {"conv_cache": conv_cache, "state_cache": state_cache}
    weights = {name: given.weight for name, given in norms.items() if given}
    check_apart(caches, qkvz=qkvz, x=x, slots=slots, **tensors, **weights)
    if x.is_cpu:
        _check_ranges(conv_cache, state_cache, slots, accepted, conv_weight.shape[1])
    return implementation("gated_delta", backend, x.device)(
        qkvz, x, conv_cache, state_cache, slots, constant=flag("constant", constant), **tensors,
        **norms,
    )  # fmt: skip


def _tokens_each(x: Tensor, slots: Tensor, accepted: Tensor | None) -> int:
    check_rows("slots", slots, (torch.int32,), x.device)
    tokens, requests = x.shape[0], slots.shape[0]
    each = tokens // requests if requests and tokens else 1
    if (
        slots.dim() != 2
        or each * requests != tokens
        or each > min(slots.shape[1], MOST_TOKENS_EACH)
    ):
        raise InputError(
            f"slots must be [requests, columns], where {tokens} tokens give every request the same "
            f"1 to {MOST_TOKENS_EACH}, and each of those a column; got {list(slots.shape)}"
        )
    if accepted is not None:
        check_tensor("accepted", accepted, (torch.int32,), x.device, (requests,))
    return each


def _check_convolution(x: Tensor, weight: Tensor, cache: Tensor, channels: int, each: int) -> None:
    check_rows("conv_weight", weight, FLOATS, x.device)
    if weight.dim() != 2 or weight.shape[0] != channels or weight.shape[1] not in CONV_WIDTHS:
        raise InputError(
            f"conv_weight must be [{channels}, width], with a width from {CONV_WIDTHS[0]} to "
            f"{CONV_WIDTHS[-1]}; got {list(weight.shape)}"
        )
    check_tensor("conv_cache", cache, (x.dtype, torch.float32), x.device)
    least = weight.shape[1] - 2 + each
    if cache.dim() != 3 or cache.shape[1] < least or cache.shape[2] != channels:
        raise InputError(
            f"conv_cache must be [slots, at least {least}, {channels}]; got {list(cache.shape)}"
        )


def _check_ranges(
    conv_cache: Tensor, state_cache: Tensor, slots: Tensor, accepted: Tensor | None, width: int
) -> None:
    """The rest of a padding row may hold anything."""
    live, last = slots[:, 0] > 0, min(len(conv_cache), len(state_cache)) - 1
    used = slots[live][slots[live] > 0]
    if len(outside := used[used > last]):
        raise InputError(f"slots holds {outside[0]}, past the caches' last slot, {last}")
    if len(used.unique()) < len(used):
        raise InputError("slots names a slot twice, so two states would be written there")
    most = min(slots.shape[1], conv_cache.shape[1] - width + 2)
    if accepted is not None and len(
        outside := accepted[live & ((accepted < 1) | (accepted > most))]
    ):
        raise InputError(f"accepted holds {outside[0]}, outside 1 to {most}")
