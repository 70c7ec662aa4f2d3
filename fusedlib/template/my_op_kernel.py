"""The Triton kernel of my_op, and its launcher."""

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = 1024


@triton.jit
def kernel(
    gate_ptr: tl.tensor, up_ptr: tl.tensor, out_ptr: tl.tensor,
    gate_stride: tl.tensor, up_stride: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One program per BLOCK columns of a token. Works in float32 and rounds once, at the store."""
    token = tl.program_id(0).to(tl.int64)  # token * stride can pass 2**31
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < width
    gate = tl.load(gate_ptr + token * gate_stride + columns, inside).to(tl.float32)
    up = tl.load(up_ptr + token * up_stride + columns, inside).to(tl.float32)
    tl.store(out_ptr + token * width + columns, gate * tl.sigmoid(gate) * up, inside)


def launch(gate: Tensor, up: Tensor) -> Tensor:
    """gate and up are [tokens, width], and may be slices of one projection."""
    tokens, width = gate.shape
    out = torch.empty_like(gate, memory_format=torch.contiguous_format)
    grid = tokens, triton.cdiv(width, BLOCK)
    kernel[grid](gate, up, out, gate.stride(0), up.stride(0), width, BLOCK=BLOCK)
    return out
