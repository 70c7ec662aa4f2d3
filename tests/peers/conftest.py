"""A fake aiter on the CPU, written from the facts of its source at commit e404860.

Each function has its entry's name and argument order, asserts that entry's limits, and keeps the
habits that the back end must allow for.
"""

import sys
from types import ModuleType, SimpleNamespace

import pytest
import torch

from fusedlib.ops.grouped_topk import reference
from fusedlib.peers.aiter import library
from fusedlib.reference.formats import Format, spread
from fusedlib.reference.norm import rms_norm as plain_rms_norm
from fusedlib.reference.quant import quantize, split_groups
from fusedlib.reference.rotary import rotate

ENTRIES = {}


def entry(module, name=None):
    def register(function):
        ENTRIES.setdefault(f"aiter.ops.{module}", {})[name or function.__name__] = function
        return function

    return register


def normalise(x, weight, eps, residual=None, gemma=False):
    """aiter normalises the float32 sum, and does not round the result."""
    h = x.float() if residual is None else x.float() + residual.float()
    y = h * torch.rsqrt(h.square().mean(1, keepdim=True) + eps) * (weight.float() + gemma)
    return y, None if residual is None else h.to(x.dtype)


def fp8():
    return sys.modules["aiter"].dtypes.fp8


def fp8_codes(y):
    most = torch.finfo(fp8()).max
    return y.nan_to_num(most).clamp(-most, most).to(fp8())  # its clamp loses NaN


def fp8_groups(y, group):
    format = Format("fp8_per_group", group) if group else Format("fp8_per_token")
    peaks = split_groups(y, format).abs().nan_to_num(0).amax(2).clamp(min=1e-10)
    scales = peaks / torch.finfo(fp8()).max
    return fp8_codes(y / spread(scales, format, y.shape[1])), scales


def fill(*pairs):
    for out, value in pairs:
        if out is not None:
            out.copy_(value)


def hip_normalise(x, weight, *rest):
    assert x.dtype == weight.dtype != torch.float32
    assert x.shape[1] <= 8192
    assert x.shape[1] % 4 == 0
    return normalise(x, weight, *rest)


@entry("rmsnorm")
def add_rmsnorm_quant(
    out, input, residual_in, residual_out, scale, weight, epsilon,
    group_size=0, shuffle_scale=False, gemma_norm=False,
):  # fmt: skip
    assert not (group_size and 4096 < input.shape[1] <= 6144)
    y, summed = hip_normalise(input, weight, epsilon, residual_in, gemma_norm)
    codes, scales = fp8_groups(y, group_size)
    fill((out, codes), (scale, scales), (residual_out, summed))


@entry("rmsnorm")
def rmsnorm_quant(
    out, input, scale, weight, epsilon, group_size=0, shuffle_scale=False, gemma_norm=False
):
    add_rmsnorm_quant(out, input, None, None, scale, weight, epsilon, group_size, False, gemma_norm)


@entry("fused_qk_rmsnorm_group_quant")
def fused_qk_rmsnorm_group_quant(
    q_out_quantized, q_out_scale, q, q_weight, q_epsilon, q_out_unquantized=None, k_out=None,
    q_res_out=None, k=None, k_weight=None, k_epsilon=None, q_residual=None, group_size=128,
    transpose_scale=False, gemma_norm=False,
):  # fmt: skip
    assert q.shape[1] % (group_size or 1) == 0
    assert q_out_scale.stride() == (1, len(q)) if transpose_scale else q_out_scale.is_contiguous()
    y, summed = hip_normalise(q, q_weight, q_epsilon, q_residual, gemma_norm)
    codes, scales = fp8_groups(y, group_size)
    fill((q_out_quantized, codes), (q_out_scale, scales), (q_out_unquantized, y))
    fill((q_res_out, summed))
    if k is not None:
        k_out.copy_(hip_normalise(k, k_weight, k_epsilon)[0])


@entry("fused_qk_rmsnorm_group_quant")
def fused_qk_rmsnorm_per_token_quant(*args, **options):
    assert not {"group_size", "transpose_scale"} & set(options)
    fused_qk_rmsnorm_group_quant(*args, **options, group_size=0)


@entry("triton.normalization.rmsnorm")
def rmsnorm2d_fwd_with_add_dynamicquant(
    out, input, residual_in, residual_out, yscale, weight, epsilon
):
    assert input.data_ptr() % 16 == input.stride(0) * input.element_size() % 16 == 0
    if residual_in is not None:
        assert input.stride() == residual_in.stride() == residual_out.stride() or len(input) == 1
        input = residual_out.copy_(input + residual_in)
    codes, scales = fp8_groups(normalise(input, weight, epsilon)[0], 0)
    fill((out, codes), (yscale, scales))


@entry("triton.normalization.rmsnorm")
def rmsnorm2d_fwd_with_dynamicquant(out, input, yscale, weight, epsilon):
    rmsnorm2d_fwd_with_add_dynamicquant(out, input, None, None, yscale, weight, epsilon)


