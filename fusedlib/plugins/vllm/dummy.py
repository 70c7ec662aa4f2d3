"""vLLM's dummy decode step, made to own cache blocks and write to them, for the start-up check."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from vllm.config import set_current_vllm_config
from vllm.forward_context import get_forward_context

from fusedlib.plugins.rules import refusal

_PAST_WINDOW = 512
"""The longest sequences that are made up only to reach beyond a sliding window."""


class DummySteps:
    """Steps of up to `tokens`. With speculative decoding they are verify steps."""

    def __init__(self, runner: Any, tokens: int, window: int) -> None:
        self.runner, tables, each = runner, runner.block_tables, runner.decode_query_len
        past = max(min(tables.block_sizes), min(2 * window, _PAST_WINDOW))
        self.length = min(past + 3 + each, runner.model_config.max_model_len)  # over two blocks
        self.pages = [  # a recurrent state has a further block for each draft
            min(-(-self.length // size) + each - 1, table.shape[1])
            for size, table in zip(tables.block_sizes, tables.input_block_tables, strict=True)
        ]
        room = (runner.kv_cache_config.num_blocks - 1) // sum(self.pages)
        self.sequences = min(min(tokens, runner.max_num_tokens) // each, runner.max_num_reqs, room)
        if not self.sequences:
            raise refusal(
                f"its start-up check needs a step of {each} tokens, within the limit of {tokens}, "
                f"and {sum(self.pages) + 1} cache blocks, of {runner.kv_cache_config.num_blocks}"
            )

    @contextmanager
    def committed(self) -> Iterator[None]:
        """Until its warm-up ends, vLLM's default cache has memory behind only a block or two."""
        if (cache := self.runner.extensible_kv_cache) is None:
            yield
            return
        before = cache.num_committed_blocks
        cache.commit(1 + self.sequences * sum(self.pages))
        yield
        torch.accelerator.synchronize()
        cache.commit(before, shrink=True)

    def run(self, body: Callable[[int, torch.device], Any], sequences: int) -> None:
        """Run `body(tokens, device)` in place of the model."""
        runner, prepare = self.runner, self.runner.model_state.prepare_attn
        tokens, past = sequences * runner.decode_query_len, self.length - runner.decode_query_len

        def prepare_own(*args: Any, **named: Any) -> Any:
            self._assign_blocks(sequences, past)
            return prepare(*args, **named)

        def forward(**_: Any) -> Any:
            get_forward_context().is_padding.fill_(False)
            return body(tokens, runner.device)

        with (
            patch.object(runner.model_state, "prepare_attn", prepare_own),
            patch.object(runner.get_model(), "forward", forward),
            set_current_vllm_config(runner.vllm_config),
        ):
            runner._dummy_run(tokens, uniform_decode=True, context_len=past, skip_eplb=True)

    def _assign_blocks(self, sequences: int, past: int) -> None:
        """Each sequence gets its own, in reverse order. Block 0 is vLLM's null block."""
        tables, device = self.runner.block_tables, self.runner.device
        own = 1 + torch.arange(sequences * sum(self.pages), device=device).view(sequences, -1)
        new = torch.arange(past, self.length, device=device)
        for group, blocks in enumerate(own.flip(1).split(self.pages, 1)):
            size = tables.block_sizes[group]
            tables.input_block_tables[group][:sequences, : blocks.shape[1]] = blocks
            slots = (blocks[:, new // size] * size + new % size).flatten()
            tables.slot_mappings[group, : len(slots)] = slots
