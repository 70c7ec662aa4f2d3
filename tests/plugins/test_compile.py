"""The pass on traced graphs, which Inductor's decompositions shape as it would see them."""

import subprocess
import sys

import pytest
import torch
import transformers
from torch import nn
from torch._inductor.decomposition import select_decomp_table
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional

from fusedlib import InputError, ops, rope_table
from fusedlib.fusions import judges
from fusedlib.ops.rms_norm_quant import reference
from fusedlib.plugins import compile as plugin
from fusedlib.plugins.compile import FusionPass
from fusedlib.reference.formats import Format, Quantized
from fusedlib.reference.norm import rms_norm as plain_rms_norm
from fusedlib.reference.quant import quantize
from fusedlib.study.benchmarks.block import SITES, Block

FP8, BF16 = torch.float8_e4m3fn, torch.bfloat16


def rewritten(function, *inputs, dynamic=False, **options):
    """The function's graph after the pass, and the report."""

    def trace(function):
        settings = select_decomp_table(), "symbolic" if dynamic else "fake"
        pure = torch.func.functionalize(function)
        return make_fx(pure, *settings, _allow_non_fake_inputs=True)(*inputs)

    module = trace(function)
    if uses(module, "aten.add_"):  # torch's own rms_norm decomposes to one
        module = trace(module)
    fuse = FusionPass(**options)
    fuse(module.graph)
    module.graph.lint()
    sizes = [node for node in module.graph.nodes if type(node.meta.get("val")) is int]
    assert not sizes, "Inductor stops at a node whose value is a plain number"
    module.recompile()
    return module, fuse.report


def launches(module, *inputs):
    before = ops.calls.total()
    return module(*inputs), ops.calls.total() - before


def uses(module, name):
    return any(name in str(node.target) for node in module.graph.nodes)


def rand(*shape, dtype=BF16):
    return torch.randn(shape).to(dtype)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def llama_norm(x, w, eps=1e-5):
    h = x.float()
    return w * (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + eps)).to(x.dtype)


def gemma_norm(x, w, eps):
    h = x.float()
    return (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + eps) * (1.0 + w.float())).type_as(x)


def dividing_norm(x, w, eps):
    h = x.float()
    return (h / torch.sqrt(eps + (h * h).sum(-1, keepdim=True) / 256) * w).to(x.dtype)


def per_token(y, limit=448, floor=1e-12):
    scales = (y.abs().amax(-1, keepdim=True).float() / limit).clamp(min=floor)
    return (y.float() / scales).clamp(-limit, limit).to(FP8), scales


def by_reciprocal(y):
    scales = (y.abs().max(dim=-1)[0].unsqueeze(-1).float() / 448).clamp(min=1 / (448 * 512))
    return (y.float() * scales.reciprocal()).clamp(-448, 448).to(FP8), scales


def by_inverse(y):
    inverse = 448 / y.abs().amax(-1, keepdim=True).float().clamp(min=1e-12)
    return (y * inverse).to(FP8), inverse.reciprocal()


def per_group(y):
    groups = y.view(*y.shape[:-1], -1, 128)
    peak = groups.abs().float().amax(-1).clamp(1e-4)
    return (groups * (448 / peak.unsqueeze(-1))).to(FP8).view(y.shape), peak / 448


