"""The public functions: they check arguments, register with torch and pick a back end.

They serve inference: no gradient flows through them.
"""

from fusedlib.ops.activation import silu_mul_quant
from fusedlib.ops.cache import rope_cache_
from fusedlib.ops.decode_attention import decode_attention
from fusedlib.ops.dispatch import BACKENDS, calls, choose_backend
from fusedlib.ops.experts import experts
from fusedlib.ops.fp8_linear import fp8_linear
from fusedlib.ops.linear import linear
from fusedlib.ops.norm import mla_norm_quant, rms_norm_quant
from fusedlib.ops.rotary import qk_norm_rope, qk_norm_rope_, rope, rope_
from fusedlib.ops.routing import grouped_topk

__all__ = [
    "BACKENDS",
    "calls",
    "choose_backend",
    "decode_attention",
    "experts",
    "fp8_linear",
    "grouped_topk",
    "linear",
    "mla_norm_quant",
    "qk_norm_rope",
    "qk_norm_rope_",
    "rms_norm_quant",
    "rope",
    "rope_",
    "rope_cache_",
    "silu_mul_quant",
]
