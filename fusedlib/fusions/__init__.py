"""One `Fusion` per file."""

from fusedlib.errors import InputError
from fusedlib.fusions import grouped_topk, mla_norm_quant, qk_norm_rope, rms_norm_quant, rope
from fusedlib.fusions.fusion import Case, Fusion

FUSIONS = {
    module.FUSION.name: module.FUSION
    for module in (rms_norm_quant, rope, grouped_topk, qk_norm_rope, mla_norm_quant)
}

__all__ = ["FUSIONS", "Case", "Fusion", "find_fusion"]


def find_fusion(fusion: str | Fusion) -> Fusion:
    if isinstance(fusion, Fusion):
        return fusion
    if fusion not in FUSIONS:
        raise InputError(f"fusion must be one of {', '.join(FUSIONS)}; got {fusion!r}")
    return FUSIONS[fusion]
