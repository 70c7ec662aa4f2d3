"""Qwen3.5 as an NVIDIA GPU runs it: its model code, state layout and Triton kernels, interpreted.

Only prefill's convolution and delta rule, and the layers' norms, are plain PyTorch.
"""

from functools import cache, partial
from importlib.util import find_spec, module_from_spec
from unittest.mock import patch as temporarily

import torch
import triton.language as tl
from torch.nn.functional import silu
from triton.runtime import interpreter
from vllm.platforms import current_platform

from fusedlib.reference.norm import rms_norm


class NotCpu:
    """The platform, for code that would otherwise choose vLLM's compiled CPU kernels."""

    is_cpu = bool

    def __getattr__(self, name):
        return getattr(current_platform, name)


@cache
def triton_convolutions():
    """A second copy of the module, which on a CPU replaces its own launchers as it loads."""
    spec = find_spec("vllm.model_executor.layers.mamba.ops.causal_conv1d")
    module = module_from_spec(spec)
    with temporarily("vllm.platforms.current_platform", NotCpu()):
        spec.loader.exec_module(module)
    return module


def convolve_step(x, cache, weight, *args, **named):
    """The interpreter cannot multiply two bfloat16 values."""
    return triton_convolutions().causal_conv1d_update(x, cache, weight.float(), *args, **named)


def convolve_prompts(x, weight, bias, conv_states, has_initial_state, cache_indices, **named):
    """x is [channels, tokens], and the cache [slots, channels, positions]."""
    out, kept, starts = torch.empty_like(x), weight.shape[1] - 1, named["query_start_loc"].tolist()
    for slot, resumed, first, last in zip(
        cache_indices, has_initial_state, starts, starts[1:], strict=False
    ):
        history = conv_states[slot, :, :kept].where(resumed, 0).to(x.dtype)
        inputs = torch.cat([history, x[:, first:last]], 1)
        out[:, first:last] = silu((inputs.float().unfold(1, kept + 1, 1) * weight[:, None]).sum(2))
        conv_states[slot, :, :kept] = inputs[:, -kept:]
    return out


def rounding_cast(cast, x, dtype):
    """The interpreter's own cast to bfloat16 truncates."""
    if (x.dtype.scalar, dtype.scalar) != (tl.float32, tl.bfloat16):
        return cast(x, dtype)
    bits = torch.tensor(x.data).bfloat16().view(torch.uint16).numpy()
    return interpreter.TensorHandle(bits, tl.bfloat16)


def prefill(q, k, v, g, beta, initial_state, cu_seqlens, **_):
    """The delta rule token by token, for normalised q and k and states [requests, heads, V, K]."""
    q, k = (x[0].float().repeat_interleave(v.shape[2] // x.shape[2], 1)[..., None] for x in (q, k))
    out, states, starts = torch.empty_like(v), initial_state.float().clone(), cu_seqlens.tolist()
    for state, first, last in zip(states, starts, starts[1:], strict=False):
        for t in range(first, last):
            state *= g[0, t, :, None, None].exp()
            state += beta[0, t, :, None, None] * (v[0, t, ..., None] - state @ k[t]) * k[t].mT
            out[0, t] = (state @ q[t])[..., 0] * q.shape[2] ** -0.5
    return out, states


def add_norm(x, residual, weight, eps):
    return rms_norm(x if residual is None else residual.add_(x), weight, eps, gemma=True)


def install(patch):
    from vllm.model_executor.layers.mamba.gdn import qwen_gdn_linear_attn as layer
    from vllm.model_executor.model_loader import utils
    from vllm.model_executor.models import registry
    from vllm.models import qwen3_5
    from vllm.models.qwen3_5.nvidia import model, mtp
    from vllm.third_party.flash_linear_attention.ops import fused_recurrent, layernorm_guard

    for name in qwen3_5.__all__:
        patch.setattr(qwen3_5, name, getattr(mtp if name.endswith("MTP") else model, name))
    registry._try_load_model_cls.cache_clear()
    utils._MODEL_ARCH_BY_HASH.clear()
    patch.setattr(model, "gemma_add_rms_norm", add_norm)

    # On some CPUs vLLM repacks the convolution's weight, with a compiled op.
    patch.delattr("vllm._cpu_ops.causal_conv1d_weight_pack", raising=False)
    patch.setattr(layer, "current_platform", NotCpu())
    patch.setattr(layer, "fla_chunk_gated_delta_rule", prefill)
    patch.setattr(layer, "causal_conv1d_fn", convolve_prompts)
    patch.setattr(layer, "causal_conv1d_update", convolve_step)
    patch.setattr(layernorm_guard, "num_compute_units", lambda device: 1)
    patch.setattr(fused_recurrent, "exp", lambda x: tl.exp(x))  # the interpreter replaces tl.exp
    builder = interpreter.interpreter_builder
    patch.setattr(builder, "create_fp_trunc", partial(rounding_cast, builder.cast_impl))
