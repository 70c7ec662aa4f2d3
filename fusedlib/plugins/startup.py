"""The start-up check: the chain against the engine's own forward, on the loaded weights.

Each block gets the input that it had in the engine's forward, so errors do not pile up over the
layers. A block is judged by what it adds to the residual stream, and by what it writes to its
KV cache or recurrent state.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor

from fusedlib import layers
from fusedlib.ops.decode_attention.reference import last_slots
from fusedlib.ops.norms import normed
from fusedlib.plugins.adapter import MLP, MOE, Block
from fusedlib.plugins.chain import Chain, Hidden
from fusedlib.plugins.rules import refusal
from fusedlib.reference.formats import FP8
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


class _Written(NamedTuple):
    """The place in one of a block's caches that a step writes."""

    name: str
    part: Tensor
    place: Any
    before: Tensor | None = None
    """What a recurrent cache held there, which the step also reads."""

    def rows(self) -> Tensor:
        return _raw(self.part)[self.place].view(self.part.dtype).float()

    def undo(self) -> None:
        _raw(self.part)[self.place] = 0 if self.before is None else self.before.to(self.part.device)


class StartupCheck:
    """Call `prime` in one decode step on made-up sequences, `compare` in more, then `finish`.

    `stock(tokens, positions)` is the engine's uncompiled forward. The sequences must own their
    cache blocks and states, and the engine must write each new token to the slot that its length
    implies. `batch` counts the step's tokens.
    """

    def __init__(
        self, chain: Chain, stock: Callable[[Tensor, Tensor], Hidden], vocab: int, context: int
    ) -> None:
        self.chain, self.stock, self.vocab, self.context = chain, stock, vocab, context
        self.random = torch.Generator().manual_seed(0)  # so that every rank draws the same
        self.errors: dict[tuple[str, int, float], list[Tensor]] = defaultdict(list)
        """Each row's error as a share of its allowance, by place, batch and deciding quantile."""
        self.overflowed = False

    def prime(self, batch: int, device: torch.device) -> Hidden:
        """Fill the past with the model's own keys and values, which suit its FP8 scales."""
        chain, past = self.chain, []
        for block in chain.blocks:
            if isinstance(block.ours, layers.Delta):
                for written in self._written(block, batch):
                    written.part[written.place] = 0
            if isinstance(block.ours, layers.Attention):
                cache = chain.adapter.cache(block.module)
                used = -(-int(cache.lengths.max()) // cache.keys.shape[1])
                past.append((cache, pages := cache.block_table[:, :used].long()))
                for part in map(_raw, (cache.keys, cache.values)):
                    part[pages] = 0  # a block that held a float32 state can read as NaN
        out = self.stock(*self._inputs(batch, device))
        for cache, pages in past:
            picks = torch.randint(batch, (*pages.shape, cache.keys.shape[1]), generator=self.random)
            for part in map(_raw, (cache.keys, cache.values)):
                part[pages] = part[_newest(cache, batch)][picks.to(device)]
        return out

    def compare(self, batch: int, device: torch.device) -> Hidden:
        chain, (tokens, positions) = self.chain, self._inputs(batch, device)
        caches = [self._written(block, batch) for block in chain.blocks]
        with self._recording(batch) as streams:
            out = self.stock(tokens, positions)
        hidden, tapped = out if isinstance(out, tuple) else (out, [])
        if len(streams) != len(chain.blocks) + 1:
            raise refusal(f"{chain.adapter.engine} does not call each layer's two norms once")
        if len(tapped) != len(chain.taps):
            raise refusal("it cannot tell which hidden states the draft model reads")

        self._judge("the embedding", chain.embed(tokens), streams[0])
        for block, x, want, written in zip(
            chain.blocks, streams, streams[1:], caches, strict=False
        ):
            self._compare_block(block, x, want, positions, written)
        for done, want in zip(chain.taps, tapped, strict=True):
            self._judge(f"the draft model's input from layer {done // 2}", streams[done], want)
        self._judge("the final norm", normed(streams[-1], chain.norm, chain.backend), hidden)
        return out

    @contextmanager
    def _recording(self, batch: int) -> Iterator[list[Tensor]]:
        """The residual stream before each block and after the last, as the engine has it."""
        streams: list[Tensor] = []

        def recorded(norm: Callable[..., Any]) -> Callable[..., Any]:
            def call(*args: Any, **named: Any) -> Any:
                """A norm takes the stream, or the two terms of its next value."""
                terms = [term.float() for term in args[:2] if term is not None]
                streams.append(torch.stack(terms).sum(0).to(args[0].dtype).view(batch, -1))
                return norm(*args, **named)

            return call

        with ExitStack() as undo:
            for norm in [*(block.norm for block in self.chain.blocks), self.chain.decoder.norm]:
                fused = hasattr(norm, "forward_fused") and norm is not self.chain.decoder.norm
                method = "forward_fused" if fused else "forward"
                undo.enter_context(patch.object(norm, method, recorded(getattr(norm, method))))
            yield streams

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

    def _written(self, block: Block, batch: int) -> list[_Written]:
        """What the block will write in this step. Ask before the engine's forward."""
        if isinstance(block.ours, layers.Attention):
            cache = self.chain.adapter.cache(block.module)
            newest = _newest(cache, batch)
            return [_Written("keys", cache.keys, newest), _Written("values", cache.values, newest)]
        if isinstance(block.ours, layers.Delta):
            conv, state, slots = self.chain.adapter.state(block.module)[:3]
            first, every = slots[:, 0].long(), slots.flatten().long()
            return [
                _Written("convolution", conv, first, conv[first].cpu()),
                _Written("state", state, every, state[every].cpu()),
            ]
        return []

    def _compare_block(
        self, block: Block, x: Tensor, want: Tensor, positions: Tensor, written: list[_Written]
    ) -> None:
        theirs = [(cache, cache.rows()) for cache in written]
        for cache in written:
            cache.undo()
        got = self.chain.run(block, x.clone(), positions)
        exact = block.ours and block.kind in (MLP, MOE) and not _has_fp8(block.ours)
        # A near-tie sends a row to another expert, so a minority of rows vouches for an MoE block.
        quantile = 0.2 if block.kind == MOE else 0.7
        self._judge(block.where, got, want, x, _EXACT if exact else _ROUGH, quantile)
        for cache, rows in theirs:
            self._judge(f"the {cache.name} of {block.where}", cache.rows(), rows, None, _ROUGH)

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
        return value.values.dtype in FP8
    return isinstance(value, tuple) and any(map(_has_fp8, value))


def _newest(cache: layers.PagedCache, tokens: int) -> tuple[Tensor, Tensor]:
    """The block and offset of each of the step's tokens."""
    size = cache.keys.shape[1]
    slots = last_slots(cache.block_table, cache.lengths, size, tokens // len(cache.lengths))
    return slots // size, slots % size


def _raw(part: Tensor) -> Tensor:
    """torch cannot index every FP8 tensor."""
    return part.view(torch.uint8) if part.itemsize == 1 else part
