"""MLA's two latent norms, and the query's quantisation."""

import torch
from torch import Tensor

from fusedlib.arguments import FLOATS, as_tokens, check_rows, flag, number, with_leading
from fusedlib.errors import InputError
from fusedlib.ops.declare import op
from fusedlib.ops.dispatch import SHAPES, implementation
from fusedlib.ops.quantized import as_format, check_format, quantized_result, with_leading_quantized
from fusedlib.reference.formats import Quantized, empty_quantized
from fusedlib.reference.quant import default_fp8


@op(result=lambda made, given: (quantized_result(made, given), made[-1]))
def mla_norm_quant(
    q: Tensor,
    kv: Tensor,
    q_weight: Tensor,
    kv_weight: Tensor,
    *,
    eps: float,
    kv_eps: float,
    scale: Tensor | None = None,
    keep_normed: bool = False,
    quant: str = "fp8_per_group",
    group_size: int = 128,
    scale_layout: str = "row",
    ue8m0: bool = False,
    fp8_dtype: torch.dtype | None = None,
    backend: str = "auto",
) -> tuple[Quantized, Tensor]:
    """RMS-normalise MLA's query and key-value latents, and quantise the query's.

    q and kv may be slices of one projection. The options are those of `rms_norm_quant`.
    """
    check_rows("q", q)
    device, leading = q.device, q.shape[:-1]
    check_rows("kv", kv, (q.dtype,), device)
    if kv.shape[:-1] != leading:
        raise InputError(f"kv must have q's leading shape {list(leading)}; got {list(kv.shape)}")
    check_rows("q_weight", q_weight, FLOATS, device, (q.shape[-1],))
    check_rows("kv_weight", kv_weight, FLOATS, device, (kv.shape[-1],))
    format = as_format(quant, group_size, scale_layout, ue8m0, fp8_dtype or default_fp8(q))
    keep_normed = flag("keep_normed", keep_normed)
    check_format("q", q, format, scale)
    q, kv = as_tokens(q, 1), as_tokens(kv, 1)
    if backend == SHAPES:
        q_out, kv_out = (
            empty_quantized(q, format, scale, False, keep_normed),
            kv.new_empty(kv.shape),
        )
    else:
        q_out, kv_out = implementation("mla_norm_quant", backend, device)(
            q, kv, q_weight, kv_weight, eps=number("eps", eps, 0), scale=scale,
            kv_eps=number("kv_eps", kv_eps, 0), keep_normed=keep_normed, **format._asdict(),
        )  # fmt: skip
    return with_leading_quantized(q_out, leading), with_leading(kv_out, leading)
