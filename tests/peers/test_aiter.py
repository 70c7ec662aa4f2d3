import sys

import pytest
import torch
from torch.utils._pytree import tree_leaves

import fusedlib as fl
from fusedlib.errors import Unavailable
from fusedlib.evidence.model_records import STANDALONE
from fusedlib.ops.catalog import FUSIONS
from fusedlib.ops.rope import reference
from fusedlib.peers import aiter
from fusedlib.peers.aiter import backend
from fusedlib.study.checks.awkward import PLAIN
from fusedlib.study.checks.check import backend_kernels, check, check_one

CPU = torch.device("cpu")
P = torch.tensor([1.0, -2.0, 4.0, -8.0])


def layouts(result):
    """Strides count only where there is more than one element to step over."""
    return [
        (
            x.dtype,
            x.shape,
            [step for step, size in zip(x.stride(), x.shape, strict=True) if size > 1],
        )
        for x in tree_leaves(result)
        if isinstance(x, torch.Tensor)
    ]


@pytest.mark.parametrize("fusion", [FUSIONS[name] for name in STANDALONE], ids=STANDALONE)
def test_every_awkward_input_is_served_rightly_or_refused(fusion, platform):
    cases = [c for c in [*fusion.cases[:4], *fusion.variants] if not c.params.get("captured")]

    checks = check(fusion, backend_kernels(fusion, ["aiter"]), cases, CPU, tokens=(3,))

    assert [c for c in checks if c.status == "failed"] == []
    served = {c.input for c in checks if c.status == "passed"}
    assert served >= {"plain", "empty", "strided", "NaN rows", "infinite rows", "zero rows"}
    unreachable = [c for c in checks if c.input == "huge offsets" and "32-bit" in c.detail]
    assert unreachable


@pytest.mark.parametrize("fusion", [FUSIONS[name] for name in STANDALONE], ids=STANDALONE)
def test_results_have_the_references_shapes_dtypes_and_strides(fusion, platform):
    compared = 0
    for case in (c for c in [*fusion.cases, *fusion.variants] if not c.params.get("captured")):
        inputs = fusion.inputs(case, 5)
        try:
            result = fusion.op(**inputs, backend="aiter")
        except Unavailable:
            continue
        assert layouts(result) == layouts(fusion.reference(**inputs)), case.name
        compared += 1
    assert compared


@pytest.mark.parametrize("fusion", [FUSIONS[name] for name in STANDALONE], ids=STANDALONE)
def test_the_timed_launch_is_right_without_the_back_ends_help(fusion, platform, monkeypatch):
    monkeypatch.setattr(aiter, "load", lambda: "fake")
    adapter = fusion.peers()["aiter"]

    outcome = check_one(
        fusion, "aiter", lambda **inputs: adapter(**inputs)(), fusion.cases[0], PLAIN, 3,
        torch.bfloat16, CPU,
    )  # fmt: skip

    untimed = (fusion.name, platform) == ("qk_norm_rope", "nvidia")
    assert outcome.status == ("skipped" if untimed else "passed"), outcome.detail


@pytest.mark.parametrize("platform", ["gfx942"], indirect=True)
@pytest.mark.parametrize("name", ["rms_norm_quant", "mla_norm_quant"])
def test_on_gfx942_the_oracle_and_the_back_ends_agree_on_the_devices_fp8(name, platform):
    fusion = FUSIONS[name]
    cases = [case for case in fusion.cases[:3] if case.quant != "mxfp4"]

    checks = check(fusion, backend_kernels(fusion, ["aiter", "reference"]), cases, CPU, tokens=(3,))

    assert [c for c in checks if c.status == "failed"] == []
    assert [c.status for c in checks if c.input == "plain"] == ["passed"] * 2 * len(cases)


