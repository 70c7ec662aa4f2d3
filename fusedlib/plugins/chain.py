"""`decode_layer` in any engine: a loaded model's decode step as a list of `layers` blocks.

An engine supplies an `Adapter`. Each block is taken by itself, and one that the adapter cannot
read runs the engine's own module between ours.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from fusedlib import layers
from fusedlib.evidence.model_records import DECODE_LAYER
from fusedlib.kernels.capture import capturing, chain_of
from fusedlib.ops.rms_norm_quant import rms_norm
from fusedlib.plugins.layers import check_plain_norms
from fusedlib.plugins.rules import batch_limit, refusal
from fusedlib.plugins.sites import Left, Report, Site
from fusedlib.reference.weights import SCALINGS, Norm, Weight, scales_shape

ATTENTION, MLP, MOE = "attention block", "MLP block", "MoE block"


class Block(NamedTuple):
    """Half of a decoder layer."""

    kind: str
    where: str
    norm: nn.Module
    module: nn.Module
    multiplier: float
    ours: layers.Attention | layers.Mlp | layers.Moe | None = None
    """None if the block is left to the engine."""


class Adapter(ABC):
    """How to read one engine's modules. A reader raises `Left` for what the chain cannot serve."""

    engine: str
    all_reduce: Callable[[Tensor], Tensor] | None = None

    @abstractmethod
    def weight(self, linear: Any) -> Weight: ...

    @abstractmethod
    def attention(self, module: Any, norm: Norm, multiplier: float) -> layers.Attention: ...

    @abstractmethod
    def moe(self, module: Any, norm: Norm, multiplier: float) -> layers.Moe: ...

    @abstractmethod
    def cache(self, module: Any) -> layers.PagedCache:
        """An attention module's cache, in the step that is running."""

    @abstractmethod
    def padding(self, tokens: int) -> Tensor | None:
        """Which of this step's rows only fill a CUDA graph's batch."""

    @abstractmethod
    def run(self, block: Block, normed: Tensor, positions: Tensor) -> Tensor:
        """The engine's own module, for a block that was left."""

    def swiglu(self, module: Any) -> tuple[Weight, Weight]:
        """An MLP's gate_up and down."""
        if not hasattr(module, "gate_up_proj") or getattr(module, "expert_gate", None) is not None:
            raise Left("it is not a plain SwiGLU MLP with merged gate and up weights")
        activation = type(getattr(module.act_fn, "act", module.act_fn)).__name__
        if activation != "SiluAndMul":
            raise Left(f"its activation is {activation}")
        return self.weight(module.gate_up_proj), self.weight(module.down_proj)


