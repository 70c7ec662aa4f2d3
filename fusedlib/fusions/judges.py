"""Judging an output against the oracle's, in units that suit its format.

Every allowance is a count of roundings that an honest kernel may order differently.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedlib.reference.formats import Quantized, spread
from fusedlib.reference.quant import dynamic_scale, split_groups

ROUNDINGS = 4
"""Of the activation dtype, allowed before quantisation: at the sum, the norm and the weight."""
DIFFERING_CODES = 0.10
"""Rounding in another order changes 3 to 4% of FP8 codes; rounding wrongly changes about half."""


class Finding(NamedTuple):
    error: float
    """As a share of what is allowed: above 1 fails."""
    detail: str


def roundoff(dtype: torch.dtype) -> float:
    """The relative error of one rounding. float32 also carries the error of its sums and rsqrt."""
    return max(torch.finfo(dtype).eps / 2, 2.0**-21)


def misshapen(name: str, got: Any, want: Tensor) -> Finding | None:
    """A finding unless `got` is a tensor of the right shape and dtype."""
    if isinstance(got, Tensor) and (got.shape, got.dtype) == (want.shape, want.dtype):
        return None
    found = f"{got.dtype} {list(got.shape)}" if isinstance(got, Tensor) else type(got).__name__
    return Finding(torch.inf, f"{name} should be {want.dtype} {list(want.shape)}, but is {found}")


def within(name: str, got: Tensor, want: Tensor, allowed: Tensor | float) -> Finding:
    """Elementwise distance over `allowed`. An element must be finite exactly if the oracle's is."""
    if not want.numel():
        return Finding(0.0, "")
    got, want = got.double(), want.double()
    share = torch.where(got == want, 0, (got - want).abs() / allowed).nan_to_num(
        torch.inf, torch.inf
    )
    share = torch.where(got.isfinite() | want.isfinite(), share, 0)
    worst = float(share.max())
    if worst <= 1:
        return Finding(worst, "")
    where = tuple(int(i) for i in torch.unravel_index(share.argmax(), share.shape))
    wrong = (share > 1).nonzero()
    extent = ", ".join(f"{int(axis.min())}:{int(axis.max()) + 1}" for axis in wrong.T)
    return Finding(
        worst,
        f"{name}{list(where)} is {got[where]:.6g}, not {want[where]:.6g}; "
        f"{len(wrong)} of {share.numel()} elements are wrong, all within [{extent}]",
    )


def close(
    name: str, got: Any, want: Tensor, roundings: float, size: Tensor | None = None
) -> Finding:
    """A float output within so many roundings of `size`, by default its own magnitude."""
    if finding := misshapen(name, got, want):
        return finding
    size = want.double().abs() if size is None else size
    floor = torch.finfo(want.dtype).smallest_normal  # below it, steps stop shrinking
    return within(name, got, want, roundings * roundoff(want.dtype) * size.clamp(min=floor))


def quantized(
    got: Any, want: Quantized, inputs: dict[str, Any], name: str = ""
) -> Iterator[Finding]:
    """Judge scales, codes and extra outputs. `want` is the oracle's, with `normed` kept."""
    y = want.normed
    assert y is not None
    if not isinstance(got, Quantized):
        yield Finding(torch.inf, f"the result should be a Quantized, but is {type(got).__name__}")
        return
    if want.residual is not None:
        yield close(f"{name}residual", got.residual, want.residual, 2)
    if inputs.get("keep_normed"):
        yield close(f"{name}normed", got.normed, y, ROUNDINGS + 1)
    if finding := misshapen(f"{name}values", got.values, want.values) or misshapen(
        f"{name}scales", got.group_scales(), want.group_scales()
    ):
        yield finding
        return

    format, slack = want.format, ROUNDINGS * roundoff(y.dtype)
    blur = slack * y.double().abs().clamp(min=torch.finfo(y.dtype).smallest_normal)
    y, scales, right = y.double(), got.group_scales().double(), want.group_scales().double()
    if format.quant == "fp8_static":
        yield within(f"{name}scales", scales, right, 0.0)
    else:
        sizes = (
            split_groups(y.abs() + blur, format).amax(-1),
            split_groups(y.abs() - blur, format).amax(-1),
        )
        high, low = (dynamic_scale(s.clamp(min=0), format, inputs.get("scale_ub")) for s in sizes)
        allowed = torch.maximum(high - right, right - low) + right * 2.0**-22
        # Libraries floor the scale of a group of zeros differently. Any finite one serves.
        zeros = (split_groups(y, format) == 0).all(-1) & scales.isfinite()
        yield within(f"{name}scales", torch.where(zeros, right, scales), right, allowed)

    codes, scale = got.codes().double(), spread(scales, format, y.shape[1])
    target = torch.where(want.dequantize().isfinite(), y, torch.nan)
    target = target.clamp(-format.qmax * scale, format.qmax * scale)
    allowed = _step(target / scale, want) * scale / 2 + blur
    yield within(f"{name}dequantised values", codes * scale, target, allowed)

    # Large groups of equal values flip together, so this counts only on ordinary rows.
    ordinary = target.isfinite() & ((y != y.roll(1, 1)) | (y != y.roll(2, 1))) & (y != y.roll(4, 1))
    if format.dtype != torch.int8 and (count := int(ordinary.sum())) >= 1024:
        share = int(((codes != want.codes()) & ordinary).sum()) / count
        yield Finding(
            share / DIFFERING_CODES, f"{share:.1%} of {name}codes differ from the oracle's"
        )


def _step(code: Tensor, like: Quantized) -> Tensor | float:
    """The gap between the format's values around `code`."""
    if like.format.dtype == torch.int8:
        return 1.0
    if like.format.quant == "mxfp4":
        fraction_bits, smallest_normal = 1, 1.0
    else:
        fraction_bits, smallest_normal = 3, torch.finfo(like.format.dtype).smallest_normal
    binade = code.abs().nan_to_num(0).clamp(min=smallest_normal).log2().floor()
    return torch.exp2(binade - fraction_bits)
