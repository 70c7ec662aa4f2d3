"""A decoder layer's decode step, as blocks that every engine calls.

Each block maps the residual stream x [tokens, hidden] to the next one. On a GPU with programmatic
dependent launch (PDL), each kernel starts while the one before it ends, and loads its weights
then. So no kernel of the step may write the weights, block table, lengths or positions.

Under tensor parallelism, pass the engine's `all_reduce`: a block then returns
x + all_reduce(its own output).
"""

from fusedlib.layers.blocks import attention_block, mlp_block, moe_block
from fusedlib.layers.delta import Delta, DeltaState, delta_block
from fusedlib.layers.weights import Attention, Mlp, Moe, PagedCache

__all__ = [
    "Attention", "Delta", "DeltaState", "Mlp", "Moe", "PagedCache", "attention_block",
    "delta_block", "mlp_block", "moe_block",
]  # fmt: skip
