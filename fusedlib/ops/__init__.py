"""One folder for each op: its public function, `reference.py`, `kernel.py` and `cases.py`.

The ops serve inference: no gradient flows through them.
"""

from collections import Counter
from collections.abc import Callable
from importlib import import_module
from typing import Any

OPS = {
    "rms_norm_quant": ["rms_norm_quant", "rms_norm"],
    "rope": ["rope", "rope_"],
    "grouped_topk": ["grouped_topk"],
    "qk_norm_rope": ["qk_norm_rope", "qk_norm_rope_"],
    "mla_norm_quant": ["mla_norm_quant"],
    "rope_cache": ["rope_cache_"],
    "silu_mul_quant": ["silu_mul_quant", "quantize"],
    "fp8_linear": ["fp8_linear"],
    "linear": ["linear"],
    "decode_attention": ["decode_attention"],
    "experts": ["experts"],
    "gated_delta": ["gated_delta"],
}
"""Each op's folder, which is its fusion's name, and its public functions."""
FOLDERS = {function: folder for folder, functions in OPS.items() for function in functions}

calls: Counter[tuple[str, str]] = Counter()
"""Executions by (fusion, back end). A CUDA graph counts once, when it is captured."""


def find(function: str, file: str = "") -> Callable[..., Any]:
    """A public function by its name, or its namesake in the op's "reference" or "kernel" file."""
    return getattr(import_module(f"{__name__}.{FOLDERS[function]}.{file}".rstrip(".")), function)
