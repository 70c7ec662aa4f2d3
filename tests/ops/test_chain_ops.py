"""linear, decode_attention and experts: other launch shapes, their judges, peers and errors."""

import pickle
from dataclasses import replace

import pytest
import torch
from torch.nn import functional

import fusedlib as fl
from fusedlib.ops.experts import peers as expert_peers
from fusedlib.ops.experts.cases import experts_in_use
from fusedlib.ops.linear import peers as linear_peers
from fusedlib.reference.quant import quantize
from fusedlib.reference.weights import SCALINGS
from fusedlib.study.checks.awkward import PLAIN
from fusedlib.study.checks.check import check_one

CPU = torch.device("cpu")
NAMES = ["linear", "experts", "decode_attention"]


def checked(name, variant, kernel, tokens=8, device=CPU, **params):
    fusion = fl.FUSIONS[name]
    case = replace(fusion.variants[variant], params={**fusion.variants[variant].params, **params})
    return check_one(fusion, "tested", kernel, case, PLAIN, tokens, torch.bfloat16, device)


@pytest.mark.parametrize("scaling", SCALINGS)
def test_quantised_weights_lie_within_half_a_step(scaling):
    torch.manual_seed(0)
    values = (1 + torch.rand(2, 200, 300)) * torch.logspace(0, 2, 200)[:, None]
    weight = fl.Weight.quantize(values, scaling)
    torch.testing.assert_close(weight.dequantize(), values, rtol=2**-4, atol=0)
    assert torch.equal(weight.expert(1).dequantize(), weight.dequantize()[1])
    assert weight.values.float().abs().max() == 448


