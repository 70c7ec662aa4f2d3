"""MXFP4 weights: 4-bit E2M1 codes, with an E8M0 power of two for every 32 along a row.

"mxfp4" is a checkpoint's layout. "mxfp4_hopper" is what `triton_kernels` makes of it for sm_90:
each 16 x 64 tile is stored in the order in which a warp's lanes hold it for `mma`.
"""

import math
from typing import Final

import torch
from torch import Tensor

from fusedlib.reference.formats import Format, Quantized

HOPPER: Final = "mxfp4_hopper"
LAYOUTS = ("mxfp4", HOPPER)
HOPPER_TILE = 64
"""Both sides of a matrix in the Hopper layout are multiples of this."""

_BITS = ((6, 7, 8, 15), (3, 4, 5, 12), (0, 1, 2, 9), (13, 10, 11, 14))
"""Where each of four codes keeps its bits, lowest first, in 16 of the Hopper layout."""


def plain(values: Tensor, scales: Tensor, layout: str) -> tuple[Tensor, Tensor]:
    """The values and scales in a checkpoint's layout."""
    if layout == HOPPER:
        return _plain_values(values), _plain_scales(scales)[..., : 4 * values.shape[-2], :]
    return values, scales


def dequantize(values: Tensor, scales: Tensor, layout: str) -> Tensor:
    """As float32 [..., N, K]."""
    return Quantized(*plain(values, scales, layout), None, None, Format("mxfp4")).dequantize()


def scale_bytes(spread: float) -> tuple[int, int]:
    """The range of three scales that give random bytes of codes about this standard deviation."""
    middle = 127 + round(math.log2(spread / 3.9))  # the codes have 2.9, and the three scales 1.3
    return middle - 1, middle + 2


def _plain_values(values: Tensor) -> Tensor:
    *experts, rows, width = values.shape
    halves = values[..., ::2].int() | values[..., 1::2].int() << 8
    places = torch.tensor(_BITS, dtype=torch.int32, device=values.device).T
    codes = torch.zeros_like(halves[..., None] >> places[0])
    for bit, at in enumerate(places):
        codes |= (halves[..., None] >> at & 1) << bit
    pairs = (codes[..., ::2, :] | codes[..., 1::2, :] << 4).to(torch.uint8)
    # Row 8 h + 2 q + r of a tile has its byte 8 m + 4 n + c at [q, r, c, m, n, h].
    tiles = pairs.reshape(-1, 4, width // 128, 2, 4, 4, 2, 2)
    return tiles.permute(0, 7, 1, 3, 2, 5, 6, 4).reshape(*experts, 4 * rows, width // 4)


def _plain_scales(scales: Tensor) -> Tensor:
    *experts, rows, width = scales.shape
    # Of 256 rows, row 128 u + 16 w + 8 h + g has its scale 2 t + s at [w, t, u, g, s, h].
    tiles = scales.reshape(-1, 8, width // 64, 2, 8, 2, 2)
    return tiles.permute(0, 3, 1, 6, 4, 2, 5).reshape(*experts, 32 * rows, width // 32)
