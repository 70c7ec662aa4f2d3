"""aiter's RoPE entries, alone and after a per-head RMSNorm. All work in place."""

from functools import partial

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from fusedlib.peers.aiter.library import entry, need_reachable, on_rocm
from fusedlib.peers.calls import NormRope, Prepared, Rope, power_of_two, returning
from fusedlib.peers.loading import need

_halves = WeakTensorKeyDictionary()
"""Each table's cos and sin as tensors of their own, shared by all the buffers that are timed."""


def prepare_rope(call: Rope) -> Prepared[tuple[Tensor, Tensor | None]]:
    q, k, table = call.q, call.k, call.table
    need_reachable(q, k, table)
    need(call.offsets is None, "aiter is not timed with offsets")
    rotary_dim = table.shape[1]
    # Slicing first spares the kernels a guess: Triton's know only whole and half heads.
    turning = [x[..., :rotary_dim] for x in (q, k) if x is not None and x.shape[1]]
    positions = call.positions.long().contiguous()
    style = (int(call.style == "gptj"), True, False)  # then reuse_freqs_front_part, nope_first
    if on_rocm():
        if table not in _halves:
            _halves[table] = [half.contiguous() for half in table.chunk(2, 1)]
        cos, sin = _halves[table]
        pair = "_2c" if len(turning) == 2 else ""
        rotate = entry(f"rope.rope_cached_positions{pair}_fwd_inplace")
    else:
        need(power_of_two(rotary_dim), f"aiter's Triton RoPE cannot rotate {rotary_dim} channels")
        cos, sin = table.chunk(2, 1)
        if len(turning) == 2:
            need(q.shape[1] % turning[1].shape[1] == 0, "aiter needs k's heads to divide q's")
            rotate = entry("triton.rope.rope.rope_cached_thd_positions_2c_fwd_inplace")
            return returning((q, k), partial(rotate, *turning, cos, sin, positions, *style))
        rotate = entry("triton.rope.rope.rope_cached_positions_fwd_inplace")
    batched = [x[:, None] for x in turning]
    angles = (cos[:, None, None], sin[:, None, None], positions[:, None])
    return returning((q, k), partial(rotate, *batched, *angles, *style))


def prepare_qk_norm_rope(call: NormRope) -> Prepared[Tensor]:
    """aiter has this fusion only with a cache write, which a slot of -1 skips."""
    need_reachable(call.qkv, call.table)
    slots = call.positions.new_full(call.positions.shape, -1, dtype=torch.int64)
    return (_hip_qk_norm_rope if on_rocm() else _triton_qk_norm_rope)(call, slots)


def _hip_qk_norm_rope(call: NormRope, slots: Tensor) -> Prepared[Tensor]:
    call.need_warp_per_head("aiter's HIP kernel")
    qkv, heads, head_dim = call.qkv, call.num_kv_heads, call.head_dim
    need(power_of_two(heads) and heads <= 32, f"aiter's HIP kernel cannot take {heads} kv heads")
    page = 8
    k_cache = qkv.new_empty(1, heads, head_dim // page, page, page)
    v_cache = qkv.new_empty(1, heads, head_dim, page)
    one = qkv.new_ones(1, dtype=torch.float32)
    table = call.table.to(qkv.dtype).contiguous()  # it is read as qkv's dtype, unchecked
    step = partial(
        entry("fused_qk_norm_rope_cache_quant.fused_qk_norm_rope_cache_quant_shuffle"),
        *call.heads(), call.num_q_heads, heads, heads, head_dim, call.eps, call.q_weight,
        call.k_weight, table, call.style == "neox", call.positions.long().contiguous(),
        k_cache, v_cache, slots, "auto", one, one,
    )  # fmt: skip
    return returning(qkv, step)


def _triton_qk_norm_rope(call: NormRope, slots: Tensor) -> Prepared[Tensor]:
    qkv, q_heads, heads, head_dim = call.qkv, call.num_q_heads, call.num_kv_heads, call.head_dim
    need(power_of_two(head_dim), f"aiter's Triton kernel cannot take a head size of {head_dim}")
    need(q_heads % heads == 0, "aiter needs k's heads to divide q's")
    name = "fused_qkv_split_qk_norm_rope_cache"
    weights = [weight.float() - 1 for weight in (call.q_weight, call.k_weight)]  # it adds 1
    cache = qkv.new_empty(1, heads, 1, head_dim)
    step = partial(
        entry(f"triton.rope.{name}.{name}"), qkv, *weights, *call.table.chunk(2, 1),
        call.positions, cache, cache, slots, q_heads, heads, head_dim,
        is_neox=call.style == "neox", eps=call.eps,
    )  # fmt: skip
    q, k, _ = call.heads()

    def launch() -> Tensor:
        new_q, new_k, _ = step()
        q.copy_(new_q)
        k.copy_(new_k)
        return qkv

    return launch
