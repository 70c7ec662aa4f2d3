"""`decode_layer` in a vLLM worker: which servers and which steps take the chain.

vLLM captures a decode step as one CUDA graph around the model's outer `forward`, which it does not
compile. The chain branches there, so the compiled model is the same with the switch off and on.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from vllm import envs
from vllm.config import CUDAGraphMode
from vllm.forward_context import get_forward_context
from vllm.platforms import current_platform

from fusedlib.kernels.capture import capturing
from fusedlib.plugins import rules
from fusedlib.plugins.adapter import ATTENTION, DELTA
from fusedlib.plugins.chain import Chain, Hidden
from fusedlib.plugins.layers import around
from fusedlib.plugins.rules import VLLM_TYPES, batch_limit, check_model, refusal
from fusedlib.plugins.startup import ROWS, StartupCheck
from fusedlib.plugins.vllm import delta
from fusedlib.plugins.vllm.adapter import VllmAdapter
from fusedlib.plugins.vllm.dummy import DummySteps
from fusedlib.plugins.vllm.host import HostShortcuts


def check_config(config: Any) -> None:
    """Refuse a server that the chain cannot serve, before any weights load."""
    model, parallel, offload = config.model_config, config.parallel_config, config.offload_config
    check_model(model.hf_config, model.dtype == torch.float16)
    batch_limit()
    context_ranks = parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size
    drafts = config.speculative_config
    attention = getattr(config.attention_config.backend, "name", None)
    unserved = {
        "a model that does not generate text": model.runner_type != "generate",
        "LoRA": config.lora_config,
        "batch invariance, as its kernels change with the batch": envs.VLLM_BATCH_INVARIANT,
        **rules.unserved_drafts(drafts.num_speculative_tokens if drafts else 0, "vLLM"),
        "adaptive verification, whose requests have unequal numbers of tokens": (
            drafts and drafts.enable_adaptive_verification
        ),
        **rules.unserved_images(model.is_mm_prefix_lm, attention),
        "a KV connector, whose transfers wait on vLLM's attention": config.kv_transfer_config,
        "pipeline parallelism": parallel.pipeline_parallel_size > 1,
        "context parallelism": context_ranks > 1,
        "an MoE model under data parallelism": model.is_moe and parallel.data_parallel_size > 1,
        "micro-batching": parallel.use_ubatching,
        "returning the routed experts": config.aux_output_config.enabled,
        "offloaded weights": offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size,
    }
    rules.check_features(unserved)
    _check_graphs(config.compilation_config.cudagraph_mode)


def _check_graphs(mode: Any) -> None:
    if mode not in (None, CUDAGraphMode.NONE) and not mode.separate_routine():
        raise refusal(
            f"cudagraph_mode {mode.name} captures no graph for decode steps alone; use "
            "FULL_AND_PIECEWISE, which is the default, or FULL_DECODE_ONLY"
        )


def needs_triton_experts(hf_config: Any, moe_backend: str) -> bool:
    """Whether vLLM's own choice could be FlashInfer, which reorders gate and up as it loads."""
    recipe = getattr(hf_config, "quantization_config", None) or {}
    groups = recipe.get("config_groups", {}).values()
    weights = [group.get("weights") or {} for group in groups]
    per_tensor = [(w.get("type"), w.get("num_bits"), w.get("strategy")) for w in weights]
    readable = recipe.get("quant_method", "fp8") == "fp8" or ("float", 8, "tensor") in per_tensor
    return moe_backend == "auto" and current_platform.is_cuda() and readable


def text_model(model: Any) -> Any:
    """The model itself, or the one inside a multimodal wrapper."""
    return getattr(model, "language_model", model)


