import pytest
import torch

from fusedlib.engine.linear import Linear
from fusedlib.reference.quant import quantize
from fusedlib.reference.weights import Weight


@pytest.mark.parametrize("scaling", ["channel", "block"])
@pytest.mark.parametrize("width", [384, 1024])
def test_an_fp8_layer_rounds_once(scaling, width, device):
    torch.manual_seed(0)
    weight = Weight.quantize(torch.randn(192, width, device=device), scaling)
    x = quantize(torch.randn(32, width, device=device), weight.activations)
    # Tensor cores sum in about 14 bits. Small integers add exactly there, yet overflow bf16's 8.
    for codes in (x.values, weight.values):
        codes.copy_(torch.randint(-7, 8, codes.shape).float())

    y = Linear(weight, torch.bfloat16)(x)

    exact = x.dequantize().double() @ weight.dequantize().double().t()
    assert (y != exact.bfloat16()).float().mean() < 0.002
