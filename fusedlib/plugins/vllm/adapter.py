"""vLLM's modules and KV cache, read as the blocks of `layers`."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import cached_property, partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from vllm.distributed import get_tensor_model_parallel_world_size, tensor_model_parallel_all_reduce
from vllm.model_executor.layers.attention.attention import get_attention_context
from vllm.model_executor.layers.fused_moe.router.base_router import get_moe_padding_mask
from vllm.platforms import current_platform

from fusedlib import layers
from fusedlib.layers.blocks import chain_options
from fusedlib.limits import GEMV_TOKENS
from fusedlib.ops.linear import linear
from fusedlib.ops.norms import normed
from fusedlib.plugins.adapter import (
    ATTENTION,
    Adapter,
    Block,
    bias_of,
    head_norms,
    read_norm,
    scaled,
    scales_of,
)
from fusedlib.plugins.layers import is_rotary, rope_inputs
from fusedlib.plugins.rules import attention_obstacles
from fusedlib.plugins.sites import Left, leave_if
from fusedlib.plugins.vllm import delta, hooks, mxfp4
from fusedlib.reference.weights import Norm, Weight

# The kernels that keep a checkpoint's layout. Others pad, pack or interleave it while loading.
_UNQUANTIZED = "UnquantizedLinearMethod"
_TRANSPOSED_FP8 = (
    "CutlassFp8LinearKernel", "FlashInferFp8LinearKernel", "PerTensorTorchFp8LinearKernel",
    "RowWiseTorchFp8LinearKernel", "ChannelWiseTorchFp8LinearKernel", "ROCmFp8LinearKernel",
    "TritonFp8LinearKernel",
)  # fmt: skip
_BLOCK_FP8 = (
    "FlashInferFp8DeepGemmDynamicBlockLinearKernel", "DeepGemmFp8BlockLinearKernel",
    "CutlassFp8BlockLinearKernel", "TritonFp8BlockLinearKernel", "BlockWiseTorchFp8LinearKernel",
)  # fmt: skip
_EXPERTS = ("TritonExperts", "TritonOrCutlassExperts", "TritonOrDeepGemmExperts")
_ROUTED = ("RoutedExperts", "GptOssRoutedExperts")
_ATTENTION = ("FLASH_ATTN", "TRITON_ATTN", "CPU_ATTN")
_FP8_CACHES = ("fp8", "fp8_e4m3")


class VllmAdapter(Adapter):
    engine = "vLLM"

    def __init__(self, decoder: Any, model_config: Any, backend: str) -> None:
        self.decoder, self.model_config, self.backend = decoder, model_config, backend
        self.transformers = type(decoder).__module__.startswith("transformers.")
        self.ranks = get_tensor_model_parallel_world_size()
        self.all_reduce = tensor_model_parallel_all_reduce if self.ranks > 1 else None

    def weight(self, linear: Any) -> Weight:
        method = hooks.fp8_kernel(linear) or getattr(linear, "scheme", None) or linear.quant_method
        kernel = type(method).__name__
        if kernel not in (_UNQUANTIZED, *_TRANSPOSED_FP8, *_BLOCK_FP8):
            raise Left(f"{kernel} keeps its weights in a layout that the chain does not read")
        values = linear.weight.data.t() if kernel in _TRANSPOSED_FP8 else linear.weight.data
        # Of the layers that split their input among the ranks, only the first adds the bias.
        split_input = hasattr(linear, "reduce_results")
        rows = linear.output_size if split_input else sum(linear.output_partition_sizes)
        columns = linear.input_size // (self.ranks if split_input else 1)
        if values.shape != (rows, columns):
            raise Left(f"{kernel} holds {list(values.shape)} weights, not {[rows, columns]}")
        biased = linear.bias is not None and not (split_input and linear.tp_rank)
        block = linear.weight_block_size if kernel in _BLOCK_FP8 else None
        return scaled(
            values, scales_of(linear, "weight"), block, linear.bias.data if biased else None
        )

    def attention(self, module: Any, norm: Norm, multiplier: float) -> layers.Attention:
        attn: Any = getattr(module, "attn", None)
        if type(attn).__name__ != "Attention" or not hasattr(module, "qkv_proj"):
            raise Left(f"{type(module).__name__} is not grouped-query attention")
        name, cache = attn.attn_backend.get_name(), attn.kv_cache_dtype
        if name not in _ATTENTION:
            raise Left(f"the attention back end is {name}; pass --attention-backend FLASH_ATTN")
        fp8 = cache in _FP8_CACHES
        readable = fp8 or attn.kv_cache_torch_dtype == self.model_config.dtype
        unknown = {
            **attention_obstacles(
                self.engine, attn.head_size, bool(attn.sliding_window), attn.impl.logits_soft_cap
            ),
            "it has ALiBi slopes": attn.impl.alibi_slopes is not None,
            "it shares another layer's cache": attn.kv_sharing_target_layer_name,
            "it is not causal": attn.attn_type != "decoder",
            "it has no RoPE": not getattr(module, "use_rope", True),
            f"its cache holds {cache}": not readable,
            "its cache has a scale for each head": fp8 and attn._k_scale.numel() > 1,
        }
        leave_if(unknown)
        if self.transformers:
            table, style = self._table, "neox"
        else:
            read_table, style = rope_inputs(module.rotary_emb, "MRotaryEmbedding")
            table = read_table()
        return layers.Attention(
            norm, self.weight(module.qkv_proj), self.weight(module.o_proj), attn.num_heads,
            attn.num_kv_heads, attn.impl.scale, table, style, *head_norms(module), multiplier,
            window=attn.sliding_window, sinks=attn.impl.sinks.data if attn.has_sink else None,
            gated=getattr(module, "attn_output_gate", False),
        )  # fmt: skip

    def delta(self, module: Any, norm: Norm, multiplier: float) -> layers.Delta:
        return delta.read(self, module, norm)

    def state(self, module: Any) -> layers.DeltaState:
        return delta.state(module)

    @cached_property
    def _table(self) -> Tensor:
        """transformers computes its angles anew in each step, so there is no table to share."""
        rotary, config = self.decoder.rotary_emb, self.model_config
        if "dynamic" in rotary.rope_type or rotary.rope_type == "longrope":
            raise Left(f"its RoPE is {rotary.rope_type}: the angles change with the length")
        like = self.decoder.norm.weight.new_empty(0, dtype=config.dtype)
        cos, sin = rotary(like, torch.arange(config.max_model_len, device=like.device)[None])
        return torch.cat([cos[0].chunk(2, -1)[0], sin[0].chunk(2, -1)[0]], -1)

    def moe(self, module: Any, norm: Norm, multiplier: float) -> layers.Moe:
        runner = module.experts
        if type(runner).__name__ != "MoERunner" or self.transformers:
            raise Left(f"its experts are a {type(runner).__name__} that the chain does not know")
        routed, activation = runner.routed_experts, runner.routed_experts.activation.value
        clamped = activation == "swigluoai"
        swiglu = clamped or (activation == "silu" and not routed.swiglu_limit)
        merged = getattr(module, "is_fused_shared_expert_enabled", False)
        whole = getattr(module, "replicate_shared_expert", False)
        unknown = {
            "expert parallelism is left to vLLM": runner.moe_config.use_ep or runner.eplb_state,
            "some of its experts are substituted": type(routed).__name__ not in _ROUTED,
            "its activation is neither plain SwiGLU nor gpt-oss's": not swiglu,
            "its shared experts are stored among the routed ones": merged,
            "every rank holds its whole shared expert": whole,
        }
        leave_if(unknown)
        gate_up, down = mxfp4.mxfp4_experts(routed) if mxfp4.is_mxfp4(routed) else _experts(routed)
        if down.shape[1] != len(norm.weight):
            raise Left("vLLM's kernel for its experts pads the hidden size")
        routing = hooks.routing(runner.router)
        routing["scale"] *= runner.routed_scaling_factor  # vLLM may scale the output instead
        return layers.Moe(
            norm, self.weight(router_of(module)), routing, gate_up, down, multiplier=multiplier,
            activation=mxfp4.UNIT if clamped else None,
            **self.shared(runner.shared_experts and runner.shared_experts._layer, norm),
        )  # fmt: skip

    def cache(self, module: Any) -> layers.PagedCache:
        attn = module.attn
        metadata, _, cache, _ = get_attention_context(attn.layer_name)
        scales: tuple[Tensor, ...] = ()
        if attn.kv_cache_dtype in _FP8_CACHES:
            cache = cache.view(current_platform.fp8_dtype())
            scales = attn._k_scale, attn._v_scale
        keys, values = cache.transpose(1, 2).split(attn.head_size, -1)
        return layers.PagedCache(keys, values, metadata.block_table, metadata.seq_lens, *scales)

    def padding(self, tokens: int) -> Tensor | None:
        return get_moe_padding_mask(tokens)

    def run(self, block: Block, normed: Tensor, positions: Tensor) -> Tensor:
        module = block.module
        with self._fused_glue(block):
            if self.transformers and block.kind == ATTENTION:
                angles = self.decoder.rotary_emb(normed, positions[None])
                return module(normed[None], position_embeddings=angles, attention_mask=None)[0][0]
            if self.transformers:
                return module(normed[None])[0]
            if block.kind != ATTENTION:
                return module(normed)
            if type(module).__name__.startswith("DeepseekV2"):  # which takes a query scale
                return module(positions, normed, None)
            return module(positions=positions, hidden_states=normed)

    @contextmanager
    def _fused_glue(self, block: Block) -> Iterator[None]:
        """Our kernels for the norms and RoPE of a block that is left, and attention's projections.

        The chain runs uncompiled, where vLLM's norms and RoPE take a dozen launches each.
        """
        with ExitStack() as undo:
            for part in block.module.modules():
                if "forward" in vars(part):  # a single fusion has hooked it
                    continue
                method = getattr(part, "quant_method", None)
                if block.kind == ATTENTION and type(method).__name__ == _UNQUANTIZED:
                    undo.enter_context(self._few_tokens(part))
                with suppress(Left):
                    if is_rotary(part):
                        hooks.rope(part, self.backend)
                    else:
                        part.forward = partial(normed, norm=read_norm(part), backend=self.backend)
                    undo.callback(delattr, part, "forward")
            yield

    def _few_tokens(self, projection: Any) -> AbstractContextManager[Any]:
        """Replace only the product: the layer around it still adds up the ranks' results."""
        method, stock = projection.quant_method, projection.quant_method.apply

        def apply(layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
            if len(x) > GEMV_TOKENS or layer.weight.dtype != x.dtype:
                return stock(layer, x, bias)
            return linear(x, Weight(layer.weight.data, bias=bias), **chain_options(self.backend))

        return patch.object(method, "apply", apply)


def router_of(moe: Any) -> Any:
    return moe.gate if hasattr(moe, "gate") else moe.router


def _experts(routed: Any) -> tuple[Weight, Weight]:
    """gate_up and down in 16 bits or FP8. Only the first rank's down has a bias that is not 0."""
    method = routed.quant_method
    kernel = getattr(getattr(method, "experts_cls", None), "__name__", type(method).__name__)
    if not (hasattr(method, "fp8_backend") or hasattr(method, "unquantized_backend")):
        raise Left(f"{type(method).__name__} is another quantiser")
    if kernel not in _EXPERTS:
        raise Left(f"{kernel} rearranges the weights; pass --moe-backend triton")
    block = getattr(method, "moe_block_shape", getattr(routed, "weight_block_size", None))

    def read(name: str) -> Weight:
        values, scales = getattr(routed, f"{name}_weight").data, scales_of(routed, f"{name}_weight")
        return scaled(values, scales, block, bias_of(routed, name))

    return read("w13"), read("w2")
