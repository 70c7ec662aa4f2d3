"""Adding up the float32 parts of a result that several programs made, in a fixed order."""

from dataclasses import dataclass
from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedlib.kernels.launch import Plan, launch, row_stride, schedule
from fusedlib.kernels.target import narrow, wait

_BLOCK = 512


@dataclass(frozen=True, eq=False)
class SumPlan(Plan):
    width: int
    parts: int
    owners: int
    block: int


@triton.jit
def sum_parts_kernel(
    parts_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    out_ptr: tl.tensor,
    ids_stride: tl.tensor,
    residual_stride: tl.tensor,
    scale: tl.tensor,
    P: tl.constexpr,
) -> None:
    """One program per P.block columns of a token."""
    BLOCKS: tl.constexpr = (P.width + P.block - 1) // P.block
    token = (tl.program_id(0) // BLOCKS).to(tl.int64)
    columns = tl.program_id(0) % BLOCKS * P.block + tl.arange(0, P.block)
    inside = columns < P.width
    wait(P)
    total = tl.full((P.block,), 0.0, tl.float32)
    for part in tl.range(P.parts, loop_unroll_factor=min(P.parts, 16)):
        term = tl.load(parts_ptr + (token * P.parts + part) * P.width + columns, inside)
        if ids_ptr is not None:
            owner = tl.load(ids_ptr + token * ids_stride + part)
            term = tl.where((owner >= 0) & (owner < P.owners), term, 0.0)
        total += term
    total *= scale
    if residual_ptr is not None:
        total += tl.load(residual_ptr + token * residual_stride + columns, inside).to(tl.float32)
    tl.store(out_ptr + token * P.width + columns, narrow(total, out_ptr.dtype.element_ty), inside)


@cache
def plan(device: torch.device, parts: int, width: int, owners: int) -> SumPlan:
    fields = schedule(device, 4, "at once", prefetch=False)
    return SumPlan(**fields, width=width, parts=parts, owners=owners, block=_BLOCK)


def sum_parts(
    parts: Tensor,
    scale: float,
    residual: Tensor | None,
    dtype: torch.dtype,
    ids: Tensor | None = None,
    owners: int = 0,
) -> Tensor:
    """residual + scale * parts.sum(1), for contiguous parts [tokens, count, width].

    With ids [tokens, count], a part counts only if its id names one of the owners.
    """
    tokens, count, width = parts.shape
    out = parts.new_empty(tokens, width, dtype=dtype)
    launch(
        sum_parts_kernel,
        tokens * triton.cdiv(width, _BLOCK),
        (parts, ids, residual, out),
        (row_stride(ids), row_stride(residual), scale),
        plan(parts.device, count, width, owners),
    )
    return out
