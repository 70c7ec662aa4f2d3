"""Bringing a tensor into L2 while another kernel leaves the memory bus idle."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedlib.kernels.target import target


@triton.jit(do_not_specialize=["lines", "pause"])
def warm_kernel(ptr: tl.tensor, lines: tl.int32, pause: tl.int32, KEEP: tl.constexpr) -> None:
    """Each program requests 16 KB at a time. It reads and writes nothing."""
    for first in range(tl.program_id(0) * 128, lines, tl.num_programs(0) * 128):
        line = tl.minimum(first + tl.arange(0, 128), lines - 1)
        tl.inline_asm_elementwise(
            "prefetch.global.L2::evict_last [$1]; nanosleep.u32 $2;" if KEEP else "prefetch.global.L2 [$1]; nanosleep.u32 $2;",
            "=r,l,r", [ptr + line.to(tl.int64) * 128, pause], tl.int32, is_pure=False, pack=1,
        )  # fmt: skip


def warm(tensor: Tensor, programs: int = 32, keep: bool = False, share: float = 1.0, pause: int = 0) -> None:
    """Prefetch a contiguous tensor. It does nothing on a target with no prefetch instruction."""
    if target(tensor.device).pdl:
        lines = int(tensor.nbytes * share) // 128
        warm_kernel[(programs,)](tensor.view(torch.uint8), lines, pause, keep)
