"""The norm before experts in MXFP4's Hopper layout, which take their input in another order."""

from dataclasses import dataclass
from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedlib.kernels.launch import Plan, bucket, launch, schedule
from fusedlib.kernels.mxfp4_blocks import woven
from fusedlib.kernels.target import narrow, prefetch, wait
from fusedlib.reference.weights import Norm


@dataclass(frozen=True, eq=False)
class WeavingPlan(Plan):
    width: int
    pairs: int
    gemma: bool


@triton.jit
def weaving_kernel(
    x_ptr: tl.tensor,
    norm_ptr: tl.tensor,
    out_ptr: tl.tensor,
    x_stride: tl.tensor,
    eps: tl.tensor,
    P: tl.constexpr,
) -> None:
    """One program per token."""
    token = tl.program_id(0).to(tl.int64)
    pair, element = 2 * tl.arange(0, P.pairs)[:, None], tl.arange(0, 2)[None, :]
    columns, inside = woven(pair) // 2 * 2 + element, pair < P.width
    if norm_ptr is not None:
        prefetch(norm_ptr, P.width, token == 0, P)
    wait(P)
    h = tl.load(x_ptr + token * x_stride + columns, inside, 0.0).to(tl.float32)
    if norm_ptr is not None:
        w = tl.load(norm_ptr + columns, inside, 0.0).to(tl.float32)
        h = h * (1.0 + w if P.gemma else w) * tl.rsqrt(tl.sum(h * h) * (1.0 / P.width) + eps)
    out_ptr += token * P.width
    tl.store(out_ptr + (pair + element), narrow(h, out_ptr.dtype.element_ty), inside)


@cache
def plan(device: torch.device, width: int, gemma: bool) -> WeavingPlan:
    fields = schedule(device, 8, "at once", prefetch=True)
    return WeavingPlan(**fields, width=width, pairs=bucket(width // 2), gemma=gemma)


def weave(x: Tensor, norm: Norm | None) -> Tensor:
    """rms_norm(x), with its columns in `woven` order."""
    weight, eps, gemma = norm or (None, 0.0, False)
    out, p = x.new_empty(x.shape), plan(x.device, x.shape[1], gemma)
    launch(weaving_kernel, len(x), (x, weight, out), (x.stride(0), eps), p)
    return out
