"""Less work for vLLM's host loop, which a small step of the chain would otherwise wait for."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from vllm.config import CUDAGraphMode
from vllm.v1.worker.gpu.input_batch import combine_sampled_and_draft_tokens, prepare_pos_seq_lens

from fusedlib.plugins.layers import around
from fusedlib.plugins.vllm import delta

_NO_MODEL = "NgramGPUSpeculator"
"""Other drafters read the target model's attention metadata."""


class HostShortcuts:
    """For replays of the chain's CUDA graphs, in a server with no draft model.

    A step of the same requests as the last keeps the inputs that are already on the GPU, unless it
    has drafts. A graph that runs none of vLLM's attention gets no slot mappings and no attention
    metadata. Of a recurrent state's metadata, such a step renews only the indices.
    """

    def __init__(self, runner: Any, enabled: Callable[[], bool], recurrent: bool) -> None:
        self.runner, self.enabled, self.recurrent = runner, enabled, recurrent
        self.graphs: dict[int, bool] = {}
        """For each token count that the chain captured: whether it reads attention metadata."""
        self._last = self._running = None
        self._unattended = False
        around(runner, "execute_model", self._execute)
        around(runner, "prepare_inputs", self._inputs)
        around(runner, "prepare_attn", self._tables)
        around(runner.model_state, "prepare_attn", self._metadata)

    def _execute(self, execute: Callable[..., Any], *args: Any, **named: Any) -> Any:
        """Any other step, a dummy one too, overwrites the inputs."""
        self._last, self._running = self._running, None
        try:
            return execute(*args, **named)
        finally:
            self._unattended = False

    def _inputs(
        self, prepare: Callable[..., Any], output: Any, state: Any, graph: Any, *rest: Any
    ) -> Any:
        replays = graph.cg_mode == CUDAGraphMode.FULL and graph.num_tokens in self.graphs
        drafts, last = self.runner.speculator, self._last
        if not (replays and self.enabled()) or (drafts and type(drafts).__name__ != _NO_MODEL):
            return prepare(output, state, graph, *rest)
        same = (
            last is not None
            and (last.req_ids, last.num_tokens) == (state.req_ids, state.num_tokens)
            and np.array_equal(last.idx_mapping_np, state.idx_mapping_np)
        )
        self._unattended = not self.graphs[graph.num_tokens] and (same or not self.recurrent)
        kept = same and not drafts
        self._running = batch = (
            self._advanced(last, output) if kept else prepare(output, state, graph, *rest)
        )
        return batch

    def _advanced(self, last: Any, output: Any) -> Any:
        """The last step's inputs, one token on."""
        states, buffers = self.runner.req_states, self.runner.input_buffers
        index, starts = last.idx_mapping, last.query_start_loc
        prepare_pos_seq_lens(
            index, starts, states.num_computed_tokens.gpu, buffers.positions, buffers.seq_lens
        )
        logits_indices = combine_sampled_and_draft_tokens(
            buffers.input_ids, index, states.last_sampled_tokens, starts, last.seq_lens,
            states.prefill_len.gpu, states.draft_tokens, last.cu_num_logits, last.num_reqs, 1,
        )  # fmt: skip
        computed = states.num_computed_tokens_np[last.idx_mapping_np]
        lengths = np.zeros(last.num_reqs_after_padding, np.int32)
        lengths[: last.num_reqs] = computed + 1
        return replace(
            last, logits_indices=logits_indices, num_computed_tokens_np=computed,
            seq_lens_cpu_upper_bound=torch.from_numpy(lengths),
            has_structured_output_reqs=output.has_structured_output_requests,
        )  # fmt: skip

    def _tables(self, prepare: Callable[..., Any], batch: Any) -> Any:
        if not self._unattended:
            return prepare(batch)
        computed = self.runner.req_states.num_computed_tokens.gpu
        tables = self.runner.block_tables.gather_block_tables(
            batch.idx_mapping, batch.num_reqs_after_padding, num_computed_tokens=computed
        )
        return tables, ()

    def _metadata(self, prepare: Callable[..., Any], *args: Any, **named: Any) -> Any:
        if not self._unattended:
            return prepare(*args, **named)
        if self.recurrent:
            delta.renew_indices(self.runner, self._running)
        return {}
