from collections import Counter
from functools import partial

import pytest
import torch

import fusedlib as fl
from fusedlib.fusions.fusion import Case
from fusedlib.ops import calls
from fusedlib.ops.fp8_linear import reference
from fusedlib.peers import pytorch
from fusedlib.peers.calls import Matmul
from fusedlib.study.checks.awkward import PLAIN
from fusedlib.study.checks.check import check_one

LINEAR = fl.FUSIONS["fp8_linear"]


@pytest.mark.parametrize("blockwise", [False, True])
def test_small_integers_multiply_exactly(blockwise, device, backend):
    torch.manual_seed(0)
    x, weight = torch.randint(-3, 4, (3, 256)), torch.randint(-3, 4, (256, 256))
    scales = 2.0 ** torch.randint(3, (3, 2 if blockwise else 1))
    weight_scales = 2.0 ** torch.randint(3, (2, 2) if blockwise else (256, 1))
    tensors = (x.to(torch.float8_e4m3fn), scales, weight.to(torch.float8_e4m3fn), weight_scales)

    y = fl.fp8_linear(*(t.to(device) for t in tensors), out_dtype=torch.float32, backend=backend)

    if blockwise:
        scales = torch.kron(scales, torch.ones(1, 128))
        weight_scales = torch.kron(weight_scales, torch.ones(128, 128))
    assert torch.equal(y.cpu(), (x * scales) @ (weight * weight_scales).T)


@pytest.mark.parametrize("outputs", [4100, 5121, 7168])
def test_programs_that_take_less_than_a_tile_still_cover_every_output(outputs, device):
    case = Case("narrow", {"outputs": outputs, "depth": 32, "quant": "fp8_per_token", "bias": True})
    kernel = partial(fl.fp8_linear, backend="triton")
    found = check_one(LINEAR, "triton", kernel, case, PLAIN, 3, torch.bfloat16, device)
    assert found.status == "passed", found


@pytest.mark.parametrize(("tokens", "served_by"), [(64, "triton"), (65, "library")])
def test_only_the_kernels_own_launches_are_counted_as_tritons(tokens, served_by, device):
    inputs, before = LINEAR.inputs(LINEAR.variants[1], tokens, device=device), calls.copy()

    y = fl.fp8_linear(**inputs, backend="triton")

    assert calls - before == Counter({("fp8_linear", served_by): 1})
    assert all(finding.error <= 1 for finding in LINEAR.judge(y, **inputs))


@pytest.mark.parametrize("variant", [2, 3])
def test_the_blockwise_library_gemm_gets_its_layout_and_rounds_once(variant, monkeypatch):
    def scaled_mm(values, weight, scales, weight_scales, out_dtype):
        assert scales.stride() == (1, 8) == (1, len(values))
        operands = (values, scales, weight.t(), weight_scales.t())
        return reference.fp8_linear(*operands, out_dtype=out_dtype)

    monkeypatch.setattr(torch, "_scaled_mm", scaled_mm)
    torch.manual_seed(0)
    inputs = LINEAR.inputs(LINEAR.variants[variant], 5)
    call = Matmul(**inputs | {"scales": inputs["scales"].contiguous()})

    y = call.activated(pytorch.scaled_mm(call.packed()))

    assert (y != reference.fp8_linear(**inputs)).float().mean() < 0.01  # twice: about a quarter


def without_last_columns(inputs):
    inputs["values"].view(torch.uint8)[:, -16:] = 0
    return inputs


@pytest.mark.parametrize(
    "fault",
    [
        without_last_columns,
        lambda inputs: inputs | {"scales": inputs["scales"] * 1.03},
        lambda inputs: inputs | {"weight_scales": inputs["weight_scales"].roll(1, 0)},
    ],
)
@pytest.mark.parametrize("case", LINEAR.variants[:4], ids=lambda case: case.name)
def test_the_judge_sees_lost_columns_and_wrong_scales(fault, case):
    def kernel(**inputs):
        return reference.fp8_linear(**fault(inputs))

    found = check_one(LINEAR, "yours", kernel, case, PLAIN, 4, torch.bfloat16, torch.device("cpu"))

    assert found.detail.startswith("y[")


@pytest.mark.parametrize("tokens", [3, 70])
@pytest.mark.parametrize(
    ("scaling", "options"),
    [
        ("channel", {"quant": "fp8_static"}),
        ("channel", {"quant": "fp8_per_group", "group_size": 64}),
        ("block", {"quant": "fp8_static"}),
        ("block", {"quant": "fp8_per_token"}),
        ("block", {"quant": "fp8_per_group", "group_size": 64}),
    ],
)
def test_it_takes_what_the_norm_gives(scaling, options, tokens, device, backend):
    torch.manual_seed(0)
    x, gains = torch.randn(tokens, 320, device=device), torch.linspace(0.1, 4, 320, device=device)
    scale = torch.tensor([0.03], device=device) if options["quant"] == "fp8_static" else None
    out = fl.rms_norm_quant(x, gains, eps=1e-6, scale=scale, backend="reference", **options)
    weight = fl.Weight.quantize(torch.randn(32, 320, device=device) / 32, scaling)
    y = fl.fp8_linear(out.values, out.scales, weight.values, weight.scales, backend=backend)
    want = out.dequantize() @ weight.dequantize().T
    torch.testing.assert_close(y.float(), want, rtol=2**-7, atol=2**-8)
