"""With no GPU too, a wrong kernel fails, and no kernel is blamed for the harness."""

import time
from dataclasses import replace
from functools import partial

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

import fusedlib as fl
from fusedlib.fusions import judges
from fusedlib.ops import find
from fusedlib.study.checks.adapters import ADAPTERS
from fusedlib.study.checks.adapting import Adapted
from fusedlib.study.checks.awkward import PLAIN
from fusedlib.study.checks.check import check, check_one
from fusedlib.study.checks.worker import Worker

CPU, FP8 = torch.device("cpu"), torch.float8_e4m3fn
no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="about a machine with no GPU")


def double(x, precision=torch.float32):
    return 2 * x


DOUBLE = fl.Fusion(
    "double",
    "Twice x",
    op=double,
    reference=double,
    make_inputs=lambda tokens, dtype, device, width: {
        "x": torch.randn(tokens, width, dtype=dtype, device=device)
    },
    cases=[fl.Case("wide", {"width": 24}), fl.Case("narrow", {"width": 8})],
    activations=["x"],
    least_bytes=lambda x: 2 * x.nbytes,
    judge=lambda result, x: [judges.close("y", result, double(x), 1)],
)


def statuses(fusion):
    return {c.input: c for c in check(fusion, {"op": fusion.op}, fusion.cases[:1], CPU)}


@pytest.mark.parametrize("row", [4, 256])
def test_a_kernel_that_is_wrong_from_some_row_on_fails_at_the_default_sizes(row):
    def wrong(x):
        return torch.cat([2 * x[:row], x[row:]])

    result = fl.check(replace(DOUBLE, op=wrong))
    assert f"tokens={row + 1}." in result.failures[0]


@no_gpu
def test_the_report_names_the_sizes_shapes_and_tolerances():
    result = fl.check(DOUBLE)
    assert [c.case for c in result.checks if c.tokens == 259] == ["narrow"]
    for words in ("at 3, 32 and 259 tokens", "x bfloat16[3, 24]", "y: 1 rounding of bfloat16"):
        assert words in " ".join(str(result).split())


@pytest.mark.parametrize("count", [256, 4096])
@pytest.mark.parametrize("dtype", [FP8, torch.float8_e5m2, torch.int8])
def test_close_fails_truncated_codes_and_passes_those_rounded_twice(dtype, count):
    y = (30 * torch.randn(count, generator=torch.Generator().manual_seed(0))).clamp(-127, 127)
    if dtype == torch.int8:
        want, twice, cut = y.round().to(dtype), y.bfloat16().round().to(dtype), y.to(dtype)
    else:
        dropped = 20 if dtype == FP8 else 21
        cut = (y.view(torch.int32) >> dropped << dropped).view(torch.float32).to(dtype)
        want, twice = y.to(dtype), y.bfloat16().to(dtype)
    assert judges.close("y", cut, want, 3).error > 1 >= judges.close("y", twice, want, 3).error


def test_a_judge_does_not_broadcast_a_misshapen_output():
    assert judges.within("y", torch.ones(3, 1), torch.ones(3, 4), 0.1).error > 1


@pytest.mark.parametrize("shape", [lambda tokens: (128, tokens), lambda tokens: (tokens,)])
def test_an_input_need_not_have_a_row_for_each_token(shape):
    def make_inputs(tokens, dtype, device, width):
        return {"x": torch.randn(shape(tokens), dtype=dtype)}

    found = statuses(replace(DOUBLE, make_inputs=make_inputs))
    assert {check.status for check in found.values()} == {"passed"}
    far = fl.inputs(replace(DOUBLE, make_inputs=make_inputs), "wide", "huge offsets")["x"]
    assert 2**31 <= (len(far) - 1) * far.stride(0) < 2**31 + 2**20


def test_trouble_in_the_inputs_the_reference_or_the_judge_is_not_the_kernels():
    def make_inputs(tokens, dtype, device, width):
        return {"x": torch.full((tokens, width), 1 / tokens, dtype=dtype)}

    empty = statuses(replace(DOUBLE, make_inputs=make_inputs))["empty"]
    assert empty.status == "skipped"
    assert empty.detail.startswith("making the empty input raised ZeroDivisionError")
    for judge in (lambda result, x: [1 / 0], lambda result, x: []):
        with pytest.raises(fl.InputError, match="double, wide: the reference or the judge raised"):
            statuses(replace(DOUBLE, judge=judge))


def test_a_judge_that_gives_nan_fails_the_kernel():
    nan = replace(DOUBLE, judge=lambda *_, **__: [judges.Finding(e, "") for e in (0, torch.nan)])
    assert statuses(nan)["plain"].status == "failed"


def test_an_op_may_add_awkward_inputs():
    own = fl.Awkward("huge", "it saturates", rows=lambda x: x * 1e6)
    fusion = replace(DOUBLE, op=lambda x: (2 * x).clamp(-1e5, 1e5), awkward=[own])
    failure = fl.check(fusion, cases=["narrow"], tokens=[2]).failures[-1]
    assert "Likely cause: it saturates" in failure
    assert eval(failure.partition("Rebuild: ")[2], {"fl": fl, "FUSION": fusion})["x"].max() > 1e5


