"""vLLM's Gated DeltaNet module and its state caches, read as `layers.delta` takes them."""

from typing import Any

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first

from fusedlib.layers.delta import Delta, DeltaState
from fusedlib.limits import MOST_TOKENS_EACH
from fusedlib.ops.gated_delta import CONV_WIDTHS, WIDEST_HEAD
from fusedlib.plugins.sites import Left, leave_if
from fusedlib.reference.weights import Norm

_SILU = ("silu", "swish")


def read(adapter: Any, module: Any, norm: Norm) -> Delta:
    """Views of the module's weights. `adapter.weight` reads a linear layer."""
    if type(module).__name__ != "QwenGatedDeltaNetAttention":
        raise Left(f"{type(module).__name__} is not Qwen's Gated DeltaNet")
    projections = module.in_proj_qkvz, module.in_proj_ba, module.out_proj
    (qkvz, ba, output), conv = map(adapter.weight, projections), module.get_state_dtype()[0]
    gate, taps = module.norm.activation, module.conv_kernel_size
    widest = max(module.head_k_dim, module.head_v_dim)
    exact = module.model_config.dtype, torch.float32
    unknown = {
        "--use-replayssm keeps recent tokens outside its state": module.use_replayssm,
        "its projections interleave the heads": module.gqa_interleaved_layout,
        "its beta is scaled": module.beta_scale != 1,
        f"its convolution's activation is {module.activation}": module.activation not in _SILU,
        f"its output gate is {gate}": gate not in _SILU,
        "its b and a projection is quantised": ba.scales is not None,
        "every rank holds its whole b and a projection": len(ba.values) != 2 * len(module.A_log),
        f"its convolution's cache holds {conv}": conv not in exact,
        f"its convolution has a width of {taps}": taps not in CONV_WIDTHS,
        f"its heads have {widest} channels": widest > WIDEST_HEAD,
    }
    leave_if(unknown)
    return Delta(
        norm, qkvz, ba.values, module.conv1d.weight.data[:, 0], module.A_log.data,
        module.dt_bias.data, Norm(module.norm.weight.data, module.norm.eps), output,
    )  # fmt: skip


def state(module: Any) -> DeltaState:
    """The caches and indices of a running step that `tokens_each` accepts. Nothing is launched.

    The indices are those that vLLM's own kernels read, which it copies into the same buffers
    before each replay of a CUDA graph: `non_spec_state_indices_tensor`, or in a server with drafts
    `spec_state_indices_tensor` and `num_accepted_tokens`. Slot 0 is its null block, and so padding.

    They are derived while the metadata is built, so a made-up step must fill the block table
    before that. A request needs 1 + drafts blocks of its own, none of them 0: from column 0, or
    with prefix caching from the column that holds its last token.
    """
    step, (conv, recurrent) = _metadata(module), module.kv_cache
    conv = conv.mT if is_conv_state_dim_first() else conv
    return DeltaState(conv, recurrent, _slots(step), step.num_accepted_tokens)


def renew_indices(runner: Any, batch: Any) -> None:
    """Fill the buffers that `state` names, for the same rows as when vLLM last filled them."""
    model, rows = runner.model_state, batch.num_reqs
    tables: Any = enumerate(runner.block_tables.input_block_tables)
    if model.prefix_caching:  # a state moves on to the block that holds its last token
        moving = model._mamba_ctx
        latest = moving.compute_aligned_state_indices(batch.seq_lens, rows)
        tables = zip(moving.mamba_group_ids, latest, strict=True)
    for index, table in tables:
        for builder in (group.get_metadata_builder(0) for group in runner.attn_groups[index]):
            if not hasattr(builder, "spec_state_indices_tensor"):
                continue
            if builder.use_spec_decode:
                builder.spec_state_indices_tensor[:rows] = table[:rows, : builder.num_spec + 1]
                accepted = builder.num_accepted_tokens[:rows]
                torch.index_select(
                    model.num_accepted_tokens_gpu, 0, batch.idx_mapping, out=accepted
                )
            else:
                builder.non_spec_state_indices_tensor[:rows] = table[:rows, 0]


def tokens_each(module: Any) -> int | None:
    """The tokens of every request in the running step, or None if the block cannot serve it."""
    step = _metadata(module)
    if step is None or step.num_prefills:
        return None
    each = step.uniform_spec_sequence_length if step.num_spec_decodes else 1
    served = (
        each and each <= MOST_TOKENS_EACH and len(_slots(step)) * each == step.num_actual_tokens
    )
    return each if served else None


def _metadata(module: Any) -> Any:
    """None while vLLM profiles its memory."""
    return (get_forward_context().attn_metadata or {}).get(module.prefix)


def _slots(step: Any) -> Tensor:
    """With drafts, even a step of one token each is a verify step: it follows accepted tokens."""
    if step.num_spec_decodes:
        return step.spec_state_indices_tensor
    return step.non_spec_state_indices_tensor[:, None]
