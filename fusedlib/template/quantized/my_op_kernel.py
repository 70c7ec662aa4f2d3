"""The Triton kernel of my_op, and its launcher."""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def kernel(
    gate_ptr: tl.tensor, up_ptr: tl.tensor, values_ptr: tl.tensor, scales_ptr: tl.tensor,
    gate_stride: tl.tensor, up_stride: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One program per token, since the scale needs the whole row. 448 is FP8's largest value."""
    token = tl.program_id(0).to(tl.int64)  # token * stride can pass 2**31
    columns = tl.arange(0, BLOCK)
    inside = columns < width
    gate = tl.load(gate_ptr + token * gate_stride + columns, inside, other=0).to(tl.float32)
    up = tl.load(up_ptr + token * up_stride + columns, inside, other=0).to(tl.float32)
    y = (gate * tl.sigmoid(gate) * up).to(gate_ptr.dtype.element_ty).to(tl.float32)
    peak = tl.max(tl.abs(y)) + tl.sum(tl.where(y == y, 0, y))  # tl.max alone would skip NaN
    # The floor spares a row of zeros 0 / 0.
    scale = tl.maximum(peak / 448, 1 / (512 * 448), propagate_nan=tl.PropagateNan.ALL)
    tl.store(values_ptr + token * width + columns, y / scale, inside)
    tl.store(scales_ptr + token, scale)


def launch(gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    """FP8 codes [tokens, width] and float32 scales [tokens, 1]: value = code * scale."""
    tokens, width = gate.shape
    values = gate.new_empty(tokens, width, dtype=torch.float8_e4m3fn)
    scales = gate.new_empty(tokens, 1, dtype=torch.float32)
    strides, block = (gate.stride(0), up.stride(0)), triton.next_power_of_2(width)
    kernel[(tokens,)](gate, up, values, scales, *strides, width, BLOCK=block, num_warps=8)
    return values, scales
