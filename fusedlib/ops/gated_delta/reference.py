"""A Gated DeltaNet layer's decode step."""

import torch
from torch import Tensor
from torch.nn import functional

from fusedlib.reference.norm import rms_norm
from fusedlib.reference.weights import Norm

L2_EPS = 1e-6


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
    precision: torch.dtype = torch.float32,
) -> Tensor:
    """Only the result is rounded, and each token's state before the next token reads it."""
    _, heads, value_dim, key_dim = state_cache.shape
    (channels, width), each = conv_weight.shape, len(x) // max(len(slots), 1)
    keys = (channels - heads * value_dim) // 2
    h = x.to(precision) if norm is None else rms_norm(x.to(precision), *norm, precision=precision)
    b, a = (h @ ba_weight.to(precision).T).chunk(2, 1)
    decay = (-a_log.to(precision).exp() * functional.softplus(a + dt_bias)).exp()
    read = h.new_zeros(len(x), heads, value_dim)

    for request, own in enumerate(slots.tolist()):
        if own[0] <= 0:
            continue
        first, last = request * each, 0 if accepted is None else int(accepted[request]) - 1
        history = conv_cache[own[0], last : last + width - 1]
        window = torch.cat([history, qkvz[first : first + each, :channels]])
        conv_cache[own[0], : len(window) - 1] = window[1:]
        mixed = functional.silu((window.to(precision).unfold(0, width, 1) * conv_weight).sum(-1))
        q, k, v = mixed.split([keys, keys, heads * value_dim], 1)
        q, k = (unit(y.view(each, -1, key_dim), heads) for y in (q, k))

        state = state_cache[own[last]] if own[last] > 0 else torch.zeros_like(state_cache[0])
        for i, token in enumerate(range(first, first + each)):
            state = state.to(precision) * decay[token, :, None, None]
            error = v[i].view(heads, value_dim) - (state * k[i, :, None]).sum(-1)
            state = state + (b[token, :, None].sigmoid() * error)[..., None] * k[i, :, None]
            read[token] = (state * q[i, :, None]).sum(-1) * key_dim**-0.5
            state = state.to(state_cache.dtype)
            if own[i] > 0:
                state_cache[own[i]] = state

    gate = functional.silu(qkvz[:, channels:].to(precision))
    out = rms_norm(read, *head_norm, precision=precision).flatten(1) * gate
    return out.where(slots[:, :1].repeat_interleave(each, 0) > 0, 0).to(x.dtype)


def unit(y: Tensor, heads: int) -> Tensor:
    """[tokens, key_heads, key_dim] at length 1, repeated for the value heads that share it."""
    y = y * torch.rsqrt(y.square().sum(-1, keepdim=True) + L2_EPS)
    return y.repeat_interleave(heads // y.shape[1], 1)
