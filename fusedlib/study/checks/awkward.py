"""Awkward inputs: transforms that any fusion gets, one for each way that kernels go wrong."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fusedlib.fusions.fusion import Case, Fusion, Inputs
from fusedlib.fusions.judges import Finding, within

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
    params: Mapping[str, Any] = field(default_factory=dict)
    """These replace the case's own."""
    edit: Callable[[Inputs], Inputs] = dict
    """Returns arguments that replace the generated ones."""
    builds_on: str = "plain"
    """A kernel that fails on that input fails on this too, so `suspect` then means nothing."""
    suits: Callable[[Case], bool] = lambda _: True
    judge: Callable[[Fusion, Any, Inputs], Finding] | None = None
    """A stricter test, beside the fusion's own."""
    refusable: bool = False
    """Raising ValueError or IndexError is a right answer too."""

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
        case = replace(case, params=self.params_for(fusion, case))
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            torch.manual_seed(seed)
            inputs = fusion.inputs(case, self.count(tokens), self.dtype or dtype, device)
        return self.changed(fusion, inputs)

    def changed(self, fusion: Fusion, inputs: Inputs) -> Inputs:
        for names, change in ((fusion.activations, self.rows), (fusion.weights, self.weights)):
            if change:
                inputs |= {n: change(inputs[n]) for n in names if inputs.get(n) is not None}
        return inputs | self.edit(inputs)

    def params_for(self, fusion: Fusion, case: Case) -> dict[str, Any]:
        return {**case.params, **(fusion.odd_sizes if self.odd else {}), **self.params}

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
    torch.cuda.empty_cache()  # or buffers of other dtypes would pile up
    row = x[0].contiguous()
    buffer = x.new_empty((len(x) - 1) * HUGE_STRIDE + row.numel())
    return buffer.as_strided(x.shape, (HUGE_STRIDE, *row.stride())).copy_(x)


def _filled(value: float) -> Callable[[Tensor], Tensor]:
    """Row 0 holds only this value, and row 1 holds it in its first half."""

    def fill(x: Tensor) -> Tensor:
        held = torch.nan if x.itemsize == 1 and value == torch.inf else value  # e4m3 has none
        x[:1], x[1:2, ..., : x.shape[-1] // 2] = held, held
        return x

    return fill


def _scaled(factor: float, x: Tensor) -> Tensor:
    """In place. FP8 has no arithmetic of its own, and saturates here."""
    if x.itemsize > 1:
        return x.mul_(factor)
    limit = torch.finfo(x.dtype).max
    return x.copy_((x.float() * factor).clamp(-limit, limit))


def _with_outlier(x: Tensor) -> Tensor:
    _scaled(200, x[..., -1])
    return x


def _past_the_table(inputs: Inputs) -> Inputs:
    inputs["positions"][-1] = len(inputs["table"])
    return inputs


def _on_ties(inputs: Inputs) -> Inputs:
    """Rows of ones with no eps, so that the weight reaches the quantiser unchanged."""
    x = inputs["x"].fill_(1)
    if inputs["quant"] == "mxfp4":
        ties = [6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5]
    else:
        ties = [17, 19, 21, 23, 124, 1.0625, 1.1875, 1.9375]
        inputs["scale"].fill_(1)
    if "residual" in inputs:
        inputs["residual"].zero_()
    return {"eps": 0.0, "weight": x.new_tensor(ties)[torch.arange(x.shape[1]) % len(ties)]}


def _same_codes(fusion: Fusion, result: Any, inputs: Inputs) -> Finding:
    return within("codes", result.codes(), fusion.reference(**inputs).codes(), 0.0)


def _bias_decides(low: float, high: float, inputs: Inputs) -> Inputs:
    bias = inputs["bias"]
    inputs["logits"].zero_()
    return {"bias": torch.linspace(low, high, len(bias), device=bias.device)}


def _biased(case: Case) -> bool:
    return "bias_mean" in case.params


_LOST = "is lost (tl.max and tl.maximum skip NaN), leaks out of its row, or upsets a ranking"

PLAIN = Awkward("plain")
AWKWARD = (
    PLAIN,
    Awkward("one token", "a size of 1 is specialised or squeezed away", tokens=1),
    Awkward("empty", "no guard for a batch of zero tokens", tokens=0),
    Awkward("strided", "rows are assumed to be packed: use the row stride", _embedded(64, 64)),
    Awkward(
        "misaligned", "vector accesses assume aligned rows", _embedded(1, 2), builds_on="strided"
    ),
    Awkward(
        "huge offsets",
        "row * stride wraps at 2**31: use 64 bits",
        _far_apart,
        tokens=3,
        builds_on="strided",
    ),
    Awkward("odd width", "a mask is missing, or a padded width is used as the real one", odd=True),
    Awkward("zero rows", "a division by zero, or ties with no rule", _filled(0.0), tokens=3),
    Awkward("NaN rows", f"NaN {_LOST}", _filled(torch.nan), tokens=3),
    Awkward(
        "infinite rows",
        f"infinity, or NaN made of it, {_LOST}",
        _filled(torch.inf),
        tokens=3,
        builds_on="NaN rows",
    ),
    Awkward("outliers", "the last column is missed, or codes do not saturate", _with_outlier),
    Awkward("tiny values", "eps is dropped or misplaced", partial(_scaled, 2.0**-10)),
    Awkward(
        "large float16",
        "arithmetic overflows in a 16-bit type: widen to float32 after the load",
        partial(_scaled, 512),
        dtype=torch.float16,
    ),
    Awkward("float32", "a 16-bit dtype is assumed", dtype=torch.float32),
    Awkward("mixed dtypes", "weights are read in the activations' dtype", weights=Tensor.float),
)

_OUTSIDE = Awkward(
    "position past the table",
    "positions are not compared with the table's length: give that token NaN, or raise",
    edit=_past_the_table,
    refusable=True,
)
TARGETED = {
    "rms_norm_quant": (
        Awkward(
            "unequal strides",
            "x and the residual are addressed with one stride: each has its own",
            edit=lambda inputs: {"x": _embedded(0, 64)(inputs["x"])},
            builds_on="strided",
            suits=lambda case: case.params.get("add", True),
        ),
        Awkward(
            "exact ties",
            "ties do not round to even",
            params={"width": 256},  # a power of two keeps the mean exact
            edit=_on_ties,
            suits=lambda case: case.quant in ("fp8_static", "mxfp4"),
            judge=_same_codes,
        ),
    ),
    "rope": (_OUTSIDE,),
    "qk_norm_rope": (_OUTSIDE,),
    "grouped_topk": (
        Awkward(
            "large bias",
            "the bias is narrowed to the logits' dtype: keep it in float32",
            params={"float32": False},
            edit=partial(_bias_decides, 7.0, 7.015),  # one value in bfloat16
            suits=_biased,
        ),
        Awkward(
            "equal scores",
            "ties have no rule: the lower index must win",
            edit=partial(_bias_decides, 0.0, 0.0),
            suits=_biased,
        ),
        Awkward(
            "negative bias",
            "dropped groups or chosen experts are masked with 0: use -inf",
            params={"bias_mean": -2.0},
            suits=_biased,
        ),
    ),
}
"""Further inputs for users' kernels, aimed at faults that only one fusion can have."""
