"""Checking a user's kernel: what it may look like, and what a failure tells."""

import ctypes
import inspect
import linecache
import os
import threading
import time
from functools import partial

import pytest
import torch
import triton
import triton.language as tl

import fusedlib as fl
from fusedlib.ops.mla_norm_quant.reference import mla_norm_quant as plain_mla_norm_quant
from fusedlib.ops.rms_norm_quant.reference import rms_norm_quant as plain_rms_norm_quant
from fusedlib.study.checks.adapting import Adapted
from fusedlib.study.checks.awkward import PLAIN, TARGETED, every_input
from fusedlib.study.checks.check import check_one
from fusedlib.study.checks.worker import Worker
from fusedlib.study.environment import default_device
from tests.study.faulty_kernels import norm

NORM = fl.FUSIONS["rms_norm_quant"]
CASE = "Qwen3-14B fp8_per_token"
check = partial(fl.check, "rms_norm_quant", cases=[CASE], tokens=[3])


def right(x, w, eps, residual=None):
    out = plain_rms_norm_quant(x, w, eps=eps, residual=residual)
    return out.values, out.scales[:, 0], out.residual


def outcome(function, case=CASE, fusion=NORM, awkward=PLAIN):
    kernel, cpu = Adapted(fusion, function), torch.device("cpu")
    case = fusion.select(case)[0]
    return check_one(fusion, "yours", kernel, case, awkward, 3, torch.bfloat16, cpu)


def test_a_kernel_is_offered_the_fp8_type_of_its_device(monkeypatch):
    def typed(x, w, eps, residual, fp8_dtype):
        out = plain_rms_norm_quant(x, w, eps=eps, residual=residual, fp8_dtype=fp8_dtype)
        return out.values, out.scales, out.residual

    monkeypatch.setattr("fusedlib.reference.quant._on_gfx94", lambda x: True)
    assert outcome(typed).status == "passed"


def in_place(x, weight, residual, eps):
    values, scales, summed = right(x, weight, eps, residual)
    return [values, scales, residual.copy_(summed)]


def test_a_lost_sign_and_a_reused_output_are_each_caught_and_named():
    buffers = {}

    def wrong(x, weight, eps, residual):
        values, *rest = right(x, weight.abs(), eps, residual)
        return buffers.setdefault(values.shape, values).copy_(values), *rest

    failed = {c.input: c.detail for c in check(kernel=wrong).checks if c.status == "failed"}
    assert "sign is lost" in failed["negative weights"]
    assert "the same buffer" in failed["second call"]
    assert "plain" not in failed


def test_a_second_call_blames_neither_a_result_in_place_nor_a_shared_workspace():
    workspace = torch.empty(3, 5120, dtype=torch.bfloat16)

    def staged(x, weight, residual, eps):
        return in_place(workspace.copy_(x), weight, residual, eps)

    assert outcome(staged, awkward=every_input(NORM)["second call"]).status == "passed"


def turning(change):
    def kernel(positions, q, k, table, style):
        return fl.rope(change(positions, len(table)), q, k, table, style=style)

    return kernel


def routing(softmax):
    def kernel(logits, top_k, scoring, renormalize):
        weights, ids = softmax(logits).topk(top_k)
        return weights, ids.int()

    return kernel


def padded_softmax(logits):
    count = logits.shape[1]
    return torch.nn.functional.pad(logits, (0, -count % 64)).softmax(1)[:, :count]


def softmax_from_zero(logits):
    exp = (logits - logits.amax(1, keepdim=True).clamp(min=0)).exp()
    return exp / exp.sum(1, keepdim=True)


def overflowing_silu(x):
    gate, up = x.float().chunk(2, 1)
    silu = (gate * gate.exp() / (1 + gate.exp())).to(x.dtype)
    return fl.quantize((silu * up).to(x.dtype), quant="fp8_per_token")[:2]


@pytest.mark.parametrize(
    ("name", "case", "awkward", "kernel"),
    [
        ("rope", "Llama-3-8B", "first and far positions", turning(lambda p, _: p % 2**16)),
        ("rope", "Llama-3-8B", "first and far positions", turning(lambda p, _: p.clamp(min=1))),
        ("rope", "Llama-3-8B", "first and far positions", turning(lambda p, n: p % (n - 1))),
        ("grouped_topk", "DeepSeek-V2-Lite", "odd expert count", routing(padded_softmax)),
        ("grouped_topk", "DeepSeek-V2-Lite", "negative logits", routing(softmax_from_zero)),
        ("silu_mul_quant", CASE, "large gates", overflowing_silu),
    ],
)
def test_a_fault_that_plain_input_hides_has_an_input_of_its_own(name, case, awkward, kernel):
    fusion = fl.FUSIONS[name]
    assert outcome(kernel, case, fusion).status == "passed"
    assert outcome(kernel, case, fusion, every_input(fusion)[awkward]).status == "failed"


