"""The launch rules change shape with the token count. Every shape must give the same answer."""

from functools import partial
from importlib import import_module

import pytest
import torch

from fusedlib.ops.catalog import FUSIONS
from fusedlib.study.checks.awkward import PLAIN
from fusedlib.study.checks.check import check_one

FIVE = ["rms_norm_quant", "rope", "grouped_topk", "qk_norm_rope", "mla_norm_quant"]


@pytest.mark.parametrize("planned_for", [1, 32, 256, 2048, 16384])
@pytest.mark.parametrize("name", FIVE)
def test_the_shape_for_any_token_count_is_right_on_a_few_tokens(
    name, planned_for, device, monkeypatch
):
    fusion = FUSIONS[name]
    monkeypatch.setattr(
        import_module(f"fusedlib.ops.{name}.kernel"), "bucket", lambda _: planned_for
    )
    kernel = partial(fusion.in_place or fusion.op, backend="triton")
    tokens = 3 + 2 * planned_for.bit_length() * (device.type == "cuda")  # a launch that is new
    for case in fusion.cases[: 5 if planned_for == 1 else 3]:
        found = check_one(fusion, "triton", kernel, case, PLAIN, tokens, torch.bfloat16, device)
        assert found.status == "passed", found
