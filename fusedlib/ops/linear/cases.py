"""A linear layer on unquantised activations, in every weight format."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from fusedlib.fusions import judges
from fusedlib.fusions.fusion import Awkward, Case, Fusion, Inputs, nbytes, norm_weight
from fusedlib.models import Model
from fusedlib.ops.fp8_linear import cases as fp8_cases
from fusedlib.ops.linear import linear, reference
from fusedlib.ops.linear.peers import ADAPTERS, W8A8
from fusedlib.reference.activation import OAI_ALPHA, Glu
from fusedlib.reference.mxfp4 import HOPPER, LAYOUTS, scale_bytes
from fusedlib.reference.norm import rms_norm
from fusedlib.reference.weights import SCALINGS, Norm, Scaling, Weight, scales_shape

SPREAD = 5
"""How far roundings of a sum's terms may move it, in roundings of the terms' root sum of squares.

One rounding has a standard deviation of 0.43 of its bound. A term may be rounded three times (the
norm, its weight, the matrix's scale), so this is nearly 7 standard deviations.
"""
FP8_SPREAD = 3
"""The same for quantising the activations, which rounds each term once."""
TYPICAL_SHARE = 0.4
"""Honest errors seldom near their allowance, so their root mean square must stay under this."""
W8A16_TOKENS = 8
"""Up to this many tokens, the op must not quantise them."""
_CODE_SIZE = 32
_LOWEST = {"silu": -1.2785, "gelu_tanh": -0.7525, "swiglu_oai": -1.2785 / OAI_ALPHA}
"""Where each activation has its minimum."""


def random_weight(
    shape: tuple[int, ...],
    scaling: Scaling | None,
    dtype: torch.dtype,
    device: torch.device,
    fp8_dtype: torch.dtype = torch.float8_e4m3fn,
) -> Weight:
    """It keeps its input's size. Scales differ enough for a misplaced one to show."""
    size = shape[-1] ** -0.5
    if scaling is None:
        return Weight(torch.empty(shape, dtype=dtype, device=device).normal_(0, size))
    if scaling in LAYOUTS:
        *experts, rows, depth = shape
        stored = (rows // 4, depth * 2) if scaling == HOPPER else (rows, depth // 2)
        codes = torch.empty(*experts, *stored, dtype=torch.uint8, device=device).random_()
        scales = codes.new_empty(scales_shape(shape, scaling))
        return Weight(codes, scales.random_(*scale_bytes(size)), scaling)
    codes = torch.empty(shape, dtype=torch.bfloat16, device=device).normal_(0, _CODE_SIZE)
    scales = torch.empty(scales_shape(codes.shape, scaling), device=device).uniform_(0.5, 1.5)
    return Weight(codes.to(fp8_dtype), scales * (size / _CODE_SIZE), scaling)


def random_norm(width: int, gemma: bool, dtype: torch.dtype, device: torch.device) -> Norm:
    return Norm(norm_weight(width, dtype, device) - int(gemma), 1e-6, gemma)


def make_inputs(
    tokens: int,
    dtype: torch.dtype,
    device: torch.device,
    *,
    outputs: int,
    depth: int,
    scaling: Scaling | None = None,
    norm: bool = False,
    gemma: bool = False,
    gated: bool = False,
    bias: bool = False,
    gate: bool = False,
    residual: bool = False,
    wide: bool = False,
    transposed_scales: bool = False,
    fp8_dtype: torch.dtype = torch.float8_e4m3fn,
    **options: Any,
) -> Inputs:
    """`wide` keeps the norm, the bias and an unquantised matrix in float32."""
    rows, stored = outputs * (1 + gated), torch.float32 if wide else dtype
    weight = random_weight((rows, depth), scaling, stored, device, fp8_dtype)
    if bias:
        weight = weight._replace(bias=torch.randn(rows, dtype=stored, device=device))
    if transposed_scales and weight.scales is not None:
        weight = weight._replace(scales=weight.scales.mT.contiguous().mT)
    inputs = {"x": torch.randn(tokens, depth, dtype=dtype, device=device), "weight": weight}
    if norm:
        inputs["norm"] = random_norm(depth, gemma, stored, device)
    if gate:
        inputs["gate"] = 2 * torch.randn(tokens, 3, device=device)[:, 1:2]
    if residual:
        inputs["residual"] = torch.randn(tokens, outputs, dtype=dtype, device=device)
    return inputs | {"gated": gated, **options}


def least_bytes(x: Tensor, weight: Weight, gated: bool, **inputs: Any) -> int:
    written = len(x) * len(weight.values) // (1 + gated)
    read = [t for t in tree_leaves([x, weight, inputs]) if isinstance(t, Tensor)]
    return nbytes(*read) + written * (inputs.get("out_dtype") or x.dtype).itemsize


def term_errors(h: Tensor, dtype: torch.dtype, quantized: bool) -> Tensor:
    """What each of a GEMM's float64 activations adds to the allowance, for a weight of 1."""
    size = h.abs().clamp(min=torch.finfo(dtype).smallest_normal)
    summing = judges.roundoff(torch.float32) * h.shape[1] ** 0.5
    errors = (SPREAD * judges.roundoff(dtype) + summing) * size
    if not quantized:
        return errors
    fp8 = torch.finfo(torch.float8_e4m3fn)
    size = size.maximum(size.amax(1, keepdim=True) * fp8.smallest_normal / fp8.max)
    return errors.hypot(FP8_SPREAD * fp8.eps / 2 * size)


def through(errors: Tensor, weight: Weight) -> Tensor:
    """Independent errors of a GEMM's inputs add up in squares."""
    return (errors.square() @ weight.dequantize(torch.float64).square().T).sqrt()


def activated(
    x: Tensor, weight: Weight, norm: Norm | None, glu: Glu | None, quantized: bool
) -> tuple[Tensor, Tensor]:
    """The exact result before any scale or residual, and how far an honest one may lie from it."""
    h, rounding = x.double(), judges.roundoff(x.dtype)
    h = h if norm is None else rms_norm(h, *norm, precision=torch.float64)
    y = reference.linear(h, weight, precision=torch.float64)
    allowed = through(term_errors(h, x.dtype, quantized), weight) + rounding * y.abs()
    if glu is None:
        return y, allowed
    (gate, up), (in_gate, in_up) = glu.halves(y), glu.halves(allowed)
    opened, up = glu.of_gate(gate), glu.of_up(up)
    # It falls, then rises, so over an interval it moves most at an end or at its minimum.
    lowest = torch.full_like(gate, _LOWEST[glu.activation]).clamp(gate - in_gate, gate + in_gate)
    ends = glu.of_gate(torch.stack([gate - in_gate, gate + in_gate, lowest]))
    in_opened = (ends - opened).abs().amax(0) + 2 * rounding * opened.abs()
    return opened * up, in_opened * (up.abs() + in_up) + opened.abs() * in_up


def judge_sums(got: Any, want: Tensor, allowed: Tensor, of: str) -> Iterator[judges.Finding]:
    """Each element within `allowed` and two roundings, and all together well within them.

    of: whose roundings `allowed` stands for, in words.
    """
    if finding := judges.misshapen("y", got, want):
        yield finding
        return
    size = want.double().abs().clamp(min=torch.finfo(want.dtype).smallest_normal)
    allowed = allowed + 2 * judges.roundoff(want.dtype) * size
    yield judges.within("y", got, want, allowed, f"within 2 roundings, and the spread of {of}")
    shares = (got.double() - want.double()) / allowed
    if len(shares := shares[shares.isfinite()]) >= 128:
        typical = float(shares.square().mean().sqrt())
        detail = f"y is off throughout, typically by {typical:.0%} of what one element is allowed"
        yield judges.Finding(typical / TYPICAL_SHARE, detail)


def judge(result: Any, **inputs: Any) -> Iterator[judges.Finding]:
    """The allowance covers FP8 activations only where the op, or a `W8A8` result, declares them."""
    x, weight = inputs["x"], inputs["weight"]
    quantized = isinstance(result, W8A8) or _quantizes(len(x), weight)
    glu = Glu(inputs.get("activation", "silu")) if inputs["gated"] else None
    _, allowed = activated(x, weight, inputs.get("norm"), glu, quantized)
    if (gate := inputs.get("gate")) is not None:
        allowed = allowed * gate.sigmoid()
    want = reference.linear(**inputs, precision=torch.float64)
    got = result.y if isinstance(result, W8A8) else result
    yield from judge_sums(got, want, allowed * abs(inputs.get("scale", 1)), terms(quantized))


def terms(quantized: bool) -> str:
    return "terms rounded to FP8" if quantized else "its rounded terms"


def _quantizes(tokens: int, weight: Weight) -> bool:
    if weight.scaling is None or tokens <= W8A16_TOKENS:
        return False
    from fusedlib.ops.linear.kernel import quantizes

    return quantizes(tokens, weight)


def labelled(label: str, scaling: Scaling | None) -> str:
    return ", ".join(
        filter(None, [label, scaling if scaling in LAYOUTS else scaling and f"{scaling} scales"])
    )


def _case(
    model: str, label: str, outputs: int, depth: int, scaling: Scaling | None = None, **params: Any
) -> Case:
    sizes = {"outputs": outputs, "depth": depth, "scaling": scaling}
    return Case(model, sizes | params, labelled(label, scaling))


def _is_small(case: Case) -> bool:
    return case.model == "Small"


def cases_for(model: Model) -> dict[str, dict[str, Any]]:
    """The GEMMs of `fp8_linear`'s cases, in each format, with the norm of those that have one."""
    cases = [
        _case(
            "", label, gemm["outputs"], gemm["depth"], scaling, gated=gemm["gated"],
            norm=label not in ("output", "down"), constant=True,
        )
        for scaling in (None, *SCALINGS)
        for label, gemm in fp8_cases.cases_for(model).items()
        if gemm["quant"] == "fp8_per_token"
    ]  # fmt: skip
    return {case.label: dict(case.params) for case in cases}


# The timed cases add no residual: a server folds that into its next norm, at no extra launch.
_PLAIN: dict[str, Any] = {"constant": True}
_NORMED: dict[str, Any] = _PLAIN | {"norm": True}
_GATED: dict[str, Any] = _NORMED | {"gated": True}
_ROUTER: dict[str, Any] = _NORMED | {"out_dtype": torch.float32}

FUSION = Fusion(
    name="linear",
    title="Norm + linear + SwiGLU",
    op=linear,
    reference=reference.linear,
    make_inputs=make_inputs,
    cases=[
        _case("Qwen3-14B", "gate and up", 17408, 5120, "channel", **_GATED),
        _case("Qwen3-14B", "down", 5120, 17408, "block", **_PLAIN),
        _case("Qwen3-8B", "qkv", 6144, 4096, **_NORMED),
        _case("Qwen3-30B-A3B", "qkv", 5120, 2048, "block", **_NORMED),
        _case("Qwen3-30B-A3B", "router", 128, 2048, **_ROUTER),
        _case("Llama-3.1-8B", "output", 4096, 4096, "tensor", **_PLAIN),
    ],
    variants=[
        _case("Small", "gated, bias", 48, 256, bias=True, **_GATED),
        _case("Small", "residual", 80, 576, "channel", residual=True, scale=0.22, **_PLAIN),
        _case("Small", "gated", 96, 320, "block", transposed_scales=True, **_GATED),
        _case("Small", "bias", 144, 384, "block", bias=True, residual=True),
        _case("Small", "wide", 64, 256, "tensor", norm=True, bias=True, wide=True),
        _case("Small", "float32 router", 40, 256, wide=True, **_ROUTER),
        _case("Small", "fnuz", 64, 128, "channel", fp8_dtype=torch.float8_e4m3fnuz, **_GATED),
        _case("Small", "1 + w, GeGLU", 48, 256, gemma=True, activation="gelu_tanh", **_GATED),
        _case("Small", "sigmoid gate", 48, 256, "block", gate=True, residual=True, **_PLAIN),
    ],
    large=True,
    cases_for=cases_for,
    activations=["x", "residual"],
    odd_sizes={"outputs": 77, "depth": 333},
    awkward=[
        Awkward(
            "many rows and tokens",
            "the GEMM for larger batches lacks an option that the GEMV has",
            tokens=20,
            params={"outputs": 520},
            suits=_is_small,
        )
    ],
    tokens=(1, 4, 8, 32, 64),
    least_bytes=least_bytes,
    judge=judge,
    peers=ADAPTERS.copy,
)