def allocating(quant, x, weight, eps, x2, weight2, eps2, residual, keep):
    y, summed = normalise(x, weight, eps, residual)
    second = None if x2 is None else normalise(x2, weight2, eps2)[0].to(x.dtype).contiguous()
    return quant(y), y.to(x.dtype) if keep else None, second, summed


@entry("triton.quant.fused_fp8_quant")
def fused_rms_fp8_per_tensor_static_quant(
    inp1, inp1_weight, inp1_epsilon, inp1_scale, inp2=None, inp2_weight=None, inp2_epsilon=None,
    dtype_quant=torch.uint8, res1=None, output_unquantized_inp1=False,
    rmsnorm_convert_to_inp1_type=False,
):  # fmt: skip
    assert dtype_quant == fp8()
    assert inp2 is None
    return allocating(
        lambda y: fp8_codes(y / inp1_scale), inp1, inp1_weight, inp1_epsilon, None, None, None,
        res1, output_unquantized_inp1,
    )  # fmt: skip


@entry("triton.quant.fused_fp8_quant")
def fused_rms_fp8_group_quant(
    inp1, inp1_weight, inp1_epsilon, inp2=None, inp2_weight=None, inp2_epsilon=None,
    group_size=128, dtype_quant=torch.uint8, res1=None, output_unquantized_inp1=False,
    transpose_scale=False, is_x_scale_strided=False,
):  # fmt: skip
    assert dtype_quant == fp8()

    def quant(y):
        codes, scales = fp8_groups(y, group_size)
        if not transpose_scale:
            return codes, scales
        stored = scales.new_empty(scales.T.shape).copy_(scales.T)
        return codes, stored.T if is_x_scale_strided else stored.view(scales.shape)

    second = (inp2, inp2_weight, inp2_epsilon)
    return allocating(
        quant, inp1, inp1_weight, inp1_epsilon, *second, res1, output_unquantized_inp1
    )


@entry("triton.quant.fused_mxfp4_quant")
def fused_rms_mxfp4_quant(
    x1, x1_weight, x1_epsilon, x2=None, x2_weight=None, x2_epsilon=0.0, res1=None, shuffle=False,
    scale_shuffle_padding=False, output_unquantized_inp1=False,
):  # fmt: skip
    format = Format("mxfp4", scale_layout="shuffled" if shuffle else "row")
    return allocating(
        lambda y: quantize(y.nan_to_num(0), format)[:2], x1, x1_weight, x1_epsilon, x2, x2_weight,
        x2_epsilon, res1, output_unquantized_inp1,
    )  # fmt: skip


def turn(x, cos, sin, positions, rotate_style, reuse_freqs_front_part, nope_first):
    assert reuse_freqs_front_part
    assert not nope_first
    assert x.shape[2] == 2 * cos.shape[1]
    assert 0 <= positions.min() <= positions.max() < len(cos)
    table = torch.cat([cos, sin], 1)
    x.copy_(rotate(positions, x.float(), table, ["neox", "gptj"][rotate_style]))


@entry("triton.rope.rope")
def rope_cached_thd_positions_2c_fwd_inplace(x, y, cos, sin, positions, *style):
    assert x.shape[1] % y.shape[1] == 0
    for one in (x, y):
        turn(one, cos, sin, positions, *style)


@entry("triton.rope.rope", "rope_cached_positions_fwd_inplace")
def batched_rope(x, cos, sin, positions, *style):
    assert x.shape[1] == positions.shape[1] == cos.shape[1] == cos.shape[2] == 1
    turn(x[:, 0], cos[:, 0, 0], sin[:, 0, 0], positions[:, 0], *style)


@entry("rope")
def rope_cached_positions_fwd_inplace(input, cos, sin, positions, *style):
    assert all(x.is_contiguous() for x in (cos, sin, positions))
    assert positions.dtype == torch.int64
    batched_rope(input, cos, sin, positions, *style)


@entry("rope")
def rope_cached_positions_2c_fwd_inplace(input_x, input_y, *rest):
    for one in (input_x, input_y):
        rope_cached_positions_fwd_inplace(one, *rest)


def norm_then_turn(x, weight, eps, positions, table, neox):
    y = plain_rms_norm(x, weight, eps)
    return rotate(positions, y.float(), table, "neox" if neox else "gptj").to(x.dtype)


