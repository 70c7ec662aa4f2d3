"""`experts` by vLLM's Triton kernels, and by PyTorch's grouped GEMM."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import functional

from fusedlib.ops.linear.peers import W8A8, prepared, swiglu, vllm_norm
from fusedlib.peers import Adapter, inductor, vllm
from fusedlib.peers.calls import Prepared
from fusedlib.peers.loading import need, no_adapter
from fusedlib.reference import mxfp4
from fusedlib.reference.activation import GPT_OSS, Glu
from fusedlib.reference.weights import BLOCK, Norm, Weight


def grouped(
    x: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, activate: Callable[[Tensor], Tensor]
) -> tuple[Tensor, Tensor]:
    """Each choice's output, sorted by expert, and the row of each. The host reads no size."""
    by_expert, order = ids.flatten().sort(stable=True)
    every = torch.arange(len(down), dtype=ids.dtype, device=x.device)
    ends = torch.searchsorted(by_expert, every, right=True, out_int32=True)
    inner = functional.grouped_mm(x[order // ids.shape[1]], gate_up.mT, offs=ends)
    outputs = functional.grouped_mm(activate(inner), down.mT, offs=ends)
    places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=x.device))
    return outputs, places.view_as(ids)


def mix(outputs: Tensor, places: Tensor, weights: Tensor, *shared: Tensor) -> Tensor:
    """Each token's weighted sum of its rows `places` of `outputs`, plus the shared expert's."""
    terms = [outputs[places[:, i]] * weights[:, i, None] for i in range(places.shape[1])]
    return reduce(torch.add, [*terms, *shared]).to(outputs.dtype)


def plain(
    x: Tensor, gate_up: Tensor, down: Tensor, weights: Tensor, ids: Tensor, norm: Norm | None
) -> Tensor:
    return mix(*grouped(prepared(x, norm, None), gate_up, down, ids, swiglu), weights)


def _with_inductor(
    x: Tensor, gate_up: Weight, down: Weight, weights: Tensor, ids: Tensor, **options: Any
) -> Prepared[Tensor]:
    inductor.load()
    halves = gate_up.values.dtype == down.values.dtype == torch.bfloat16
    need(halves, "PyTorch's grouped GEMM is timed on bfloat16 weights only")
    norm = _plain_norm(ids, gate_up, down, Glu(), **options)
    return inductor.adapter(plain)(x, gate_up.values, down.values, weights, ids, norm)


def _with_vllm(
    x: Tensor,
    gate_up: Weight,
    down: Weight,
    weights: Tensor,
    ids: Tensor,
    *,
    tuned: bool,
    **options: Any,
) -> Prepared[Any]:
    """vLLM tunes for some shapes on some GPUs only. The arm's name says which kind this is."""
    moe, scaling = vllm.module("model_executor.layers.fused_moe.fused_moe"), down.scaling
    need(scaling not in mxfp4.LAYOUTS, "vLLM has other kernels for MXFP4")
    need(gate_up.scaling == scaling, "vLLM needs one weight format for both GEMMs")
    need(down.values.dtype != torch.float8_e4m3fnuz, "vLLM takes e4m3fn on this GPU")
    need(x.is_contiguous(), "vLLM needs contiguous x")
    before = vllm_norm(x, _plain_norm(ids, gate_up, down, Glu(), **options))
    blocks = [BLOCK, BLOCK] if scaling == "block" else None
    kind = moe._get_config_dtype_str(dtype=x.dtype, use_fp8_w8a8=bool(scaling))
    found = moe.has_configured_moe_config(down.values.shape, kind, len(x), blocks)
    need(found == tuned, f"vLLM has {'a' if found else 'no'} tuned file for this shape and GPU")
    first, second = (
        w.scales.flatten() if scaling == "tensor" and w.scales is not None else w.scales
        for w in (gate_up, down)
    )
    run = partial(
        moe.fused_experts_impl, w1=gate_up.values, w2=down.values, topk_weights=weights,
        topk_ids=ids, use_fp8_w8a8=bool(scaling), per_channel_quant=scaling == "channel",
        w1_scale=first, w2_scale=second, block_shape=blocks,
    )  # fmt: skip
    return (lambda: W8A8(run(before()))) if scaling else lambda: run(before())


def _with_vllm_mxfp4(
    x: Tensor, gate_up: Weight, down: Weight, weights: Tensor, ids: Tensor, **options: Any
) -> Prepared[Tensor]:
    """Its default for gpt-oss on Hopper. Its top-k also sorts the routes, so that is not timed."""
    both = (gate_up, down)
    need(all(w.scaling in mxfp4.LAYOUTS for w in both), "these kernels take MXFP4 weights only")
    need(x.is_contiguous() and x.dtype == torch.bfloat16, "vLLM needs contiguous bfloat16 x")
    before = vllm_norm(x, _plain_norm(ids, gate_up, down, GPT_OSS, **options))
    moe, oracle, config = (
        vllm.module(f"model_executor.layers.fused_moe.{name}")
        for name in ("experts.gpt_oss_triton_kernels_moe", "oracle.mxfp4", "config")
    )
    values, scales = zip(
        *(mxfp4.plain(w.values, cast(Tensor, w.scales), str(w.scaling)) for w in both), strict=True
    )
    w1, w2, *rest = oracle.prepare_triton_mxfp4_weights(
        torch.nn.Module(), *values, *scales, gate_up.bias, down.bias
    )
    run = partial(
        moe.triton_kernel_fused_experts, topk=ids.shape[1],
        quant_config=config.mxfp4_w4a16_moe_quant_config(*rest),
    )  # fmt: skip
    routes = moe.make_routing_data(ids, weights, len(down.values))
    return lambda: run(torch.empty_like(x), before(), w1, w2, *routes)


def _plain_norm(
    ids: Tensor,
    gate_up: Weight,
    down: Weight,
    served: Glu,
    *,
    norm: Norm | None = None,
    scale: float = 1.0,
    residual: Tensor | None = None,
    constant: bool = False,
    **unit: Any,
) -> Norm | None:
    """The call's norm. What no peer serves is refused."""
    need(residual is None and scale == 1, "a server adds the residual in its next norm")
    unbiased = gate_up.bias is None and down.bias is None
    need(unbiased or served == GPT_OSS, "this peer is timed with no bias")
    need(Glu(**unit) == served, f"this peer is timed with {served}")
    ordered = ids.sort().values
    usual = ((ids >= 0) & (ids < len(down.values))).all() and ordered.diff().all()
    need(usual, "the peers need each token's ids to be valid and different")
    return norm


ADAPTERS: dict[str, Adapter] = {
    "vllm/tuned": partial(_with_vllm, tuned=True),
    "vllm/untuned": partial(_with_vllm, tuned=False),
    "vllm/mxfp4": _with_vllm_mxfp4,
    "inductor": _with_inductor,
    "sglang": no_adapter("SGLang's Triton experts"),
    "flashinfer": no_adapter("FlashInfer's MoE kernels"),
    "aiter": no_adapter("aiter's MoE kernels"),
}
