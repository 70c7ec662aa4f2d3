"""What each block reads: views of an engine's weights and cache.

A `multiplier` scales a block's output before the residual add, as in Granite. A norm `after`
normalises that output first, as in Gemma 3.
"""

from typing import Any, NamedTuple

from torch import Tensor

from fusedlib.reference.weights import Norm, Weight


class Attention(NamedTuple):
    """Grouped-query attention. The rows of `qkv` are the query heads, then the keys and values."""

    norm: Norm
    qkv: Weight
    output: Weight
    heads: int
    kv_heads: int
    scale: float
    table: Tensor
    style: str = "neox"
    q_norm: Norm | None = None
    k_norm: Norm | None = None
    multiplier: float = 1.0
    after: Norm | None = None
    window: int | None = None
    sinks: Tensor | None = None
    gated: bool = False
    """Each query head's rows are followed by those of its output's gate, as in Qwen3.5."""


class Mlp(NamedTuple):
    """A SwiGLU or GeGLU MLP."""

    norm: Norm
    gate_up: Weight
    down: Weight
    multiplier: float = 1.0
    after: Norm | None = None
    activation: str = "silu"


class Moe(NamedTuple):
    """Routed SwiGLU experts."""

    norm: Norm
    router: Weight
    routing: dict[str, Any]
    """The keywords of `grouped_topk`."""
    gate_up: Weight
    down: Weight
    shared: tuple[Weight, Weight] | None = None
    """The gate_up and down of an MLP that every token passes through."""
    multiplier: float = 1.0
    shared_gate: Weight | None = None
    """One row, whose sigmoid multiplies the shared MLP's output."""
    activation: dict[str, Any] | None = None
    """The keywords of `experts` for any activation but plain SwiGLU."""


class PagedCache(NamedTuple):
    """One layer's KV cache and this step's place in it, as `decode_attention` takes them.

    A step may hold several tokens of each sequence, as long as all have the same number.
    """

    keys: Tensor
    values: Tensor
    block_table: Tensor
    lengths: Tensor
    k_scale: Tensor | None = None
    v_scale: Tensor | None = None
