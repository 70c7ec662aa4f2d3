"""RoPE's table of cosines and sines, from a base and a Hugging Face rope dict."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from fusedlib.errors import InputError
from fusedlib.models import Model

Scaling = Mapping[str, Any]
_ROWS = 2**17
"""Positions computed at a time, so that a table of millions needs no more than its own memory."""


def rope_table(
    rotary_dim: int,
    max_positions: int,
    base: float | None = None,
    scaling: Scaling | None = None,
    device: torch.device | str | None = None,
) -> Tensor:
    """A float32 table [max_positions, rotary_dim]: cosines, then sines, for either style.

    `scaling` is a config's `rope_parameters` or `rope_scaling`. Its `rope_theta` may stand in for
    `base`. Dynamic NTK is fixed once, for a sequence of `max_positions` tokens.
    """
    if not isinstance(rotary_dim, int) or rotary_dim < 2 or rotary_dim % 2:
        raise InputError(f"rotary_dim must be a positive even integer, not {rotary_dim!r}")
    if not isinstance(max_positions, int) or max_positions < 1:
        raise InputError(f"max_positions must be a positive integer, not {max_positions!r}")
    if not isinstance(scaling, Mapping | None):
        raise InputError(f"scaling must be a Hugging Face rope dict, not {scaling!r}")
    scaling = {key: value for key, value in (scaling or {}).items() if value is not None}
    kind = _kind(scaling)
    frequencies, magnitude = _KINDS[kind](rotary_dim, _base(base, scaling), scaling, max_positions)
    # Float32 angles, as models were trained with: float64 differs by 0.01 rad at position 100,000.
    table = torch.empty(max_positions, rotary_dim, dtype=torch.float32, device=device)
    for first in range(0, max_positions, _ROWS):
        rows = table[first : first + _ROWS]
        positions = torch.arange(first, first + len(rows), device=table.device).float()
        angles = positions[:, None] * frequencies.to(table.device)
        rows.copy_(torch.cat([angles.cos(), angles.sin()], -1) * magnitude)
    return table


def rope_table_for(
    config: Any, max_positions: int | None = None, device: torch.device | str | None = None
) -> Tensor:
    """The table of a transformers config, or of a config.json read into a dict.

    By default it covers the model's context, with any extension that its scaling states.
    """
    if not isinstance(config, Mapping) and not hasattr(config, "to_dict"):
        raise InputError(f"config must be a transformers config or a dict, not {config!r}")
    model = Model(config if isinstance(config, Mapping) else config.to_dict())
    return model_table(model, max_positions, device)


def model_table(
    model: Model, max_positions: int | None = None, device: torch.device | str | None = None
) -> Tensor:
    rotary_dim, scaling = model.rotary_dim, model.rope
    context = int(model.number("max_position_embeddings"))
    key = "original_max_position_embeddings"
    original = _positive(scaling | {key: model.written.get(key) or scaling.get(key, context)}, key)

    kind = _kind(scaling)
    if kind == "yarn":
        scaling.setdefault("factor", context / original)
    # transformers stretches dynamic NTK from max_position_embeddings, whatever the dict says.
    scaling[key] = context if kind == "dynamic" else original
    if max_positions is None:
        stretch = _positive(scaling, "factor") if kind in ("linear", "yarn") else 0
        max_positions = max(context, int(original * stretch))
    return rope_table(rotary_dim, max_positions, None, scaling, device)


def _kind(scaling: Scaling) -> str:
    kind = scaling.get("rope_type", scaling.get("type"))
    if kind is None and scaling.keys() <= _UNSCALED_KEYS:
        return "default"
    if not isinstance(kind, str) or kind not in _KINDS:
        raise InputError(f"scaling: rope_type is {kind!r}; choose from {', '.join(_KINDS)}")
    return kind


def _base(base: float | None, scaling: Scaling) -> float:
    stated = scaling.get("rope_theta", base)
    if stated is None:
        raise InputError("base is missing: give it, or a scaling dict that holds rope_theta")
    if base is not None and base != stated:
        raise InputError(f"base is {base}, but scaling has rope_theta {stated}")
    if not isinstance(stated, int | float) or not 1 < stated < math.inf:
        raise InputError(f"base must be a finite number above 1, not {stated!r}")
    return stated


def _positive(fields: Scaling, key: str, default: float | None = None) -> float:
    value = fields.get(key, default)
    if not isinstance(value, int | float) or not 0 < value < math.inf:
        raise InputError(f"scaling: {key} must be a positive number, not {value!r}")
    return value


def _frequencies(dim: int, base: float) -> Tensor:
    return 1 / base ** (torch.arange(0, dim, 2, dtype=torch.float32, device="cpu") / dim)


def _default(dim: int, base: float, scaling: Scaling, length: int) -> tuple[Tensor, float]:
    return _frequencies(dim, base), 1.0


def _linear(dim: int, base: float, scaling: Scaling, length: int) -> tuple[Tensor, float]:
    return _frequencies(dim, base) / _positive(scaling, "factor"), 1.0


def _dynamic(dim: int, base: float, scaling: Scaling, length: int) -> tuple[Tensor, float]:
    """A larger base: by HunYuan's fixed `alpha`, or by how far `length` passes the context."""
    if scaling.get("alpha"):
        stretch = _positive(scaling, "alpha")
    else:
        factor = _positive(scaling, "factor")
        context = _positive(scaling, "original_max_position_embeddings")
        stretch = factor * max(length, context) / context - (factor - 1)
    # With one pair the only frequency is 1, whatever the base.
    return _frequencies(dim, base * stretch ** (dim / max(dim - 2, 1))), 1.0


