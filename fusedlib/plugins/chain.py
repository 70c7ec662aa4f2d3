"""`decode_layer` in any engine: a loaded model's decode step as a list of `layers` blocks.

An engine supplies an `Adapter`. Each block is taken by itself, and one that the adapter cannot
read runs the engine's own module between ours.
"""

from collections.abc import Collection, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fusedlib import layers
from fusedlib.evidence.model_records import DECODE_LAYER
from fusedlib.kernels.capture import capturing, chain_of
from fusedlib.ops.norms import normed
from fusedlib.plugins.adapter import ATTENTION, DELTA, MLP, MOE, Adapter, Block, read_norm
from fusedlib.plugins.rules import batch_limit, refusal
from fusedlib.plugins.sites import Left, Report, Site

Hidden = Tensor | tuple[Tensor, list[Tensor]]
"""A decoder's result: its final hidden states, and any layers' inputs that a draft model reads."""


class Chain:
    """The decode step of `decoder`, the module that holds the embedding, `layers` and `norm`.

    taps: the layers whose input is returned too, for an EAGLE-3 draft model.
    """

    def __init__(
        self, decoder: Any, config: Any, adapter: Adapter, backend: str, taps: Collection[int] = ()
    ) -> None:
        self.decoder, self.adapter, self.backend = decoder, adapter, backend
        self.taps = sorted(2 * layer for layer in taps)
        """As the number of blocks before each."""
        self.embedding_multiplier = getattr(config, "embedding_multiplier", 1.0)
        self.report = Report()
        try:
            self.norm = read_norm(decoder.norm)
            self.blocks = [self._take(block) for block in _halves(decoder)]
        except Left as reason:  # even a block that is left starts with our norm
            raise refusal(str(reason)) from None
        if not self.report.fused:
            raise refusal(f"it can take no block of this model\n{self.report}")
        routed = (block.ours for block in self.blocks if isinstance(block.ours, layers.Moe))
        limits = (batch_limit(len(moe.router.values), moe.routing["top_k"]) for moe in routed)
        self.limit = min(limits, default=batch_limit())
        self.launches: dict[int, tuple[int, int]] = {}
        """For each token count in a CUDA graph: our launches that use PDL, and all of ours."""

    def _take(self, block: Block) -> Block:
        norm, after = read_norm(block.norm), block.after and read_norm(block.after)
        a = self.adapter
        read: Any = {ATTENTION: a.attention, DELTA: a.delta, MLP: a.mlp, MOE: a.moe}[block.kind]
        try:
            ours = read(block.module, norm, block.multiplier)
        except Left as reason:
            self.report.append(Site(block.kind, block.where, str(reason)))
            return block
        self.report.append(Site(block.kind, block.where))
        return block._replace(ours=ours._replace(after=after) if after else ours)

    def embed(self, tokens: Tensor | None, embedded: Tensor | None = None) -> Tensor:
        """An ordinary kernel, which ends before our first starts: by then the inputs are final."""
        embed = getattr(self.decoder, "embed_input_ids", None) or self.decoder.embed_tokens
        x = embed(tokens) if embedded is None else embedded
        return x if self.embedding_multiplier == 1 else x * self.embedding_multiplier

    def __call__(self, x: Tensor, positions: Tensor) -> Hidden:
        """The step for the embedded tokens x, of which each sequence has the same number."""

        def step(x: Tensor) -> Hidden:
            tapped = [x] * (0 in self.taps)
            for done, block in enumerate(self.blocks, 1):
                x = self.run(block, x, positions)
                tapped += [x] * (done in self.taps)
            out = normed(x, self.norm, self.backend)
            return (out, tapped) if tapped else out

        out, count = chain_of(partial(step, x))
        if capturing(x):
            self.launches[len(x)] = count.early, count.total
        return out

    def run(self, block: Block, x: Tensor, positions: Tensor) -> Tensor:
        adapter, ours = self.adapter, block.ours
        shared: dict[str, Any] = {"all_reduce": adapter.all_reduce, "backend": self.backend}
        if isinstance(ours, layers.Attention):
            # M-RoPE has three rows of positions, which are equal for a generated token.
            cache, positions = adapter.cache(block.module), torch.atleast_2d(positions)[0]
            return layers.attention_block(x, ours, cache, positions, **shared)
        if isinstance(ours, layers.Delta):
            return layers.delta_block(x, ours, adapter.state(block.module), **shared)
        if isinstance(ours, layers.Mlp):
            return layers.mlp_block(x, ours, **shared)
        if isinstance(ours, layers.Moe):
            return layers.moe_block(x, ours, padding=adapter.padding(len(x)), **shared)
        output = adapter.run(block, normed(x, read_norm(block.norm), self.backend), positions)
        if block.after is not None:
            output = normed(output, read_norm(block.after), self.backend)
        return torch.add(x, output, alpha=block.multiplier)

    def summary(self) -> str:
        """For the log: what was taken, what was left, and how many launches start early."""
        by_count: dict[tuple[int, int], list[str]] = {}
        for batch, counts in sorted(self.launches.items()):
            by_count.setdefault(counts, []).append(str(batch))
        lines = [
            f"{DECODE_LAYER} takes decode steps of up to {self.limit} tokens; prefill and "
            f"larger steps stay {self.adapter.engine}'s",
            str(self.report),
        ]
        lines += [
            f"{', '.join(batches)} tokens: {early} of {total} launches use PDL"
            for (early, total), batches in by_count.items()
        ]
        return "\n".join(lines + ["no CUDA graph was captured, so no PDL"] * (not by_count))


def _halves(decoder: Any) -> Iterator[Block]:
    for index, layer in enumerate(decoder.layers):
        multiplier = getattr(layer, "residual_multiplier", 1.0)
        first, second = (
            next(name for name in names if hasattr(layer, name))
            for names in (("self_attn", "attn", "linear_attn"), ("mlp", "block_sparse_moe"))
        )
        before, after = [layer.input_layernorm, layer.post_attention_layernorm], [None, None]
        if hasattr(layer, "pre_feedforward_layernorm"):  # Gemma's names mean what they say
            before[1] = layer.pre_feedforward_layernorm
            after = [layer.post_attention_layernorm, layer.post_feedforward_layernorm]
        routed = hasattr(getattr(layer, second), "experts")
        kinds = DELTA if first == "linear_attn" else ATTENTION, MOE if routed else MLP
        for kind, name, norm, last in zip(kinds, (first, second), before, after, strict=True):
            yield Block(
                kind, f"layers.{index}.{name}", norm, getattr(layer, name), multiplier, last
            )
