"""`experts` by vLLM's Triton kernels, and by PyTorch's grouped GEMM."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fusedlib.ops.linear.peers import W8A8, prepared, swiglu, vllm_norm
from fusedlib.peers import Adapter, inductor, vllm
from fusedlib.peers.calls import Prepared
from fusedlib.peers.loading import need, no_adapter
from fusedlib.reference.activation import Glu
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
    norm = _plain_norm(ids, gate_up, down, **options)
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
    need(gate_up.scaling == scaling, "vLLM needs one weight format for both GEMMs")
    need(down.values.dtype != torch.float8_e4m3fnuz, "vLLM takes e4m3fn on this GPU")
    need(x.is_contiguous(), "vLLM needs contiguous x")
    before = vllm_norm(x, _plain_norm(ids, gate_up, down, **options))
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


def _plain_norm(
    ids: Tensor,
    gate_up: Weight,
    down: Weight,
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
    need(unbiased and Glu(**unit) == Glu(), "the peers are timed on plain SwiGLU with no bias")
    ordered = ids.sort().values
    usual = ((ids >= 0) & (ids < len(down.values))).all() and ordered.diff().all()
    need(usual, "the peers need each token's ids to be valid and different")
    return norm


ADAPTERS: dict[str, Adapter] = {
    "vllm/tuned": partial(_with_vllm, tuned=True),
    "vllm/untuned": partial(_with_vllm, tuned=False),
    "inductor": _with_inductor,
    "sglang": no_adapter("SGLang's Triton experts"),
    "flashinfer": no_adapter("FlashInfer's MoE kernels"),
    "aiter": no_adapter("aiter's MoE kernels"),
}
