"""Judging an output against the oracle's, in units that suit its format.

Every allowance is a count of roundings that an honest kernel may order differently.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedlib.reference.formats import Quantized, spread
from fusedlib.reference.quant import dynamic_scale, format_for, quantize, split_groups

ROUNDINGS = 4
"""Of the activation dtype, allowed before quantisation: at the sum, the norm and the weight."""
DIFFERING_CODES = 0.10
"""Rounding in another order changes 3 to 4% of FP8 codes; rounding wrongly changes about half."""


class Finding(NamedTuple):
    error: float
    """As a share of what is allowed: above 1 fails."""
    detail: str
    allowed: str = ""
    """The tolerance in words, for the report."""


def roundoff(dtype: torch.dtype) -> float:
    """The relative error of one rounding. float32 also carries the error of its sums and rsqrt."""
    return max(torch.finfo(dtype).eps / 2, 2.0**-21)


def misshapen(name: str, got: Any, want: Tensor) -> Finding | None:
    """A finding unless `got` is a tensor of the right shape and dtype."""
    if isinstance(got, Tensor) and (got.shape, got.dtype) == (want.shape, want.dtype):
        return None
    found = f"{got.dtype} {list(got.shape)}" if isinstance(got, Tensor) else type(got).__name__
    return Finding(torch.inf, f"{name} should be {want.dtype} {list(want.shape)}, but is {found}")


def within(
    name: str, got: Tensor, want: Tensor, allowed: Tensor | float, words: str = ""
) -> Finding:
    """Elementwise distance over `allowed`. An element must be finite exactly if the oracle's is.

    words: the tolerance, as the report should state it.
    """
    if not words:
        bound = "a bound for each element" if isinstance(allowed, Tensor) else f"{allowed:g}"
        words = "exact" if bound == "0" else f"within {bound}"
    words = f"{name}: {words}"
    if got.shape != want.shape:  # broadcasting would judge other elements
        return Finding(torch.inf, f"{name} should be {list(want.shape)}, but is {list(got.shape)}")
    if not want.numel():
        return Finding(0.0, "")
    got, want = got.double(), want.double()
    share = torch.where(got == want, 0, (got - want).abs() / allowed).nan_to_num(
        torch.inf, torch.inf
    )
    share = torch.where(got.isfinite() | want.isfinite(), share, 0)
    worst = float(share.max())
    if worst <= 1:
        return Finding(worst, "", words)
    where = tuple(int(i) for i in torch.unravel_index(share.argmax(), share.shape))
    wrong = (share > 1).nonzero()
    extent = ", ".join(f"{int(axis.min())}:{int(axis.max()) + 1}" for axis in wrong.T)
    return Finding(
        worst,
        f"{name}{list(where)} is {got[where]:.6g}, not {want[where]:.6g}; "
        f"{len(wrong)} of {share.numel()} elements are wrong, all within [{extent}]",
        words,
    )


def close(
    name: str, got: Any, want: Tensor, roundings: float, size: Tensor | None = None
) -> Finding:
    """A float output within so many roundings of `size`, by default its own magnitude.

    One rounding of FP8 is as large as the fault of truncating, so `codes` judges 8-bit outputs.
    Wider integers must be equal.
    """
    if want.itemsize == 1 and want.dtype.is_signed:
        return codes(name, got, want)
    if finding := misshapen(name, got, want):
        return finding
    if not want.is_floating_point():
        return within(name, got, want, 0.0)
    size = want.double().abs() if size is None else size
    floor = torch.finfo(want.dtype).smallest_normal  # below it, steps stop shrinking
    allowed = roundings * roundoff(want.dtype) * size.clamp(min=floor)
    return within(name, got, want, allowed, _rounded(roundings, want.dtype))


def codes(name: str, got: Any, want: Tensor) -> Finding:
    """FP8 or INT8 codes: each within one step of the oracle's, and few of them different."""
    if finding := misshapen(name, got, want):
        return finding
    right, limit = want.double(), DIFFERING_CODES * (2.5 if want.dtype == torch.int8 else 1)
    words = f"within one step, and at most {limit:.0%} different"
    near = within(name, got, want, _step(right, want.dtype), words)
    differing = _differing(name, got.double(), right, right, limit)
    return max(near, differing._replace(allowed=near.allowed))


def scaled(result: Any, y: Tensor, quant: str = "fp8_per_token") -> Iterator[Finding]:
    """A (values, scales) pair with dynamic scales, against the oracle's unquantised output y."""
    want = quantize(y, format_for(y, quant), precision=torch.float64)._replace(normed=y)
    values, scales = result
    return quantized(Quantized(values, scales, None, None, want.format), want, {})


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
    words = _rounded(ROUNDINGS, y.dtype)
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
        yield within(f"{name}scales", torch.where(zeros, right, scales), right, allowed, words)

    codes, scale = got.codes().double(), spread(scales, format, y.shape[1])
    target = torch.where(want.dequantize().isfinite(), y, torch.nan)
    target = target.clamp(-format.qmax * scale, format.qmax * scale)
    allowed = _step(target / scale, format.dtype) * scale / 2 + blur
    words = f"half a step of the format, plus {words}"
    yield within(f"{name}dequantised values", codes * scale, target, allowed, words)
    if format.dtype != torch.int8:
        source = torch.where(target.isfinite(), y, torch.nan)
        yield _differing(f"{name}codes", codes, want.codes(), source, DIFFERING_CODES)


def _differing(name: str, got: Tensor, want: Tensor, source: Tensor, limit: float) -> Finding:
    """The share of codes that differ. Equal values of `source` flip together, and do not count."""
    x = torch.atleast_1d(source)
    varied = ((x != x.roll(1, -1)) | (x != x.roll(2, -1))) & (x != x.roll(4, -1))
    count = max(int((ordinary := x.isfinite() & varied).sum()), 1)
    share = int(((got != want) & ordinary).sum()) / count
    chance = 2 / count**0.5 if count < 1024 else 0.0
    detail = f"{share:.1%} of {name} differ from the oracle's"
    return Finding(share / (limit + chance), detail, f"{name}: at most {limit:.0%} different")


def _rounded(roundings: float, dtype: torch.dtype) -> str:
    name = f"rounding{'s' * (roundings != 1)} of {str(dtype).removeprefix('torch.')}"
    return f"{roundings:g} {name} (relative error {roundings * roundoff(dtype):.2g})"


def _step(code: Tensor, dtype: torch.dtype) -> Tensor | float:
    """The gap between the format's values around `code`. MXFP4's codes are held in uint8."""
    if dtype == torch.int8:
        return 1.0
    if dtype == torch.uint8:
        fraction_bits, smallest_normal = 1, 1.0
    else:
        fraction_bits = 2 if dtype in (torch.float8_e5m2, torch.float8_e5m2fnuz) else 3
        smallest_normal = torch.finfo(dtype).smallest_normal
    binade = code.abs().nan_to_num(0).clamp(min=smallest_normal).log2().floor()
    return torch.exp2(binade - fraction_bits)
