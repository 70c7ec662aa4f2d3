"""Every op on shapes that no launch rule was tuned on: in float16, strided, and at odd widths."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import torch

from fusedlib.arguments import count
from fusedlib.errors import Unavailable
from fusedlib.evidence.files import reserved
from fusedlib.evidence.fingerprint import built_in_hashes
from fusedlib.evidence.kernel_records import COMPILED, LAYOUTS, OURS, Bench
from fusedlib.evidence.run import Run
from fusedlib.fusions.fusion import Case
from fusedlib.ops.catalog import FUSIONS
from fusedlib.ops.fp8_linear import KERNEL_TOKENS
from fusedlib.peers.inductor import one_graph_per_shape
from fusedlib.study.benchmarks.bench import ROUNDS, Contest, bench
from fusedlib.study.benchmarks.timing import copy_bandwidth
from fusedlib.study.environment import environment, interpreted
from fusedlib.study.gpu_lock import gpu_turn

TOKENS = (3, 50, 12000)

_ODD_HEADS = {"head_dim": 82, "rotary_dim": 38}
_SHAPES: dict[str, tuple[dict[str, int], dict[str, int]]] = {
    "rms_norm_quant": ({"width": 2880}, {"width": 2881}),
    "rope": ({"q_heads": 28, "k_heads": 4}, _ODD_HEADS),
    "grouped_topk": ({"experts": 384, "num_groups": 1, "topk_groups": 1}, {"experts": 383}),
    "qk_norm_rope": ({"q_heads": 24, "kv_heads": 4}, _ODD_HEADS),
    "mla_norm_quant": ({"q_width": 2048}, {"q_width": 2049, "kv_width": 511}),
    "rope_cache": ({"q_heads": 28, "kv_heads": 4}, _ODD_HEADS),
    "silu_mul_quant": ({"width": 11008}, {"width": 11009}),
    "fp8_linear": ({"outputs": 11008, "depth": 2880}, {"outputs": 11009, "depth": 2881}),
}
"""What replaces the sizes of each fusion's first case, and what then makes them odd."""
_NARROW = {"grouped_topk": {"float32": False}}


def measure_layouts(
    tokens: Sequence[int] = TOKENS, *, jobs: int = 1, out: Path | None = None, command: str = ""
) -> Run:
    """Time each op as a function and as a graph that torch.compile made of it."""
    sizes, jobs = sorted({count("tokens", size, 1) for size in tokens}), count("jobs", jobs, 1)
    with reserved(out):
        if not torch.cuda.is_available() or interpreted():
            raise Unavailable("timing needs a GPU")
        timings = bench(list(points(sizes)), jobs)
        with gpu_turn(timed=True):
            measured = Bench(copy_bandwidth(ROUNDS), timings)
        made = environment(command or f"measure_layouts({sizes})", 0)
        run = Run(LAYOUTS, made, built_in_hashes(_SHAPES), bench=measured)
        if out:
            run.save(out)
    return run


def points(sizes: Sequence[int]) -> Iterator[Contest]:
    for name, (shape, odd) in _SHAPES.items():
        fusion = replace(FUSIONS[name], peers=dict)
        op, params = fusion.in_place or fusion.op, {**fusion.cases[0].params, **shape}
        kernels: dict[str, Any] = {OURS: op, COMPILED: _Compiled(op)}
        layouts = [
            ("packed", params, torch.bfloat16, "plain"),
            ("float16", params | _NARROW.get(name, {}), torch.float16, "plain"),
            ("strided", params, torch.bfloat16, "strided"),
            ("odd width", params | odd, torch.bfloat16, "plain"),
        ]
        for size in sizes:
            if name != "fp8_linear" or size <= KERNEL_TOKENS:
                for label, given, dtype, awkward in layouts:
                    yield Contest(
                        fusion, kernels, Case(name, given, label), size, dtype, 0, awkward
                    )


@dataclass(frozen=True)
class _Compiled:
    """Unlike a compiled function, it can be sent to another process."""

    op: Callable[..., Any]

    def __call__(self, **inputs: Any) -> Any:
        with one_graph_per_shape():
            return _compile(self.op)(**inputs)


@cache
def _compile(op: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(op, fullgraph=True, dynamic=False)
