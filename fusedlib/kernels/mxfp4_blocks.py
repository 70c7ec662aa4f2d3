"""MXFP4 codes to bfloat16, two to a 32-bit word, in the registers where `mma` wants them.

A code's sign goes to bit 15 and its other bits to 8, 7 and 6, which is its value times 2**-126.
One product then mends that and applies the scale. 2**126 times a scale would overflow, so the
weights come out HEADROOM times too small, and their sums are mended instead.
"""

import triton.language as tl

from fusedlib.kernels.target import block

HEADROOM = tl.constexpr(2.0**64)
_MEND = tl.constexpr((127 + 126 - 64) << 7)
"""2**126 / HEADROOM in bfloat16."""
_CODES = tl.constexpr(0x81C081C0 - 2**32)
_SIGNS = tl.constexpr(0x80008000 - 2**32)


@block
def woven(column: tl.tensor) -> tl.tensor:
    """Where the Hopper layout wants a column of its input, and which column it wants here.

    A lane's weights are every fourth pair of a row. In this order their inputs are adjacent.
    """
    return column // 32 * 32 + column // 2 % 4 * 8 + column // 8 % 4 * 2 + column % 2


@block
def hopper_offsets(
    row: tl.tensor, start: tl.tensor, row_stride: tl.tensor, scale_stride: tl.tensor
) -> tl.tuple:
    """Where a tile at depth `start` has 64 bytes of codes and 4 scales for `row` and row + 8."""
    codes = (row // 16 * 4 + row % 8 // 2).to(tl.int64) * row_stride + (row % 2 * 64 + start * 2)
    scales = (row // 256 * 8 + row // 16 % 8).to(tl.int64) * scale_stride
    return codes, scales + (row // 128 % 2 * 32 + row % 8 * 4 + start)


@block
def _times(pairs: tl.tensor, factors: tl.tensor, half: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """Both bfloat16 of each word times the one in this half of `factors`. Subnormals count."""
    if P.ptx:
        product = tl.inline_asm_elementwise(
            """{ .reg .b16 low, high; .reg .b32 lows, highs, zero; .reg .pred p;
            mov.b32 {low, high}, $2; mov.b32 lows, {low, low}; mov.b32 highs, {high, high};
            setp.eq.b32 p, $3, 0; mov.b32 zero, 0x80008000;
            @p fma.rn.bf16x2 $0, $1, lows, zero; @!p fma.rn.bf16x2 $0, $1, highs, zero; }""",
            "=r,r,r,r",
            [pairs, factors, half],
            tl.int32,
            is_pure=True,
            pack=1,
        )
    else:
        wide = (factors >> 16 * half << 16).to(tl.float32, bitcast=True)
        low = ((pairs << 16).to(tl.float32, bitcast=True) * wide).to(tl.int32, bitcast=True)
        high = ((pairs & -65536).to(tl.float32, bitcast=True) * wide).to(tl.int32, bitcast=True)
        product = (low >> 16) & 0xFFFF | high & -65536
    return product


@block
def _factors(shifted: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """From scales whose bytes lie in the exponents of a word's two bfloat16."""
    return _times(shifted & 0x7F807F80, tl.full(shifted.shape, _MEND, tl.int32), 0, P)


@block
def _halves(words: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """Each word's two bfloat16, in a new last dimension.

    Triton would choose `mma`'s layout by the join and the loads before it. The move hides them.
    """
    pairs = tl.join(words.to(tl.int16), (words >> 16).to(tl.int16)).to(tl.bfloat16, bitcast=True)
    if P.ptx:
        pairs = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [pairs], tl.bfloat16, False, 2)
    return pairs


@block
def widen_hopper(words: tl.tensor, scales: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """Each lane's 4 words and its word of scales, as rows of 8 weights in `woven` order.

    The layout leaves three pairs of a word a shift and a mask from their places.
    """
    half = tl.arange(0, 4)[None, :] // 2
    upper, lower = _factors(scales << 7, P), _factors(scales >> 1, P)
    last = (words << 1) & _SIGNS | (words >> 3) & 0x01800180 | (words >> 7) & 0x00400040
    left = tl.join(
        _times(words & _CODES, upper, half, P), _times((words << 3) & _CODES, lower, half, P)
    )
    right = tl.join(_times((words << 6) & _CODES, upper, half, P), _times(last, lower, half, P))
    LANES: tl.constexpr = P.across * P.down * 32
    weights = tl.reshape(_halves(tl.join(left, right), P), (P.height // 16, LANES, 2, 2, 2, 2, 2))
    return tl.reshape(tl.permute(weights, (0, 4, 2, 1, 3, 5, 6)), (P.height // 4 * LANES, 8))


@block
def widen_plain(words: tl.tensor, scales: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """Each lane's 4 words and their one scale, as rows of 8 weights."""
    factor = _factors(scales.to(tl.int32) << 7, P)
    pairs: tl.tuple = ()
    for byte in tl.static_range(4):
        # The first product moves the high code to the upper half; the second puts both in place.
        codes = (((words >> 8 * byte) & 0xFF) * 0x1001 & 0x000F000F) * 0x1040
        pairs += (_times(codes & _CODES, factor, 0, P),)
    ordered = tl.join(tl.join(pairs[0], pairs[2]), tl.join(pairs[1], pairs[3]))
    LANES: tl.constexpr = P.across * P.down * 32
    weights = tl.reshape(_halves(ordered, P), (P.height // 8, LANES, 4, 8))
    return tl.reshape(tl.permute(weights, (0, 2, 1, 3)), (P.height // 2 * LANES, 8))
