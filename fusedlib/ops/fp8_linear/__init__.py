"""A linear layer on FP8 activations and weights."""

from typing import Any

import torch
from torch import Tensor

from fusedlib.arguments import (
    FLOATS,
    as_tokens,
    check_choice,
    check_rows,
    check_tensor,
    flag,
    with_leading,
)
from fusedlib.errors import InputError
from fusedlib.ops import calls
from fusedlib.ops.dispatch import SHAPES, choose_backend, implementation, register
from fusedlib.ops.fp8_linear import library
from fusedlib.reference.formats import BLOCK, FP8

KERNEL_TOKENS = 64
"""The most tokens that the Triton kernel serves. Beyond them, arithmetic starts to matter."""


def fp8_linear(
    values: Tensor,
    scales: Tensor,
    weight: Tensor,
    weight_scales: Tensor,
    *,
    bias: Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    gated: bool = False,
    backend: str = "auto",
) -> Tensor:
    """FP8 values [..., K] times FP8 weight [N, K] transposed, each dequantised, rounded once.

    scales, weight_scales: float32. Either [..., 1] and [N, 1], for tokens and channels; or
        [..., K / 128] and [N / 128, K / 128], rounded up, for groups and square blocks.
    gated: the weight's rows are gate, then up, and the result is silu(gate) * up, [..., N / 2].

    The Triton back end hands more than 64 tokens to a library: vLLM's CUTLASS GEMM where it is
    installed, else PyTorch's. `calls` counts those under "library".
    """
    return _fp8_linear_op(values, scales, weight, weight_scales, bias, out_dtype, gated, backend)


def _fp8_linear(
    values: Tensor,
    scales: Tensor,
    weight: Tensor,
    weight_scales: Tensor,
    bias: Tensor | None,
    out_dtype: torch.dtype,
    gated: bool,
    backend: str,
) -> Tensor:
    check_rows("values", values, FP8)
    device, leading, depth = values.device, values.shape[:-1], values.shape[-1]
    check_rows("weight", weight, (values.dtype,), device)
    if weight.dim() != 2 or weight.shape[1] != depth or not weight.shape[0]:
        raise InputError(f"weight must be [N, {depth}] with N above 0; got {list(weight.shape)}")
    rows, gated = weight.shape[0], flag("gated", gated)
    if gated and rows % 2:
        raise InputError(f"weight must be gate then up, so of even height; got {rows} rows")
    check_tensor("weight_scales", weight_scales, (torch.float32,), device)
    blocks = ((rows + BLOCK - 1) // BLOCK, (depth + BLOCK - 1) // BLOCK)
    if weight_scales.shape != (rows, 1) and weight_scales.shape != blocks:
        raise InputError(
            f"weight_scales must be [{rows}, 1] for channels, or {list(blocks)} for blocks of "
            f"{BLOCK}; got {list(weight_scales.shape)}"
        )
    check_tensor("scales", scales, (torch.float32,), device, (*leading, weight_scales.shape[1]))
    if bias is not None:
        check_rows("bias", bias, FLOATS, device, (rows,))
    check_choice("out_dtype", out_dtype, FLOATS)

    def shapes(values: Tensor, *_: Any, **__: Any) -> Tensor:
        return values.new_empty(values.shape[0], rows // 2 if gated else rows, dtype=out_dtype)

    values, scales = as_tokens(values, 1), as_tokens(scales, 1)
    run = implementation("fp8_linear", backend, device, shapes)
    triton = backend != SHAPES and choose_backend(device, backend)[0] == "triton"
    if triton and len(values) > KERNEL_TOKENS:
        run = library.fp8_linear
        calls["fp8_linear", "library"] += 1
    y = run(values, scales, weight, weight_scales, bias=bias, out_dtype=out_dtype, gated=gated)
    return with_leading(y, leading)


_fp8_linear_op = register("fp8_linear", _fp8_linear)
