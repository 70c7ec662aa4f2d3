"""backend="aiter": aiter's kernels, with what they leave out of each op done around them."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fusedlib.errors import Unavailable
from fusedlib.peers.aiter import norm, rotary, routing
from fusedlib.peers.aiter.library import need_reachable
from fusedlib.peers.calls import Latent, NormQuant, NormRope, Rope, Routing, mla_call
from fusedlib.reference.formats import Quantized, empty_quantized
from fusedlib.reference.quant import quantize, split_groups


def rms_norm_quant(x: Tensor, weight: Tensor, **options: Any) -> Quantized:
    call = NormQuant.of(x, weight, **options)
    if call.residual is None or x.dtype != torch.float16:
        return _norm_quant(call)[0]
    # aiter normalises the float32 sum, which stays finite where the stored one has overflowed.
    summed = (x + call.residual).contiguous()
    return _norm_quant(replace(call, x=summed, residual=None))[0]._replace(residual=summed)


def mla_norm_quant(*args: Tensor, **options: Any) -> tuple[Quantized, Tensor]:
    return _norm_quant(*mla_call(*args, **options))


def rope_(*args: Any, **options: Any) -> tuple[Tensor, Tensor | None]:
    call = Rope(*args, **options)
    need_reachable(call.q)
    if len(call.q):
        places = call.positions if call.offsets is None else call.positions.long() + call.offsets
        rows, angles = _own_rows(places, call.table)
        rotary.prepare_rope(replace(call, positions=rows, table=angles, offsets=None))()
    return call.q, call.k


def rope(
    positions: Tensor, q: Tensor, k: Tensor | None, table: Tensor, **options: Any
) -> tuple[Tensor, Tensor | None]:
    return rope_(positions, _copy(q), None if k is None else _copy(k), table, **options)


def qk_norm_rope_(*args: Any, **options: Any) -> Tensor:
    call = NormRope(*args, **options)
    need_reachable(call.qkv)
    if len(call.qkv):
        rows, angles = _own_rows(call.positions, call.table)
        rotary.prepare_qk_norm_rope(replace(call, positions=rows, table=angles))()
    return call.qkv


def qk_norm_rope(positions: Tensor, qkv: Tensor, *args: Any, **options: Any) -> Tensor:
    return qk_norm_rope_(positions, _copy(qkv), *args, **options)


def grouped_topk(logits: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
    call = Routing(logits, **options)
    need_reachable(logits)
    (tokens, experts), top_k = logits.shape, call.top_k
    shape = (tokens, top_k + call.num_shared)
    weights = logits.new_full(shape, call.shared_weight, dtype=torch.float32)
    columns = torch.arange(experts - top_k, experts + call.num_shared, device=logits.device)
    ids = columns.int().repeat(tokens, 1)
    if tokens:
        # NaN never wins aiter's comparisons, so a row of it would name one expert repeatedly.
        finite = logits.float().nan_to_num(torch.finfo(torch.float32).min).contiguous()
        bias = None if call.bias is None else _copy(call.bias.float())
        routed = replace(call, logits=finite, bias=bias, num_shared=0, padding=None)
        weights[:, :top_k], ids[:, :top_k] = routing.prepare(routed)()
    if call.padding is not None:
        weights.masked_fill_(call.padding[:, None], 0)
        ids.masked_fill_(call.padding[:, None], -1)
    return weights, ids


def serving(name: str) -> Callable[..., Any]:
    """The function of this module that stands for the op `name`."""
    served = (
        rms_norm_quant,
        mla_norm_quant,
        rope,
        rope_,
        qk_norm_rope,
        qk_norm_rope_,
        grouped_topk,
    )
    for function in served:
        if function.__name__ == name:
            return function
    raise Unavailable(
        f"aiter is no back end of {name}: its kernels for that have no adapter here. "
        "Use backend='triton', which compiles for ROCm too"
    )


def _norm_quant(call: NormQuant, kv: Latent | None = None) -> norm.Pair:
    x, format = call.x, call.format
    if not len(x):
        need_reachable(x)
        out = empty_quantized(x, format, call.scale, call.residual is not None, call.keep_normed)
        return out, kv.x.new_empty(kv.x.shape) if kv else None
    if format.dtype == torch.float8_e4m3fnuz:
        # aiter scales and saturates these codes at 240, not 224, so only its norm is used.
        out, kv_out = norm.prepare(replace(call, keep_normed=True), kv)()
        assert out.normed is not None
        normed = out.normed if call.keep_normed else None
        exact = quantize(out.normed, format, call.scale)
        return exact._replace(residual=out.residual, normed=normed), kv_out
    # aiter cannot align columns, and leaves the padding of shuffled scales unwritten.
    native = format if format.scale_layout == "column" else format._replace(scale_layout="row")
    out, kv_out = norm.prepare(replace(call, format=native), kv)()
    _restore_nan(out, x if out.residual is None else out.residual)
    scales = out.scales if native == format else format.lay_out(out.scales, x)
    return out._replace(scales=scales, format=format), kv_out


def _restore_nan(out: Quantized, normalised: Tensor) -> None:
    """aiter's max and clamp turn NaN into finite codes, which would hide an overflow upstream."""
    format = out.format
    lost = normalised.isinf() | normalised.isnan().any(1, keepdim=True)
    if format.quant == "fp8_static":
        nan_byte = 0x7F if format.dtype == torch.float8_e4m3fn else 0x80
        out.values.view(torch.uint8).masked_fill_(lost, nan_byte)
    else:
        nan = 255 if format.quant == "mxfp4" else torch.nan
        out.scales.masked_fill_(split_groups(lost, format).any(2), nan)


def _own_rows(positions: Tensor, table: Tensor) -> tuple[Tensor, Tensor]:
    """A float32 table with one row for each token, and the positions that read it.

    aiter either reads outside a table or skips the token. These rows are NaN there instead.
    """
    rows = positions.clamp(0, len(table) - 1)
    angles = torch.where((rows == positions)[:, None], table[rows].float(), torch.nan)
    return torch.arange(len(positions), device=positions.device), angles


def _copy(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)