@pytest.mark.parametrize("platform", ["gfx942"], indirect=True)
@pytest.mark.parametrize("quant", ["fp8_static", "fp8_per_token", "fp8_per_group"])
def test_fnuz_codes_stop_at_224_although_aiters_reach_240(quant, platform):
    x, weight = P.repeat(3, 64).bfloat16(), torch.ones(256).bfloat16()
    options = {"eps": 1e-6, "quant": quant}
    if quant == "fp8_static":
        options["scale"] = torch.tensor([1e-3])

    bare = aiter.ADAPTERS["rms_norm_quant"]["aiter"](x, weight, **options)()
    out = fl.rms_norm_quant(x, weight, backend="aiter", **options)

    assert (bare.codes().min(), out.codes().min()) == (-240, -224)
    assert (out.values.dtype, out.normed) == (torch.float8_e4m3fnuz, None)


def test_aligned_column_scales_get_their_padding_although_aiter_has_none(platform):
    x, weight = P.repeat(3, 64).bfloat16(), torch.ones(256).bfloat16()
    options = {"quant": "fp8_per_group", "scale_layout": "column_aligned"}

    out = fl.rms_norm_quant(x, weight, eps=1e-6, backend="aiter", **options)

    assert out.scales.stride() == (1, 4)
    torch.testing.assert_close(out.scales, torch.full((3, 2), 0.00387376))


def test_a_float16_sum_that_overflows_is_not_hidden(platform):
    x = torch.stack([5000 * P, P]).repeat(1, 32).half()

    out = fl.rms_norm_quant(
        x, torch.ones(128).half(), eps=1e-6, residual=x, quant="fp8_per_group", backend="aiter"
    )

    assert out.residual[0, :4].tolist() == [10000, -20000, 40000, -torch.inf]
    assert out.dequantize()[0].isnan().all()
    assert out.codes()[1, :4].tolist() == [56, -112, 224, -448]


def test_a_position_outside_the_table_gives_nan_and_is_never_read(platform):
    positions, table = torch.tensor([15, 16, -1]), fl.rope_table(64, 16, base=10000.0)
    q = torch.ones(3, 2, 128)

    turned, _ = backend.rope(positions, q, None, table)

    assert turned[1:, :, :64].isnan().all()
    torch.testing.assert_close(turned, reference.rope(positions, q, None, table)[0], equal_nan=True)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"quant": "int8_per_token"}, "truncates"),
        ({"quant": "fp8_per_group", "ue8m0": True}, "powers of two"),
        ({"scale_ub": torch.ones(1)}, "scale_ub"),
        ({"fp8_dtype": torch.float8_e4m3fnuz}, "e4m3fnuz"),
    ],
)
def test_a_format_that_aiter_would_get_wrong_is_refused_with_the_reason(options, reason, platform):
    x = torch.ones(2, 128).bfloat16()
    with pytest.raises(Unavailable, match=reason):
        fl.rms_norm_quant(x, x[0], eps=1e-6, backend="aiter", **options)


@pytest.mark.parametrize("platform", ["rocm"], indirect=True)
def test_biased_routing_in_two_groups_is_refused_on_rocm(platform):
    with pytest.raises(Unavailable, match="misranks"):
        fl.grouped_topk(
            torch.zeros(1, 64), top_k=2, scoring="sigmoid", num_groups=2, topk_groups=1,
            bias=torch.zeros(64), backend="aiter",
        )  # fmt: skip


@pytest.mark.parametrize("platform", ["nvidia"], indirect=True)
def test_mxfp4_is_refused_where_its_small_scales_saturate(platform):
    x = torch.ones(2, 128).bfloat16()
    with pytest.raises(Unavailable, match="scales below 1"):
        fl.rms_norm_quant(x, x[0], eps=1e-6, quant="mxfp4", backend="aiter")


@pytest.mark.parametrize("platform", ["rocm"], indirect=True)
def test_an_aiter_that_lacks_an_entry_is_named_with_it(platform, monkeypatch):
    monkeypatch.delattr(
        sys.modules["aiter.ops.triton.quant.fused_mxfp4_quant"], "fused_rms_mxfp4_quant"
    )
    x = torch.ones(2, 128).bfloat16()
    with pytest.raises(Unavailable, match=r"no usable .*fused_rms_mxfp4_quant"):
        fl.rms_norm_quant(x, x[0], eps=1e-6, quant="mxfp4", backend="aiter")