@pytest.mark.parametrize(
    "name",
    ["rope", "qk_norm_rope", "rope_cache", "decode_attention", "grouped_topk", "silu_mul_quant"],
)
def test_those_inputs_do_not_blame_our_own_kernels(name):
    fusion = fl.FUSIONS[name]
    kernel = partial(fusion.op, backend="triton")
    for awkward in (a for a in TARGETED[name] if not a.refusable):
        case = next(filter(awkward.suits, [*fusion.variants, *fusion.cases]))
        found = check_one(
            fusion, "yours", kernel, case, awkward, 3, torch.bfloat16, default_device()
        )
        assert found.status == "passed", found


@pytest.mark.parametrize("gemma", [False, True])
def test_the_sign_of_a_weight_inside_a_norm_counts_too(gemma):
    def unsigned(norm, **inputs):
        weight = (norm.weight + gemma).abs() - int(gemma)
        return fl.linear(norm=norm._replace(weight=weight), **inputs)

    linear = fl.FUSIONS["linear"]
    case = next(c for c in linear.variants if c.params.get("norm"))
    case = fl.Case("small", {**case.params, "gemma": gemma})
    negative = every_input(linear)["negative norm weights"]
    assert outcome(unsigned, case, linear).status == "passed"
    assert outcome(unsigned, case, linear, negative).status == "failed"


@pytest.mark.parametrize(
    "function",
    [
        right,
        in_place,
        plain_rms_norm_quant,
        lambda *args, **options: fl.rms_norm_quant(*args, **options),
        lambda x, weight, /, residual, *, eps, gemma, block=8: right(x, weight, eps, residual),
    ],
)
def test_a_kernel_may_be_written_in_any_natural_way(function):
    assert outcome(function).status == "passed"


def test_mla_may_return_one_flat_tuple():
    def flat(q, kv, q_weight, kv_weight, **options):
        out, kv = plain_mla_norm_quant(q, kv, q_weight, kv_weight, **options)
        return out.values, out.scales, kv

    assert outcome(flat, "DeepSeek-R1", fl.FUSIONS["mla_norm_quant"]).status == "passed"


@pytest.mark.parametrize(
    ("function", "case", "reason"),
    [
        (right, "Qwen3-14B fp8_static", "needs quant='fp8_static', scale"),
        (right, "Gemma-2-2B", "needs gemma=True, keep_normed=True"),
        (norm, CASE, "needs residual"),
        (in_place, "Llama-3-8B fp8_per_token bounded", "needs scale_ub"),
    ],
)
def test_a_case_that_needs_another_keyword_is_skipped_with_the_reason(function, case, reason):
    found = outcome(function, case)
    assert found.status == "skipped"
    assert reason in found.detail


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda x, out: out[0], "should be a Quantized, but is Tensor"),
        (lambda x, out: out[:2], "residual should be"),
        (lambda x, out: (out[0], None, out[2]), "scales should be"),
        (lambda x, out: (out[0], torch.empty_like(out[1]), out[2]), "is nan"),
        (lambda x, out: (x.zero_(), out)[1], "the input x"),
    ],
)
def test_a_misshapen_or_unwritten_output_or_a_changed_input_fails(spoil, words):
    found = outcome(lambda x, weight, eps, residual: spoil(x, right(x, weight, eps, residual)))
    assert found.status == "failed"
    assert words in found.detail


@pytest.mark.parametrize(
    ("kernel", "words"),
    [
        (norm, "nothing of rms_norm_quant was checked: the case needs residual"),
        (lambda x, weight, epsilon: None, "needs 'epsilon'"),
        (triton.jit(right), "launches this Triton kernel"),
        (3, "callable"),
        (partial(norm, fault=threading.Lock()), "cannot be sent to a worker"),
    ],
)
def test_a_kernel_that_cannot_be_checked_is_an_error(kernel, words):
    with pytest.raises(fl.InputError, match=words):
        check(kernel)


