"""SwiGLU's activation + quantisation."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedlib.kernels.launch import bucket, launch
from fusedlib.kernels.matrix_blocks import silu_mul
from fusedlib.kernels.row_blocks import RowPlan, load_tiles, row_peaks, row_plan, store_row
from fusedlib.kernels.target import peak, prefetch, wait
from fusedlib.reference.formats import Format, Quantized, empty_quantized


@dataclass(frozen=True, eq=False)
class SiluPlan(RowPlan):
    gated: bool


@triton.jit(do_not_specialize=["scale_token_stride", "scale_group_stride"])
def silu_mul_quant_kernel(
    x_ptr: tl.tensor,
    limit_ptr: tl.tensor,
    values_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    normed_ptr: tl.tensor,
    x_stride: tl.tensor,
    scale_token_stride: tl.int32,
    scale_group_stride: tl.int32,
    P: tl.constexpr,
) -> None:
    """P.parts programs per token. Only a per-token scale makes each of them read the whole row."""
    token = (tl.program_id(0) // P.parts).to(tl.int64)
    part = tl.program_id(0) % P.parts
    x_ptr += token * x_stride
    prefetch(x_ptr, P.width * (1 + P.gated), part == 0, P)
    wait(P)

    READ: tl.constexpr = P.tiles if P.per_token else P.tiles // P.parts
    gates = load_tiles(x_ptr, part, READ, P)
    if P.gated:
        ups = load_tiles(x_ptr + P.width, part, READ, P)
    limit = None if limit_ptr is None else tl.load(limit_ptr)
    ys: tl.tuple = ()
    for i in tl.static_range(READ):
        ys += (silu_mul(gates[i], ups[i], P) if P.gated else gates[i].to(tl.float32),)
    peaks = row_peaks(ys, P)
    store_row(
        ys, (peak(peaks[0], 0),) if P.per_token else peaks, 1.0, limit, x_ptr.dtype.element_ty,
        values_ptr, scales_ptr, normed_ptr, token, part, scale_token_stride, scale_group_stride, P,
    )  # fmt: skip


@cache
def plan(device: torch.device, tokens: int, width: int, format: Format, gated: bool) -> SiluPlan:
    """With no scale for the whole row, tiles are independent, and always get a program each."""
    alone = not format.quant.endswith("per_token")
    row = row_plan(device, tokens, width, format, 4 if alone else None, alone or None)
    return SiluPlan(**vars(row), gated=gated)


def silu_mul_quant(
    x: Tensor,
    *,
    quant: str,
    scale: Tensor | None,
    scale_ub: Tensor | None,
    gated: bool,
    keep_normed: bool,
    **format_options: Any,
) -> Quantized:
    tokens, width = x.shape[0], x.shape[1] // (1 + gated)
    format = Format(quant, **format_options)
    out = empty_quantized(x[:, :width], format, scale, False, keep_normed)
    p = plan(x.device, bucket(tokens), width, format, gated)
    limit, scales = (scale_ub, out.scales) if scale is None else (scale, None)
    launch(
        silu_mul_quant_kernel,
        tokens * p.parts,
        (x, limit, out.values, scales, out.normed),
        (x.stride(0), *(out.scales.stride() if p.group else (0, 0))),
        p,
    )
    return out
