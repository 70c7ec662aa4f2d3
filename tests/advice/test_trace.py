import gzip
import json
import re

import numpy as np
import pytest

import fusedlib as fl
from fusedlib.advice import trace as reader
from fusedlib.advice.kernels import classify
from fusedlib.errors import InputError
from fusedlib.paths import DATA, PACKAGE

CLASSES = {"norm": 8, "gemm": 40, "attention": 40, "experts": 72, "communication": 24}
CLASSES |= {"head": 30, "sampling": 5, "idle": 81, "other": 0}


@pytest.mark.parametrize("requests", [1, 3])
@pytest.mark.parametrize("graphed", [True, False])
def test_overlapping_kernels_share_the_wall_time_of_a_decode_step(trace, graphed, requests):
    found = fl.advise(trace=trace(graphed=graphed, requests=requests)).to_json()["trace"]
    assert found["step_us"] == pytest.approx(300)
    assert found["classes"] == pytest.approx(CLASSES)
    kinds = [kernel["kind"] for kernel in found["layer"]]
    assert kinds == ["attention", "experts", "communication", "norm", "gemm"]


def test_savings_are_ranked_and_stop_at_each_byte_floor(trace, tmp_path):
    config = {"model_type": "llama", "hidden_size": 1024, "intermediate_size": 4096}
    config |= {"num_hidden_layers": 4, "num_attention_heads": 8, "vocab_size": 1000}
    (tmp_path / "config.json").write_text(json.dumps(config))
    advice = fl.advise(tmp_path, device="4TB/s", trace=trace())
    rows = {row["kind"]: row["at_most_us"] for row in advice.to_json()["trace"]["savings"]}
    assert rows["gemm"] == pytest.approx(40 - 4 * 2 * (4 * 1024 + 3 * 4096) * 1024 / 4e6)
    assert (rows["norm"], rows["idle"], rows["communication"]) == (8, 16, None)
    assert list(rows)[:3] == ["attention", "head", "idle"]
    assert "waits 65 µs for the host" in advice.markdown()
    assert "Faster than their floors" in fl.advise("Qwen3-8B", trace=trace()).text()


@pytest.mark.parametrize("arm", ["off", "on"])
def test_a_recorded_step_is_the_time_between_samplings_and_is_classified(arm):
    path = DATA / "traces" / f"Qwen3-30B-A3B-FP8.decode_layer.{arm}.json.gz"
    events = json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]
    samples = sorted(event["ts"] for event in events if event["name"] == "_gumbel_sample_kernel")
    found = fl.advise(trace=path).to_json()["trace"]
    assert found["step_us"] == pytest.approx(np.median(np.diff(samples)), rel=0.03)
    assert found["classes"]["other"] < 0.01 * found["step_us"]


def test_each_of_our_own_kernels_has_a_class():
    sources = "".join(file.read_text() for file in PACKAGE.glob("[ok]*/**/*.py"))
    names = set(re.findall(r"^def ([a-z]\w*_kernel)\(", sources, re.MULTILINE))
    assert "gemv_kernel" in names
    assert [name for name in names if classify(name) == "other"] == []


def test_two_traces_stand_side_by_side(trace):
    fused = trace(layer=[("attention_kernel", 0, 10, 7), ("gemv_kernel", 0, 25, 7)], name="b.json")
    assert "| gemm | 40 | 60 | +20 |" in fl.advise(trace=[trace(), fused]).markdown()


def test_names_stay_text_and_no_path_or_host_is_shown(trace):
    name = "<img src=x> [a](b) \x1b[31m ```\n /home/ann/secret/k.cu ann@node7"
    advice = fl.advise(trace=trace(layer=[("attention", 0, 10, 7), (name, 10, 40, 7)]))
    assert advice.to_json()["trace"]["classes"]["other"] == pytest.approx(120)
    for shown in advice.html(), advice.markdown(), advice.text(), json.dumps(advice.to_json()):
        assert "img src" in shown
        assert not any(word in shown for word in ("node7", "/home", "secret", "\x1b"))
    assert "<img" not in advice.html()


