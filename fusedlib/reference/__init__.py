"""Plain PyTorch: the definition of each op.

Each function takes its public op's arguments, with one leading token dimension, and checks none of
them. `precision=torch.float64` makes it the oracle: the roundings that the op defines stay, and
all other arithmetic is exact for our purposes.
"""

from fusedlib.reference.activation import silu_mul_quant
from fusedlib.reference.cache import rope_cache_
from fusedlib.reference.linear import fp8_linear
from fusedlib.reference.norm import mla_norm_quant, rms_norm, rms_norm_quant
from fusedlib.reference.rotary import qk_norm_rope, qk_norm_rope_, rope, rope_
from fusedlib.reference.routing import grouped_topk

__all__ = [
    "fp8_linear",
    "grouped_topk",
    "mla_norm_quant",
    "qk_norm_rope",
    "qk_norm_rope_",
    "rms_norm",
    "rms_norm_quant",
    "rope",
    "rope_",
    "rope_cache_",
    "silu_mul_quant",
]
