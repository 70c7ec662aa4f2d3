"""A plain copy: the ceiling that memory-bound kernels are measured against."""

import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def copy_kernel(source_ptr: tl.tensor, result_ptr: tl.tensor, BLOCK: tl.constexpr) -> None:
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(result_ptr + offsets, tl.load(source_ptr + offsets))


def copy(source: Tensor, result: Tensor, block: int) -> None:
    """Copy a flat tensor whose length `block` divides. `Tensor.copy_` is slower in a graph."""
    copy_kernel[(source.numel() // block,)](source, result, block)