@pytest.mark.parametrize(
    ("name", "variant", "tokens", "params"),
    [
        *(("linear", v, 20, {"outputs": 528 // (1 + (v in (0, 2)))}) for v in (2, 3)),
        *(("linear", v, 20, {"outputs": 520}) for v in (7, 8)),
        *(("experts", variant, 5, {}) for variant in (6, 7, 8)),
        ("experts", 7, 1, {"hidden": 64, "inner": 64, "interleaved": False, "routing": "uniform"}),
        ("experts", 7, 3, {"hidden": 1600, "count": 1, "top_k": 1, "routing": "uniform"}),
        ("linear", 1, 70, {"outputs": 515, "depth": 1100}),
        *(("experts", variant, 1, {}) for variant in (1, 2, 3)),
        ("experts", 0, 40, {"routing": "skewed"}),
        ("decode_attention", 0, 1, {}),
    ],
)
def test_the_kernels_other_launch_shapes_match_the_oracle(name, variant, tokens, params, device):
    def kernel(**inputs):
        return fl.FUSIONS[name].op(**inputs, backend="triton")

    found = checked(name, variant, kernel, tokens, device, **params)
    assert found.status == "passed", found


def changed(key, change):
    return lambda inputs: {key: change(inputs[key])}


def shifted_by_a_byte(weight):
    return weight._replace(values=functional.pad(weight.values, (1, 3))[..., 1:-3])


def rolled_scales(weight):
    return weight._replace(scales=weight.scales.roll(1, -1 if weight.scaling == "block" else -2))


@pytest.mark.parametrize(
    ("name", "variant", "fault"),
    [
        ("linear", 0, changed("weight", lambda w: w._replace(bias=w.bias * 0.9))),
        ("linear", 0, changed("norm", lambda norm: norm._replace(eps=0.05))),
        ("linear", 1, changed("scale", lambda scale: scale * 1.05)),
        ("linear", 1, changed("x", lambda x: functional.pad(x[:, :-1], (0, 1)))),
        ("linear", 1, changed("x", lambda x: x.to(torch.float8_e4m3fn).to(x.dtype))),
        ("linear", 2, changed("weight", rolled_scales)),
        ("linear", 7, lambda _: {"activation": "silu"}),
        ("linear", 8, changed("gate", lambda gate: gate + 0.1)),
        ("experts", 7, changed("gate_up", lambda w: w._replace(scales=w.scales.roll(1, -1)))),
        ("experts", 6, changed("limit", lambda limit: limit * 1.1)),
        ("experts", 6, changed("down", lambda w: w._replace(bias=w.bias * 0.9))),
        ("experts", 1, changed("down", rolled_scales)),
        ("experts", 1, changed("weights", lambda weights: weights * 1.05)),
        ("experts", 2, changed("ids", lambda ids: ids.clamp(min=0))),
        ("experts", 3, changed("ids", lambda ids: functional.pad(ids[:, :1], (0, 1), value=-1))),
        ("decode_attention", 0, lambda _: {"scale": 1.05 * 128**-0.5}),
        ("decode_attention", 0, lambda _: {"style": "gptj"}),
        ("decode_attention", 0, changed("v", lambda v: v * 1.01)),
        ("decode_attention", 3, changed("k_weight", lambda weight: weight * 1.05)),
        ("decode_attention", 5, changed("lengths", lambda n: torch.where(n > 1, n - 1, n))),
    ],
)
def test_a_judge_sees_a_small_fault(name, variant, fault):
    reference = fl.FUSIONS[name].reference
    assert checked(name, variant, reference).status == "passed"
    found = checked(name, variant, lambda **inputs: reference(**inputs | fault(inputs)))
    assert found.status == "failed"
    assert "raised" not in found.detail


@pytest.mark.parametrize("variant", [2, 6])
def test_fp8_activations_pass_only_when_they_are_declared(variant):
    def w8a8(x, weight, norm, gated, constant):
        codes = linear_peers.prepared(x, norm, weight.activations).dequantize()
        return linear_peers.swiglu((codes @ weight.dequantize().T).to(x.dtype))

    assert checked("linear", variant, w8a8).status == "failed"
    declared = checked("linear", variant, lambda **inputs: linear_peers.W8A8(w8a8(**inputs)))
    assert declared.status == "passed", declared


def test_experts_as_a_w8a8_server_rounds_them_pass():
    def w8a8(x, gate_up, down, weights, ids, norm, constant):
        def multiply(h, weight):
            rounded = quantize(h.flatten(0, 1), weight.activations).dequantize().view(h.shape)
            return torch.einsum("tck,tcnk->tcn", rounded, weight.dequantize()[ids]).to(x.dtype)

        normed = linear_peers.prepared(x, norm, None)[:, None].expand(-1, ids.shape[1], -1)
        outputs = multiply(linear_peers.swiglu(multiply(normed, gate_up)), down)
        return linear_peers.W8A8((outputs * weights[..., None]).to(x.dtype).sum(1))

    found = checked("experts", 1, w8a8, 32, residual=False)
    assert found.status == "passed", found


def test_the_experts_given_to_inductor_agree_with_the_oracle():
    def plain(x, gate_up, down, weights, ids, norm, **_):
        return expert_peers.plain(x, gate_up.values, down.values, weights, ids, norm)

    assert checked("experts", 0, plain, residual=False, scale=1.0).status == "passed"


@pytest.mark.parametrize(("name", "arm"), [(n, a) for n in NAMES for a in fl.FUSIONS[n].peers()])
def test_a_peer_is_right_or_says_why_it_cannot_run(name, arm, device):
    fusion = fl.FUSIONS[name]
    case = (fusion.cases if device.type == "cuda" else fusion.variants)[0]
    found = check_one(
        fusion, arm, lambda **inputs: fusion.peers()[arm](**inputs)(), case, PLAIN, 4,
        torch.bfloat16, device, guard_inputs=False,
    )  # fmt: skip
    if found.status == "skipped":
        pytest.skip(found.detail)
    assert found.status == "passed", found


@pytest.mark.parametrize("routing", ["uniform", "skewed"])
@pytest.mark.parametrize("tokens", [1, 8, 64])
def test_the_byte_floor_counts_the_experts_that_the_ids_touch(tokens, routing):
    fusion, sizes = fl.FUSIONS["experts"], {"hidden": 8, "inner": 4, "count": 128, "top_k": 8}
    inputs = fusion.make_inputs(tokens, torch.bfloat16, CPU, **sizes, routing=routing, norm=False)
    ids = inputs["ids"]
    assert len(ids.unique()) == experts_in_use(tokens, 128, 8)
    assert all(len(row.unique()) == 8 for row in ids)
    assert fusion.least_bytes(**inputs) == len(ids.unique()) * 3 * 8 * 4 * 2 + tokens * (32 + 64)


@pytest.mark.parametrize(
    ("name", "variant", "wrong", "message"),
    [
        ("linear", 1, changed("weight", lambda w: w.values), "weight must be a fusedlib.Weight"),
        ("linear", 1, changed("weight", lambda w: w._replace(scaling=None)), "weight.scaling"),
        ("linear", 1, changed("weight", lambda w: w._replace(scaling="block")), "weight.scales"),
        ("linear", 0, changed("weight", lambda w: w._replace(scaling="tensor")), "FP8 values only"),
        ("linear", 1, changed("x", lambda x: x[:, 1:]), r"weight.values must be \[N, 575\]"),
        ("linear", 1, changed("residual", lambda x: x[1:]), "residual"),
        ("linear", 0, changed("norm", lambda norm: norm._replace(eps=-1)), "norm.eps"),
        ("linear", 1, lambda _: {"activation": "gelu_tanh"}, "pass gated=True"),
        ("linear", 0, lambda _: {"activation": "relu"}, "activation must be"),
        ("linear", 8, changed("gate", torch.Tensor.flatten), "gate must have"),
        ("linear", 1, changed("weight", lambda w: w._replace(scaling="mxfp4")), "only experts"),
        ("experts", 7, changed("down", lambda w: w._replace(scaling="mxfp4")), "must stand for"),
        (
            "experts",
            7,
            changed("down", lambda w: fl.Weight.quantize(w.dequantize(), "mxfp4")),
            "or neither",
        ),
        (
            "experts",
            8,
            changed("down", lambda w: w._replace(scales=w.scales.float())),
            "scales must",
        ),
        ("experts", 8, changed("down", shifted_by_a_byte), "multiple of 4 bytes"),
        ("experts", 0, lambda _: {"limit": 7.0}, "limit applies to"),
        ("experts", 6, lambda _: {"limit": None}, "limit must be a finite number"),
        ("experts", 0, changed("ids", torch.Tensor.long), "ids must have dtype"),
        ("experts", 0, changed("x", lambda x: x.repeat(100, 1)), "at most 256 tokens"),
        ("experts", 0, lambda inputs: {"gate_up": inputs["down"]}, "gate_up.values"),
        ("experts", 0, changed("down", lambda w: w._replace(bias=w.values[0, :, 0])), "bias"),
        ("decode_attention", 0, lambda _: {"v": None}, "k and v go together"),
        ("decode_attention", 0, changed("q", lambda q: q[:, 1:]), "must divide"),
        ("decode_attention", 0, changed("lengths", lambda n: n + 999), "lengths holds"),
        ("decode_attention", 0, changed("block_table", torch.neg), "block_table holds"),
        ("decode_attention", 0, changed("positions", torch.neg), "positions holds"),
        ("decode_attention", 0, lambda i: {"value_cache": i["key_cache"]}, "shares memory"),
        ("decode_attention", 3, lambda _: {"k_scale": None}, "k_scale"),
    ],
)
def test_a_wrong_argument_is_named(name, variant, wrong, message):
    fusion = fl.FUSIONS[name]
    inputs = PLAIN.inputs(fusion, fusion.variants[variant], 3, torch.bfloat16, CPU)
    with pytest.raises(fl.InputError, match=message):
        fusion.op(**inputs | wrong(inputs))


@pytest.mark.parametrize("name", NAMES)
def test_a_fusion_reaches_the_benchmarks_worker_processes(name):
    fusion = fl.FUSIONS[name]
    assert pickle.loads(pickle.dumps(fusion)).peers().keys() == fusion.peers().keys()
