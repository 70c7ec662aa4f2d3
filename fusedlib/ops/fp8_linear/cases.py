"""An FP8 linear layer at decode sizes, with SiLU-mul in its epilogue or not."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fusedlib import peers
from fusedlib.fusions import judges
from fusedlib.fusions.fusion import Case, Fusion, Inputs, nbytes
from fusedlib.models import Model
from fusedlib.ops.fp8_linear import fp8_linear, reference
from fusedlib.reference.formats import BLOCK

SUM_ERROR = 2.0**-11
"""As a share of the terms' summed magnitudes. FP8 matrix units cut each partial sum to 14 bits."""
_CODE_SIZE = 32


def make_inputs(
    tokens: int,
    dtype: torch.dtype,
    device: torch.device,
    *,
    outputs: int,
    depth: int,
    quant: str,
    gated: bool = False,
    bias: bool = False,
    fp8_dtype: torch.dtype = torch.float8_e4m3fn,
) -> Inputs:
    """Outputs near 1, from scales that differ enough for a misplaced one to show."""

    def codes(rows: int) -> Tensor:
        wide = torch.empty(rows, depth, dtype=torch.bfloat16, device=device)
        return wide.normal_(0, _CODE_SIZE).to(fp8_dtype)

    def scales(rows: int, columns: int) -> Tensor:
        return torch.empty(rows, columns, device=device).uniform_(0.5, 1.5) / _CODE_SIZE

    rows = outputs * (1 + gated)
    blocks = (-(-rows // BLOCK), -(-depth // BLOCK)) if quant == "fp8_per_group" else (rows, 1)
    return {
        "values": codes(tokens),
        "scales": scales(blocks[1], tokens).t() if blocks[1] > 1 else scales(tokens, 1),
        "weight": codes(rows),
        "weight_scales": scales(*blocks) * depth**-0.5,
        "bias": torch.randn(rows, dtype=dtype, device=device) if bias else None,
        "out_dtype": dtype,
        "gated": gated,
    }


def least_bytes(out_dtype: torch.dtype, gated: bool, **tensors: Any) -> int:
    written = len(tensors["values"]) * len(tensors["weight"]) // (1 + gated)
    return nbytes(*tensors.values()) + written * out_dtype.itemsize


def judge(result: Any, **inputs: Any) -> Iterator[judges.Finding]:
    oracle = partial(reference.fp8_linear, precision=torch.float64)
    want = oracle(**inputs)
    plain: Inputs = {**inputs, "gated": False, "out_dtype": torch.float64}
    if finding := judges.misshapen("y", result, want):
        yield finding
        return
    y = oracle(**plain)
    sizes: Inputs = {**plain, "bias": None}
    sizes |= {name: inputs[name].float().abs() for name in ("values", "weight")}
    rounding, floor = judges.roundoff(want.dtype), torch.finfo(want.dtype).smallest_normal
    allowed = SUM_ERROR * oracle(**sizes) + 2 * rounding * y.abs()
    if inputs["gated"]:
        (gate, up), (in_gate, in_up) = y.chunk(2, -1), allowed.chunk(2, -1)
        activation = torch.nn.functional.silu(gate).abs()
        # SiLU's slope is below 1.1.
        allowed = 1.1 * in_gate * (up.abs() + in_up) + activation * in_up
        allowed += judges.ROUNDINGS * rounding * want.double().abs()
    yield judges.within("y", result, want, allowed + rounding * floor)


def _case(
    model: str, label: str, outputs: int, depth: int, blocks: bool = False, **params: Any
) -> Case:
    quant = "fp8_per_group" if blocks else "fp8_per_token"
    sizes = {"outputs": outputs, "depth": depth, "quant": quant}
    return Case(model, sizes | params, label + ", blocks" * blocks)


def cases_for(model: Model) -> dict[str, dict[str, Any]]:
    """Attention's first and last GEMM, and the dense MLP's two. Experts use a grouped GEMM."""
    hidden = model.hidden
    gemms = [(label, *shape, False) for label, shape in model.projections.items()]
    if inner := model.mlp_widths.get(""):
        gemms += [("gate and up", inner, hidden, True)] * model.swiglu
        gemms.append(("down", hidden, inner, False))
    cases = (
        _case("", label, outputs, depth, blocks, gated=gated)
        for blocks in (False, True)
        for label, outputs, depth, gated in gemms
    )
    return {case.label: dict(case.params) for case in cases}


FUSION = Fusion(
    name="fp8_linear",
    title="FP8 linear",
    op=fp8_linear,
    reference=reference.fp8_linear,
    make_inputs=make_inputs,
    cases=[
        _case("Qwen3-14B", "gate and up", 17408, 5120, gated=True),
        _case("Qwen3-14B", "down", 5120, 17408),
        _case("Qwen3-14B", "qkv", 7168, 5120, blocks=True),
    ],
    variants=[
        _case("Small", "bias", 192, 576, bias=True),
        _case("Small", "gated, bias", 96, 512, gated=True, bias=True),
        _case("Small", "bias", 272, 512, blocks=True, bias=True),
        _case("Small", "gated", 192, 320, blocks=True, gated=True),
        _case("Small", "fnuz", 128, 256, fp8_dtype=torch.float8_e4m3fnuz),
    ],
    large=True,
    cases_for=cases_for,
    activations=["values"],
    weights=["bias"],
    odd_sizes={"outputs": 77, "depth": 333},
    tokens=(1, 8, 32, 64),
    least_bytes=least_bytes,
    judge=judge,
    peers=partial(peers.adapters, "fp8_linear"),
    speed_model="Qwen3-14B",
    accuracy_model="tiny-Qwen3",
    workload="rms_norm_quant",
)
