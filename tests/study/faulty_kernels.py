"""Kernels as users write them. Each is right, unless `fault` names a mistake for it to make."""

import torch
import triton
import triton.language as tl

from fusedlib.ops.rms_norm_quant import reference
from fusedlib.reference.formats import E2M1
from fusedlib.reference.norm import rms_norm as plain_rms_norm


@triton.jit
def norm_kernel(
    x_ptr, weight_ptr, values_ptr, scales_ptr, stride, width, eps,
    BLOCK: tl.constexpr, FAULT: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0)
    if FAULT != "32-bit offsets":
        row = row.to(tl.int64)
    if FAULT == "packed rows":
        stride = width
    columns = tl.arange(0, BLOCK)
    inside = columns < (width // 8 * 8 if FAULT == "whole vectors" else width)
    x = tl.load(x_ptr + row * stride + columns, inside, other=0)
    if FAULT == "one dtype":
        weight_ptr = weight_ptr.to(x_ptr.dtype)
    weighted = x.to(tl.float32) * tl.load(weight_ptr + columns, inside, other=0).to(tl.float32)
    if FAULT != "narrow squares":
        x = x.to(tl.float32)
    inverse_rms = tl.rsqrt(tl.sum((x * x).to(tl.float32)) / width + eps)
    y = (weighted * inverse_rms).to(x_ptr.dtype.element_ty).to(tl.float32)
    scale = (tl.max(tl.abs(y)) + 0 * tl.sum(y)) / 448
    if FAULT != "no floor":
        scale = tl.maximum(scale, 1e-12, propagate_nan=tl.PropagateNan.ALL)
    tl.store(values_ptr + row * width + columns, y / scale, inside)
    tl.store(scales_ptr + row, scale)


def norm(x, w, eps, fault=""):
    if fault == "no empty batch":
        x = x.reshape(len(x), -1)
    values = torch.empty(x.shape, dtype=torch.float8_e4m3fn, device=x.device)
    scales = torch.empty(len(x), device=x.device)
    width = x.shape[1]
    block = triton.next_power_of_2(width)
    norm_kernel[(len(x),)](x, w, values, scales, x.stride(0), width, eps, block, fault)
    return values, scales


def any_format(x, weight, *, eps, quant, fp8_dtype, fault=""):
    dtype = torch.float8_e4m3fn if fault == "always e4m3fn" else fp8_dtype
    out = reference.rms_norm_quant(x, weight, eps=eps, quant=quant, fp8_dtype=dtype)
    if fault != "ties away from zero":
        return out.values.view(torch.uint8).view(out.format.dtype), out.scales
    y = plain_rms_norm(x, weight, eps) / out.group_scales().repeat_interleave(32, 1)
    sizes = y.new_tensor(E2M1)
    codes = torch.bucketize(y.abs().nan_to_num(0), (sizes[1:] + sizes[:-1]) / 2, right=True)
    codes = (codes + 8 * y.signbit()).to(torch.uint8)
    return codes[:, ::2] | codes[:, 1::2] << 4, out.scales


def route(logits, *, top_k, scoring, num_groups, topk_groups, bias, fault=""):
    if scoring != "sigmoid":
        raise NotImplementedError("only sigmoid")
    scores = logits.float().sigmoid()
    choice = scores + (bias.to(logits.dtype) if fault == "narrow bias" else bias)
    groups = choice.nan_to_num(-1e9).unflatten(1, (num_groups, -1))

    def best(values, count):
        if fault == "last tie wins":
            return values.argsort(dim=1, stable=True)[:, -count:]
        return values.argsort(dim=1, stable=True, descending=True)[:, :count]

    kept = best(groups.topk(2).values.sum(2), topk_groups)
    dropped = torch.ones_like(groups[..., 0], dtype=torch.bool).scatter(1, kept, False)
    masked = groups.masked_fill(dropped[..., None], 0 if fault == "mask of 0" else -torch.inf)
    ids = best(masked.flatten(1), top_k)
    if fault == "NaN picks one expert":
        ids = ids * ~choice.isnan().any(1, keepdim=True)
    weights = scores.gather(1, ids)
    return weights / weights.sum(1, keepdim=True), ids.int()


def rope_in_place(positions, q, k, table, fault=""):
    if fault == "no bound":
        positions = positions % len(table)
    elif ((positions < 0) | (positions >= len(table))).any():
        raise ValueError("positions lie outside the table")
    cos, sin = table[positions, None].chunk(2, -1)
    half = cos.shape[-1]
    for x in (q, k):
        gap = x.shape[-1] // 2 if fault == "whole head" else half
        low, high = x[..., :half], x[..., gap : gap + half]
        turned = low * cos - high * sin, high * cos + low * sin
        low.copy_(turned[0])
        high.copy_(turned[1])
