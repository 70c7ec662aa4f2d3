"""Plain PyTorch in place of the compiled ops that these tests reach, with the wheel's schemas."""

import torch

from fusedlib.reference.formats import Format
from fusedlib.reference.quant import quantize

library = torch.library.Library("_C", "FRAGMENT")


def op(arguments, key="CPU"):
    def define(function):
        library.define(f"{function.__name__}({arguments}) -> ()")
        library.impl(function.__name__, function, key)

    return define


def write(values, scales, out):
    values.copy_(out.values)
    scales.copy_(out.scales)


@op("int[] nodes", "CompositeExplicitAutograd")
def init_cpu_memory_env(nodes):
    pass


@op("Tensor! result, Tensor input, Tensor scale, int[]? group_shape=None")
def static_scaled_fp8_quant(result, x, scale, group_shape=None):
    result.copy_(quantize(x, Format("fp8_static"), scale).values)


@op("Tensor! result, Tensor input, Tensor! scale, Tensor? scale_ub")
def dynamic_per_token_scaled_fp8_quant(result, x, scale, scale_ub):
    write(result, scale, quantize(x, Format("fp8_per_token"), scale_ub=scale_ub))


@op("Tensor! result, Tensor input, Tensor! scale, Tensor!? azp")
def dynamic_scaled_int8_quant(result, x, scale, azp):
    write(result, scale, quantize(x, Format("int8_per_token")))


@op(
    "Tensor input, Tensor! output_q, Tensor! output_s, int group_size, float eps, float fp8_min, "
    "float fp8_max, bool scale_ue8m0, bool dummy_is_scale_transposed, bool dummy_is_tma_aligned"
)
def per_token_group_fp8_quant(x, values, scales, group_size, eps, low, high, ue8m0, *layout):
    write(values, scales, quantize(x, Format("fp8_per_group", group_size, ue8m0=ue8m0)))


@op(
    "Tensor positions, Tensor! query, Tensor!? key, int head_size, Tensor cos_sin_cache, "
    "bool is_neox, int rope_dim_offset=0, bool inverse=False"
)
def rotary_embedding(positions, query, key, head_size, table, is_neox):
    from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding

    turned = RotaryEmbedding.forward_static(
        positions, query, key, head_size, table.shape[1], table, is_neox
    )
    for x, result in zip((query, key), turned, strict=True):
        if x is not None:
            x.copy_(result)


# vLLM's pass manager compares nodes with these, and never calls them here.
for unused in (
    "fused_add_rms_norm", "fused_add_rms_norm_static_fp8_quant", "fused_qk_norm_rope", "rms_norm",
    "rms_norm_dynamic_per_token_quant", "rms_norm_static_fp8_quant", "silu_and_mul",
    "silu_and_mul_quant",
):  # fmt: skip
    library.define(f"{unused}(Tensor! result) -> ()")
