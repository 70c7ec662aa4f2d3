"""Normalising one row."""

import triton.language as tl

from fusedlib.kernels.row_blocks import load_tiles, row_peaks, store_row, tile_start
from fusedlib.kernels.target import add, block, sum_and_peak


@block
def norm_factors(pointers: tl.tensor, mask: tl.tensor, GEMMA: tl.constexpr) -> tl.tensor:
    weight = tl.load(pointers, mask, 0.0).to(tl.float32)
    return 1.0 + weight if GEMMA else weight


@block
def norm_row(
    x_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    limit_ptr: tl.tensor,
    values_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    summed_ptr: tl.tensor,
    normed_ptr: tl.tensor,
    token: tl.tensor,
    part: tl.tensor,
    scale_token_stride: tl.tensor,
    scale_group_stride: tl.tensor,
    eps: tl.tensor,
    GEMMA: tl.constexpr,
    P: tl.constexpr,
) -> None:
    """Add, normalise and quantise one row in a single pass. Absent tensors are None.

    x_ptr and residual_ptr point at the row. limit_ptr is the static scale or the bound on amax.
    """
    TILES: tl.constexpr = P.tiles
    OWN: tl.constexpr = TILES // P.parts
    WEIGHED: tl.constexpr = TILES if P.per_token else OWN

    # Every load is issued before the first use, so that they all wait on memory together.
    limit = None if limit_ptr is None else tl.load(limit_ptr, volatile=P.ordered)
    if P.ordered:
        weights = load_tiles(weight_ptr, part, WEIGHED, P)
    xs = load_tiles(x_ptr, part, TILES, P)
    if residual_ptr is not None:
        residuals = load_tiles(residual_ptr, part, TILES, P)
    if not P.ordered:
        weights = load_tiles(weight_ptr, part, WEIGHED, P)

    squares = tl.full((P.block,), 0.0, tl.float32)
    products: tl.tuple = ()
    for i in tl.static_range(TILES):
        stored = xs[i]
        if residual_ptr is not None:
            stored = add(stored, residuals[i])
            if i < OWN:
                columns = tile_start(part, i, P) + tl.arange(0, P.block)
                tl.store(summed_ptr + token * P.width + columns, stored, columns < P.width)
        h = stored.to(tl.float32)
        squares += h * h
        if i < WEIGHED:
            w = weights[i].to(tl.float32)
            products += (h * (1.0 + w if GEMMA else w),)

    peaks = row_peaks(products, P)
    if P.per_token:
        total, largest = sum_and_peak(squares, peaks[0])
        peaks = (largest,)
    else:
        total = tl.sum(squares, 0)
    store_row(
        products, peaks, tl.rsqrt(total * (1.0 / P.width) + eps), limit, x_ptr.dtype.element_ty,
        values_ptr, scales_ptr, normed_ptr, token, part, scale_token_stride, scale_group_stride, P,
    )  # fmt: skip