@entry("fused_qk_norm_rope_cache_quant")
def fused_qk_norm_rope_cache_quant_shuffle(
    q, k, v, num_heads_q, num_heads_k, num_heads_v, head_dim, eps, qw, kw, cos_sin_cache,
    is_neox_style, pos_ids, k_cache, v_cache, slot_mapping, kv_cache_dtype, k_scale, v_scale,
):  # fmt: skip
    assert q.dtype == qw.dtype == kw.dtype == cos_sin_cache.dtype
    assert pos_ids.dtype == slot_mapping.dtype == torch.int64
    assert [x.shape[1] for x in (q, k, v)] == [num_heads_q, num_heads_k, num_heads_v]
    assert head_dim in (64, 128, 256)
    assert num_heads_k in (1, 2, 4, 8, 16, 32)
    _, heads, vectors, page, x = k_cache.shape
    assert (heads, vectors * x, page % x) == (num_heads_k, head_dim, 0)
    assert v_cache.shape[1:] == (num_heads_v, head_dim, page)
    assert (slot_mapping < 0).all()
    for heads, weight in ((q, qw), (k, kw)):
        heads.copy_(norm_then_turn(heads, weight, eps, pos_ids, cos_sin_cache, is_neox_style))


@entry("triton.rope.fused_qkv_split_qk_norm_rope_cache")
def fused_qkv_split_qk_norm_rope_cache(
    qkv, q_weight, k_weight, cos, sin, positions, key_cache, value_cache, slot_mapping, qh, kvh,
    head_dim, is_neox=True, eps=1e-5,
):  # fmt: skip
    assert key_cache.shape[1::2] == (kvh, head_dim)
    assert qh % kvh == 0
    assert head_dim.bit_count() == 1
    assert (slot_mapping < 0).all()
    q, k, v = qkv.unflatten(1, (-1, head_dim)).split([qh, kvh, kvh], 1)
    angles = (positions, torch.cat([cos, sin], 1), is_neox)
    turned = [norm_then_turn(x, 1 + w, eps, *angles) for x, w in ((q, q_weight), (k, k_weight))]
    return *turned, v.clone()


def route(logits, bias, top_k, groups, kept, scoring, renormalize, scale):
    assert logits.dtype == torch.float32
    assert bias is None or (bias.dtype == logits.dtype and scoring == "sigmoid")
    weights, ids = reference.grouped_topk(
        logits, top_k=top_k, scoring=scoring, num_groups=groups, topk_groups=kept, bias=bias,
        renormalize=renormalize, scale=scale,
    )  # fmt: skip
    return weights, ids.masked_fill(~logits.isfinite().all(1, keepdim=True), 0)


@entry("topk")
def biased_grouped_topk_hip(
    gating_output, correction_bias, topk_weights, topk_ids, num_expert_group, topk_grp,
    need_renorm, routed_scaling_factor=1.0,
):  # fmt: skip
    assert num_expert_group in (1, 8)
    sizes = (topk_ids.shape[1], num_expert_group, topk_grp)
    out = route(
        gating_output, correction_bias, *sizes, "sigmoid", need_renorm, routed_scaling_factor
    )
    fill(*zip((topk_weights, topk_ids), out, strict=True))


@entry("topk")
def grouped_topk(
    gating_output, topk_weights, topk_ids, num_expert_group, topk_group, need_renorm,
    is_softmax=True, routed_scaling_factor=1.0,
):  # fmt: skip
    assert num_expert_group in (1, 2, 4, 8)
    sizes = (topk_ids.shape[1], num_expert_group, topk_group)
    scoring = "softmax" if is_softmax else "sigmoid"
    out = route(gating_output, None, *sizes, scoring, need_renorm, routed_scaling_factor)
    fill(*zip((topk_weights, topk_ids), out, strict=True))


@entry("triton.moe.moe_routing.topk", "grouped_topk")
def triton_grouped_topk(
    x, k, num_expert_group, topk_group, *, expert_group=None, score_mode="softmax", bias=None,
    renorm=False, routed_scaling_factor=1.0,
):  # fmt: skip
    assert x.shape[1] <= 256
    assert num_expert_group in (2, 4, 8, 16)
    assert expert_group.bincount().tolist() == [x.shape[1] // num_expert_group] * num_expert_group
    sizes = (k, num_expert_group, topk_group)
    weights, ids = route(x, bias, *sizes, score_mode, renorm, routed_scaling_factor)
    return weights, ids.short(), None


@pytest.fixture(params=["rocm", "nvidia"])
def platform(request, monkeypatch):
    """Installs the fake. Off ROCm, only its Triton entries exist. "gfx942" is ROCm with fnuz."""
    rocm, fnuz = request.param != "nvidia", request.param == "gfx942"
    dtypes = SimpleNamespace(fp8=torch.float8_e4m3fnuz if fnuz else torch.float8_e4m3fn)
    for name, functions in ENTRIES.items():
        module = ModuleType(name)
        if rocm or ".triton." in name:
            vars(module).update(functions)
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setitem(sys.modules, "aiter", SimpleNamespace(dtypes=dtypes))
    monkeypatch.setattr("fusedlib.reference.quant._on_gfx94", lambda x: fnuz)
    monkeypatch.setattr(torch.version, "hip", "7.0" if rocm else None)
    monkeypatch.setattr(library, "load", lambda: "fake")
    monkeypatch.setattr(library, "_on_gpu", lambda x: True)
    return request.param
