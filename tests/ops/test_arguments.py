import numpy as np
import pytest
import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor

import fusedlib as fl

X = torch.ones(2, 128)


@pytest.mark.parametrize(
    ("name", "value"),
    [("gemma", "false"), ("gemma", X), ("keep_normed", "no"), ("ue8m0", "0"), ("group_size", 64.0)],
)
def test_an_option_of_the_wrong_type_is_named(name, value):
    with pytest.raises(fl.InputError, match=f"^{name} must be"):
        fl.rms_norm_quant(X, X[0], eps=1e-6, quant="fp8_per_group", **{name: value})


def test_text_does_not_switch_an_option_on():
    with pytest.raises(fl.InputError, match=r"^renormalize must be"):
        fl.grouped_topk(X, top_k=2, scoring="softmax", renormalize="false")
    with pytest.raises(fl.InputError, match=r"^gated must be"):
        fl.silu_mul_quant(X, gated="false")


def test_a_numpy_group_size_works_and_leaves_later_calls_working(device):
    x = torch.ones(1, 320, device=device)
    for size in (np.int64(64), 64):
        out = fl.rms_norm_quant(
            x, x[0], eps=0.0, quant="fp8_per_group", group_size=size, backend="triton"
        )
        torch.testing.assert_close(out.scales, x[:, :5] / out.format.qmax)


def test_a_wrapper_with_no_memory_of_its_own_never_reaches_a_kernel(device):
    x = X.to(device)
    with pytest.raises(fl.InputError, match=r"^residual has type AsyncCollectiveTensor"):
        fl.rms_norm_quant(x, x[0], eps=1e-6, residual=AsyncCollectiveTensor(x), backend="triton")
