"""Faults that were reported in real engines' kernels are caught, and their cause is named."""

import re
from functools import partial

import pytest
import torch

import fusedlib as fl
from fusedlib.paths import PACKAGE
from fusedlib.study.checks.adapting import Adapted
from fusedlib.study.checks.worker import Worker
from tests.study.faulty_kernels import any_format, norm, rope_in_place, route

ROW = {"width": 512, "quant": "fp8_per_token", "add": False}
HEADS = {"q_heads": 4, "k_heads": 2, "base": 1e4}
ROUTER = {"experts": 64, "top_k": 4, "scoring": "sigmoid", "bias_mean": 0.0}


def cases(*params):
    return [fl.Case(f"case {i}", found) for i, found in enumerate(params)]


NORM = "rms_norm_quant", norm, cases(ROW)
MXFP4 = "rms_norm_quant", any_format, cases(ROW | {"quant": "mxfp4"})
FNUZ = "rms_norm_quant", any_format, cases(ROW, ROW | {"fp8_dtype": torch.float8_e4m3fnuz})
ROUTE = "grouped_topk", route, cases(ROUTER | {"num_groups": 8, "topk_groups": 2})
ROPE = "rope", rope_in_place, cases(HEADS, HEADS | {"rotary_dim": 64})

TEN = {
    "packed rows": (NORM, "strided", "use the row stride"),
    "32-bit offsets": (NORM, "huge offsets", "use 64 bits"),
    "no floor": (NORM, "zero rows", "a division by zero"),
    "narrow squares": (NORM, "large float16", "widen to float32"),
    "one dtype": (NORM, "mixed dtypes", "weights are read in the activations' dtype"),
    "whole vectors": (NORM, "odd width", "a mask is missing"),
    "ties away from zero": (MXFP4, "exact ties", "ties do not round to even"),
    "narrow bias": (ROUTE, "large bias", "keep it in float32"),
    "mask of 0": (ROUTE, "negative bias", "masked with 0"),
    "whole head": (ROPE, "plain", "mishandles rotary_dim=64"),
}
MORE = {
    "no empty batch": (NORM, "empty", "a batch of zero tokens"),
    "always e4m3fn": (FNUZ, "plain", "mishandles fp8_dtype=torch.float8_e4m3fnuz"),
    "last tie wins": (ROUTE, "equal scores", "the lower index must win"),
    "NaN picks one expert": (ROUTE, "NaN rows", "upsets a ranking"),
    "no bound": (ROPE, "position past the table", "the table's length"),
}


@pytest.mark.parametrize("study", [NORM, MXFP4, FNUZ, ROUTE, ROPE], ids=lambda s: s[1].__name__)
def test_without_its_fault_each_kernel_passes(study):
    fusion, kernel, chosen = study
    result = fl.check(fusion, kernel, cases=chosen, tokens=[3])
    assert {check.status for check in result.checks} == {"passed"}, str(result)


@pytest.mark.parametrize("fault", TEN | MORE)
def test_a_known_fault_is_caught_and_its_cause_is_named(fault):
    (fusion, kernel, chosen), input, cause = (TEN | MORE)[fault]
    result = fl.check(fusion, partial(kernel, fault=fault), cases=chosen, tokens=[3])
    found = next(c for c in result.checks if c.input == input and c.status == "failed")
    assert cause in re.search("Likely cause: (.*)", found.detail)[1]


def allclose(name, kernel, case, device):
    """The usual test: random input, dequantised outputs, and a tolerance of 1e-2."""
    fusion = fl.FUSIONS[name]
    torch.manual_seed(0)
    inputs = fusion.inputs(case, 16, device=device)
    want = fusion.reference(**inputs)
    got = Adapted(fusion, kernel)(**inputs)
    if isinstance(want, fl.Quantized):
        got, want = [got.dequantize()], [want.dequantize()]
    close = partial(torch.allclose, rtol=1e-2, atol=1e-2)
    return all(close(a.float(), b.float()) for a, b in zip(got, want, strict=True))


@pytest.mark.skipif(torch.cuda.is_available(), reason="the figure in the docs is the CPU's")
def test_the_docs_say_how_many_of_the_ten_a_plain_allclose_catches(device):
    caught = []
    worker = Worker("unused")  # for its mended interpreter
    for fault, ((name, kernel, chosen), *_) in TEN.items():
        for case in chosen:
            assert worker.call(lambda _, *args: allclose(*args), name, kernel, case, device)
            faulty = partial(kernel, fault=fault)
            if not worker.call(lambda _, *args: allclose(*args), name, faulty, case, device):
                caught.append(fault)
    worker.stop()
    assert caught == ["narrow squares", "ties away from zero", "whole head"]
    assert (
        f"catches {len(caught)} of the ten" in (PACKAGE.parent / "docs/your-kernel.md").read_text()
    )
