"""The start-up check: the chain against the engine's own forward, on the loaded weights.

Each block gets the input that it had in the engine's forward, so errors do not pile up over the
layers. A block is judged by what it adds to the residual stream, and attention also by what it
writes to the cache.
"""

from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from fusedlib import layers
from fusedlib.plugins.chain import ATTENTION, MOE, Block, Chain
from fusedlib.plugins.rules import refusal
from fusedlib.reference.weights import Weight

ROWS = 12
"""Tokens to compare at each batch size. Fewer could all be near-ties in a router."""

_EXACT = 0.04
"""The relative error allowed where both sides multiply the same 16-bit numbers."""
_ROUGH = 0.25
"""With FP8 weights the engine rounds activations to FP8, which moves a block by 5 to 10%, and a
softmax magnifies the rounding of its scores. A wrong layout or scale moves it by 50% or more."""
_ROUNDINGS = 2
"""Both sides round the residual stream, which can dwarf what a block adds."""


class StartupCheck:
    """Call `prime` in one decode step on made-up sequences, `compare` in more, then `finish`.

    `stock(tokens, positions)` is the engine's uncompiled forward. The sequences must own their
    cache blocks, and the engine must write each new token to the slot that its length implies.
    """

    def __init__(
        self, chain: Chain, stock: Callable[[Tensor, Tensor], Tensor], vocab: int, context: int
    ) -> None:
        self.chain, self.stock, self.vocab, self.context = chain, stock, vocab, context
        self.random = torch.Generator().manual_seed(0)  # so that every rank draws the same
        self.errors: dict[tuple[str, int, float], list[Tensor]] = defaultdict(list)
        """Each row's error as a share of its allowance, by place, batch and deciding quantile."""
        self.overflowed = False

    def prime(self, batch: int, device: torch.device) -> Tensor:
        """Fill the past with the model's own keys and values, which suit its FP8 scales."""
        out = self.stock(*self._inputs(batch, device))
        for block in self.chain.blocks:
            if isinstance(block.ours, layers.Attention):
                cache = self.chain.adapter.cache(block.module)
                size = cache.keys.shape[1]
                pages = cache.block_table[:, : -(-int(cache.lengths.max()) // size)].long()
                picks = torch.randint(batch, (*pages.shape, size), generator=self.random)
                for part in map(_raw, (cache.keys, cache.values)):
                    part[pages] = part[_newest(cache)][picks.to(device)]
        return out

    def compare(self, batch: int, device: torch.device) -> Tensor:
        chain, (tokens, positions) = self.chain, self._inputs(batch, device)
        streams: list[Tensor] = []

        def record(_: Any, args: tuple[Any, ...]) -> None:
            """A norm takes the stream, or the two terms of its next value."""
            terms = [term.float() for term in args if term is not None]
            streams.append(torch.stack(terms).sum(0).to(args[0].dtype).view(batch, -1))

        with ExitStack() as hooks:
            for norm in [*(block.norm for block in chain.blocks), chain.decoder.norm]:
                hooks.enter_context(norm.register_forward_pre_hook(record))
            out = self.stock(tokens, positions)
        if len(streams) != len(chain.blocks) + 1:
            raise refusal(f"{chain.adapter.engine} does not call each layer's two norms once")

        self._judge("the embedding", chain.embed(tokens), streams[0])
        for block, x, want in zip(chain.blocks, streams, streams[1:], strict=False):
            self._compare_block(block, x, want, positions)
        self._judge("the final norm", chain.normalize(streams[-1], chain.norm), out)
        return out

    def finish(self) -> tuple[float, str]:
        """The largest error as a share of its allowance, and a sentence on it. Above 1 fails."""
        shares = {
            (where, batch): float(torch.cat(rows).quantile(quantile, interpolation="nearest"))
            if all(row.isfinite().all() for row in rows)
            else float("inf")
            for (where, batch, quantile), rows in self.errors.items()
        }
        failed = [place for place, share in shares.items() if share > 1]
        where, batch = place = failed[0] if failed else max(shares, key=shares.__getitem__)
        engine, found = self.chain.adapter.engine, f"{where} at batch {batch}"
        if failed:
            return shares[place], (
                f"the chain differs from {engine}'s own forward in {len(failed)} of {len(shares)} "
                f"comparisons, first in {found}, by {shares[place]:.3g} times what rounding allows"
            )
        return shares[place], (
            f"the chain matches {engine}'s own forward in all {len(shares)} comparisons; the "
            f"largest difference, in {found}, is {shares[place]:.0%} of what rounding allows"
            + f". Rows that overflow in {engine} itself could not be compared"
            * self.overflowed
        )

    def _inputs(self, batch: int, device: torch.device) -> tuple[Tensor, Tensor]:
        """Random tokens near the model's last position, where RoPE turns every channel."""
        tokens = torch.randint(self.vocab, (batch,), generator=self.random, dtype=torch.int32)
        first = max(self.context - 64, 0)
        positions = torch.randint(first, self.context, (batch,), generator=self.random)
        return tokens.to(device), positions.to(device)

    def _compare_block(self, block: Block, x: Tensor, want: Tensor, positions: Tensor) -> None:
        written = {}
        if isinstance(block.ours, layers.Attention):
            cache = self.chain.adapter.cache(block.module)
            for name, part in (("keys", cache.keys), ("values", cache.values)):
                written[name] = part, _new_rows(part, cache)
                _raw(part)[_newest(cache)] = 0
        got = self.chain.run(block, x.clone(), positions)
        exact = block.ours and block.kind != ATTENTION and not _has_fp8(block.ours)
        # A near-tie sends a row to another expert, so a minority of rows vouches for an MoE block.
        quantile = 0.2 if block.kind == MOE else 0.7
        self._judge(block.where, got, want, x, _EXACT if exact else _ROUGH, quantile)
        for name, (part, rows) in written.items():
            self._judge(f"the {name} of {block.where}", _new_rows(part, cache), rows, None, _ROUGH)

    def _judge(
        self,
        where: str,
        got: Tensor,
        want: Tensor,
        before: Tensor | None = None,
        tolerance: float = _EXACT,
        quantile: float = 0.7,
    ) -> None:
        def size(x: Tensor) -> Tensor:
            return x.float().flatten(1).norm(dim=1)

        added = want if before is None else want.float() - before
        allowed = tolerance * size(added) + _ROUNDINGS * torch.finfo(got.dtype).eps / 2 * size(want)
        shares = size(got.float() - want) / allowed.clamp(min=torch.finfo(torch.float32).tiny)
        self.overflowed |= not allowed.isfinite().all()  # as dummy weights can make it
        self.errors[where, len(got), quantile].append(shares.where(allowed.isfinite(), 0).cpu())


def _has_fp8(value: Any) -> bool:
    if isinstance(value, Weight):
        return value.scales is not None
    return isinstance(value, tuple) and any(map(_has_fp8, value))


def _newest(cache: layers.PagedCache) -> tuple[Tensor, Tensor]:
    """The block and offset of each sequence's new token."""
    last, size = cache.lengths.long() - 1, cache.keys.shape[1]
    return cache.block_table.gather(1, last[:, None] // size)[:, 0].long(), last % size


def _new_rows(part: Tensor, cache: layers.PagedCache) -> Tensor:
    return _raw(part)[_newest(cache)].view(part.dtype).float()


def _raw(part: Tensor) -> Tensor:
    """torch cannot index every FP8 tensor."""
    return part.view(torch.uint8) if part.itemsize == 1 else part