def column_groups(y):
    codes, scales = per_token(y.view(-1, y.shape[-1] // 64, 64))
    return codes.view(y.shape), scales.squeeze(-1).t().contiguous().t()


def int8(y):
    scales = y.float().abs().amax(-1, keepdim=True).clamp(min=1e-5) / 127
    return (y / scales).round().clamp(-128, 127).to(torch.int8), scales


def static(y, scale):
    return (y.float() * (1 / scale)).clamp(-448, 448).to(FP8), scale


NORMS = {
    "transformers": llama_norm,
    "torch": lambda x, w, eps: functional.rms_norm(x, w.shape, w, eps),
    "reference": plain_rms_norm,
    "gemma": gemma_norm,
    "dividing": dividing_norm,
    "gemma 4": lambda x, w, eps: (
        (h := x.float()) * (h.pow(2).mean(-1, keepdim=True) + eps).pow(-0.5) * w.float()
    ).type_as(x),
}
QUANTISERS = {
    "per token": (per_token, Format("fp8_per_token")),
    "by reciprocal": (by_reciprocal, Format("fp8_per_token")),
    "by inverse": (by_inverse, Format("fp8_per_token")),
    "per group": (per_group, Format("fp8_per_group")),
    "column groups": (column_groups, Format("fp8_per_group", 64)),
    "int8": (int8, Format("int8_per_token")),
    "reference": (lambda y: quantize(y, Format("fp8_per_group"))[:2], Format("fp8_per_group")),
}


def assert_right(codes, scales, x, w, format=Format("fp8_per_token"), **inputs):  # noqa: B008
    """Within the op's own tolerance of the float64 oracle."""
    inputs = {"eps": 1e-5, **inputs}
    want = reference.rms_norm_quant(
        x.flatten(0, -2), w, **inputs, **format._asdict(), keep_normed=True, precision=torch.float64
    )
    got = Quantized(codes.flatten(0, -2), scales.reshape(want.scales.shape), None, None, format)
    findings = judges.quantized(got, want._replace(residual=None), inputs)
    assert [finding.detail for finding in findings if finding.error > 1] == []


@pytest.mark.parametrize(("name", "eps"), [*zip(NORMS, [1e-6, 1e-5, 0, 0.37, 2, 1], strict=True)])
def test_each_way_to_write_a_norm_is_fused_with_its_eps(name, eps):
    x, w = rand(2, 3, 256), rand(256)
    module, report = rewritten(lambda x, w: per_token(NORMS[name](x, w, eps)), x, w)
    out, count = launches(module, x, w)
    assert (len(report.fused), report.left, count) == (1, [], 1)
    assert not uses(module, "sqrt")
    assert_right(*out, x, w, eps=eps, gemma=name == "gemma")


@pytest.mark.parametrize("tokens", [1, 5])
@pytest.mark.parametrize("name", QUANTISERS)
def test_each_way_to_write_a_quantiser_is_fused_with_the_residual(name, tokens):
    quantiser, format = QUANTISERS[name]
    x, r, w = rand(tokens, 256), rand(tokens, 256), rand(256)

    def model(x, r, w):
        return *quantiser(llama_norm(h := x + r, w)), h

    module, report = rewritten(model, x, r, w)
    codes, scales, summed = module(x, r, w)
    assert (len(report.fused), report.left) == (1, [])
    assert not any(uses(module, name) for name in ("sqrt", "aten.add", "max"))
    assert torch.equal(summed, x + r)
    assert_right(codes, scales, x, w, format, residual=r)
    assert_right(*model(x, r, w)[:2], x, w, format, residual=r)  # the form means what we say


def test_a_float32_sum_that_is_stored_narrow_is_the_residual():
    def model(x, r, w, scale):
        h = x.float() + r.float()
        y = (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-5)).to(x.dtype) * w
        return *static(y, scale), h.to(x.dtype), h

    x, r, w, scale = inputs = rand(4, 256), rand(4, 256), rand(256), torch.tensor([0.005])
    module, report = rewritten(model, *inputs)
    codes, scales, summed, wide = module(*inputs)
    assert len(report.fused) == 1
    assert torch.equal(summed, x + r)
    assert torch.equal(wide, x.float() + r.float())
    assert_right(codes, scales, x, w, Format("fp8_static"), residual=r, scale=scale)


def test_a_float32_weight_with_bfloat16_activations_reaches_the_kernel_as_float32(device):
    x = torch.ones(2, 128, dtype=BF16, device=device)
    w = torch.tensor([1.0, -2, 4, -8], device=device).repeat(32)
    module, _ = rewritten(lambda x, w: per_token(llama_norm(x, w, 0)), x, w, backend="triton")
    (codes, scales), count = launches(module, x, w)
    assert count == 1
    assert codes[1, :4].tolist() == [56, -112, 224, -448]
    assert scales.flatten().tolist() == pytest.approx([8 / 448] * 2)


def test_one_call_serves_equal_quantisers_and_other_readers_of_the_norm():
    def model(x, w):
        y = llama_norm(x, w)
        return per_group(y), per_group(y), per_token(y), y.float() * 2

    x, w = rand(4, 256), rand(256)
    module, report = rewritten(model, x, w)
    (first, second, other, doubled), count = launches(module, x, w)
    assert (len(report.fused), count) == (2, 1)
    assert "another quantiser" in report.left[0].reason
    assert not uses(module, "sqrt")
    assert_right(*first, x, w, Format("fp8_per_group"))
    assert_right(*second, x, w, Format("fp8_per_group"))
    assert_right(*other, x, w)
    assert judges.close("y", (doubled / 2).to(BF16), llama_norm(x, w), judges.ROUNDINGS).error <= 1


@pytest.mark.parametrize(
    "cut",
    [lambda t: t[1:3, :256], lambda t: t[::2, 128:384], lambda t: t[:, ::2], lambda t: t.t()[:3]],
)
def test_slices_are_read_as_slices_and_an_updated_one_changes_nothing_else(cut):
    def model(x, r, w):
        part = cut(r)
        part += cut(x)
        return per_token(llama_norm(part, w))

    x, r = rand(6, 512), rand(6, 512)
    w, updated, expected = rand(cut(x).shape[1]), r.clone(), r.clone()
    module, report = rewritten(model, x, r.clone(), w)
    out = module(x, updated, w)
    model(x, expected, w)
    assert len(report.fused) == 1
    assert torch.equal(updated, expected)
    assert_right(*out, cut(expected), w)


def test_a_graph_with_dynamic_sizes_serves_other_sizes():
    w = rand(256)
    module, report = rewritten(
        lambda x, r: per_group(llama_norm(x + r, w)), rand(2, 3, 256), rand(2, 3, 256), dynamic=True
    )
    x, r = rand(5, 7, 256), rand(5, 7, 256)
    assert len(report.fused) == 1
    assert_right(*module(x, r), x + r, w, Format("fp8_per_group"))


@pytest.mark.parametrize("quantiser", [per_token, by_inverse])
def test_rows_below_the_ops_floor_get_its_scale_and_codes_to_match(quantiser):
    x, w = rand(3, 256) * torch.tensor([[1], [1e-7], [0]], dtype=BF16), rand(256)
    module, report = rewritten(lambda x, w: quantiser(llama_norm(x, w)), x, w)
    assert len(report.fused) == 1
    assert_right(*module(x, w), x, w)


def _with_peak(x, w):
    y = llama_norm(x, w)
    peak = y.abs().amax(-1, keepdim=True).float()
    return (y / (peak / 448)).to(FP8), peak


def _norm_by(statistic):
    return lambda x, w: per_token(x * torch.rsqrt(statistic(x) + 1e-5) * w)


LOOKALIKES = {
    "does not map": lambda x, w: per_token(llama_norm(x, w), limit=240),
    "keeps its scale above": lambda x, w: per_token(llama_norm(x, w), floor=0.01),
    "only at run time": lambda x, w: per_token(llama_norm(x, w), floor=w[0].float().abs()),
    "saturate": lambda x, w: (llama_norm(x, w) / w[:1].float().abs()).to(FP8),
    "truncates": lambda x, w: ((y := llama_norm(x, w)) / (y.abs().amax(-1, True) / 127)).char(),
    "per-tensor": lambda x, w: static(y := llama_norm(x, w), y.abs().max().float() / 448),
    "something else reads": _with_peak,
    "groups of 32": lambda x, w: per_token(llama_norm(x, w).view(-1, 2, 32)),
    "through torch.float16": lambda x, w: per_token(llama_norm(x, w).half()),
    "neither by": lambda x, w: ((y := llama_norm(x, w)) / (y.abs().amax(-1) / 448)).to(FP8),
    "eps is a tensor": lambda x, w: per_token(llama_norm(x, w, x[:, :1].abs())),
    "no weight": lambda x, w: per_token(x * torch.rsqrt(x.pow(2).mean(-1, True) + 1e-5)),
    "other than 1": _norm_by(lambda x: x.pow(2).mean(-1)),
    "other than 2": _norm_by(lambda x: x.pow(2).mean(0)[:, None]),
    "other than 3": _norm_by(lambda x: x.pow(2).sum(-1, True)),
    "other than 4": _norm_by(lambda x: (x + 1).pow(2).mean(-1, True)),
    "other than 5": lambda x, w: per_token(llama_norm(x, w[:, None])),
    "other than 6": lambda x, w: per_token(llama_norm(x, w) + 1),
    "other than 7": lambda x, w: per_token(llama_norm(x, w).t()),
}


@pytest.mark.parametrize("why", LOOKALIKES)
def test_a_lookalike_is_left_alone_with_the_reason(why):
    x, w = rand(64, 64), rand(64)  # square, so that a broadcast along the wrong axis is legal
    module, report = rewritten(LOOKALIKES[why], x, w)
    assert not report.fused
    assert not uses(module, "fusedlib")
    assert why.rstrip(" 1234567") in report.left[0].reason


def halves_rope(positions, x, table):
    cos, sin = (half.unsqueeze(-2).to(x.dtype) for half in table[positions].chunk(2, -1))
    low, high = x[..., : table.shape[1]].chunk(2, -1)
    turned = torch.cat([low * cos - high * sin, high * cos + low * sin], -1)
    return torch.cat([turned, x[..., table.shape[1] :]], -1) if table.shape[1] < 32 else turned


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("rotary_dim", [32, 16])
def test_slices_of_packed_qkv_are_normed_and_turned_by_the_models_own_table(rotary_dim, dynamic):
    table, weights = rope_table(rotary_dim, 50, 1e4), rand(2, 32, dtype=torch.float32)

    def model(positions, qkv):
        *both, v = qkv.split([128, 64, 64], -1)
        normed = [
            llama_norm(x.unflatten(1, (-1, 32)), w) for x, w in zip(both, weights, strict=True)
        ]
        return [halves_rope(positions, x, table) for x in normed], v, normed[1]

    inputs = torch.tensor([3, -1, 49, 0, 7]), rand(5, 256, dtype=torch.float32)
    traced = [t[:3] if dynamic else t for t in inputs]
    module, report = rewritten(model, *traced, dynamic=dynamic)
    out, count = launches(module, *inputs)
    assert (len(report.fused), report.left, count) == (2, [], 2)
    assert not uses(module, "aten.cat")
    torch.testing.assert_close(out, model(*inputs))


def _swapped(x):
    return torch.cat([-x[..., 16:], x[..., :16]], -1)


@pytest.mark.parametrize(
    ("why", "turn"),
    [
        ("repeat in both halves", lambda y, a: y * a[:, :1].cos() + _swapped(y) * a[:, :1].sin()),
        ("same angles for every head", lambda y, a: y * a.cos() + _swapped(y) * a.sin()),
        ("no RMSNorm", lambda y, a: (z := y * 2) * a[:, :1] + _swapped(z) * a[:, 1:2]),
        ("shows no", lambda y, a: y * a[:, :1] + torch.cat([y[..., 16:], -y[..., :16]], -1) * a),
    ],
)
def test_a_rotation_that_may_not_be_rope_is_left_alone(why, turn):
    inputs = rand(4, 4, 32), rand(32), rand(4, 4, 32)
    module, report = rewritten(lambda x, w, angles: turn(llama_norm(x, w), angles), *inputs)
    assert not uses(module, "fusedlib")
    assert why in report.left[0].reason


class Fp8Linear(nn.Module):
    def __init__(self, linear):
        super().__init__()
        self.linear = linear

    def forward(self, x):
        codes, scales = per_token(x, floor=1e-12)  # dynamic=True keeps only a literal constant
        return self.linear((codes.float() * scales).to(x.dtype))


def pretrained_shape(model_type, **fields):
    sizes = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 96, "head_dim": 32}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(model_type, **sizes | fields, initializer_range=0.15)
    model = transformers.AutoModel.from_config(config).eval().requires_grad_(False)
    for name, weight in model.named_parameters():
        weight += 0.2 * torch.randn_like(weight) * ("norm" in name)
    return model


