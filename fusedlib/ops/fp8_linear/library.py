"""The library GEMM that serves FP8 layers: the engine's off arm, and fp8_linear's large batches."""

import warnings
from functools import cache
from typing import Any

import torch
from torch import Tensor

from fusedlib.errors import Unavailable
from fusedlib.ops.fp8_linear import reference
from fusedlib.peers import pytorch, vllm
from fusedlib.peers.calls import Matmul

CUTLASS, SCALED_MM, EMULATED = "vLLM's CUTLASS GEMM", "torch._scaled_mm", "float32 emulation"
GEMMS = {CUTLASS: vllm.cutlass, SCALED_MM: pytorch.scaled_mm}


@cache
def fastest(
    device: torch.device, blockwise: bool, rows: int, columns: int, dtype: torch.dtype
) -> str:
    """The GEMM for an e4m3fn weight of this shape on this device, with outputs of `dtype`."""
    if pytorch.obstacle(device, blockwise, rows, columns, dtype):
        return EMULATED
    return CUTLASS if not blockwise and vllm.available() else SCALED_MM


@torch.no_grad()
def fp8_linear(*tensors: Tensor, **options: Any) -> Tensor:
    """The op, by the fastest library that can run it here."""
    call = Matmul(*tensors, **options)  # type: ignore[arg-type]
    try:
        pytorch.need_gemm(call)
    except Unavailable as reason:
        if call.values.is_cuda:
            warnings.warn(f"fusedlib runs fp8_linear in {EMULATED}: {reason}", stacklevel=2)
        return reference.fp8_linear(*tensors, **options)
    name = fastest(call.values.device, call.blockwise, *call.weight.shape, call.out_dtype)
    return call.activated(GEMMS[name](call.packed()))
