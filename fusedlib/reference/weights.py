"""A layer's weights as the ops take them: views of a model's tensors, never copies."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from fusedlib.errors import InputError
from fusedlib.reference import mxfp4
from fusedlib.reference.formats import MX_BLOCK, Format
from fusedlib.reference.quant import default_fp8, dynamic_scale, quantize

BLOCK = 128
"""The side of a square of weights that share one block scale."""

Scaling = Literal["tensor", "channel", "block", "mxfp4", "mxfp4_hopper"]
SCALINGS: tuple[Scaling, ...] = ("tensor", "channel", "block")
"""Those of FP8 values."""


class Norm(NamedTuple):
    """An RMSNorm. With `gemma` it multiplies by 1 + weight."""

    weight: Tensor
    eps: float
    gemma: bool = False


class Weight(NamedTuple):
    """A matrix [N, K], or one for each expert [E, N, K], with stride 1 along K.

    FP8 values come with float32 scales, and stand for value * scale. The scales' last two sizes
    are [1, 1] for "tensor", [N, 1] for "channel", and [N / 128, K / 128], rounded up, for "block".
    MXFP4 values and scales are uint8: [N, K / 2] and [N, K / 32] for "mxfp4", and [N / 4, 2 K] and
    [8 ceil(N / 256), K] for "mxfp4_hopper". A bias is [N] or [E, N].
    """

    values: Tensor
    scales: Tensor | None = None
    scaling: Scaling | None = None
    bias: Tensor | None = None

    @classmethod
    def quantize(
        cls, values: Tensor, scaling: Scaling | None, bias: Tensor | None = None
    ) -> "Weight":
        """Round `values` with scales from their largest magnitudes. None keeps them."""
        if scaling is None:
            return cls(values, bias=bias)
        if scaling == "mxfp4" and values.shape[-1] % MX_BLOCK == 0:
            packed = quantize(values.reshape(-1, values.shape[-1]), Format("mxfp4"))
            codes, scales = (t.view(*values.shape[:-1], -1) for t in packed[:2])
            return cls(codes, scales, scaling, bias)
        if scaling not in SCALINGS:
            raise InputError(
                f"scaling must be one of {SCALINGS}, or 'mxfp4' for rows that are a multiple of "
                f"{MX_BLOCK} wide; got {scaling!r} for {list(values.shape)}"
            )
        format = Format("fp8_per_group", fp8_dtype=default_fp8(values))
        rows, columns = values.shape[-2:]
        height, width = _tile(scaling, rows, columns)
        padded = functional.pad(values.float(), (0, -columns % width, 0, -rows % height))
        tiles = padded.unflatten(-1, (-1, width)).unflatten(-3, (-1, height))
        scales = dynamic_scale(tiles.abs().amax((-3, -1), keepdim=True), format)
        codes = (tiles / scales).clamp(-format.qmax, format.qmax).reshape(padded.shape)
        codes = codes[..., :rows, :columns].contiguous().to(format.dtype)
        return cls(codes, scales[..., 0, :, 0], scaling, bias)

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the matrices that the values stand for."""
        *experts, rows, columns = self.values.shape
        if self.scaling == mxfp4.HOPPER:
            return (*experts, 4 * rows, columns // 2)
        return (*experts, rows, 2 * columns if self.scaling == "mxfp4" else columns)

    @property
    def activations(self) -> Format | None:
        """The format that a W8A8 GEMM with this weight takes: groups for blocks, else tokens."""
        if self.scaling == "block":
            return Format("fp8_per_group", BLOCK, "column", fp8_dtype=self.values.dtype)
        fp8 = self.scaling in SCALINGS
        return Format("fp8_per_token", fp8_dtype=self.values.dtype) if fp8 else None

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The numbers that the values stand for."""
        values, scales = self.values, self.scales
        if scales is None:
            return values.to(dtype)
        if self.scaling in mxfp4.LAYOUTS:
            return mxfp4.dequantize(values, scales, self.scaling).to(dtype)
        if self.scaling == "block":
            rows, columns = values.shape[-2:]
            scales = scales.repeat_interleave(BLOCK, -2)[..., :rows, :]
            scales = scales.repeat_interleave(BLOCK, -1)[..., :columns]
        return (values.to(torch.promote_types(dtype, scales.dtype)) * scales).to(dtype)

    def expert(self, index: int) -> "Weight":
        """One expert's matrix."""
        scales, bias = (None if t is None else t[index] for t in (self.scales, self.bias))
        return Weight(self.values[index], scales, self.scaling, bias)


def scales_shape(shape: Sequence[int], scaling: Scaling) -> tuple[int, ...]:
    """The shape of the scales of a weight [..., N, K]."""
    *experts, rows, columns = shape
    if scaling == mxfp4.HOPPER:
        return (*experts, (rows + 255) // 256 * 8, columns)
    height, width = _tile(scaling, rows, columns)
    return (*experts, (rows + height - 1) // height, (columns + width - 1) // width)


def _tile(scaling: Scaling, rows: int, columns: int) -> tuple[int, int]:
    """The rows and columns that share one scale."""
    fixed = {"block": (BLOCK, BLOCK), "mxfp4": (1, MX_BLOCK)}
    return ({"tensor": (rows, columns), "channel": (1, columns)} | fixed)[scaling]
