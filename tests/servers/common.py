"""What both engines' tests use."""

import os
import subprocess
import sys
from contextlib import contextmanager

import torch

from fusedlib.ops import calls
from fusedlib.plugins.layers import hook_model
from fusedlib.plugins.switches import Switches

LONG = {"factor": 4.0, "original_max_position_embeddings": 32}
ROPES = {
    "RotaryEmbedding": {"rope_type": "default"},
    "LinearScalingRotaryEmbedding": {"rope_type": "linear", "factor": 4.0},
    "Llama3RotaryEmbedding": {
        "rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **LONG
    },
    "YaRNScalingRotaryEmbedding": {"rope_type": "yarn", **LONG},
    "DynamicNTKScalingRotaryEmbedding": {"rope_type": "dynamic", "factor": 4.0},
    "DynamicNTKAlphaRotaryEmbedding": {"rope_type": "dynamic", "alpha": 1000.0},
    "DeepseekScalingRotaryEmbedding": {"rope_type": "deepseek_yarn", **LONG},
    "Gemma4RotaryEmbedding": {"rope_type": "proportional"},
}  # fmt: skip


def hook(model, hooks, fusion):
    return hook_model(model, hooks, Switches([fusion], "triton", strict=True))


@contextmanager
def launching(**expected):
    """Check that the block launches exactly these Triton kernels."""
    before = calls.copy()
    yield
    assert calls - before == {(name, "triton"): count for name, count in expected.items() if count}


def seeded(module):
    """Fill an engine's layer, whose parameters start as empty memory."""
    for name, parameter in module.named_parameters():
        if "scale" in name:
            parameter.data.copy_((torch.rand(parameter.shape) + 1) / 64)
        elif parameter.dim() == 1:
            parameter.data.copy_(torch.rand(parameter.shape) + 0.5)
        else:
            parameter.data.copy_(torch.randn(parameter.shape) * (4, 0.1)[parameter.itemsize > 1])
    return module.requires_grad_(False)


def assert_same_routes(got, want):
    """Equal sets of experts with equal weights. The engines promise no order."""
    ids, order = zip(*(routes[1].sort(stable=True) for routes in (got, want)), strict=True)
    torch.testing.assert_close(*ids)
    torch.testing.assert_close(got[0].gather(1, order[0]), want[0].gather(1, order[1]))


def distance(got, want):
    return float((got.float() - want.float()).norm() / want.float().norm())


def python(code, **environment):
    command = [sys.executable, "-c", code]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
