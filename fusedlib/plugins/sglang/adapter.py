"""SGLang's modules and KV cache, read as the blocks of `layers`."""

import inspect
from typing import Any, NamedTuple

import torch
from sglang.srt.distributed import tensor_model_parallel_all_reduce
from sglang.srt.layers.layer_boundary import get_attn_tp_context
from sglang.srt.layers.layer_boundary.adapters.attention import AttentionInputs
from sglang.srt.runtime_context import get_parallel
from sglang.srt.utils import BumpAllocator
from torch import Tensor

from fusedlib import layers
from fusedlib.plugins.adapter import ATTENTION, Adapter, Block, head_norms, scaled, scales_of
from fusedlib.plugins.layers import rope_inputs
from fusedlib.plugins.rules import attention_obstacles
from fusedlib.plugins.sglang.quant import FP8_LINEARS, quant_method, use_aiter
from fusedlib.plugins.sglang.routing import routing
from fusedlib.plugins.sites import Left, leave_if
from fusedlib.reference.formats import FP8
from fusedlib.reference.weights import Norm, Weight

_EXPERTS = ("UnquantizedFusedMoEMethod", "Fp8MoEMethod", "CompressedTensorsW8A8Fp8MoE")


class Step(NamedTuple):
    """A decode batch, and its place in the cache as a block table of page size 1."""

    batch: Any
    block_table: Tensor
    lengths: Tensor
    padding: Tensor

    @classmethod
    def of(cls, batch: Any, req_to_token: Tensor) -> "Step":
        padding = batch.out_cache_loc == 0  # no request owns slot 0
        lengths = batch.seq_lens.to(torch.int32, copy=True).masked_fill_(padding, 0)
        return cls(batch, req_to_token[batch.req_pool_indices], lengths, padding)


class SglangAdapter(Adapter):
    engine = "SGLang"
    step: Step

    def __init__(self, runner: Any) -> None:
        self.runner, self.pool = runner, runner.token_to_kv_pool
        self.all_reduce = tensor_model_parallel_all_reduce if get_parallel().tp_size > 1 else None
        self._cache_scales: dict[Any, list[Tensor]] = {}

    def weight(self, linear: Any) -> Weight:
        method = quant_method(linear)
        name = type(method).__name__
        if name not in ("UnquantizedLinearMethod", *FP8_LINEARS):
            raise Left(f"{name} keeps its weights in a layout that the chain does not read")
        values, block = linear.weight.data, getattr(method, "weight_block_size", None)
        if name in FP8_LINEARS:
            if use_aiter() or getattr(method, "use_marlin", False):
                raise Left("aiter or Marlin rearranges its FP8 weights")
            values = values if block else values.t()
        # Of the layers that split their input among the ranks, only the first adds the bias.
        later_rank = hasattr(linear, "reduce_results") and get_parallel().tp_rank
        bias = None if linear.bias is None or later_rank else linear.bias.data
        return scaled(values, scales_of(linear, "weight"), block, bias)

    def attention(self, module: Any, norm: Norm, multiplier: float) -> layers.Attention:
        attn: Any = getattr(module, "attn", None)
        if type(attn).__name__ != "RadixAttention" or not hasattr(module, "qkv_proj"):
            raise Left(f"{type(module).__name__} is not grouped-query attention")
        pool = self.pool
        if type(pool).__name__ != "MHATokenToKVPool":
            raise Left(f"its cache is a {type(pool).__name__}")
        readable = pool.dtype in (self.runner.dtype, *FP8) and not pool.is_quantized_kv_cache
        unknown = {
            **attention_obstacles(
                self.engine, attn.head_dim, attn.sliding_window_size > 0, attn.logit_cap
            ),
            "it has attention sinks": getattr(module, "sinks", None) is not None,
            "it is not causal": attn.attn_type.value != "decoder",
            "it has no RoPE": module.rotary_emb is None,
            f"its cache holds {pool.dtype}": not readable,
            f"its cache's layout is {pool.kv_cache_layout}": pool.kv_cache_layout != "nhd",
        }
        leave_if(unknown)
        table, style = rope_inputs(module.rotary_emb)
        if pool.dtype in FP8:
            self._cache_scales[module] = [
                torch.as_tensor(1.0 if scale is None else scale, device=norm.weight.device).data
                for scale in (attn.k_scale, attn.v_scale)
            ]
        return layers.Attention(
            norm, self.weight(module.qkv_proj), self.weight(module.o_proj), attn.tp_q_head_num,
            attn.tp_k_head_num, attn.scaling, table(), style, *head_norms(module), multiplier,
        )  # fmt: skip

    def moe(self, module: Any, norm: Norm, multiplier: float) -> layers.Moe:
        experts = module.experts
        if type(experts).__name__ != "FusedMoE":
            raise Left(f"its experts are a {type(experts).__name__} that the chain does not know")
        method, config = quant_method(experts), experts.moe_runner_config
        kernel = experts.runner_backend
        clamped = config.gemm1_alpha or config.gemm1_clamp_limit or config.swiglu_limit
        swiglu = config.activation == "silu" and config.is_gated
        unknown = {
            "expert parallelism is left to SGLang": experts.moe_ep_size > 1,
            f"{type(method).__name__} is another quantiser": type(method).__name__ not in _EXPERTS,
            f"{kernel} may rearrange the weights; pass --moe-runner-backend triton": use_aiter()
            or not (kernel and kernel.is_triton()),
            "SGLANG_OPT_FUSE_SWIGLU_INTERLEAVED interleaves its gate and up weights": getattr(
                method, "w13_swiglu_interleaved", False
            ),
            "its activation is not plain SwiGLU": not swiglu or clamped or experts.with_bias,
        }
        leave_if(unknown)
        block = getattr(method, "weight_block_size", None)
        gate_up, down = (
            scaled(getattr(experts, name).data, scales_of(experts, name), block)
            for name in ("w13_weight", "w2_weight")
        )
        choice = module.topk.topk_config
        keywords = routing(choice) | {
            "scale": choice.routed_scaling_factor or 1.0,
            "num_shared": choice.num_shared_topk_slots,  # stored after the routed experts
        }
        gate, shared = module.gate, getattr(module, "shared_experts", None)
        router = self.weight(gate) if hasattr(gate, "input_size") else Weight(gate.weight.data)
        others = self.shared(shared, norm)
        return layers.Moe(norm, router, keywords, gate_up, down, multiplier=multiplier, **others)

    def cache(self, module: Any) -> layers.PagedCache:
        keys, values = self.pool.get_kv_buffer(module.attn.layer_id)
        return layers.PagedCache(
            keys[:, None], values[:, None], self.step.block_table, self.step.lengths,
            *self._cache_scales.get(module, ()),
        )  # fmt: skip

    def padding(self, tokens: int) -> Tensor:
        return self.step.padding

    def run(self, block: Block, normed: Tensor, positions: Tensor) -> Tensor:
        module, batch = block.module, self.step.batch
        if hasattr(module, "prepare_qkv_latent"):
            context = get_attn_tp_context()
            context.set_attn_inputs(AttentionInputs(normed, batch, module.prepare_qkv_latent))
            zeros = BumpAllocator(2, torch.float32, normed.device)
            out = module(positions, normed, batch, zeros)
            context.clear_attn_inputs()
        elif block.kind == ATTENTION:
            out = module(positions, normed, batch)
        elif "forward_batch" in inspect.signature(module.forward).parameters:
            out = module(normed, forward_batch=batch)
        else:
            out = module(normed)
        summed = any(getattr(part, "reduce_results", False) for part in module.children())
        return out if summed or not self.all_reduce else self.all_reduce(out)
