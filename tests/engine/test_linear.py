import pytest
import torch

from fusedlib.engine.linear import FORMATS, Fp8Linear, quantize_weight
from fusedlib.reference.quant import quantize


@pytest.mark.parametrize("quant", FORMATS)
@pytest.mark.parametrize("width", [384, 1024])
def test_an_fp8_layer_rounds_once(quant, width, device):
    torch.manual_seed(0)
    format = FORMATS[quant]
    x = quantize(torch.randn(32, width, device=device), format)
    weight = quantize_weight(torch.randn(192, width, device=device), format)
    # Tensor cores sum in about 14 bits. Small integers add exactly there, yet overflow bf16's 8.
    for codes in (x.values, weight.codes):
        codes.copy_(torch.randint(-7, 8, codes.shape).float())

    y = Fp8Linear(weight, None, format, torch.bfloat16)(x)

    exact = x.dequantize().double() @ weight.dequantize(bool(format.group)).double().t()
    assert (y != exact.bfloat16()).float().mean() < 0.002


@pytest.mark.parametrize("quant", FORMATS)
def test_quantised_weights_lie_within_half_a_step(quant):
    torch.manual_seed(0)
    weight = (1 + torch.rand(200, 300)) * torch.logspace(0, 2, 200)[:, None]
    format = FORMATS[quant]
    restored = quantize_weight(weight, format).dequantize(bool(format.group))
    torch.testing.assert_close(restored, weight, rtol=2**-4, atol=0)