def _llama3(dim: int, base: float, scaling: Scaling, length: int) -> tuple[Tensor, float]:
    """Pairs that turn often within the original context stay; slow ones are stretched."""
    low, high = _positive(scaling, "low_freq_factor"), _positive(scaling, "high_freq_factor")
    if high < low:
        raise InputError(f"scaling: high_freq_factor {high} is below low_freq_factor {low}")
    plain = _frequencies(dim, base)
    turns = _positive(scaling, "original_max_position_embeddings") / (math.tau / plain)
    # Llama 4's factors are equal, so that its ramp is a step.
    kept = ((turns - low) / (high - low)).clamp(0, 1) if high > low else (turns >= low).float()
    return (1 - kept) * plain / _positive(scaling, "factor") + kept * plain, 1.0


def _yarn(dim: int, base: float, scaling: Scaling, length: int) -> tuple[Tensor, float]:
    """A ramp over the pairs from kept to stretched, and a magnitude that sharpens attention."""
    factor = _positive(scaling, "factor")
    context = _positive(scaling, "original_max_position_embeddings")

    def pair_that_turns(times: float) -> float:
        return dim * math.log(context / (times * math.tau)) / (2 * math.log(base))

    def gain(key: str | None = None) -> float:
        return 0.1 * (_positive(scaling, key) if key else 1) * math.log(max(factor, 1)) + 1

    low = pair_that_turns(_positive(scaling, "beta_fast", 32))
    high = pair_that_turns(_positive(scaling, "beta_slow", 1))
    if scaling.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, dim - 1)
    pairs = torch.arange(dim // 2, dtype=torch.float32, device="cpu")
    ramp = ((pairs - low) / (high - low or 0.001)).clamp(0, 1)

    deepseek = scaling.get("mscale") and scaling.get("mscale_all_dim")
    magnitude = gain("mscale") / gain("mscale_all_dim") if deepseek else gain()
    plain = _frequencies(dim, base)
    blended = plain / factor * ramp + plain * (1 - ramp)
    return blended, _positive(scaling, "attention_factor", magnitude)


_UNSCALED_KEYS = {"rope_theta", "partial_rotary_factor", "original_max_position_embeddings"}
_KINDS: dict[str, Callable[[int, float, Scaling, int], tuple[Tensor, float]]] = {
    "default": _default,
    "linear": _linear,
    "dynamic": _dynamic,
    "llama3": _llama3,
    "yarn": _yarn,
}
