"""The benchmark of the torch.compile pass: one FP8 block, compiled with it and without it."""

import multiprocessing
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fusedlib import ops
from fusedlib.arguments import count
from fusedlib.errors import FusedlibError, InputError, Unavailable
from fusedlib.evidence.files import reserved
from fusedlib.evidence.fingerprint import built_in_hashes
from fusedlib.evidence.kernel_records import OURS, Bench, Timing
from fusedlib.evidence.run import Run
from fusedlib.reference.rope_table import rope_table
from fusedlib.study.benchmarks.timing import Graph, copy_bandwidth, time_graphs
from fusedlib.study.environment import environment, interpreted
from fusedlib.study.gpu_lock import gpu_turn

NAME = "compiled_block"
TOKENS = (1, 4, 16, 64, 256, 1024, 4096, 16384)
MAX_TOKENS = 32768
ROUNDS = 40
SITES = {"rms_norm_quant": 2, "qk_norm_rope": 2}

_DISAGREEMENT = 0.1
"""Of an output's norm. Reordered roundings flip a few FP8 codes; a wrong op gives about 1."""


class Block(nn.Module):
    """Qwen3 in plain PyTorch, from one attention's output to the next one's q, k and v.

    That is the piece which a server compiles. The default sizes are Qwen3-14B's.
    """

    def __init__(
        self,
        width: int = 5120,
        inner: int = 17408,
        heads: Sequence[int] = (40, 8, 8),
        dim: int = 128,
    ) -> None:
        super().__init__()
        self.dim, self.widths = dim, [number * dim for number in heads]
        self.output, self.qkv = _Linear(self.widths[0], width), _Linear(width, sum(self.widths))
        self.gate_up, self.down = _Linear(width, 2 * inner), _Linear(inner, width)
        self.norms = nn.ModuleList(_Norm(size) for size in (width, width, dim, dim))
        self.table = nn.Buffer(rope_table(dim, MAX_TOKENS, 1e6).bfloat16())

    def forward(self, positions: Tensor, attended: Tensor, residual: Tensor) -> tuple[Tensor, ...]:
        residual = residual + self.output(attended)
        gate, up = self.gate_up(self.norms[0](residual)).chunk(2, -1)
        residual = residual + self.down(functional.silu(gate) * up)
        q, k, v = self.qkv(self.norms[1](residual)).split(self.widths, -1)
        cos, sin = self.table[positions][:, None].chunk(2, -1)

        def turn(x: Tensor, norm: nn.Module) -> Tensor:
            low, high = norm(x.unflatten(-1, (-1, self.dim))).chunk(2, -1)
            return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)

        return turn(q, self.norms[2]), turn(k, self.norms[3]), v, residual

    def inputs(self, tokens: int) -> tuple[Tensor, ...]:
        like: Any = {"dtype": torch.bfloat16, "device": self.table.device}
        rows = [torch.randn(tokens, size, **like) for size in self.output.codes.shape[::-1]]
        return torch.arange(tokens, device=self.table.device), *rows


class _Norm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Buffer((1 + 0.1 * torch.randn(width)).bfloat16())

    def forward(self, x: Tensor) -> Tensor:
        h = x.float()
        return self.weight * (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


class _Linear(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.codes = nn.Buffer(torch.randn(outputs, inputs).to(torch.float8_e4m3fn))
        self.scales = nn.Buffer(torch.full((1, outputs), inputs**-0.5))

    def forward(self, x: Tensor) -> Tensor:
        scales = (x.abs().amax(-1, keepdim=True).float() / 448).clamp(min=1e-12)
        codes = (x.float() / scales).clamp(-448, 448).to(torch.float8_e4m3fn)
        return torch._scaled_mm(codes, self.codes.t(), scales, self.scales, out_dtype=x.dtype)


def measure_block(
    options: dict[str, Any],
    tokens: Sequence[int] = TOKENS,
    *,
    jobs: int = 1,
    out: Path | None = None,
    command: str = "",
) -> Run:
    """Time the block with a FusionPass's `options` and with none, compiled anew for each size.

    `jobs` processes share the compiling.
    """
    sizes = sorted({count("tokens", size, 1) for size in tokens})
    if not sizes or sizes[-1] > MAX_TOKENS:
        raise InputError(f"tokens must be one or more counts up to {MAX_TOKENS}; got {sizes}")
    jobs = min(count("jobs", jobs, 1), len(sizes))
    with reserved(out):
        usable = torch.cuda.is_available() and not torch.version.hip and not interpreted()
        if not usable or torch.cuda.get_device_capability() < (8, 9):
            raise Unavailable("timing the block needs an NVIDIA GPU with FP8 (capability 8.9)")
        work = partial(_time_sizes, options)
        with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
            others = pool.map(work, [sizes[i::jobs] for i in range(1, jobs)])
            shares = [work(sizes[::jobs]), *others]
        timings = sorted((timing for share in shares for timing in share), key=lambda t: t.tokens)
        with gpu_turn(timed=True):
            bench = Bench(copy_bandwidth(15), timings)
        made = environment(command or f"measure_block(FusionPass().options, {sizes})", 0)
        run = Run(NAME, made, built_in_hashes(["compile", *SITES]), bench=bench)
        if out:
            run.save(out)
    return run


@torch.no_grad()
@torch._dynamo.config.patch(recompile_limit=256)  # each size of each arm is a graph
def _time_sizes(options: dict[str, Any], sizes: Sequence[int]) -> list[Timing]:
    torch.manual_seed(0)
    with gpu_turn(timed=False):
        with torch.device("cuda"):
            block = Block()
        compile = partial(torch.compile, block, fullgraph=True, dynamic=False)
        arms = {OURS: compile(options=options), "inductor": compile()}
        given = [block.inputs(size) for size in sizes]
        for inputs in given:
            _check(arms, inputs)
    timings = []
    with gpu_turn(timed=True):
        for size, inputs in zip(sizes, given, strict=True):
            repeats = max(1, min(8, 4096 // size))
            graphs = {name: Graph([partial(arm, *inputs)] * repeats) for name, arm in arms.items()}
            us = {
                name: (t / repeats).round(3).tolist()
                for name, t in time_graphs(graphs, ROUNDS).items()
            }
            weights = [t for t in block.buffers() if t is not block.table]
            least = sum(t.nbytes for t in (*weights, *inputs, *arms[OURS](*inputs)))
            timings.append(Timing("Qwen3-14B fp8_per_token", size, "alone", least, us))
    return timings


def _check(arms: dict[str, Any], inputs: Sequence[Tensor]) -> None:
    """Our kernels run in our arm alone, and the arms agree."""
    outputs = {}
    for name, arm in arms.items():
        before = ops.calls.copy()
        outputs[name] = arm(*inputs)
        ran = {fusion: (ops.calls - before)[fusion, "triton"] for fusion in SITES}
        if ran != {fusion: sites * (name == OURS) for fusion, sites in SITES.items()}:
            raise FusedlibError(f"the {name} arm launched {ran} at {len(inputs[0])} tokens")
    for ours, theirs in zip(*outputs.values(), strict=True):
        apart = float((ours - theirs).float().norm() / theirs.float().norm())
        if not apart < _DISAGREEMENT:
            raise FusedlibError(f"the arms differ by {apart:.0%} at {len(inputs[0])} tokens")
