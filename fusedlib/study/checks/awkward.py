"""Awkward inputs: transforms that any fusion gets, one for each way that kernels go wrong."""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from fusedlib.fusions.fusion import Awkward, Case, Fusion, Inputs
from fusedlib.fusions.judges import Finding, within
from fusedlib.reference.formats import round_up
from fusedlib.reference.rope_table import rope_table
from fusedlib.reference.weights import Norm

HUGE_OFFSET = 2**31
_LONG_TABLE = 70_000


def _embedded(before: int, after: int) -> Callable[[Tensor], Tensor]:
    """The same rows as a slice of a wider buffer of NaN, which poisons any stray read."""

    def embed(x: Tensor) -> Tensor:
        buffer = torch.nn.functional.pad(x, (before, after), value=torch.nan)
        return buffer[..., before : before + x.shape[-1]]

    return embed


def _far_apart(x: Tensor) -> Tensor:
    """The last row starts 2**31 elements in. On the CPU, only written pages take memory."""
    torch.cuda.empty_cache()  # or buffers of other dtypes would pile up
    row, gaps = x[0].contiguous(), len(x) - 1  # the first dimension need not be the tokens
    stride = round_up(-(-HUGE_OFFSET // max(gaps, 2)), 128)
    buffer = x.new_empty(gaps * stride + row.numel())
    return buffer.as_strided(x.shape, (stride, *row.stride())).copy_(x)


def _filled(value: float) -> Callable[[Tensor], Tensor]:
    """Row 0 holds only this value, and row 1 holds it in its first half."""

    def fill(x: Tensor) -> Tensor:
        held = torch.nan if x.itemsize == 1 and value == torch.inf else value  # e4m3 has none
        x[:1] = held
        x[1:2][..., : x.shape[-1] // 2] = held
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


def _negated(weight: Tensor) -> Tensor:
    """Every third weight times -2, so that Gemma's 1 + weight turns negative too."""
    _scaled(-2, weight[..., ::3])
    return weight


def _negated_norms(inputs: Inputs) -> Inputs:
    def negated(norm: Norm) -> Norm:
        return norm._replace(weight=_negated(norm.weight + norm.gemma) - int(norm.gemma))

    return {name: negated(norm) for name, norm in inputs.items() if isinstance(norm, Norm)}


def _past_the_table(inputs: Inputs) -> Inputs:
    inputs["positions"][-1] = len(inputs["table"])
    return inputs


@lru_cache(2)
def _long_table(rotary_dim: int, device: torch.device) -> Tensor:
    return rope_table(rotary_dim, _LONG_TABLE, base=1e6, device=device)


def _at_the_ends(inputs: Inputs) -> Inputs:
    """The last and first rows of a table that 16 bits cannot index, and one between."""
    positions, table = inputs["positions"][:3], inputs["table"]
    positions.copy_(positions.new_tensor([_LONG_TABLE - 1, 0, 40_001])[: len(positions)])
    if "offsets" in inputs:
        inputs["offsets"][:3] = positions // 3
        positions -= inputs["offsets"][:3]
    return {"table": _long_table(table.shape[1], table.device)}


def _large_gates(x: Tensor) -> Tensor:
    """Past 88, where float32's exp overflows. Negative ones stay, or right results underflow."""
    gate, up = x.chunk(2, -1)
    return torch.cat([gate.maximum(gate * 128), up], -1)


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
_ENDS = Awkward(
    "first and far positions",
    "a position is narrowed to 16 bits, or the table's first or last row is not served",
    tokens=3,
    edit=_at_the_ends,
    suits=lambda case: case.params.get("rotary_dim") != 0,
)
_NEGATIVE = Awkward(
    "negative weights", "a weight's sign is lost: trained norms have both", weights=_negated
)
_NEGATIVE_NORM = Awkward("negative norm weights", _NEGATIVE.suspect, edit=_negated_norms)
_SECOND_CALL = Awkward(
    "second call",
    "every call returns the same buffer: allocate the outputs in each call, in an adapter too",
    again=True,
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
    "linear": (replace(_NEGATIVE_NORM, suits=lambda case: case.params.get("norm", False)),),
    "experts": (_NEGATIVE_NORM,),
    "gated_delta": (_NEGATIVE_NORM,),
    "rope": (_OUTSIDE, _ENDS),
    "qk_norm_rope": (_OUTSIDE, _ENDS),
    "rope_cache": (_ENDS,),
    "decode_attention": (_ENDS,),
    "silu_mul_quant": (
        Awkward(
            "large gates",
            "exp(gate) overflows, or the gate is clamped: use gate / (1 + exp(-gate))",
            _large_gates,
            suits=lambda case: case.params.get("gated", True),
        ),
    ),
    "grouped_topk": (
        Awkward(
            "odd expert count",  # "odd width" has groups, which such a kernel need not take
            "the experts that pad a block take part: load them as -inf",
            params={"experts": 105},
            suits=lambda case: "num_groups" not in case.params and case.params["top_k"] <= 105,
        ),
        Awkward(
            "negative logits",
            "the softmax's maximum starts from 0: start from -inf",
            lambda logits: logits - 128,
            suits=lambda case: case.params["scoring"] == "softmax",
        ),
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
ANY_KERNEL = (_NEGATIVE, _SECOND_CALL)
"""Further inputs for users' kernels, whatever the fusion."""


def every_input(fusion: Fusion) -> dict[str, Awkward]:
    """All that a user's kernel for this fusion may be given, by name."""
    further = *ANY_KERNEL, *TARGETED.get(fusion.name, ())
    return {a.name: a for a in (*AWKWARD, *further, *fusion.awkward)}