def quantise_norm_readers(model):
    for layer in model.layers:
        for block, names in ((layer.self_attn, ["q", "k", "v"]), (layer.mlp, ["gate", "up"])):
            for name in names:
                setattr(block, f"{name}_proj", Fp8Linear(getattr(block, f"{name}_proj")))
    return model


@pytest.mark.parametrize(
    ("model_type", "fields", "shape", "fused"),
    [
        ("llama", {}, (2, 5), {"rms_norm_quant": 10}),
        ("qwen3", {}, (2, 5), {"rms_norm_quant": 10, "qk_norm_rope": 4}),
        ("qwen3", {}, (1, 1), {"rms_norm_quant": 10, "qk_norm_rope": 4}),
        ("gemma3_text", {}, (2, 4), {"rms_norm_quant": 10, "qk_norm_rope": 4}),
        (
            "glm4_moe",
            {"use_qk_norm": True, "first_k_dense_replace": 2},
            (3, 4),
            {"rms_norm_quant": 10, "qk_norm_rope": 4},
        ),
    ],
)
def test_transformers_own_modules_are_fused(model_type, fields, shape, fused):
    model = quantise_norm_readers(pretrained_shape(model_type, **fields))
    ids, positions = torch.randint(96, shape), torch.randint(500, shape)
    mask = torch.ones(shape[1], shape[1], dtype=torch.bool).tril()[None, None]

    def hidden(ids, positions):
        return model(ids, mask, positions, use_cache=False).last_hidden_state

    module, report = rewritten(hidden, ids, positions)
    out, count = launches(module, ids, positions)
    assert {name: [s.fusion for s in report.fused].count(name) for name in fused} == fused
    assert count == 4 + fused.get("qk_norm_rope", 0)
    unfused = 5 if model_type == "gemma3_text" else 1  # the final norm, and those after a block
    assert sum("rsqrt" in str(node.target) for node in module.graph.nodes) == unfused
    torch.testing.assert_close(out, hidden(ids, positions), rtol=1e-4, atol=1e-4)


