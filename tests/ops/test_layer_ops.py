"""rope_cache_, silu_mul_quant and fp8_linear as torch sees them, and their wrong arguments."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import fusedlib as fl

NAMES = ["rope_cache", "silu_mul_quant", "fp8_linear"]
F8 = torch.float8_e4m3fn


def seeded(name, variant, tokens, device):
    torch.manual_seed(0)
    fusion = fl.FUSIONS[name]
    return fusion.inputs(fusion.variants[variant], tokens, device=device)


def floats(result):
    return [leaf.float() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]


@pytest.mark.parametrize("name", NAMES)
def test_the_op_passes_opcheck(name, device, backend, monkeypatch):
    # opcheck looks for changed inputs with allclose, which takes no FP8.
    seen, allclose = [], torch.allclose
    monkeypatch.setattr(torch, "allclose", lambda a, b, **k: allclose(a.double(), b.double(), **k))

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append((op, args))
            return op(*args, **(kwargs or {}))

    inputs = seeded(name, 1, 2, device)
    with Recorder():
        fl.FUSIONS[name].op(**inputs, backend=backend)
    (call,) = [call for call in seen if call[0].namespace == "fusedlib"]
    assert set(torch.library.opcheck(*call).values()) == {"SUCCESS"}


@pytest.mark.parametrize("name", NAMES)
def test_a_compiled_call_gives_the_eager_calls_bits(name, device):
    torch._dynamo.reset()
    op = fl.FUSIONS[name].op
    compiled = torch.compile(
        lambda given: op(**given, backend="triton"), fullgraph=True, backend="aot_eager"
    )
    for tokens in (2, 5):
        got = compiled(seeded(name, 0, tokens, device))
        want = op(**seeded(name, 0, tokens, device), backend="triton")
        torch.testing.assert_close(floats(got), floats(want), rtol=0, atol=0)


@pytest.mark.parametrize("name", NAMES)
def test_aiter_is_refused_with_the_reason(name):
    with pytest.raises(fl.Unavailable, match="no adapter"):
        fl.FUSIONS[name].op(**seeded(name, 0, 1, "cpu"), backend="aiter")


def test_silu_mul_rounds_twice_as_eager_pytorch_does(device, backend):
    torch.manual_seed(0)
    x = torch.randn(2, 3, 512, device=device).bfloat16()
    out = fl.silu_mul_quant(x, keep_normed=True, backend=backend)
    eager = torch.nn.functional.silu(x[..., :256]) * x[..., 256:]
    assert (out.normed != eager).float().mean() < 0.01  # rounding once changes about a quarter
    assert out.scales.shape == (2, 3, 1)


def strided(x):
    return x.repeat_interleave(2, -1)[..., ::2]


WRONG = {
    "rope_cache": [
        ("positions", lambda p: p[1:]), ("q", lambda q: q[None]), ("k", torch.Tensor.half),
        ("k", lambda k: k[:1].expand(2, -1, -1)), ("v", torch.Tensor.float), ("v", strided),
        ("v", lambda v: v[..., 2:]), ("v", lambda v: v[:1]), ("table", lambda t: t.repeat(1, 4)),
        ("key_cache", lambda c: c[..., 2:]), ("key_cache", lambda c: c[:0]),
        ("key_cache", lambda c: c.view(torch.uint8)), ("key_cache", lambda c: c.to("meta")),
        ("key_cache", lambda c: c[:1].expand(2, -1, -1, -1)), ("value_cache", lambda c: c[1:]),
        ("value_cache", torch.Tensor.bfloat16), ("value_cache", lambda c: c.flatten(0, 1)),
        ("slots", torch.Tensor.float), ("slots", lambda s: s.repeat(2)),
        ("slots", lambda s: s[None]), ("q_weight", None), ("q_weight", lambda w: w[1:]),
        ("k_weight", torch.Tensor.float), ("eps", None), ("eps", -1), ("k_scale", None),
        ("k_scale", lambda s: s.repeat(2)), ("v_scale", torch.Tensor.double), ("style", "llama"),
    ],
    "silu_mul_quant": [
        ("x", lambda x: x[:, 1:]), ("x", torch.Tensor.long), ("x", strided), ("quant", "mxfp4"),
        ("scale", torch.ones(1)), ("scale_ub", 1.0), ("group_size", 64), ("backend", "cuda"),
    ],
    "fp8_linear": [
        ("values", torch.Tensor.float), ("values", lambda x: x.t().contiguous().t()),
        ("scales", lambda s: s.repeat(2, 1)), ("scales", lambda s: s[:, 0]),
        ("scales", torch.Tensor.half),
        ("weight", lambda w: w[:, 1:]), ("weight", lambda w: w.t().contiguous().t()),
        ("weight", lambda w: w.view(torch.float8_e4m3fnuz)), ("weight", lambda w: w.to("meta")),
        ("weight_scales", lambda s: s[1:]), ("weight_scales", lambda s: s.t()),
        ("bias", lambda b: b[1:]), ("bias", strided), ("out_dtype", F8), ("backend", "cutlass"),
    ],
}  # fmt: skip


@pytest.mark.parametrize(("name", "argument", "wrong"), [(n, *w) for n in WRONG for w in WRONG[n]])
def test_a_wrong_argument_is_named_before_anything_is_written(name, argument, wrong, device):
    inputs = seeded(name, 0, 2, device)
    before = [x.clone() for x in floats(inputs)]
    changed = inputs | {argument: wrong(inputs[argument]) if callable(wrong) else wrong}
    with pytest.raises(fl.InputError, match=rf"\b{argument}\b"):
        fl.FUSIONS[name].op(**changed)
    torch.testing.assert_close(floats(inputs), before, rtol=0, atol=0)


def test_one_cache_for_both_keys_and_values_is_refused(device):
    inputs = seeded("rope_cache", 0, 2, device)
    with pytest.raises(fl.InputError, match="value_cache shares memory with key_cache"):
        fl.rope_cache_(**inputs | {"value_cache": inputs["key_cache"]})
