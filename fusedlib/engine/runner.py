"""Runs single steps: by replaying one CUDA graph per bucket where it can, and else eagerly."""

import gc
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from fusedlib.engine.cache import Batch
from fusedlib.engine.decoder import Decoder
from fusedlib.engine.switches import LayerSwitches
from fusedlib.kernels.capture import chain_of
from fusedlib.reference.formats import round_up

PREFILL_BUCKET = 256
T = TypeVar("T")


class StepGraph(Generic[T]):
    """A captured call. Each replay adds the fused launches that it holds to `launches`."""

    def __init__(
        self, call: Callable[[], T], launches: Counter[str], pool: tuple[int, int] | None = None
    ) -> None:
        call()  # compiling and tuning cannot happen during a capture
        before = launches.copy()
        self._call = call  # it owns the tensors that the graph reads
        self._graph = torch.cuda.CUDAGraph()
        collecting = gc.isenabled()
        gc.disable()  # freeing a dead arm's graphs would spoil this capture
        try:
            with torch.cuda.graph(self._graph, pool):  # type: ignore[arg-type]
                self._output, self.chain = chain_of(call)
        finally:
            if collecting:
                gc.enable()
        self._launches, self._held = launches, launches - before
        launches.subtract(self._held)

    def replay(self) -> T:
        self._graph.replay()
        self._launches.update(self._held)
        return self._output


class PendingTokens:
    """A step's tokens on their way to the host."""

    def __init__(self, tokens: Tensor) -> None:
        self._tokens = tokens.to("cpu", non_blocking=True)
        self._event = torch.cuda.current_stream().record_event() if tokens.is_cuda else None

    def ready(self) -> bool:
        return self._event is None or self._event.query()

    def tokens(self) -> list[int]:
        if self._event:
            self._event.synchronize()
        return self._tokens.tolist()


class Runner:
    """One arm's steps. A step's inputs are one integer tensor, so they take one copy."""

    def __init__(
        self,
        decoder: Decoder,
        switches: LayerSwitches,
        attention: str,
        launches: Counter[str],
        multiple: int,
        graphed: bool,
    ) -> None:
        """Every batch is padded to a `multiple` of rows."""
        self.decoder, self.switches, self.multiple = decoder, switches, multiple
        self.slots, self.device = decoder.pages.slots, decoder.embedding.device
        self._batch = partial(Batch, pages=decoder.pages, attention=attention)
        self._launches = launches
        self.latest = torch.zeros(self.slots + 1, dtype=torch.int64, device=self.device)
        """Each slot's newest token. The last entry belongs to padding."""
        self.graphed = graphed
        self._graphs: dict[tuple[int, ...], tuple[Tensor, StepGraph[Tensor]]] = {}
        self._pool = torch.cuda.graph_pool_handle() if self.graphed else None

    def prefill(self, slot: int, start: int, tokens: Sequence[int]) -> PendingTokens:
        """Padding follows the prompt in its slot, where causality hides it until overwritten."""
        size = round_up(len(tokens), PREFILL_BUCKET if self.graphed else self.multiple)
        inputs = np.zeros((4, size), np.int64)
        inputs[0], inputs[1] = slot, np.arange(start, start + size)
        inputs[2, : len(tokens)], inputs[3] = tokens, len(tokens) - 1
        return self._launch(self._prefill, inputs)

    def decode(self, slots: list[int], positions: list[int]) -> PendingTokens:
        inputs = np.zeros((2, self._bucket(len(slots))), np.int64)
        inputs[0] = self.slots
        inputs[:, : len(slots)] = slots, positions
        return self._launch(self._decode, inputs)

    def decode_graph(self, batch: int) -> StepGraph[Tensor]:
        """The graph that ran the last `decode` of this many sequences, with its inputs in place."""
        return self._graphs[2, self._bucket(batch)][1]

    def prefill_graph(self, tokens: int) -> StepGraph[Tensor]:
        """Likewise for the last `prefill` of this many tokens."""
        return self._graphs[4, round_up(tokens, PREFILL_BUCKET)][1]

    def warm_up(self, chunk: int) -> None:
        """Capture every bucket. Inductor tunes for the first size it meets: a full batch."""
        if not self.graphed:
            return
        for batch in sorted({self._bucket(n + 1) for n in range(self.slots)}, reverse=True):
            if (2, batch) not in self._graphs:
                self.decode([self.slots] * batch, [0] * batch)
        for size in range(min(chunk, self.decoder.pages.slot_rows), 0, -PREFILL_BUCKET):
            if (4, size) not in self._graphs:
                self.prefill(0, 0, [0] * size)
        torch.cuda.synchronize()

    def _decode(self, inputs: Tensor) -> Tensor:
        slots, positions = inputs
        batch = self._batch(positions, slots, decode=True)
        return self._choose(self.decoder.hidden(self.latest[slots], batch, self.switches), slots)

    def _prefill(self, inputs: Tensor) -> Tensor:
        slots, positions, tokens, last = inputs
        batch = self._batch(positions, slots, decode=False)
        return self._choose(self.decoder.hidden(tokens, batch, self.switches)[last[:1]], slots[:1])

    def _choose(self, hidden: Tensor, slots: Tensor) -> Tensor:
        self.latest[slots] = tokens = self.decoder.scores(hidden).argmax(-1)
        return tokens

    def _bucket(self, batch: int) -> int:
        power_of_two = min(1 << (batch - 1).bit_length(), max(self.slots, batch))
        return round_up(power_of_two if self.graphed else batch, self.multiple)

    def _launch(self, step: Callable[[Tensor], Tensor], array: np.ndarray) -> PendingTokens:
        inputs = torch.from_numpy(array)
        if not self.graphed:
            return PendingTokens(step(inputs.to(self.device)))
        if array.shape not in self._graphs:
            # Capturing runs the step once, which must not advance a running sequence.
            static, latest = inputs.to(self.device), self.latest.clone()
            graph = StepGraph(partial(step, static), self._launches, self._pool)
            self._graphs[array.shape] = static, graph
            self.latest.copy_(latest)
        static, graph = self._graphs[array.shape]
        static.copy_(inputs.pin_memory(), non_blocking=True)
        return PendingTokens(graph.replay())
