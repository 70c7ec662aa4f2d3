"""What each block reads: views of an engine's weights and cache.

A `multiplier` scales a block's output before the residual add, as in Granite.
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


class Mlp(NamedTuple):
    """A SwiGLU MLP."""

    norm: Norm
    gate_up: Weight
    down: Weight
    multiplier: float = 1.0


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


class PagedCache(NamedTuple):
    """One layer's KV cache and this step's place in it, as `decode_attention` takes them."""

    keys: Tensor
    values: Tensor
    block_table: Tensor
    lengths: Tensor
    k_scale: Tensor | None = None
    v_scale: Tensor | None = None