@pytest.mark.parametrize(
    "saved",
    [
        lambda data: b"\xef\xbb\xbf" + data,
        lambda data: data.replace(b"x.py", b"\xff.py"),
        lambda data: json.dumps(json.loads(data)["traceEvents"], indent=1).encode(),
        gzip.compress,
    ],
)
def test_a_trace_reads_alike_however_it_was_saved(trace, saved):
    path = trace(name="trace.json")
    path.write_bytes(saved(path.read_bytes()))
    assert fl.advise(trace=path).to_json()["trace"]["classes"] == pytest.approx(CLASSES)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[:-300], "cut short"),
        (lambda data: gzip.compress(data)[:-300], "cut short"),
        (lambda data: b"", "cut short"),
        (lambda data: data.decode().encode("utf-16"), "not a trace in UTF-8 JSON"),
        (lambda data: data.replace(b'"kernel"', b'"cpu_op"'), "no GPU events"),
        (lambda data: data.replace(b'"dur"', b'"for"'), "GPU event 1 is damaged"),
        (lambda data: data.replace(b'"dur": ', b'"dur": -'), "GPU event 1 is damaged"),
    ],
)
def test_a_damaged_trace_gets_its_cause(trace, damage, cause):
    path = trace(name="trace.json")
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(InputError, match=cause):
        fl.advise(trace=path)


def test_prefills_are_no_decode_step(trace):
    cache = [("vllm::reshape_and_cache_flash_kernel", 0, 1, 7), ("attention", 1, 9, 7)]
    chunks = trace(steps=0, requests=5, layer=cache, name="chunks.json")
    chunks.write_text(chunks.read_text().replace('"grid": [9', '"grid": [2048'))
    for path in trace(steps=0), chunks:
        with pytest.raises(InputError, match="no steady decode step"):
            fl.advise(trace=path)


@pytest.mark.parametrize("name", ["a.json", "a.json.gz"])
@pytest.mark.parametrize(("limit", "value"), [("MAX_BYTES", 5000), ("MAX_EVENTS", 50)])
def test_a_trace_past_a_limit_is_refused(trace, monkeypatch, name, limit, value):
    monkeypatch.setattr(reader, limit, value)
    with pytest.raises(InputError, match="the limit of"):
        fl.advise(trace=trace(name=name))


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("triton_red_fused_fused_add_rms_norm_moe_forward_0", "norm"),
        ("void tensorrt_llm::kernels::fp8_blockscale_gemm::scale_1x128_kernel<a>()", "quantize"),
        ("void vllm::moe::topkGating<8, 128>(float*)", "routing"),
        ("void vllm::reshape_and_cache_flash_kernel<a>(a*)", "rope and cache"),
        ("void cutlass::Kernel2<cutlass::gemm::kernel::Gemm<layout::NoPermute> >(P)", "gemm"),
        ("void deep_gemm::sm90_fp8_gemm_1d2d_impl<1u, (deep_gemm::GemmType)2>()", "experts"),
        ("std::enable_if<true, void>::type internal::gemvx::kernel<int>(P)", "gemm"),
        ("void marlin_moe_wna16::Marlin<__nv_bfloat16>(int4*)", "experts"),
        ("_matmul_ogs_NNT_bf16xbf16xmxfp4_16x256x128x1_swiglu", "experts"),
        ("fused_sigmoid_gating_delta_rule_update_kernel", "attention"),
        ("void flashinfer::BatchQKApplyRotaryPosIdsCosSinCacheKernel<true>(a*)", "rope and cache"),
        ("void at::native::reduce_kernel<512, at::native::ArgMaxOps<float> >(a)", "sampling"),
        ("_causal_conv1d_update_kernel", "attention"),
        ("_fused_post_conv_kernel", "attention"),
        ("_gdn_mtp_gated_rmsnorm_kernel", "attention"),
        ("_fused_qk_rmsnorm_rope_gate_kernel", "rope and cache"),
        ("_expt_data_compute", "routing"),
        ("_downcast_to_mxfp", "quantize"),
        ("_rejection_kernel", "sampling"),
        ("gate_up_kernel", "experts"),
        ("finish_kernel", "attention"),
        ("mystery", "other"),
    ],
)
def test_a_kernel_is_classed_by_what_it_does_and_not_by_its_neighbours(name, kind):
    assert classify(name) == kind