@triton.jit
def with_libdevice(x_ptr):
    tl.load(x_ptr) + libdevice.rsqrt(tl.load(x_ptr).to(tl.float32))


def on_a_gpu_only(x):
    assert x.is_cuda


@no_gpu
@pytest.mark.parametrize(
    ("op", "reason"),
    [
        (lambda x: with_libdevice[(1,)](x), "interpreter cannot run libdevice.rsqrt"),
        (lambda x: torch.cuda.get_device_properties(0), "asks for a GPU"),
        (on_a_gpu_only, "asks for a GPU"),
    ],
)
def test_what_needs_a_gpu_is_skipped_with_the_reason(op, reason):
    with pytest.raises(fl.InputError, match=f"nothing of double was checked: .*{reason}"):
        fl.check(replace(DOUBLE, op=op), cases=["narrow"], tokens=[1])


@no_gpu
def test_the_interpreter_takes_bfloat16_dots_float_arguments_and_pdl():
    @triton.jit
    def kernel(x_ptr, out_ptr, factor):
        tl.extra.cuda.gdc_wait()
        at = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)
        x = tl.load(x_ptr + at)
        tl.store(out_ptr + at, tl.dot(x, x) * factor.to(tl.float32))

    def run(_):
        x, out = torch.randint(-3, 4, (16, 16)).bfloat16(), torch.empty(16, 16)
        kernel[(1,)](x, out, 0.5)
        return out.equal(x.float() @ x.float() / 2)

    worker = Worker(None)
    assert worker.call(run)
    worker.stop()


@triton.jit
def unmasked_store(x_ptr, out_ptr, stride, width, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    x = tl.load(x_ptr + row * stride + columns, columns < width)
    tl.store(out_ptr + row * width + columns, 2 * x)


@no_gpu
def test_a_store_past_the_output_fails_though_every_value_is_right():
    def launch(x):
        unmasked_store[(len(x),)](x, out := x.new_empty(x.shape), x.stride(0), x.shape[1], 32)
        return out

    failure = fl.check(replace(DOUBLE, op=launch), cases=["wide"], tokens=[2]).failures[0]
    assert "tl.store reaches 8 elements outside every tensor" in failure
    assert "check offsets, masks and the grid" in failure


def test_an_endless_loop_is_announced_and_given_up_after_three_hangs(capsys):
    cases = [fl.Case(f"case {width}", {"width": width}) for width in range(1, 6)]
    result = fl.check(replace(DOUBLE, op=lambda x: time.sleep(99), cases=cases), timeout=0.3)
    ran = [(c.case, c.detail[:4]) for c in result.checks if c.status != "skipped"]
    assert ran == [(f"case {width}", "hung") for width in (1, 2, 3)]
    assert capsys.readouterr().err.count("plain input: hung") == 3


def rms_norm_quant(result, input, weight, scale, epsilon, scale_ub, residual):
    out = find("rms_norm_quant", "reference")(input, weight, eps=epsilon, residual=residual)
    result.copy_(out.values), scale.copy_(out.scales), residual.copy_(out.residual)


def silu_mul_quant(result, input, scale):
    result.copy_(fl.silu_mul_quant(input, quant="fp8_static", scale=scale).values)


def rope(positions, query, key, head_size, cos_sin_cache, is_neox):
    fl.rope_(positions, query, key, cos_sin_cache, style="neox" if is_neox else "gptj")


def qk_norm_rope(qkv, q_heads, k_heads, v_heads, head_dim, eps, q_w, k_w, cache, is_neox, ids):
    fl.qk_norm_rope_(ids, qkv, cache, q_w, k_w, num_q_heads=q_heads, num_kv_heads=k_heads, eps=eps)


def grouped_topk(topk_weights, topk_ids, token_expert_ids, gating_output, renormalize):
    options = {"top_k": topk_ids.shape[1], "renormalize": renormalize}
    out = fl.grouped_topk(gating_output, scoring="softmax", **options)
    topk_weights.copy_(out[0]), topk_ids.copy_(out[1])


@pytest.mark.parametrize("name", ADAPTERS)
def test_a_kernel_with_vllms_signature_gets_an_adapter_that_works(name):
    fusion, scope = fl.FUSIONS[name], dict(globals())
    with pytest.raises(fl.InputError, match="pass an adapter") as error:
        Adapted(fusion, scope[name])
    exec(str(error.value).partition("\n\n")[2], scope)
    once = partial(check_one, fusion, "yours", Adapted(fusion, scope["adapter"]))
    found = (once(case, PLAIN, 3, torch.bfloat16, CPU) for case in fusion.select(variants=True))
    assert next(check for check in found if check.status != "skipped").status == "passed"
