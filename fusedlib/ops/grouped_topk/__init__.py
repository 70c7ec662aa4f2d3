"""Choosing each token's experts."""

import torch
from torch import Tensor

from fusedlib.arguments import (
    FLOATS,
    as_tokens,
    check_choice,
    check_rows,
    check_tensor,
    count,
    flag,
    number,
    with_leading,
)
from fusedlib.errors import InputError
from fusedlib.ops.declare import op
from fusedlib.ops.dispatch import SHAPES, implementation

MAX_EXPERTS = 1024


@op()
def grouped_topk(
    logits: Tensor,
    *,
    top_k: int,
    scoring: str,
    num_groups: int = 1,
    topk_groups: int | None = None,
    bias: Tensor | None = None,
    renormalize: bool = True,
    scale: float = 1.0,
    num_shared: int = 0,
    shared_weight: float = 1.0,
    padding: Tensor | None = None,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """Route logits [..., experts]: float32 weights and int32 ids, best expert first.

    Ties go to the lower index, for groups and for experts. NaN ranks last, never yields a
    repeated id, and weighs 0.

    scoring: "softmax" or "sigmoid".
    topk_groups: how many of the `num_groups` groups are kept. Needed if there are several.
    bias: [experts], added to the scores that choose, never to the weights. With it a group
        scores the sum of its best two experts; without it, its best one.
    scale: multiplies the routed weights, after renormalising.
    num_shared: appends this many columns, with ids from `experts` on and `shared_weight`.
    padding: bool [...]. These rows get ids of -1 and weights of 0.
    """
    check_rows("logits", logits)
    device, leading, experts = logits.device, logits.shape[:-1], logits.shape[-1]
    if experts > MAX_EXPERTS:
        raise InputError(f"logits has {experts} experts; the limit is {MAX_EXPERTS}")
    check_choice("scoring", scoring, ("softmax", "sigmoid"))
    renormalize = flag("renormalize", renormalize)
    top_k, num_groups = count("top_k", top_k, 1), count("num_groups", num_groups, 1)
    if experts % num_groups:
        raise InputError(f"num_groups must divide the {experts} experts; got {num_groups}")
    if bias is not None and 1 < num_groups == experts:
        raise InputError("num_groups must leave two experts in a group when there is a bias")
    kept = count("topk_groups", 1 if topk_groups is None and num_groups == 1 else topk_groups, 1)
    if kept > num_groups:
        raise InputError(f"topk_groups must be at most num_groups = {num_groups}; got {kept}")
    if top_k > (candidates := kept * experts // num_groups):
        raise InputError(f"top_k must be at most the {candidates} experts kept; got {top_k}")
    if (num_shared := count("num_shared", num_shared, 0)) > MAX_EXPERTS:
        raise InputError(f"num_shared must be at most {MAX_EXPERTS}; got {num_shared}")
    if bias is not None:
        check_rows("bias", bias, FLOATS, device, (experts,))
    if padding is not None:
        check_tensor("padding", padding, (torch.bool,), device, leading)
        padding = as_tokens(padding, 0)
    if backend == SHAPES:
        weights = logits.new_empty(*leading, top_k + num_shared, dtype=torch.float32)
        return weights, torch.empty_like(weights, dtype=torch.int32)
    weights, ids = implementation("grouped_topk", backend, device)(
        as_tokens(logits, 1), top_k=top_k, scoring=scoring, num_groups=num_groups,
        topk_groups=kept, bias=bias, renormalize=renormalize, scale=number("scale", scale),
        num_shared=num_shared, shared_weight=number("shared_weight", shared_weight),
        padding=padding,
    )  # fmt: skip
    return with_leading(weights, leading), with_leading(ids, leading)