def test_raising_crashing_and_hanging_are_reported_and_the_other_checks_run(tmp_path):
    def unruly(x, weight, eps, residual):
        (tmp_path / str(os.getpid())).touch()
        if not len(x):
            ctypes.string_at(0)
        if x.dtype == torch.float16:
            raise KeyError("half")
        while x.dtype == torch.float32:
            time.sleep(1)
        return right(x, weight, eps, residual)

    result = check(unruly, timeout=20 if torch.cuda.is_available() else 5)
    failed = {c.input: c.detail for c in result.checks if c.status != "passed"}
    assert list(failed) == ["empty", "large float16", "float32"]
    assert failed["empty"].startswith("crashed the process: Segmentation fault")
    assert failed["large float16"].startswith("raised KeyError in unruly: 'half'")
    assert failed["float32"].startswith("hung")
    assert result.checks[-1].status == "passed"
    for process in tmp_path.iterdir():
        with pytest.raises(ProcessLookupError):
            os.kill(int(process.name), 0)


def test_a_failure_shows_the_smallest_input_and_code_that_rebuilds_it():
    def wrong_when_large(x, weight, eps, residual):
        large = len(x) >= 11 and x.shape[1] > 1000
        return right(x, weight * (2 if large else 1), eps, residual)

    result = check(wrong_when_large, tokens=[3, 40], seed=5)
    (failure,) = result.failures
    assert "tokens=11, width=1280." in failure
    assert "what changes at 11 tokens" in failure
    inputs = eval(failure.partition("Rebuild: ")[2])
    assert inputs["x"].shape == (11, 1280)
    del inputs["quant"]
    row = int(failure.partition("goes wrong there: scales[")[2].partition(",")[0])
    assert f"is {wrong_when_large(**inputs)[1][row]:.6g}, not" in failure
    assert "width=1280" in result._repr_html_()


CELL = """
import triton.language as tl
from triton.runtime.jit import JITFunction

SIZE = tl.constexpr(4)

@JITFunction
def twice(x):
    return 2 * x

@JITFunction
def kernel(pointer):
    tl.store(pointer + tl.arange(0, SIZE), twice(tl.arange(0, SIZE)))
"""


def test_a_triton_kernel_from_a_notebook_cell_reaches_the_worker_with_its_source(
    device, monkeypatch
):
    monkeypatch.setitem(
        linecache.cache, "<cell>", (len(CELL), None, CELL.splitlines(True), "<cell>")
    )
    exec(compile(CELL, "<cell>", "exec"), cell := {"__name__": "__main__"})

    def launch(kernel):
        kernel[(1,)](out := torch.zeros(4, dtype=torch.int32, device=device))
        return out.tolist(), inspect.getsource(kernel.fn)

    worker = Worker(cell["kernel"])
    assert worker.call(launch) == ([0, 2, 4, 6], CELL.split("\n\n")[-1])
    worker.stop()


def test_a_worker_is_reused():
    worker = Worker(None)
    pids = {worker.call(lambda _: os.getpid()) for _ in range(3)}
    worker.stop()
    assert len(pids - {os.getpid()}) == 1


def test_a_right_kernel_is_not_blamed_for_the_interpreters_faults(device):
    @triton.autotune([triton.Config({"N": 256}, num_warps=n) for n in (2, 4)], key=[])
    @triton.jit
    def kernel(x_ptr, sums_ptr, codes_ptr, count, N: tl.constexpr):
        for start in range(0, count, N):
            i = start + tl.arange(0, N)
            x = tl.load(x_ptr + i)
            tl.store(sums_ptr + i, tl.where(x > 0 and i % 2 == 0, x + 1.5, x * x))
            tl.store(codes_ptr + i, x.to(tl.float32) * 300)

    def compare(_):
        x = torch.randn(2048, dtype=torch.bfloat16, device=device)
        sums, codes = torch.empty_like(x), torch.empty_like(x, dtype=torch.float8_e4m3fn)
        kernel[(1,)](x, sums, codes, len(x))
        chosen = (x > 0) & (torch.arange(len(x), device=device) % 2 == 0)
        want = (x.float() * 300).clamp(-448, 448).to(codes.dtype)
        return sums.equal(torch.where(chosen, x + 1.5, x * x)), codes.float().equal(want.float())

    worker = Worker(None)
    assert worker.call(compare) == (True, True)
    worker.stop()


@pytest.mark.parametrize("case", ["Qwen3-14B fp8_static", "DeepSeek-V3"])
def test_our_own_kernels_pass_the_inputs_that_are_kept_for_users(case):
    name = "grouped_topk" if case == "DeepSeek-V3" else "rms_norm_quant"
    result = fl.check(name, partial(getattr(fl, name), backend="triton"), cases=[case], tokens=[2])
    assert result.passed, result.failures
