"""Drawn shapes, strides and dtypes: the kernel must pass the judge and follow the reference."""

from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fusedlib as fl
from fusedlib.fusions import Awkward, Case
from fusedlib.ops.catalog import FUSIONS
from fusedlib.study.checks.awkward import PLAIN
from fusedlib.study.checks.check import check_one

dtypes = st.sampled_from([torch.bfloat16, torch.float16, torch.float32])
styles = st.sampled_from(["neox", "gptj"])
formats = st.one_of(
    st.fixed_dictionaries(
        {"quant": st.sampled_from(["fp8_static", "fp8_per_token", "int8_per_token"])}
    ),
    st.fixed_dictionaries(
        {"quant": st.just("mxfp4"), "scale_layout": st.sampled_from(["row", "shuffled"])}
    ),
    st.fixed_dictionaries(
        {
            "quant": st.just("fp8_per_group"),
            "group_size": st.sampled_from([64, 128]),
            "scale_layout": st.sampled_from(["row", "column", "column_aligned"]),
            "ue8m0": st.booleans(),
            "fp8_dtype": st.sampled_from([torch.float8_e4m3fn, torch.float8_e4m3fnuz]),
        }
    ),
)


def holds(name, data, device, **params):
    fusion = FUSIONS[name]
    before, after = data.draw(st.tuples(st.sampled_from([0, 1, 8]), st.sampled_from([0, 3, 16])))

    def strided(x):
        return torch.nn.functional.pad(x, (before, after), value=9)[..., before:][
            ..., : x.shape[-1]
        ]

    op = data.draw(st.sampled_from([fusion.op, fusion.in_place or fusion.op]))
    found = check_one(
        fusion, "triton", partial(op, backend="triton"), Case("drawn", params),
        Awkward("strided", rows=strided), data.draw(st.integers(1, 4)), data.draw(dtypes), device,
    )  # fmt: skip
    assert found.status == "passed", found.detail


@given(st.data(), st.integers(1, 3000), formats, st.booleans(), st.booleans())
def test_rms_norm_quant(device, data, width, format, add, gemma):
    holds("rms_norm_quant", data, device, width=width, add=add, gemma=gemma, **format)


@given(
    st.data(),
    st.integers(1, 2000),
    st.integers(1, 700),
    formats.filter(lambda f: f["quant"] != "fp8_static"),
)
def test_mla_norm_quant(device, data, q_width, kv_width, format):
    holds("mla_norm_quant", data, device, q_width=q_width, kv_width=kv_width, **format)


@given(st.data(), st.integers(1, 9), st.integers(0, 3), st.integers(1, 128), styles, st.booleans())
def test_rope(device, data, q_heads, k_heads, pairs, style, offsets):
    sizes = {"head_dim": 2 * pairs, "rotary_dim": 2 * data.draw(st.integers(1, pairs))}
    options = {"base": 1e4, "style": style, "offsets": offsets}
    holds("rope", data, device, q_heads=q_heads, k_heads=k_heads, **sizes, **options)


@given(st.data(), st.integers(1, 9), st.integers(0, 3), st.integers(16, 128), styles)
def test_qk_norm_rope(device, data, q_heads, kv_heads, pairs, style):
    sizes = {"head_dim": 2 * pairs, "rotary_dim": 2 * data.draw(st.integers(1, pairs))}
    holds("qk_norm_rope", data, device, q_heads=q_heads, kv_heads=kv_heads, style=style, **sizes)


@given(st.data(), st.sampled_from([1, 2, 3, 8, 40]), st.booleans(), st.booleans())
def test_grouped_topk_equals_the_reference_on_logits_full_of_ties(
    device, data, groups, softmax, biased
):
    size = data.draw(st.integers(2, min(1024 // groups, 300)))
    kept = data.draw(st.integers(1, groups))
    torch.manual_seed(size)
    logits = torch.randint(-3, 4, (2, groups * size), device=device).to(data.draw(dtypes))
    options = {
        "top_k": data.draw(st.integers(1, min(kept * size, 20))),
        "scoring": "softmax" if softmax else "sigmoid",
        "num_groups": groups,
        "topk_groups": kept,
        "renormalize": data.draw(st.booleans()),
        # Equal logits share a bias, and no two different pairs of experts tie.
        "bias": (logits[0].float() * 0.37).exp() if biased else None,
    }
    got, want = (fl.grouped_topk(logits[:1], **options, backend=b) for b in ("triton", "reference"))
    torch.testing.assert_close(got, want)


@pytest.mark.parametrize("width", [70000, 2**18])
def test_the_widest_rows(device, width):
    fusion, case = (
        FUSIONS["rms_norm_quant"],
        Case("wide", {"width": width, "quant": "fp8_per_token"}),
    )
    kernel = partial(fusion.op, backend="triton")
    found = check_one(fusion, "triton", kernel, case, PLAIN, 1, torch.bfloat16, device)
    assert found.status == "passed", found.detail
