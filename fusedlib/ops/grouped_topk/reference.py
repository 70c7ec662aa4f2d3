"""Choosing each token's experts."""

import torch
from torch import Tensor


def expert_scores(
    logits: Tensor, scoring: str, bias: Tensor | None, precision: torch.dtype
) -> tuple[Tensor, Tensor]:
    """The scores that weigh the experts, and the biased ones that choose them."""
    logits = logits.to(precision)
    scores = logits.softmax(-1) if scoring == "softmax" else logits.sigmoid()
    return scores, _nan_last(scores if bias is None else scores + bias.to(precision))


def group_scores(choice: Tensor, num_groups: int, biased: bool) -> Tensor:
    """A group scores its best expert, or with a bias the sum of its best two."""
    grouped = choice.view(choice.shape[0], num_groups, choice.shape[1] // num_groups)
    return _nan_last(grouped.topk(2).values.sum(-1)) if biased else grouped.amax(-1)


def grouped_topk(
    logits: Tensor,
    *,
    top_k: int,
    scoring: str,
    num_groups: int = 1,
    topk_groups: int = 1,
    bias: Tensor | None = None,
    renormalize: bool = True,
    scale: float = 1.0,
    num_shared: int = 0,
    shared_weight: float = 1.0,
    padding: Tensor | None = None,
    precision: torch.dtype = torch.float32,
) -> tuple[Tensor, Tensor]:
    """Keep the best groups, then their best experts. Ties go to the lower index."""
    tokens, experts = logits.shape
    scores, choice = expert_scores(logits, scoring, bias, precision)
    if topk_groups < num_groups:
        kept = _best(group_scores(choice, num_groups, bias is not None), topk_groups)
        size = experts // num_groups
        members = torch.arange(size, device=logits.device)
        candidates = (kept.sort().values[..., None] * size + members).flatten(1)
        ids = candidates.gather(1, _best(choice.gather(1, candidates), top_k))
    else:
        ids = _best(choice, top_k)

    weights = scores.gather(1, ids).nan_to_num(0)
    if renormalize:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    weights = weights * scale
    if num_shared:
        shared = torch.arange(experts, experts + num_shared, device=logits.device)
        ids = torch.cat([ids, shared.expand(tokens, num_shared)], 1)
        weights = torch.nn.functional.pad(weights, (0, num_shared), value=shared_weight)
    if padding is not None:
        weights = weights.masked_fill(padding[:, None], 0)
        ids = ids.masked_fill(padding[:, None], -1)
    return weights.float(), ids.int()


def _best(scores: Tensor, count: int) -> Tensor:
    """Indices of the largest scores. torch.topk promises no order for ties; a stable sort does."""
    return scores.sort(dim=-1, descending=True, stable=True).indices[:, :count]


def _nan_last(scores: Tensor) -> Tensor:
    return scores.masked_fill(scores.isnan(), -torch.inf)