class Chain:
    """The decode step of `decoder`, the module that holds `embed_tokens`, `layers` and `norm`."""

    def __init__(self, decoder: Any, config: Any, adapter: Adapter, backend: str) -> None:
        self.decoder, self.adapter, self.backend = decoder, adapter, backend
        self.embedding_multiplier = getattr(config, "embedding_multiplier", 1.0)
        self.report = Report()
        try:
            self.norm = read_norm(decoder.norm)
            self.blocks = [self._take(block) for block in _halves(decoder)]
        except Left as reason:  # even a block that is left starts with our norm
            raise refusal(str(reason)) from None
        if not self.report.fused:
            raise refusal(f"it can take no block of this model\n{self.report}")
        self.limit = batch_limit(any(b.kind == MOE and b.ours for b in self.blocks))
        self.launches: dict[int, tuple[int, int]] = {}
        """For each batch captured in a CUDA graph: our launches that use PDL, and all of ours."""

    def _take(self, block: Block) -> Block:
        ours: Any
        norm = read_norm(block.norm)
        try:
            if block.kind == MLP:
                ours = layers.Mlp(norm, *self.adapter.swiglu(block.module), block.multiplier)
            else:
                read = self.adapter.moe if block.kind == MOE else self.adapter.attention
                ours = read(block.module, norm, block.multiplier)
        except Left as reason:
            self.report.append(Site(block.kind, block.where, str(reason)))
            return block
        self.report.append(Site(block.kind, block.where))
        return block._replace(ours=ours)

    def embed(self, tokens: Tensor | None, embedded: Tensor | None = None) -> Tensor:
        """An ordinary kernel, which ends before our first starts: by then the inputs are final."""
        x = self.decoder.embed_tokens(tokens) if embedded is None else embedded
        return x if self.embedding_multiplier == 1 else x * self.embedding_multiplier

    def __call__(self, x: Tensor, positions: Tensor) -> Tensor:
        """The final hidden states for the embedded tokens x, one for each sequence."""

        def step(x: Tensor) -> Tensor:
            for block in self.blocks:
                x = self.run(block, x, positions)
            return self.normalize(x, self.norm)

        out, count = chain_of(partial(step, x))
        if capturing(x):
            self.launches[len(x)] = count.early, count.total
        return out

    def run(self, block: Block, x: Tensor, positions: Tensor) -> Tensor:
        adapter, ours = self.adapter, block.ours
        shared: dict[str, Any] = {"all_reduce": adapter.all_reduce, "backend": self.backend}
        if isinstance(ours, layers.Attention):
            return layers.attention_block(x, ours, adapter.cache(block.module), positions, **shared)
        if isinstance(ours, layers.Mlp):
            return layers.mlp_block(x, ours, **shared)
        if isinstance(ours, layers.Moe):
            return layers.moe_block(x, ours, padding=adapter.padding(len(x)), **shared)
        output = adapter.run(block, self.normalize(x, read_norm(block.norm)), positions)
        return torch.add(x, output, alpha=block.multiplier)

    def normalize(self, x: Tensor, norm: Norm) -> Tensor:
        return cast(Tensor, rms_norm(x, norm.weight, eps=norm.eps, backend=self.backend))

    def summary(self) -> str:
        """For the log: what was taken, what was left, and how many launches start early."""
        by_count: dict[tuple[int, int], list[str]] = {}
        for batch, counts in sorted(self.launches.items()):
            by_count.setdefault(counts, []).append(str(batch))
        lines = [
            f"{DECODE_LAYER} takes decode batches of up to {self.limit} sequences; prefill and "
            f"larger batches stay {self.adapter.engine}'s",
            str(self.report),
        ]
        lines += [
            f"batch {', '.join(batches)}: {early} of {total} launches use PDL"
            for (early, total), batches in by_count.items()
        ]
        return "\n".join(lines + ["no CUDA graph was captured, so no PDL"] * (not by_count))


def _halves(decoder: Any) -> Iterator[Block]:
    for index, layer in enumerate(decoder.layers):
        multiplier = getattr(layer, "residual_multiplier", 1.0)
        name = "mlp" if hasattr(layer, "mlp") else "block_sparse_moe"
        where, second = f"layers.{index}", getattr(layer, name)
        yield Block(
            ATTENTION, f"{where}.self_attn", layer.input_layernorm, layer.self_attn, multiplier
        )
        kind = MOE if hasattr(second, "experts") else MLP
        yield Block(kind, f"{where}.{name}", layer.post_attention_layernorm, second, multiplier)


def read_norm(module: Any) -> Norm:
    check_plain_norms(module)
    return Norm(module.weight.data, module.variance_epsilon)


def head_norms(attention: Any) -> tuple[Norm | None, Norm | None]:
    q, k = (getattr(attention, name, None) for name in ("q_norm", "k_norm"))
    return q and read_norm(q), k and read_norm(k)


def scales_of(module: Any, weight: str) -> Tensor | None:
    found = (getattr(module, f"{weight}_{name}", None) for name in ("scale_inv", "scale"))
    return next((scales.data for scales in found if scales is not None), None)


def scaled(values: Tensor, scales: Tensor | None, block: Any, bias: Tensor | None = None) -> Weight:
    """An engine's [..., N, K] values and their scales, as views.

    block: the engine's block size for these scales, or None if they are per tensor or channel.
    """
    if values.stride(-1) != 1:
        raise Left("its weights are not stored row by row")
    if scales is None:
        return Weight(values, bias=bias)
    if values.dtype not in (torch.float8_e4m3fn, torch.float8_e4m3fnuz):
        raise Left(f"its weights are {values.dtype}")
    if scales.dtype == torch.float32:
        for scaling in SCALINGS:
            shape = torch.Size(scales_shape(values.shape, scaling))
            if scaling == "block" and list(block or ()) == [128, 128] and scales.shape == shape:
                return Weight(values, scales, scaling, bias)
            if scaling != "block" and not block and scales.numel() == shape.numel():
                return Weight(values, scales.view(shape), scaling, bias)
    raise Left(
        f"its weights {list(values.shape)} have {scales.dtype} scales {list(scales.shape)}"
        + (f" for blocks of {list(block)}" if block else "")
    )
