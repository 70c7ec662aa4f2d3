"""The ops as torch sees them, and what they say to wrong arguments."""

import os
import subprocess
import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import fusedlib as fl
from fusedlib.ops import calls

FIVE = ["rms_norm_quant", "rope", "grouped_topk", "qk_norm_rope", "mla_norm_quant"]
FORMS = [
    pytest.param(fusion, op, case, id=f"{op.__name__}-{case.name}")
    for fusion in map(fl.FUSIONS.get, FIVE)
    for op in filter(None, (fusion.op, fusion.in_place))
    for case in (*fusion.cases[: 3 if fusion.name == "rms_norm_quant" else 1], fusion.variants[-1])
]


def floats(result):
    return [leaf.float() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]


def seeded(fusion, case, tokens, device):
    torch.manual_seed(0)
    return fusion.inputs(case, tokens, device=device)


class Recorder(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "fusedlib":
            self.call = op, args
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize(("fusion", "op", "case"), FORMS)
def test_the_op_passes_opcheck(fusion, op, case, device, backend):
    with Recorder() as recorder:
        op(**seeded(fusion, case, 2, device), backend=backend)
    assert set(torch.library.opcheck(*recorder.call).values()) == {"SUCCESS"}


@pytest.mark.parametrize(("fusion", "op", "case"), FORMS)
def test_one_compiled_graph_serves_any_token_count(fusion, op, case, device):
    torch._dynamo.reset()
    # Inductor's C++ for the CPU takes long to build, and has no part in an opaque op.
    compiler = "inductor" if device.type == "cuda" else "aot_eager"
    compiled = torch.compile(
        lambda given: op(**given, backend="triton"), fullgraph=True, backend=compiler
    )
    for tokens, stance in ((2, "default"), (3, "default"), (5, "fail_on_recompile")):
        before = calls[fusion.name, "triton"]
        with torch.compiler.set_stance(stance):
            got = compiled(seeded(fusion, case, tokens, device))
        assert calls[fusion.name, "triton"] == before + 1
        want = op(**seeded(fusion, case, tokens, device), backend="triton")
        torch.testing.assert_close(floats(got), floats(want), rtol=0, atol=0)


@pytest.mark.parametrize("name", FIVE)
@pytest.mark.parametrize("transposed", [False, True])
def test_leading_dimensions_are_free(name, transposed, device, backend):
    fusion = fl.FUSIONS[name]
    inputs = seeded(fusion, fusion.cases[0], 6, device)

    def fold(x):
        if len(x) != 6:
            return x
        return x.unflatten(0, (2, 3)).transpose(0, 1) if transposed else x.unflatten(0, (2, 3))

    got = fusion.op(**tree_map_only(torch.Tensor, fold, inputs), backend=backend)
    want = [fold(x) for x in floats(fusion.op(**inputs, backend=backend))]
    torch.testing.assert_close(floats(got), want, rtol=0, atol=0)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("function", ["rope", "rope_", "rms_norm_quant", "linear"])
def test_a_forward_pass_takes_parameters_and_a_backward_pass_raises(function, compiled, device):
    weight = torch.nn.Parameter(torch.rand(16, device=device) + 1)
    positions, table = torch.arange(2, device=device), fl.rope_table(16, 8, base=1e4, device=device)

    def forward(x):
        if function == "linear":
            return fl.linear(x, fl.Weight(table), norm=fl.Norm(weight, 0.0))
        if function == "rms_norm_quant":
            return fl.rms_norm_quant(x, weight, eps=0.0).dequantize()
        qkv = x * weight
        q, _ = getattr(fl, function)(positions, qkv[:, :2], qkv[:, 2:3], table)
        return q if function == "rope" else qkv

    x = torch.randn(2, 4, 16, device=device)
    with torch.no_grad():
        want = forward(x)
    torch._dynamo.reset()
    got = (torch.compile(forward, fullgraph=True, backend="aot_eager") if compiled else forward)(x)
    torch.testing.assert_close(got, want)
    with pytest.raises(fl.Unavailable, match=f"{function} serves inference"):
        got.sum().backward()


def test_the_registered_op_refuses_a_backward_pass_too():
    logits = torch.randn(2, 8, requires_grad=True)
    with Recorder() as recorder, torch.no_grad():
        fl.grouped_topk(logits, top_k=2, scoring="softmax")
    op, args = recorder.call
    with pytest.raises(fl.Unavailable, match="no gradient"):
        op(*args)[0].sum().backward()


def test_weights_and_defaults_pass_through_a_graph_with_dynamic_shapes(device):
    weight = fl.Weight.quantize(torch.randn(32, 32, device=device), "channel")
    norm = fl.Norm(torch.rand(32, device=device), 1e-6)

    def forward(x):
        y, summed = fl.rms_norm(fl.linear(x, weight, norm=norm), norm.weight, eps=0.1, residual=x)
        return fl.quantize(fl.linear(y, weight, residual=summed)).dequantize()

    compiled = torch.compile(forward, fullgraph=True, dynamic=True, backend="aot_eager")
    for x in torch.randn(8, 32, device=device).split([3, 5]):
        assert torch.equal(compiled(x), forward(x))


@pytest.mark.parametrize(
    ("more", "keywords", "message"),
    [
        ((), {}, "'eps'"), ((), {"eps": 0, "gema": True}, "'gema'"),
        ((0.1,), {}, "positional"), ((), {"eps": 0, "x": None}, "multiple values"),
    ],
)  # fmt: skip
def test_a_call_that_does_not_fit_the_signature_is_a_type_error(more, keywords, message):
    with pytest.raises(TypeError, match=message):
        fl.rms_norm(torch.ones(2, 8), torch.ones(8), *more, **keywords)


def strided(x):
    return x.repeat_interleave(2, -1)[..., ::2]


WRONG = {
    "rms_norm_quant": [
        ("x", torch.Tensor.long), ("x", strided), ("x", torch.Tensor.tolist),
        ("x", lambda x: x[0, 0]),
        ("weight", lambda w: w[1:]), ("weight", lambda w: w.to("meta")), ("weight", strided),
        ("residual", torch.Tensor.float), ("residual", lambda r: r[:1]), ("eps", -1),
        ("eps", "1e-6"),
        ("eps", float("nan")), ("quant", "fp8"), ("scale", torch.ones(1)), ("scale_ub", 1.0),
        ("group_size", 64), ("scale_layout", "column"), ("ue8m0", True), ("fp8_dtype", torch.int8),
        ("backend", "cuda"), ("backend", ["triton"]),
    ],
    "mla_norm_quant": [
        ("kv", lambda kv: kv[:1]), ("kv", torch.Tensor.half), ("kv_weight", lambda w: w[1:]),
        ("kv_eps", None), ("group_size", 32), ("scale_layout", "shuffled"),
    ],
    "rope": [
        ("positions", torch.Tensor.float), ("positions", lambda p: p[1:]),
        ("q", lambda q: q[..., 1:]),
        ("q", lambda q: q[:1].expand(2, -1, -1)), ("k", lambda k: k[..., 2:]),
        ("k", torch.Tensor.half), ("q", lambda q: q.as_strided(q.shape, (256, 128, 1))),
        ("table", lambda t: t.repeat(1, 2)), ("table", lambda t: t[:, 1:]), ("style", "llama"),
        ("offsets", torch.zeros(3, dtype=torch.int64)),
    ],
    "qk_norm_rope": [
        ("num_q_heads", 11), ("num_q_heads", 0), ("num_kv_heads", 1.5),
        ("q_weight", lambda w: w[1:]), ("k_weight", torch.Tensor.float),
    ],
    "grouped_topk": [
        ("logits", lambda x: x.repeat(1, 5)), ("top_k", 0), ("top_k", 129), ("scoring", "relu"),
        ("num_groups", 7), ("num_groups", 256), ("topk_groups", 9), ("topk_groups", None),
        ("bias", lambda b: b[1:]), ("scale", float("inf")), ("num_shared", -1),
        ("padding", torch.zeros(2)),
    ],
}  # fmt: skip


@pytest.mark.parametrize(("name", "argument", "wrong"), [(n, *w) for n in WRONG for w in WRONG[n]])
def test_a_wrong_argument_is_named_before_anything_is_written(name, argument, wrong, device):
    fusion = fl.FUSIONS[name]
    inputs = seeded(fusion, fusion.cases[0], 2, device)
    before = [x.clone() for x in floats(inputs)]
    changed = inputs | {argument: wrong(inputs[argument]) if callable(wrong) else wrong}
    with pytest.raises(fl.InputError, match=rf"\b{argument}\b"):
        (fusion.in_place or fusion.op)(**changed)
    torch.testing.assert_close(floats(inputs), before, rtol=0, atol=0)


def test_auto_says_what_it_chose_and_why():
    assert fl.choose_backend("cuda") == ("triton", "the tensors are on a GPU")
    assert fl.choose_backend("cpu")[0] == "reference"


def test_triton_by_name_on_the_cpu_asks_for_the_interpreter():
    call = "grouped_topk(torch.ones(1, 2), top_k=1, scoring='softmax', backend='triton')"
    code = f"import torch, fusedlib; fusedlib.{call}"
    env = os.environ | {"TRITON_INTERPRET": "0"}
    done = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
    assert "Unavailable: backend='triton' cannot run on cpu tensors" in done.stderr
