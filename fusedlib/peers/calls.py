"""An op's arguments as one value, so that no adapter repeats the op's signature."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from fusedlib.peers import Adapter
from fusedlib.peers.loading import need
from fusedlib.reference.formats import Format, Quantized, empty_quantized
from fusedlib.reference.quant import format_for

Result = TypeVar("Result")
Prepared = Callable[[], Result]
HALVES = (torch.bfloat16, torch.float16)


@dataclass
class NormQuant:
    """A call of rms_norm_quant."""

    x: Tensor
    weight: Tensor
    eps: float
    format: Format
    residual: Tensor | None = None
    scale: Tensor | None = None
    scale_ub: Tensor | None = None
    gemma: bool = False
    keep_normed: bool = False

    @classmethod
    def of(
        cls, x: Tensor, weight: Tensor, *, quant: str = "fp8_per_token", **rest: Any
    ) -> "NormQuant":
        return cls(x, weight, format=_take_format(x, quant, rest), **rest)

    def outputs(self, normed: Tensor | None = None) -> Quantized:
        """Room for the result of a peer that updates the residual in place."""
        values = self.format.empty_values(self.x)
        scales = self.format.empty_scales(self.x) if self.scale is None else self.scale
        kept = normed if self.keep_normed else None
        return Quantized(values, scales, self.residual, kept, self.format)

    def need_plain(self, title: str, *quants: str) -> None:
        """Refuse what none of the CUDA peers serves, and any quant but `quants`."""
        x, format = self.x, self.format
        need(format.quant in quants, f"{title} has no {format.quant} kernel for this")
        need(format.fp8_dtype == torch.float8_e4m3fn, f"{title} writes e4m3fn only")
        need(not self.gemma, f"{title} is not timed with Gemma's 1 + w")
        need(self.weight.dtype == x.dtype, f"{title} needs a weight of x's dtype")
        need(x.shape[1] % (format.group or 16) == 0, f"{title} cannot take a width of {x.shape[1]}")
        need(aligned(x), f"{title} needs rows that start on 16-byte boundaries")
        dense = self.residual is None or self.residual.is_contiguous()
        need(dense, f"{title} needs a contiguous residual")


@dataclass
class Latent:
    """What mla_norm_quant adds to a NormQuant: a second input, normalised only."""

    x: Tensor
    weight: Tensor
    eps: float


@dataclass
class Rope:
    """A call of rope_."""

    positions: Tensor
    q: Tensor
    k: Tensor | None
    table: Tensor
    style: str = "neox"
    offsets: Tensor | None = None

    def need_pair(self, title: str) -> tuple[Tensor, Tensor]:
        need(self.offsets is None, f"{title} takes no offsets")
        need(self.table.is_contiguous(), f"{title} needs a contiguous table")
        need(self.k is not None, f"{title} needs a key")
        assert self.k is not None
        return self.q, self.k


@dataclass
class NormRope:
    """A call of qk_norm_rope_."""

    positions: Tensor
    qkv: Tensor
    table: Tensor
    q_weight: Tensor
    k_weight: Tensor
    num_q_heads: int
    num_kv_heads: int
    eps: float
    style: str = "neox"

    @property
    def head_dim(self) -> int:
        return self.q_weight.shape[0]

    def heads(self) -> list[Tensor]:
        """q, k and v as views [tokens, heads, head_dim]."""
        counts = [self.num_q_heads, self.num_kv_heads, self.num_kv_heads]
        return list(self.qkv.unflatten(1, (-1, self.head_dim)).split(counts, 1))

    def need_warp_per_head(self, title: str) -> None:
        """The limits of kernels that spread a head over 32 lanes and swap halves by shuffles."""
        need(self.head_dim in (64, 128, 256), f"{title} needs a head size of 64, 128 or 256")
        need(self.qkv.dtype in HALVES, f"{title} needs bfloat16 or float16")
        need(self.q_weight.dtype == self.qkv.dtype, f"{title} needs weights of qkv's dtype")
        need(aligned(self.qkv), f"{title} needs rows that start on 16-byte boundaries")
        rotary_dim = self.table.shape[1]
        whole_lanes = power_of_two(rotary_dim) and rotary_dim >= self.head_dim // 16
        need(whole_lanes, f"{title} cannot rotate {rotary_dim} of {self.head_dim} channels")


@dataclass
class Routing:
    """A call of grouped_topk."""

    logits: Tensor
    top_k: int
    scoring: str
    num_groups: int = 1
    topk_groups: int = 1
    bias: Tensor | None = None
    renormalize: bool = True
    scale: float = 1.0
    num_shared: int = 0
    shared_weight: float = 1.0
    padding: Tensor | None = None

    def outputs(self) -> tuple[Tensor, Tensor]:
        weights = self.logits.new_empty(len(self.logits), self.top_k, dtype=torch.float32)
        return weights, torch.empty_like(weights, dtype=torch.int32)

    def need_plain(self, title: str) -> None:
        routed_only = not self.num_shared and self.padding is None
        need(routed_only, f"{title} is not timed with shared experts or padding rows")
        need(self.logits.is_contiguous(), f"{title} needs contiguous logits")
        wide = self.logits.dtype == torch.float32
        wide &= self.bias is None or self.bias.dtype == torch.float32
        need(wide, f"{title} may score in its inputs' dtype, so they must be float32")


@dataclass
class RopeCache:
    """A call of rope_cache_."""

    positions: Tensor
    q: Tensor
    k: Tensor
    v: Tensor
    table: Tensor
    key_cache: Tensor
    value_cache: Tensor
    slots: Tensor
    style: str = "neox"
    q_weight: Tensor | None = None
    k_weight: Tensor | None = None
    eps: float | None = None
    k_scale: Tensor | None = None
    v_scale: Tensor | None = None

    def need_packed(self, title: str) -> NormRope:
        """The call's norm and rotation, for kernels that take q, k and v as one projection."""
        q, k, v = self.q, self.k, self.v
        (tokens, q_heads, head_dim), kv_heads = q.shape, k.shape[1]
        strides = {x.stride()[:2] for x in (q, k, v)}
        gaps = [(b.data_ptr() - a.data_ptr()) // q.itemsize for a, b in ((q, k), (k, v))]
        adjacent = gaps == [q_heads * head_dim, kv_heads * head_dim] and v.shape == k.shape
        need(adjacent and strides == {(q.stride(0), head_dim)}, f"{title} needs packed qkv")
        qkv = q.as_strided((tokens, (q_heads + 2 * kv_heads) * head_dim), (q.stride(0), 1))
        norm: Any = (self.q_weight, self.k_weight, q_heads, kv_heads, self.eps, self.style)
        return NormRope(self.positions, qkv, self.table, *norm)


@dataclass
class Activation:
    """A call of silu_mul_quant."""

    x: Tensor
    format: Format
    scale: Tensor | None = None
    scale_ub: Tensor | None = None
    gated: bool = True
    keep_normed: bool = False

    @classmethod
    def of(cls, x: Tensor, *, quant: str = "fp8_per_token", **rest: Any) -> "Activation":
        return cls(x, format=_take_format(x, quant, rest), **rest)

    def need_plain(self, title: str) -> Quantized:
        """Refuse what the CUDA peers do not serve, and make room for the result."""
        y = self.x[:, : self.x.shape[1] // (1 + self.gated)]
        need(self.format.fp8_dtype == torch.float8_e4m3fn, f"{title} writes e4m3fn only")
        need(not self.keep_normed, f"{title} is not timed with the unquantised output kept")
        need(self.x.is_contiguous() and aligned(self.x), f"{title} needs contiguous rows")
        width = y.shape[1]
        need(width % (self.format.group or 16) == 0, f"{title} cannot take a width of {width}")
        return empty_quantized(y, self.format, self.scale, False, False)


@dataclass
class Matmul:
    """A call of fp8_linear."""

    values: Tensor
    scales: Tensor
    weight: Tensor
    weight_scales: Tensor
    bias: Tensor | None = None
    out_dtype: torch.dtype = torch.bfloat16
    gated: bool = False

    @property
    def blockwise(self) -> bool:
        return self.weight_scales.shape != (len(self.weight), 1)

    def packed(self) -> "Matmul":
        """As library GEMMs take it: dense and aligned, with group scales in columns."""
        scales = _dense(self.scales.t()).t() if self.blockwise else _dense(self.scales)
        bias = None if self.bias is None else _dense(self.bias)
        small = {"scales": scales, "weight_scales": _dense(self.weight_scales), "bias": bias}
        return replace(self, values=_dense(self.values), weight=_dense(self.weight), **small)  # type: ignore[arg-type]

    def activated(self, y: Tensor) -> Tensor:
        if not self.gated:
            return y
        gate, up = y.chunk(2, -1)
        return torch.nn.functional.silu(gate).mul_(up)


def _dense(x: Tensor) -> Tensor:
    ready = x.is_contiguous() and x.data_ptr() % 16 == 0
    return x if ready else x.clone(memory_format=torch.contiguous_format)


def _take_format(x: Tensor, quant: str, options: dict[str, Any]) -> Format:
    taken = {name: options.pop(name) for name in Format._fields if name in options}
    return format_for(x, quant, **taken)


def adapter(call: Callable[..., Any], prepare: Callable[[Any], Prepared[Any]]) -> Adapter:
    """Give `prepare`, which takes one of the values above, the op's own signature."""
    return lambda *args, **options: prepare(call(*args, **options))


def mla_call(
    q: Tensor, kv: Tensor, q_weight: Tensor, kv_weight: Tensor, *, kv_eps: float, **options: Any
) -> tuple[NormQuant, Latent]:
    q_norm = NormQuant.of(q, q_weight, **{"quant": "fp8_per_group", **options})
    return q_norm, Latent(kv, kv_weight, kv_eps)


def mla_adapter(
    prepare: Callable[[NormQuant, Latent], Prepared[tuple[Quantized, Tensor]]],
) -> Adapter:
    return adapter(mla_call, lambda call: prepare(*call))


def mla_in_turn(
    norm_quant: Callable[[NormQuant], Prepared[Quantized]],
    norm: Callable[[Latent, Tensor], Prepared[Any]],
) -> Adapter:
    """mla_norm_quant for a library that has no such op: its norm + quant, then its plain norm."""

    def prepare(q: NormQuant, kv: Latent) -> Prepared[tuple[Quantized, Tensor]]:
        first = norm_quant(q)
        need(kv.weight.dtype == kv.x.dtype, "kv_weight must have kv's dtype")
        need(aligned(kv.x), "kv's rows must start on 16-byte boundaries")
        kv_out = kv.x.new_empty(kv.x.shape)
        second = norm(kv, kv_out)

        def launch() -> tuple[Quantized, Tensor]:
            q_out = first()
            second()
            return q_out, kv_out

        return launch

    return mla_adapter(prepare)


def returning(result: Result, *steps: Prepared[Any]) -> Prepared[Result]:
    """Run the steps, which fill `result`."""

    def launch() -> Result:
        for step in steps:
            step()
        return result

    return launch


def aligned(x: Tensor) -> bool:
    """Whether every row of x starts on a 16-byte boundary."""
    steps = [stride * x.element_size() for stride in x.stride()[:-1]]
    return all(size % 16 == 0 for size in (x.data_ptr(), *steps))


def power_of_two(number: int) -> bool:
    return number.bit_count() == 1