def test_the_benchmarks_block_has_the_sites_that_it_counts_on():
    block = Block(64, 128, (4, 2, 2), 32)
    _, report = rewritten(block, *block.inputs(3))
    assert [site.fusion for site in report.fused] == [n for n in SITES for _ in range(SITES[n])]


def test_torch_compile_runs_our_ops_at_every_size_and_keeps_each_models_eps(device):
    model = quantise_norm_readers(pretrained_shape("qwen3", num_hidden_layers=1)).to(device)
    fuse = FusionPass()
    options = fuse.options | {"cpp.vec_isa_ok": False}  # skips a slow probe of the CPU
    compiled = torch.compile(model, dynamic=True, fullgraph=True, options=options)
    for shape, eps in (((2, 5), 1e-6), ((3, 7), 0.5)):
        model.layers[0].input_layernorm.variance_epsilon = eps
        ids = torch.randint(96, shape, device=device)
        out, count = launches(lambda ids: compiled(ids, use_cache=False)[0], ids)
        assert count == 4
        torch.testing.assert_close(out, model(ids, use_cache=False)[0], rtol=1e-4, atol=1e-4)
    assert "rms_norm_quant: fused 5 (layers.0.self_attn.q_proj, " in str(fuse.report)
    assert "qk_norm_rope: fused 2 (layers.0.self_attn, " in str(fuse.report)
    assert "RMSNorm: left 1 (norm): " in str(fuse.report)


