"""Random weights on which a model behaves like a trained one, for timing it with no checkpoint.

An engine's dummy weights make activations vanish or overflow, so that all tokens choose the same
few experts and an MoE model reads a fraction of its real bytes.
"""

import torch
from torch import nn

_CODE = 64
"""The spread of the FP8 codes, whose largest is 448."""
_ATTENTION_GAIN = 0.25
"""Attention averages over a sequence. At full gain, its tokens would grow alike layer by layer."""
_LARGEST_INPUT = 32


@torch.no_grad()
def fill(model: nn.Module) -> None:
    """Fill the parameters in their checkpoint layout, so that each layer keeps unit variance."""
    parameters = {name: parameter.data for name, parameter in model.named_parameters()}
    random = torch.Generator(next(iter(parameters.values())).device).manual_seed(0)

    def spread(name: str) -> float:
        gain = _ATTENTION_GAIN if ".o_proj." in name else 1
        return 1 if "embed_tokens" in name else gain / parameters[name].shape[-1] ** 0.5

    for name, data in parameters.items():
        if data.is_meta or not data.is_floating_point():
            continue
        if "weight_scale" in name:
            scale = spread(name.rpartition("_scale")[0]) / _CODE
            data.uniform_(0.75 * scale, 1.25 * scale, generator=random)
        elif name.endswith("input_scale"):
            data.fill_(_LARGEST_INPUT / 448)
        elif name.endswith("_scale"):  # the KV cache's
            data.fill_(1)
        elif data.itemsize == 1:
            codes = torch.empty_like(data, dtype=torch.bfloat16).normal_(0, _CODE, generator=random)
            largest = torch.finfo(data.dtype).max
            data.copy_(codes.clamp_(-largest, largest))
        elif data.dim() > 1:
            data.normal_(0, spread(name), generator=random)
        elif "norm" in name:
            data.uniform_(0.75, 1.25, generator=random)
        else:
            data.normal_(0, 0.02, generator=random)
