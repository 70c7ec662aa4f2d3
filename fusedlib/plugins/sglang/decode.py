"""`decode_layer` in an SGLang scheduler: which servers and which steps take the chain.

SGLang captures a decode step as one CUDA graph around the model's `forward`. The chain stands in
for the decoder inside it, so the LM head and the logits stay SGLang's.
"""

from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any
from unittest.mock import patch

import torch
from sglang.srt import runtime_context as settings
from sglang.srt.environ import envs
from sglang.srt.layers.attention.base_attn_backend import SharedReadEnds
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from torch import Tensor

from fusedlib.plugins import rules
from fusedlib.plugins.chain import Chain
from fusedlib.plugins.layers import Slot, around
from fusedlib.plugins.rules import batch_limit, check_model, refusal
from fusedlib.plugins.sglang.adapter import SglangAdapter, Step
from fusedlib.plugins.startup import ROWS, StartupCheck

_PAST = 16
"""The least number of cached tokens in each of the start-up check's sequences."""


def check_config(config: Any) -> None:
    """Refuse a server that the chain cannot serve, before any weights load."""
    check_model(config.hf_config, config.dtype == torch.float16, "SGLang")
    batch_limit()
    parallel, run = settings.get_parallel(), settings.get_exec()
    unserved = {
        "a model that does not generate text": not config.is_generation or run.dllm.dllm_algorithm,
        "LoRA": settings.get_lora().enable_lora,
        "deterministic inference, as its kernels change with the batch": (
            run.deterministic.enable_deterministic_inference
        ),
        **rules.unserved_drafts(bool(settings.get_spec().speculative_algorithm), "SGLang"),
        "prefill-decode disaggregation": settings.get_disagg().disaggregation_mode != "null",
        "prefill-decode multiplexing": getattr(settings.get_disagg(), "enable_pdmux", False),
        "pipeline parallelism": parallel.pp_size > 1,
        "context parallelism": parallel.attn_cp_size * parallel.dcp_size > 1,
        "data-parallel attention": parallel.attn_tp_size != parallel.tp_size,
        "an all-to-all MoE back end": run.moe.moe_a2a_backend != "none",
        "two-batch overlap": run.overlap.enable_two_batch_overlap,
        "--enable-torch-compile": run.graph.enable_torch_compile,
        "recording or moving the routed experts": (
            run.features.enable_return_routed_experts
            or run.moe.expert_distribution_recorder_mode
            or run.moe.ep_num_redundant_experts
            or run.moe.init_expert_location != "trivial"
        ),
        "unified memory, whose slots are virtual": settings.get_memory().enable_unified_memory,
        "offloaded weights": run.offload.cpu_offload_gb > 0 or run.offload.offload_group_size > 0,
        # The start-up check needs the weights, the cache and each norm's input.
        "overlapped weight loading": settings.get_model().is_startup_weight_load_overlap,
        "SGLANG_ENABLE_POST_CAPTURE_KV_SIZING": envs.SGLANG_ENABLE_POST_CAPTURE_KV_SIZING.get(),
        "norms fused into all-reduces; pass --enforce-disable-flashinfer-allreduce-fusion": (
            parallel.tp_size > 1 and run.comm.flashinfer_allreduce_fusion_backend
        ),
    }
    rules.check_features(unserved)


