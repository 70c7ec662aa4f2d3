"""Fused Triton kernels for LLM inference, and the evidence for switching them on.

Names load on first use, so importing the package does not import torch.
"""

import sys
import warnings
from importlib import import_module
from typing import Any

__version__ = "0.1.0"

warnings.filterwarnings("ignore", "IProgress not found")  # tqdm's text bars need no widgets

if sys.modules.get("IPython"):
    import_module("fusedlib.report.display").register()

_HOMES = {
    "rms_norm_quant": "ops",
    "mla_norm_quant": "ops",
    "rope": "ops",
    "rope_": "ops",
    "qk_norm_rope": "ops",
    "qk_norm_rope_": "ops",
    "grouped_topk": "ops",
    "rope_cache_": "ops",
    "silu_mul_quant": "ops",
    "fp8_linear": "ops",
    "linear": "ops",
    "decode_attention": "ops",
    "experts": "ops",
    "Weight": "reference.weights",
    "Norm": "reference.weights",
    "choose_backend": "ops",
    "Quantized": "reference.formats",
    "rope_table": "reference.rope_table",
    "rope_table_for": "reference.rope_table",
    "Case": "fusions",
    "Fusion": "fusions",
    "FUSIONS": "fusions",
    "check": "results",
    "measure": "results",
    "inputs": "study.diagnosis",
    "FusionPass": "plugins.compile",
    "fuse_model": "plugins.transformers",
    "compare_servers": "study.servers",
    "load_run": "evidence.run",
    "audit": "report.audit",
    "FusedlibError": "errors",
    "InputError": "errors",
    "Unavailable": "errors",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'fusedlib' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"fusedlib.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
