from dataclasses import replace

import pytest
import torch

from fusedlib.errors import InputError
from fusedlib.fusions import Case
from fusedlib.ops.catalog import FUSIONS
from fusedlib.study.checks.awkward import PLAIN
from fusedlib.study.checks.check import backend_kernels, check, check_one

CASES = [
    pytest.param(fusion, case, id=f"{fusion.name}-{case.name}")
    for fusion in FUSIONS.values()
    for case in (*fusion.cases[: 0 if fusion.large else None], *fusion.variants)
]


@pytest.mark.parametrize(("fusion", "case"), CASES)
def test_the_kernel_and_the_reference_match_the_oracle(fusion, case, device):
    kernels = backend_kernels(fusion, ["triton", "reference"])
    # The later timed cases only change sizes, so there the slow interpreter takes plain input.
    # So do all variants but the first of the chain's ops, whose every call takes it a second.
    if case in fusion.cases[3:] or (
        "constant" in fusion.cases[0].params and case != fusion.variants[0]
    ):
        found = [
            check_one(fusion, name, kernel, case, PLAIN, 2, torch.bfloat16, device)
            for name, kernel in kernels.items()
        ]
    else:
        found = check(fusion, kernels, [case], device, tokens=[2])
    assert [one for one in found if one.status != "passed"] == []


def verdict(name, kernel, case=0):
    fusion = FUSIONS[name]
    case = fusion.cases[case] if isinstance(case, int) else case
    return check_one(fusion, "yours", kernel, case, PLAIN, 64, torch.bfloat16, torch.device("cpu"))


def norm_with(change):
    def kernel(**inputs):
        return change(FUSIONS["rms_norm_quant"].reference(**inputs))

    return kernel


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda out: out._replace(scales=out.scales * 1.03), "scales"),
        (lambda out: out._replace(residual=out.residual * 1.02), "residual"),
        (lambda out: out._replace(residual=None), "residual"),
        (lambda out: out._replace(values=out.values.roll(1, 1)), "values"),
        (
            lambda out: out._replace(
                values=(out.values.view(torch.uint8) & 0xFE).view(out.values.dtype)
            ),
            "values",
        ),
    ],
)
@pytest.mark.parametrize("case", [0, 1, 2])
def test_the_judge_of_quantised_output_sees_small_faults(change, named, case):
    found = verdict("rms_norm_quant", norm_with(change), case)
    assert found.status == "failed"
    assert named in found.detail


@pytest.mark.parametrize(
    ("wrong", "named"),
    [
        ({"topk_groups": 8}, "dropped"),
        ({"topk_groups": 3}, "passed over"),
        ({"bias": None}, "ids"),
        ({"scale": 2.45}, "weights"),
    ],
)
def test_the_judge_of_routing_sees_a_wrong_option(wrong, named):
    found = verdict("grouped_topk", lambda **i: FUSIONS["grouped_topk"].reference(**i | wrong))
    assert found.status == "failed"
    assert named in found.detail


@pytest.mark.parametrize("name", ["rope", "qk_norm_rope"])
def test_the_judge_of_rotations_sees_the_other_style(name):
    assert (
        verdict(name, lambda **i: FUSIONS[name].reference(**i | {"style": "gptj"})).status
        == "failed"
    )


def test_the_byte_floor_counts_each_tensor_once_each_way():
    norm, rope = FUSIONS["rms_norm_quant"], FUSIONS["rope"]
    assert norm.bytes(norm.cases[0], 10) == 10 * (5120 * (2 + 2 + 2 + 1) + 4) + 5120 * 2
    assert rope.bytes(rope.cases[1], 10) == 10 * (17 * 64 * 2 * 2 + 64 * 4 + 8)


def test_cases_are_chosen_by_name_or_model_in_any_letter_case():
    norm = FUSIONS["rms_norm_quant"]
    assert len(norm.select("qwen3-14b")) == 3
    assert norm.select(["Qwen3-14B"], "fp8_static") == norm.select("Qwen3-14B fp8_static")
    own = Case("Mine", {"width": 96, "quant": "fp8_per_token"})
    assert norm.select([own]) == [own]
    with pytest.raises(InputError, match="case 'Qwen' is not one of"):
        norm.select("Qwen")
    with pytest.raises(InputError, match="quant 'mxfp4'"):
        replace(norm, variants=()).select(quant="mxfp4")
