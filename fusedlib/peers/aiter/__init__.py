"""AMD's aiter, as a back end and as a peer: HIP on ROCm, Triton elsewhere."""

from torch import Tensor

from fusedlib.peers.aiter import norm, rotary, routing
from fusedlib.peers.aiter.library import load, on_rocm
from fusedlib.peers.calls import NormQuant, NormRope, Prepared, Rope, Routing, adapter, mla_adapter
from fusedlib.peers.loading import need
from fusedlib.reference.formats import Quantized

__all__ = ["ADAPTERS", "load"]


def _timed_norm_quant(call: NormQuant) -> Prepared[Quantized]:
    launch = norm.prepare(call)
    return lambda: launch()[0]


def _timed_qk_norm_rope(call: NormRope) -> Prepared[Tensor]:
    load()
    need(on_rocm(), "aiter's Triton kernel unpacks q, k and v, and copying back would handicap it")
    return rotary.prepare_qk_norm_rope(call)


ADAPTERS = {
    "rms_norm_quant": {"aiter": adapter(NormQuant.of, _timed_norm_quant)},
    "mla_norm_quant": {"aiter": mla_adapter(norm.prepare)},
    "rope": {"aiter": adapter(Rope, rotary.prepare_rope)},
    "qk_norm_rope": {"aiter": adapter(NormRope, _timed_qk_norm_rope)},
    "grouped_topk": {"aiter": adapter(Routing, routing.prepare)},
}
