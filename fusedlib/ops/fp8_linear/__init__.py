"""A linear layer on FP8 activations and weights."""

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
from fusedlib.ops.declare import op
from fusedlib.ops.dispatch import SHAPES, choose_backend, implementation
from fusedlib.ops.fp8_linear import library
from fusedlib.reference.formats import BLOCK, FP8

KERNEL_TOKENS = 64
"""The most tokens that the Triton kernel serves. Beyond them, arithmetic starts to matter."""


@op()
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

    weight_scales: float32 [N, 1] for channels, or [N / 128, K / 128], rounded up, for blocks.
    scales: float32: one number, [..., 1] for tokens, or [..., K / 128] or [..., K / 64],
        rounded up, for groups.
    gated: the weight's rows are gate, then up, and the result is silu(gate) * up, [..., N / 2].

    The Triton back end hands more than 64 tokens to a library: vLLM's CUTLASS GEMM where it is
    installed, else PyTorch's. `calls` counts those under "library". Groups that are not the
    weight's stay with the kernel, 64 tokens at a time.
    """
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
    scales = _token_scales(scales, values)
    if bias is not None:
        check_rows("bias", bias, FLOATS, device, (rows,))
    check_choice("out_dtype", out_dtype, FLOATS)
    if backend == SHAPES:
        return values.new_empty(*leading, rows // 2 if gated else rows, dtype=out_dtype)

    values = as_tokens(values, 1)
    run = implementation("fp8_linear", backend, device)
    options = {"bias": bias, "out_dtype": out_dtype, "gated": gated}
    if len(values) <= KERNEL_TOKENS or choose_backend(device, backend)[0] != "triton":
        y = run(values, scales, weight, weight_scales, **options)
    elif scales.shape[1] in (1, groups := weight_scales.shape[1]):
        calls["fp8_linear", "library"] += 1
        y = library.fp8_linear(values, scales.expand(-1, groups), weight, weight_scales, **options)
    else:
        parts = zip(values.split(KERNEL_TOKENS), scales.split(KERNEL_TOKENS), strict=True)
        y = torch.cat([run(*part, weight, weight_scales, **options) for part in parts])
    return with_leading(y, leading)


def _token_scales(scales: Tensor, values: Tensor) -> Tensor:
    """The scales as [tokens, groups]. One that is shared is repeated with a stride of 0."""
    check_tensor("scales", scales, (torch.float32,), values.device)
    *leading, depth = values.shape
    groups = [1, *((depth + size - 1) // size for size in (BLOCK, BLOCK // 2))]
    if scales.numel() == 1:
        scales = scales.view(()).expand(*leading, 1)
    if all(scales.shape != (*leading, count) for count in groups):
        shapes = " or ".join(str([*leading, count]) for count in groups)
        raise InputError(f"scales must be one number, or {shapes}; got {list(scales.shape)}")
    return as_tokens(scales, 1)
