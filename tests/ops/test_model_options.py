"""The options of linear and experts for Qwen3.5, gpt-oss and Gemma 3, against transformers."""

import pytest
import torch
from transformers.models.gemma3 import modeling_gemma3 as gemma

import fusedlib as fl

BACKENDS = pytest.mark.parametrize("backend", ["reference", "triton"])


def filled(module, device):
    torch.manual_seed(0)
    for tensor in module.requires_grad_(False).parameters():
        tensor.normal_(0, 0.3)
    return module.to(device)


@BACKENDS
@pytest.mark.parametrize(("tokens", "rows"), [(2, 24), (9, 520)], ids=["GEMV", "GEMM"])
def test_a_gemma_norm_is_transformers(tokens, rows, backend, device):
    norm = filled(gemma.Gemma3RMSNorm(48), device)
    x, weight = torch.randn(tokens, 48, device=device), torch.randn(rows, 48, device=device) / 7
    x, weight, norm = x.bfloat16(), weight.bfloat16(), norm.bfloat16()
    ours = fl.Norm(norm.weight, norm.eps, gemma=True)
    y = fl.linear(x, fl.Weight(weight), norm=ours, backend=backend)
    torch.testing.assert_close(y.float(), norm(x.float()) @ weight.float().T, atol=0.02, rtol=0.01)


@BACKENDS
def test_a_gemma_weight_under_half_a_bfloat16_step_still_counts(backend, device):
    x = torch.ones(1, 64, dtype=torch.bfloat16, device=device)
    norm = fl.Norm(x[0] * 2**-10, 0.0, gemma=True)
    y = fl.linear(x, fl.Weight(x), norm=norm, out_dtype=torch.float32, backend=backend)
    assert y.item() == pytest.approx(64 * (1 + 2**-10), rel=1e-6)
