"""`linear` as servers run it: a norm with its quantiser, a library GEMM, then the activation."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from fusedlib.peers import Adapter, calls, inductor, pytorch, vllm
from fusedlib.peers.calls import Matmul, Prepared, returning
from fusedlib.peers.loading import need
from fusedlib.reference.activation import Glu
from fusedlib.reference.formats import Format, Quantized
from fusedlib.reference.norm import rms_norm
from fusedlib.reference.quant import quantize
from fusedlib.reference.weights import Norm, Weight


class W8A8(NamedTuple):
    """A result that was computed from FP8 activations, and is judged as such."""

    y: Tensor


def vllm_norm(x: Tensor, norm: Norm | None) -> Prepared[Tensor]:
    if norm is None:
        return lambda: x
    need(norm.weight.dtype == x.dtype, "vLLM needs a norm weight of x's dtype")
    need(not norm.gemma, "vLLM leaves a 1 + weight norm to Inductor")
    y = torch.empty_like(x)
    return returning(y, vllm.plain_norm(calls.Latent(x, norm.weight, norm.eps), y))


def prepared(x: Tensor, norm: Norm | None, format: Format | None) -> Any:
    """A GEMM's input in plain PyTorch, for Inductor to compile."""
    x = x if norm is None else rms_norm(x, *norm)
    return x if format is None else quantize(x, format)


def swiglu(y: Tensor) -> Tensor:
    return Glu().apply(y)


def geglu(y: Tensor) -> Tensor:
    return Glu("gelu_tanh").apply(y)


def _with_vllm(x: Tensor, weight: Weight, **options: Any) -> Prepared[Any]:
    vllm.load()
    norm, format = options.get("norm"), weight.activations
    before: Prepared[Any]
    if format is None:
        before = vllm_norm(x, norm)
    elif norm is None:
        before = vllm.unfused_silu_mul_quant(calls.Activation(x, format, gated=False))
    else:
        before = vllm.fused_norm_quant(
            calls.NormQuant(x, norm.weight, norm.eps, format, gemma=norm.gemma)
        )

    def activate(y: Tensor) -> Tensor:
        out = y.new_empty(len(y), y.shape[1] // 2)
        getattr(torch.ops._C, f"{options.get('activation', 'silu')}_and_mul")(out, y)
        return out

    return _chain(before, vllm.cutlass, activate, x, weight, **options)


def _with_inductor(
    gemm: Callable[[Matmul], Tensor], x: Tensor, weight: Weight, **options: Any
) -> Prepared[Any]:
    before = inductor.adapter(prepared)(x, options.get("norm"), weight.activations)
    if gemm is vllm.cutlass:
        need(weight.scaling, "an unquantised GEMM is cuBLAS's, as in the inductor arm")
        vllm.load()
    unit = geglu if options.get("activation") == "gelu_tanh" else swiglu
    return _chain(before, gemm, lambda y: inductor.adapter(unit)(y)(), x, weight, **options)


def _chain(
    before: Prepared[Any],
    gemm: Callable[[Matmul], Tensor],
    activate: Callable[[Tensor], Tensor],
    x: Tensor,
    weight: Weight,
    *,
    gated: bool = False,
    scale: float = 1.0,
    gate: Tensor | None = None,
    residual: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    **_: Any,
) -> Prepared[Any]:
    need(residual is None and scale == 1, "a server adds the residual in its next norm")
    need(gate is None, "a server applies the gate where it adds the routed experts")
    values, scales, scaling, bias = weight
    if scales is None:
        need(values.dtype == x.dtype, "cuBLAS needs a weight of x's dtype")
        need(bias is None or out_dtype is None, "cuBLAS widens its output only with no bias")
        multiply: Any = partial(functional.linear, weight=values, bias=bias)
        multiply = partial(torch.mm, mat2=values.T, out_dtype=out_dtype) if out_dtype else multiply
    else:
        scales = scales if scaling == "block" else scales.expand(len(values), 1)
        fixed = (values, scales.contiguous(), bias, out_dtype or x.dtype)
        pytorch.need_gemm(Matmul(x, x, *fixed))
        need(bias is None or scaling != "block", "the blockwise GEMMs take no bias")

        def multiply(codes: Quantized) -> Tensor:
            return gemm(Matmul(codes.values, codes.scales, *fixed).packed())

    def launch() -> Any:
        y = multiply(before())
        y = activate(y) if gated else y
        return y if scaling is None else W8A8(y)

    return launch


ADAPTERS: dict[str, Adapter] = {
    "vllm": _with_vllm,
    "vllm/inductor": partial(_with_inductor, vllm.cutlass),
    "inductor": partial(_with_inductor, pytorch.scaled_mm),
}
