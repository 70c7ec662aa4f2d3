"""Changing the token count recompiles an op only a few times."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from fusedlib.ops.catalog import FUSIONS

MOST_KERNELS = {
    "rms_norm_quant": 6, "mla_norm_quant": 6, "rope": 4, "qk_norm_rope": 4, "rope_cache": 4,
    "grouped_topk": 4, "silu_mul_quant": 4, "fp8_linear": 4,
    "linear": 7, "decode_attention": 7, "experts": 10, "gated_delta": 3,
}  # fmt: skip


def test_a_few_triton_kernels_serve_every_token_count():
    command = [sys.executable, Path(__file__).with_name("count_compiles.py")]
    env = os.environ | {"TRITON_INTERPRET": "0"}
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]

    found = json.loads(done.stdout.splitlines()[-1])

    assert found.keys() == FUSIONS.keys()
    for name, cases in found.items():
        assert max(map(len, cases.values())) <= MOST_KERNELS[name], cases


@pytest.mark.parametrize("fusion", FUSIONS.values(), ids=FUSIONS)
def test_torch_compile_makes_one_graph_for_one_token_and_one_for_more(fusion):
    for op in filter(None, (fusion.op, fusion.in_place)):
        for case in fusion.cases[:3]:
            torch._dynamo.reset()
            counter = CompileCounterWithBackend("aot_eager")
            compiled = torch.compile(lambda op, given: op(**given), fullgraph=True, backend=counter)
            most = fusion.most_tokens or 20_000
            largest = fusion.inputs(case, most, device="meta")
            caches = {name: x for name, x in largest.items() if name.endswith("_cache")}
            for tokens in (1, 2, 3, 16, 17, 64, 65, 256, 257, 20_000):
                compiled(op, fusion.inputs(case, min(tokens, most), device="meta") | caches)
            assert counter.frame_count == 2, case.name
