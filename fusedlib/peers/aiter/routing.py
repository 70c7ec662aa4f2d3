"""aiter's grouped top-k entries."""

from functools import partial

import torch
from torch import Tensor

from fusedlib.peers.aiter.library import entry, need_reachable, on_rocm
from fusedlib.peers.calls import Prepared, Routing, aligned, returning
from fusedlib.peers.loading import need


def prepare(call: Routing) -> Prepared[tuple[Tensor, Tensor]]:
    need_reachable(call.logits)
    call.need_plain("aiter")
    need(call.bias is None or call.scoring == "sigmoid", "aiter takes a bias with sigmoid only")
    return _hip(call) if on_rocm() else _triton(call)


def _hip(call: Routing) -> Prepared[tuple[Tensor, Tensor]]:
    experts, dropping = call.logits.shape[1], call.topk_groups < call.num_groups
    groups, kept = (call.num_groups, call.topk_groups) if dropping else (1, 1)
    need(groups in (1, 2, 4, 8), "aiter's HIP router takes 1, 2, 4 or 8 groups")
    need(call.top_k <= 32, "aiter's HIP router keeps one chosen expert in each lane of a wave")
    vector = 4 if experts % 4 == 0 else 2 - experts % 2
    need(experts // groups % vector == 0, f"aiter's HIP router masks experts {vector} at a time")
    inputs = [x for x in (call.logits, call.bias) if x is not None]
    need(all(aligned(x.flatten()) for x in inputs), "aiter needs 16-byte aligned inputs")
    out = call.outputs()
    args = (*inputs, *out, groups, kept, call.renormalize)
    if call.bias is None:
        step = partial(entry("topk.grouped_topk"), *args, call.scoring == "softmax", call.scale)
    else:
        # Its lanes merge their best two only where at most eight of them share a group.
        need(groups in (1, 8), "aiter's biased HIP router misranks 2 or 4 groups")
        # biased_grouped_topk itself moves large batches to a kernel that drops the scale.
        step = partial(entry("topk.biased_grouped_topk_hip"), *args, call.scale)
    return returning(out, step)


def _triton(call: Routing) -> Prepared[tuple[Tensor, Tensor]]:
    experts, groups = call.logits.shape[1], call.num_groups
    need(groups in (2, 4, 8, 16), "aiter's Triton router takes 2, 4, 8 or 16 groups")
    fits = experts <= 256 and call.top_k <= 16
    need(fits, "aiter's Triton router picks at most 16 of at most 256 experts")
    members = torch.arange(experts, dtype=torch.int32, device=call.logits.device)
    step = partial(
        entry("triton.moe.moe_routing.topk.grouped_topk"), call.logits, call.top_k, groups,
        call.topk_groups, expert_group=members // (experts // groups), score_mode=call.scoring,
        bias=call.bias, renorm=call.renormalize, routed_scaling_factor=call.scale,
    )  # fmt: skip

    def launch() -> tuple[Tensor, Tensor]:
        weights, narrow_ids, _ = step()
        return weights, narrow_ids.int()

    return launch
