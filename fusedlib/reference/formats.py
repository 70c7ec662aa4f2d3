"""The quantised formats: their limits, and how codes and scales lie in memory."""

from typing import NamedTuple

import torch
from torch import Tensor

QUANTS = ("fp8_static", "fp8_per_token", "fp8_per_group", "int8_per_token", "mxfp4")
FP8 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz)
BLOCK = 128
"""The side of the square of weights that shares one block scale."""
MX_BLOCK = 32
E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)

# e4m3fnuz reaches 240. vLLM stops at 224, which gives both FP8 types the same bytes.
_QMAX = {torch.float8_e4m3fn: 448.0, torch.float8_e4m3fnuz: 224.0, torch.int8: 127.0}


def round_up(size: int, multiple: int) -> int:
    return (size + multiple - 1) // multiple * multiple


class Format(NamedTuple):
    """A quantisation recipe. The fields are the public ops' keywords."""

    quant: str
    group_size: int = 128
    scale_layout: str = "row"
    ue8m0: bool = False
    fp8_dtype: torch.dtype = torch.float8_e4m3fn

    @property
    def dtype(self) -> torch.dtype:
        """The type that holds the codes."""
        if self.quant == "mxfp4":
            return torch.uint8
        return torch.int8 if self.quant == "int8_per_token" else self.fp8_dtype

    @property
    def qmax(self) -> float:
        return E2M1[-1] if self.quant == "mxfp4" else _QMAX[self.dtype]

    @property
    def group(self) -> int:
        """How many neighbours share a scale; 0 if the whole row does."""
        if self.quant == "mxfp4":
            return MX_BLOCK
        return self.group_size if self.quant == "fp8_per_group" else 0

    @property
    def min_scale(self) -> float:
        """The floor under a dynamic scale, which keeps a row of zeros from dividing by zero."""
        if self.quant == "int8_per_token":
            return 2.0**-23
        if self.quant == "fp8_per_token":
            return 1 / (512 * self.qmax)
        return 1e-10 if self.ue8m0 else 1e-10 / self.qmax

    def empty_values(self, x: Tensor) -> Tensor:
        """Room for the codes of x [tokens, width]."""
        tokens, width = x.shape
        return x.new_empty(tokens, width // 2 if self.quant == "mxfp4" else width, dtype=self.dtype)

    def empty_scales(self, x: Tensor) -> Tensor:
        """Room for the dynamic scales of x [tokens, width], in this format's layout."""
        tokens, width = x.shape
        group = self.group
        groups = (width + group - 1) // group if group else 1
        dtype = torch.uint8 if self.quant == "mxfp4" else torch.float32
        if self.scale_layout == "row":
            return x.new_empty(tokens, groups, dtype=dtype)
        if self.scale_layout == "shuffled":
            return x.new_empty(round_up(tokens, 256), round_up(groups, 8), dtype=dtype)
        column = tokens if self.scale_layout == "column" else round_up(tokens, 4)
        return x.new_empty_strided((tokens, groups), (1, column), dtype=dtype)

    def lay_out(self, scales: Tensor, x: Tensor) -> Tensor:
        """Put the row-major scales of x into this format's layout."""
        if self.scale_layout == "row":
            return scales
        out = self.empty_scales(x)
        if self.scale_layout != "shuffled":
            return out.copy_(scales)
        rows, columns = out.shape
        padding = (0, columns - scales.shape[1], 0, rows - scales.shape[0])
        padded = torch.nn.functional.pad(scales, padding, value=127)
        tiles = padded.view(rows // 32, 2, 16, columns // 8, 2, 4)
        return tiles.permute(0, 3, 5, 2, 4, 1).reshape(rows, columns)


class Quantized(NamedTuple):
    """A quantised activation. A scale always dequantises: value = code * scale."""

    values: Tensor
    scales: Tensor
    residual: Tensor | None
    """x + residual, if a residual was given."""
    normed: Tensor | None
    """The unquantised output, if `keep_normed` asked for it."""
    format: Format

    def codes(self) -> Tensor:
        """The number that each code stands for before scaling, as float32 [..., width]."""
        if self.format.quant != "mxfp4":
            return self.values.float()
        nibbles = torch.stack([self.values & 15, self.values >> 4], -1).flatten(-2)
        sizes = torch.tensor(E2M1, device=nibbles.device)
        return torch.cat([sizes, -sizes])[nibbles.long()]

    def group_scales(self) -> Tensor:
        """The scales as float32 [..., groups], whatever their layout and encoding."""
        scales, leading = self.scales, self.values.shape[:-1]
        if self.format.quant == "fp8_static":
            return scales.reshape(()).expand(*leading, 1)
        if self.format.quant != "mxfp4":
            return scales
        if self.format.scale_layout == "shuffled":
            rows, columns = scales.shape
            tiles = scales.view(rows // 32, columns // 8, 4, 16, 2, 2).permute(0, 5, 3, 1, 4, 2)
            groups = self.values.shape[-1] * 2 // MX_BLOCK
            scales = tiles.reshape(rows, columns)[: leading.numel(), :groups]
            scales = scales.reshape(*leading, groups)
        return scales.view(torch.float8_e8m0fnu).float()

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The values that the codes and scales stand for, [..., width]."""
        codes = self.codes()
        return (codes * spread(self.group_scales(), self.format, codes.shape[-1])).to(dtype)


def spread(scales: Tensor, format: Format, width: int) -> Tensor:
    """Repeat [..., groups] so that it broadcasts against [..., width]."""
    return scales.repeat_interleave(format.group, -1)[..., :width] if format.group else scales


def empty_quantized(
    x: Tensor, format: Format, scale: Tensor | None, residual: bool, normed: bool
) -> Quantized:
    """Room for the result of quantising x [tokens, width]. A static scale is passed through."""
    return Quantized(
        format.empty_values(x),
        format.empty_scales(x) if scale is None else scale,
        torch.empty_like(x, memory_format=torch.contiguous_format) if residual else None,
        torch.empty_like(x, memory_format=torch.contiguous_format) if normed else None,
        format,
    )