class Decode:
    """Sends a loaded model's small decode steps through the chain."""

    enabled = True
    starting = True
    """vLLM is still warming up, and its other graphs rely on the kernels that these steps load."""
    _requests: Any = None
    """vLLM's state of the running step's requests. None in a dummy step or a capture."""

    def __init__(self, runner: Any, backend: str) -> None:
        self.runner, model, config = runner, runner.get_model(), runner.model_config
        text = text_model(model)
        decoder = text.model
        if getattr(text, "pre_head", None) is not None or not hasattr(decoder, "layers"):
            raise refusal(f"it does not know how {type(model).__name__} is wired")
        if any(getattr(layer, "use_fused_allreduce_norm", False) for layer in decoder.layers):
            raise refusal(
                "under tensor parallelism vLLM moves this model's all-reduces into its norms, "
                "where the start-up check cannot follow them"
            )
        taps = {i for part in (text, decoder) for i in getattr(part, "aux_hidden_state_layers", ())}
        adapter = VllmAdapter(decoder, config, backend)
        if adapter.transformers and config.hf_config.model_type in VLLM_TYPES:
            raise refusal("it reads this model only in vLLM's own code; drop --model-impl")
        self.chain = Chain(decoder, config.hf_text_config, adapter, backend, taps)
        self._taken: dict[str, Any] = {b.kind: b.module for b in self.chain.blocks if b.ours}
        """A module of each kind that the chain runs."""
        self.host = HostShortcuts(runner, lambda: self.enabled, DELTA in self._taken)
        self._stock, model.forward = model.forward, self.forward
        around(runner, "gather_batch_req_state", self._keep_prefills_out)
        around(runner, "execute_model", self._end_step)

    def _keep_prefills_out(self, gather: Callable[..., Any], *args: Any) -> tuple[Any, Any]:
        """vLLM would run a prompt's last token as a decode step, and that must not take the chain.

        Its prefix may end in a block that another request completes in the same step. vLLM's
        attention writes all new keys before it reads any, but the chain writes them last.
        """
        state, tokens_each = gather(*args)
        self._requests = state
        if state and state.has_prefill:
            return state._replace(decode_graph_eligible=False), None
        return state, tokens_each

    def _end_step(self, execute: Callable[..., Any], *args: Any, **named: Any) -> Any:
        try:
            return execute(*args, **named)
        finally:
            self._requests = None  # a graph capture may come next

    def _reads_only_the_runners_buffers(self) -> bool:
        """Whether the running step needs no metadata, but for a recurrent state's indices."""
        runner, mixers = self.runner, self.chain.blocks[::2]
        if not all(block.ours for block in mixers):
            return False
        tables = {table.data_ptr() for table in runner.block_tables.input_block_tables}
        lengths = runner.input_buffers.seq_lens.data_ptr()
        caches = (self.chain.adapter.cache(b.module) for b in mixers if b.kind == ATTENTION)
        return all(
            c.block_table.data_ptr() in tables and c.lengths.data_ptr() == lengths for c in caches
        )

    def forward(self, input_ids: Tensor | None, positions: Tensor, *args: Any, **named: Any) -> Any:
        context = get_forward_context()
        if not (self.enabled and self._takes(context, positions.shape[-1])) or args:
            return self._stock(input_ids, positions, *args, **named)
        if self.starting and context.cudagraph_runtime_mode == CUDAGraphMode.NONE:
            spare = {k: v.clone() if isinstance(v, Tensor) else v for k, v in named.items()}
            self._stock(input_ids, positions, **spare)
        if capturing(positions):
            self.host.graphs[positions.shape[-1]] = not self._reads_only_the_runners_buffers()
        return self.chain(self.chain.embed(input_ids, named.get("inputs_embeds")), positions)

    def _takes(self, context: Any, tokens: int) -> bool:
        """Whether a small step holds the same few tokens for each sequence, or padding."""
        metadata = context.attn_metadata
        piecewise = context.cudagraph_runtime_mode == CUDAGraphMode.PIECEWISE
        prefilling = self._requests and self._requests.has_prefill
        if tokens > self.chain.limit or piecewise or prefilling or not metadata:
            return False
        most, taken = self.runner.decode_query_len, self._taken
        if DELTA in taken and not delta.tokens_each(taken[DELTA]):
            return False
        if ATTENTION not in taken:
            return all(getattr(m, "max_query_len", 1) <= most for m in metadata.values())
        step = metadata[taken[ATTENTION].attn.layer_name]
        uniform = len(step.seq_lens) * step.max_query_len == step.num_actual_tokens == tokens
        return uniform and step.max_query_len <= most

    def check(self) -> tuple[float, str]:
        """Compare the chain with vLLM's forward, as `StartupCheck.finish` reports it.

        It writes to the first blocks of the KV cache, so no request may have run yet.
        """
        runner, config = self.runner, self.runner.model_config
        _check_graphs(runner.cudagraph_manager.cudagraph_mode)  # an attention back end may lower it
        check = StartupCheck(
            self.chain, self._uncompiled, config.get_vocab_size(), config.max_model_len
        )
        window = max(getattr(block.ours, "window", None) or 0 for block in self.chain.blocks)
        steps = DummySteps(runner, self.chain.limit, window)
        with steps.committed(), without_graphs(runner):
            steps.run(check.prime, steps.sequences)
            for sequences in {1, steps.sequences}:
                for _ in range(-(-ROWS // (sequences * runner.decode_query_len))):
                    steps.run(check.compare, sequences)
        return check.finish()

    def _uncompiled(self, tokens: Tensor, positions: Tensor) -> Hidden:
        get_forward_context().skip_compiled = True
        if self.runner.model_config.uses_mrope:
            positions = positions.repeat(3, 1)
        return self._stock(tokens, positions, intermediate_tensors=None, inputs_embeds=None)


@contextmanager
def without_graphs(runner: Any) -> Iterator[None]:
    """Steps call the model's `forward`, even where a CUDA graph could be replayed."""
    with patch.object(runner.cudagraph_manager, "_graphs_captured", False):
        yield
