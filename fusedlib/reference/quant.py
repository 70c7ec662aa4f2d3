"""Quantisation to FP8, INT8 and MXFP4."""

from typing import Any

import torch
from torch import Tensor

from fusedlib.reference.formats import Format, Quantized, round_up


def default_fp8(x: Any) -> torch.dtype:
    """The FP8 type that the GEMMs of x's device take."""
    return torch.float8_e4m3fnuz if _on_gfx94(x) else torch.float8_e4m3fn


def _on_gfx94(x: Any) -> bool:
    if not (torch.version.hip and isinstance(x, Tensor) and x.is_cuda):
        return False
    return torch.cuda.get_device_properties(x.device).gcnArchName.startswith("gfx94")


def format_for(
    x: Tensor, quant: str, fp8_dtype: torch.dtype | None = None, **options: Any
) -> Format:
    """The format that an op's keywords name for x."""
    return Format(quant, fp8_dtype=fp8_dtype or default_fp8(x), **options)


def quantize(
    y: Tensor,
    format: Format,
    scale: Tensor | None = None,
    scale_ub: Tensor | None = None,
    precision: torch.dtype = torch.float32,
) -> Quantized:
    """Quantise y [tokens, width]. Codes round to nearest, ties to even, and saturate."""
    groups = split_groups(y.to(precision), format)
    if scale is None:
        scales = dynamic_scale(groups.abs().amax(-1, keepdim=True), format, scale_ub)
    else:
        scales = scale.reshape(())
    # Division and the reciprocal differ on exact ties. These are vLLM's unfused choices.
    divisor = scales.to(precision)
    scaled = groups / divisor if format.quant.endswith("per_token") else groups * (1 / divisor)
    scaled = scaled.clamp(-format.qmax, format.qmax).flatten(1)[:, : y.shape[1]]

    if format.quant == "mxfp4":
        values = _pack_e2m1(scaled)
        scales = (scales.view(torch.int32) >> 23).to(torch.uint8)
    elif format.dtype == torch.int8:
        values = scaled.round().nan_to_num(0).to(torch.int8)
    else:
        values = scaled.to(format.dtype).contiguous()
    stored = format.lay_out(scales.squeeze(-1), y) if scale is None else scale
    return Quantized(values, stored, None, None, format)


def split_groups(y: Tensor, format: Format) -> Tensor:
    """[tokens, width] as [tokens, groups, group], with zeros filling a short last group."""
    tokens, width = y.shape
    size = format.group or width
    padded = round_up(width, size)
    if padded != width:
        y = torch.nn.functional.pad(y, (0, padded - width))
    return y.reshape(tokens, padded // size, size)


def dynamic_scale(amax: Tensor, format: Format, scale_ub: Tensor | None = None) -> Tensor:
    """The float32 scale of a group whose largest magnitude is `amax`. NaN stays NaN."""
    if format.quant == "mxfp4":
        # The "even" rule: amax rounds up to the next power of two from 1.75 on, and maps to 4.
        exponent = ((amax.float().view(torch.int32) & 0x7FFFFFFF).long() + 0x200000) >> 23
        bits = torch.where(exponent > 2, (exponent - 2) << 23, 1 << 22).int()
        return torch.where(amax.isfinite(), bits.view(torch.float32), torch.nan)
    if scale_ub is not None:
        amax = torch.minimum(amax, scale_ub.reshape(()))
    # On a GPU, torch turns division by a Python number into a product, which rounds differently.
    scale = (amax / torch.full_like(amax, format.qmax)).clamp(min=format.min_scale).float()
    if format.ue8m0:
        power = ((scale.view(torch.int32) + 0x7FFFFF) & 0x7F800000).view(torch.float32)
        return torch.where(scale.isnan(), scale, power)
    return scale


def _pack_e2m1(scaled: Tensor) -> Tensor:
    """Two codes a byte, the even element in the low nibble."""
    size = scaled.abs().nan_to_num(0)
    # E2M1 steps by 0.5 up to 2, by 1 up to 4, then by 2.
    coarse = torch.where(size < 4, size.round() + 2, (size / 2).round() + 4)
    index = torch.where(size < 2, (size * 2).round(), coarse)
    nibbles = (index + 8 * scaled.signbit()).to(torch.uint8)
    return nibbles[:, 0::2] | (nibbles[:, 1::2] << 4)
