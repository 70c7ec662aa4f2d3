"""Fused Triton kernels for LLM inference, and the evidence for switching them on.

Names load on first use, so importing the package does not import torch.
"""

import sys
import warnings
from importlib import import_module
from typing import Any

from fusedlib.ops import FOLDERS

__version__ = "0.1.0"

warnings.filterwarnings("ignore", "IProgress not found")  # tqdm's text bars need no widgets

if sys.modules.get("IPython"):
    import_module("fusedlib.report.display").register()

_HOMES = {
    **{function: f"ops.{folder}" for function, folder in FOLDERS.items()},
    "choose_backend": "ops.dispatch",
    "Quantized": "reference.formats",
    "Weight": "reference.weights",
    "Norm": "reference.weights",
    "rope_table": "reference.rope_table",
    "rope_table_for": "reference.rope_table",
    "Awkward": "fusions",
    "Case": "fusions",
    "Fusion": "fusions",
    "FUSIONS": "ops.catalog",
    "check": "results",
    "measure": "results",
    "inputs": "study.checks.diagnosis",
    "FusionPass": "plugins.compile",
    "fuse_model": "plugins.transformers",
    "compare_servers": "study.serving.servers",
    "load_run": "evidence.run",
    "advise": "advice",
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
