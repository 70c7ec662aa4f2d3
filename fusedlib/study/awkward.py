"""Awkward inputs: transforms that any fusion gets, one for each way that kernels go wrong."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fusedlib.fusions.fusion import Case, Fusion, Inputs

HUGE_STRIDE = 2**30


@dataclass(frozen=True)
class Awkward:
    name: str
    suspect: str = ""
    """What is probably wrong with a kernel that passes on plain input and fails on this."""
    rows: Callable[[Tensor], Tensor] | None = None
    """Applied to each activation."""
    weights: Callable[[Tensor], Tensor] | None = None
    tokens: int | None = None
    dtype: torch.dtype | None = None
    odd: bool = False

    def inputs(
        self,
        fusion: Fusion,
        case: Case,
        tokens: int,
        dtype: torch.dtype,
        device: torch.device,
        seed: int = 0,
    ) -> Inputs:
        """The same inputs on every call. The caller's random state is left alone."""
        if self.odd:
            case = replace(case, params={**case.params, **fusion.odd_sizes})
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            torch.manual_seed(seed)
            inputs = fusion.inputs(case, self.count(tokens), self.dtype or dtype, device)
        for names, change in ((fusion.activations, self.rows), (fusion.weights, self.weights)):
            if change:
                inputs |= {n: change(inputs[n]) for n in names if inputs.get(n) is not None}
        return inputs

    def count(self, tokens: int) -> int:
        return tokens if self.tokens is None else self.tokens

    def applies(self, fusion: Fusion) -> bool:
        return bool(fusion.odd_sizes if self.odd else fusion.weights if self.weights else True)


def _embedded(before: int, after: int) -> Callable[[Tensor], Tensor]:
    """The same rows as a slice of a wider buffer of NaN, which poisons any stray read."""

    def embed(x: Tensor) -> Tensor:
        buffer = torch.nn.functional.pad(x, (before, after), value=torch.nan)
        return buffer[..., before : before + x.shape[-1]]

    return embed


def _far_apart(x: Tensor) -> Tensor:
    """Rows 2**30 elements apart. On the CPU, only the pages that are written take memory."""
    row = x[0].contiguous()
    buffer = x.new_empty((len(x) - 1) * HUGE_STRIDE + row.numel())
    return buffer.as_strided(x.shape, (HUGE_STRIDE, *row.stride())).copy_(x)


def _filled(value: float) -> Callable[[Tensor], Tensor]:
    """Row 0 holds only this value, and row 1 holds it in its first half."""

    def fill(x: Tensor) -> Tensor:
        x[0], x[1, ..., : x.shape[-1] // 2] = value, value
        return x

    return fill


def _with_outlier(x: Tensor) -> Tensor:
    x[..., -1] *= 200
    return x


PLAIN = Awkward("plain")
AWKWARD = (
    PLAIN,
    Awkward("one token", "a size of 1 is specialised or squeezed away", tokens=1),
    Awkward("empty", "no guard for a batch of zero tokens", tokens=0),
    Awkward("strided", "rows are assumed to be packed: use the row stride", _embedded(64, 64)),
    Awkward("misaligned", "vector accesses assume aligned rows", _embedded(1, 2)),
    Awkward("huge offsets", "row * stride wraps at 2**31: use 64 bits", _far_apart, tokens=3),
    Awkward("odd width", "a mask is missing, or a padded width is used as the real one", odd=True),
    Awkward("zero rows", "a division by zero, or ties with no rule", _filled(0.0), tokens=3),
    Awkward("NaN rows", "NaN is lost, or leaks out of its row", _filled(torch.nan), tokens=3),
    Awkward("infinite rows", "infinity is lost, or leaks out", _filled(torch.inf), tokens=3),
    Awkward("outliers", "the last column is missed, or codes do not saturate", _with_outlier),
    Awkward("tiny values", "eps is dropped or misplaced", lambda x: x.mul_(2.0**-10)),
    Awkward(
        "large float16",
        "arithmetic overflows in a 16-bit type: widen to float32 after the load",
        lambda x: x.mul_(512),
        dtype=torch.float16,
    ),
    Awkward("float32", "a 16-bit dtype is assumed", dtype=torch.float32),
    Awkward("mixed dtypes", "weights are read in the activations' dtype", weights=Tensor.float),
)
