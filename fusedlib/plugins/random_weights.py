"""Random weights on which a model behaves like a trained one, for timing it with no checkpoint.

An engine's dummy weights make activations vanish or overflow, so that all tokens choose the same
few experts and an MoE model reads a fraction of its real bytes.
"""

import re

import torch
from torch import nn

from fusedlib.plugins.adapter import adds_one
from fusedlib.reference.mxfp4 import scale_bytes

_CODE = 64
"""The spread of the FP8 codes, whose largest is 448."""
_ATTENTION_GAIN = 0.25
"""Attention averages over a sequence. At full gain, its tokens would grow alike layer by layer."""
_LARGEST_INPUT = 32
_RANGES = {"A_log": (0, 2.8), "dt_bias": (-6.9, -2.3), "sinks": (-1, 3)}
"""Gated DeltaNet forgets at 1 to 16 times a step of 0.001 to 0.1, as Mamba starts out."""


@torch.no_grad()
def fill(model: nn.Module) -> None:
    """Fill the parameters in their checkpoint layout, so that each layer keeps unit variance."""
    parameters = {name: parameter.data for name, parameter in model.named_parameters()}
    random = torch.Generator(next(iter(parameters.values())).device).manual_seed(0)

    def spread(name: str) -> float:
        if embedding := re.search(r"(^|\.)(embed_tokens|embedding)\.", name):
            decoder = model.get_submodule(name[: embedding.start()])
            return 1 / float(getattr(decoder, "normalizer", 1))  # Gemma scales it up
        gain = _ATTENTION_GAIN if ".o_proj." in name or ".out_proj." in name else 1
        return float(gain / parameters[name].shape[-1] ** 0.5)

    for name, data in parameters.items():
        owner, _, field = name.rpartition(".")
        if data.is_meta:
            continue
        if not data.is_floating_point():
            scales = parameters.get(f"{name}_scale")
            if scales is not None and data.dtype == scales.dtype == torch.uint8:  # MXFP4
                data.random_(generator=random)
                scales.random_(*scale_bytes(spread(name) / 2**0.5), generator=random)
        elif field in _RANGES:
            data.uniform_(*_RANGES[field], generator=random)
        elif "weight_scale" in name:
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
        elif data.dim() > 1 and not field.endswith("bias"):
            data.normal_(0, spread(name), generator=random)
        elif "norm" in name:
            one = adds_one(model.get_submodule(owner))
            data.uniform_(0.75 - one, 1.25 - one, generator=random)
        else:
            data.normal_(0, 0.02, generator=random)
