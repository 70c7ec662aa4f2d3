"""One `Fusion` per file."""

from fusedlib.errors import InputError
from fusedlib.fusions import (
    fp8_linear,
    grouped_topk,
    mla_norm_quant,
    qk_norm_rope,
    rms_norm_quant,
    rope,
    rope_cache,
    silu_mul_quant,
)
from fusedlib.fusions.fusion import Case, Fusion
from fusedlib.loading import load

FUSIONS = {
    module.FUSION.name: module.FUSION
    for module in (
        rms_norm_quant,
        rope,
        grouped_topk,
        qk_norm_rope,
        mla_norm_quant,
        rope_cache,
        silu_mul_quant,
        fp8_linear,
    )
}

__all__ = ["FUSIONS", "Case", "Fusion", "find_fusion"]


def find_fusion(fusion: str | Fusion) -> Fusion:
    """A built-in fusion by its name, or a user's own: the value, or "module:NAME"."""
    if isinstance(fusion, str) and ":" in fusion:
        if not isinstance(found := load(fusion), Fusion):
            raise InputError(f"{fusion} is a {type(found).__name__}, not a Fusion")
        return found
    if isinstance(fusion, Fusion):
        return fusion
    if not isinstance(fusion, str) or fusion not in FUSIONS:
        known = ", ".join(FUSIONS)
        raise InputError(f"fusion must be one of {known}, or module:NAME; got {fusion!r}")
    return FUSIONS[fusion]