def test_a_stock_model_compiles_with_default_settings(device):
    """Static shapes, a KV cache, and parameters that require gradients."""
    config = pretrained_shape("qwen3", num_hidden_layers=1).config
    model, fuse = transformers.Qwen3ForCausalLM(config).to(device).eval(), FusionPass()
    ids = torch.randint(96, (2, 5), device=device)
    compiled = torch.compile(model, options=fuse.options | {"cpp.vec_isa_ok": False})
    out, count = launches(compiled, ids)
    assert count == 2
    torch.testing.assert_close(out.logits, model(ids).logits, rtol=1e-4, atol=1e-4)


def test_a_cached_graph_is_reused_only_on_request_and_for_the_same_code(tmp_path, monkeypatch):
    assert FusionPass().uuid() is None
    monkeypatch.setattr(plugin, "PACKAGE", tmp_path)
    (tmp_path / "ops").mkdir()
    keys = [FusionPass(cache=True).uuid(), FusionPass("qk_norm_rope", cache=True).uuid()]
    keys.append(FusionPass(backend="triton", cache=True).uuid())
    assert FusionPass(cache=True).uuid() == keys[0]
    (tmp_path / "ops" / "norm.py").write_text("changed")
    assert len({*keys, FusionPass(cache=True).uuid(), None}) == 5


def test_a_new_process_knows_the_ops_that_a_cached_graph_calls():
    ops = [f"{name}{form}" for name in FusionPass.rules for form in ("", "_tensor_eps")]
    code = "import torch; from fusedlib.plugins.compile import FusionPass; FusionPass(cache=True)"
    code += "".join(f"; torch.ops.fusedlib.{op}" for op in ops)
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("options", [{"fusions": ["rope"]}, {"fusions": []}, {"backend": "cuda"}])
def test_an_unknown_option_is_refused_by_name(options):
    with pytest.raises(InputError, match=next(iter(options))):
        FusionPass(**options)
