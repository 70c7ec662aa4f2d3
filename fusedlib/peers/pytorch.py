"""PyTorch's own FP8 GEMM."""

import torch
from torch import Tensor
from torch.nn import functional

from fusedlib.peers.calls import HALVES, Matmul, Prepared, adapter
from fusedlib.peers.loading import loader, need
from fusedlib.reference.formats import BLOCK


@loader("PyTorch")
def load() -> str:
    need(torch.cuda.is_available(), "PyTorch's FP8 GEMM is timed on a GPU only")
    return str(torch.__version__)


def obstacle(
    device: torch.device, blockwise: bool, rows: int, columns: int, dtype: torch.dtype
) -> str | None:
    """Why no library GEMM takes such a weight; None if one does."""
    if device.type != "cuda" or torch.version.hip:
        return "the FP8 GEMMs are used on NVIDIA GPUs only"
    capability = torch.cuda.get_device_capability(device)
    if capability != (9, 0) if blockwise else capability < (8, 9):
        return "this GPU has no FP8 GEMM with such scales"
    # cuBLAS wants each row of block scales to start on 16 bytes, and torch allows no padding.
    if rows % 16 or columns % (4 * BLOCK if blockwise else 16):
        return f"the FP8 GEMMs take no weight of {rows} x {columns}"
    return None if dtype in HALVES else "the FP8 GEMMs write bfloat16 or float16"


def scaled_mm(call: Matmul) -> Tensor:
    """A packed call's product, before any activation."""
    values, scales, bias, dtype = call.values, call.scales, call.bias, call.out_dtype
    weight, weight_scales, tokens = call.weight.t(), call.weight_scales.t(), len(values)
    if not call.blockwise:
        return torch._scaled_mm(values, weight, scales, weight_scales, bias, out_dtype=dtype)
    if tokens % 4:  # the blockwise GEMM takes tokens four at a time, and no bias
        values = functional.pad(values.view(torch.uint8), (0, 0, 0, -tokens % 4)).view(values.dtype)
        scales = functional.pad(scales.t(), (0, -tokens % 4)).contiguous().t()
    sums = dtype if bias is None else torch.float32  # so that the result is rounded only once
    y = torch._scaled_mm(values, weight, scales, weight_scales, out_dtype=sums)[:tokens]
    return y if bias is None else y.add_(bias).to(dtype)


def need_gemm(call: Matmul) -> None:
    rows, columns = call.weight.shape
    reason = obstacle(call.values.device, call.blockwise, rows, columns, call.out_dtype)
    need(not reason, str(reason))
    exact = call.blockwise or call.bias is None or call.bias.dtype == call.out_dtype
    need(exact, "the FP8 GEMMs would round a bias that is not of the output's dtype")
    need(call.weight.dtype == torch.float8_e4m3fn, "the FP8 GEMMs take e4m3fn only")


def fp8_linear(call: Matmul) -> Prepared[Tensor]:
    load()
    need_gemm(call)
    packed = call.packed()
    return lambda: call.activated(scaled_mm(packed))


ADAPTERS = {"fp8_linear": {"pytorch": adapter(Matmul, fp8_linear)}}