class Decode:
    """Sends a loaded model's small decode steps through the chain. Create it before the graphs."""

    def __init__(self, runner: Any, backend: str) -> None:
        self.runner, decoder = runner, getattr(runner.model, "model", None)
        if not type(decoder).__module__.startswith("sglang.") or not hasattr(decoder, "layers"):
            raise refusal(f"it does not know how {type(runner.model).__name__} is wired")
        if runner.attn_backend.shared_read_ends(ForwardMode.DECODE) is SharedReadEnds.PRE_REPLAY:
            raise refusal(
                f"with {type(runner.attn_backend).__name__}, the scheduler may rewrite the page "
                "table before a graph reads it; choose another --attention-backend"
            )
        self.adapter = SglangAdapter(runner)
        self.chain = Chain(decoder, runner.model_config.hf_config, self.adapter, backend)
        self._stock, self._prepared = self.chain.decoder.forward, Slot()
        # SGLang's prefill graphs read the signature.
        self.chain.decoder.forward = update_wrapper(partial(self.forward), self._stock)
        runner.capture_head_hooks.append(self._prepare_in_graph)

    def forward(
        self, input_ids: Tensor, positions: Tensor, forward_batch: Any, *args: Any, **named: Any
    ) -> Any:
        if not self._takes(forward_batch):
            return self._stock(input_ids, positions, forward_batch, *args, **named)
        self.adapter.step = self._prepared.take() or self._step(forward_batch)
        embedded = args[0] if args else named.get("input_embeds")
        return self.chain(self.chain.embed(input_ids, embedded), positions)

    def _prepare_in_graph(self, _: Any, batch: Any) -> None:
        """Early in a graph, SGLang tells its overlap scheduler that `req_to_token` is free to
        change. The rows must be copied before that, or a step could write to another's cache."""
        self._prepared.value = self._step(batch) if self._takes(batch) else None

    def spare_the_host(self) -> None:
        """Once there are graphs, those with none of SGLang's attention get no metadata for it.

        Only FlashAttention is known to keep all of that work outside the graph.
        """
        graphs, blocks = self.runner.decode_cuda_graph_runner, self.chain.blocks[::2]
        known = type(self.runner.attn_backend).__name__ == "FlashAttentionBackend"

        def unless_ours(prepare: Callable[..., None], batch: Any, *, bs: int, **named: Any) -> None:
            if bs > self.chain.limit:  # with its padding
                prepare(batch, bs=bs, **named)

        if graphs and known and all(block.ours for block in blocks):
            around(graphs, "_init_replay_attn_metadata", unless_ours)

    def _takes(self, batch: Any) -> bool:
        return bool(batch.forward_mode.is_decode() and batch.batch_size <= self.chain.limit)

    def _step(self, batch: Any) -> Step:
        return Step.of(batch, self.runner.req_to_token_pool.req_to_token)

    def check(self) -> tuple[float, str]:
        """Compare the chain with SGLang's forward, as `StartupCheck.finish` reports it.

        It writes to the first slots of the KV cache, so no request may have run yet.
        """
        runner, config = self.runner, self.runner.model_config
        requests, page = runner.req_to_token_pool, runner.page_size
        length = min(max(page, _PAST) + 4, config.context_len)  # so that it spans two pages
        pages = -(-length // page)
        largest = min(self.chain.limit, requests.size, runner.max_total_num_tokens // page // pages)
        # Request 0 and page 0 are for padding. Each sequence's pages are in reverse order.
        own = torch.arange(1, largest * pages + 1).view(largest, pages, 1).flip(1)
        slots = (own * page + torch.arange(page)).flatten(1)[:, :length].to(runner.device)
        check = StartupCheck(self.chain, self._own_forward, config.vocab_size, config.context_len)
        requests.req_to_token[1 : largest + 1, :length] = slots
        self._made_up_step(check.prime, slots)
        for batch in {1, largest}:
            for _ in range(-(-ROWS // batch)):
                self._made_up_step(check.compare, slots[:batch])
        requests.req_to_token[1 : largest + 1] = 0
        return check.finish()

    def _own_forward(self, tokens: Tensor, positions: Tensor) -> Tensor:
        batch = self.adapter.step.batch
        batch.input_ids, batch.positions = tokens.long(), positions
        return self._stock(batch.input_ids, positions, batch)

    @torch.no_grad()
    def _made_up_step(self, body: Callable[[int, torch.device], Any], slots: Tensor) -> None:
        """Run `body` in place of the model, in SGLang's dummy decode step made to own `slots`."""
        runner, (batch, length) = self.runner, slots.shape
        with patch.object(runner.attn_backend, "get_cuda_graph_seq_len_fill_value", lambda: length):
            buffers = runner.eager_runner._alloc_dummy_decode_buffers(batch)
        buffers.req_pool_indices.copy_(torch.arange(1, batch + 1))
        buffers.out_cache_loc.copy_(slots[:, -1])

        def forward(_: Tensor, __: Tensor, forward_batch: Any) -> Tensor:
            self.adapter.step = self._step(forward_batch)
            return body(batch, slots.device)

        with patch.object(runner.model, "forward", forward), runner.eager_runner.model_context():
            runner.eager_runner._dummy_run(batch, buffers=buffers)
