"""The quantising norms on small inputs whose right answers are known."""

import pytest
import torch
from transformers.models.gemma2.modeling_gemma2 import Gemma2RMSNorm
from transformers.models.olmo2.modeling_olmo2 import Olmo2RMSNorm

import fusedlib as fl
from fusedlib.reference.quant import quantize

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
CODES, SCALE = [56, -112, 224, -448], pytest.approx(0.00387376, rel=2**-8)


@pytest.fixture
def make(device):
    def tensor(values, width, dtype=torch.bfloat16):
        return torch.tensor(values, dtype=dtype, device=device).repeat(1, width // len(values))

    return tensor


@pytest.fixture
def pattern(make):
    return lambda width, dtype=torch.bfloat16: make([1, -2, 4, -8], width, dtype)


@pytest.fixture
def norm(backend):
    def run(x, weight=None, eps=1e-6, **options):
        weight = x.new_ones(x.shape[-1]) if weight is None else weight
        return fl.rms_norm_quant(x, weight, eps=eps, backend=backend, **options)

    return run


def test_mla_reads_slices_of_one_projection(pattern, backend):
    buffer = torch.cat([pattern(2112) * t for t in (1, 2, 3)])
    buffer[:, 2048:] = 1000
    before, ones = buffer.clone(), buffer.new_ones(1536)
    q, kv = fl.mla_norm_quant(
        buffer[:, :1536], buffer[:, 1536:2048], ones, ones[:512], eps=1e-6, kv_eps=1e-6,
        backend=backend,
    )  # fmt: skip
    assert q.codes().tolist() == [CODES * 384] * 3
    assert q.scales.tolist() == [[SCALE] * 12] * 3
    torch.testing.assert_close(kv, (pattern(512).float() * 0.216930).bfloat16().expand(3, -1))
    assert torch.equal(buffer, before)


def test_a_row_that_starts_at_element_two_to_the_31(norm, pattern):
    x = pattern(256).new_empty(2**31 + 256).as_strided((3, 256), (2**30, 1))
    x[:2], x[2] = 1, pattern(256)
    out = norm(x)
    assert (out.codes()[2].tolist(), out.scales[2].item()) == (CODES * 64, SCALE)


def test_no_tokens_give_empty_outputs(norm, pattern):
    out = norm(pattern(128)[:0], residual=pattern(128)[:0])
    assert (out.values.shape, out.residual.shape, out.scales.shape) == ((0, 128), (0, 128), (0, 1))
    assert (out.values.dtype, out.scales.dtype) == (torch.float8_e4m3fn, torch.float32)


@pytest.mark.parametrize("quant", ["fp8_per_token", "fp8_per_group"])
def test_zeros_get_a_finite_scale_and_stay_zero(norm, pattern, quant):
    x = pattern(256).repeat(2, 1)
    x[0], x[1, :128] = 0, 0
    out = norm(x, quant=quant)
    assert out.scales.isfinite().all()
    assert not out.dequantize()[x == 0].any()
    assert out.codes()[1, 128:].tolist() == CODES * 32
    assert out.scales[1, -1].item() == pytest.approx(0.00547832, rel=2**-8)


def test_float16_squares_do_not_overflow_and_an_overflowing_sum_stays_in_its_row(norm, pattern):
    p = pattern(128, torch.float16)
    out = norm(torch.cat([32 * p, 5000 * p]), residual=torch.cat([32 * p, 5000 * p]))
    assert (out.codes()[0].tolist(), out.scales[0].item()) == (CODES * 32, SCALE)
    assert out.residual[1, :4].tolist() == [10000, -20000, 40000, -torch.inf]
    assert out.dequantize()[1].isnan().all()


def test_a_float32_weight_is_read_as_float32(norm, make, pattern):
    out = norm(make([1], 128), pattern(128, torch.float32)[0], residual=make([0], 128))
    assert out.codes().tolist() == [CODES * 32]
    assert out.scales.item() == pytest.approx(0.0178571, rel=1e-5)


@pytest.mark.parametrize(
    ("dtype", "qmax", "minus_zero"),
    [(torch.float8_e4m3fn, 448, 0x80), (torch.float8_e4m3fnuz, 224, 0)],
)
def test_both_fp8_types_hold_the_same_bytes(norm, make, pattern, dtype, qmax, minus_zero):
    out = norm(pattern(128), fp8_dtype=dtype)
    assert out.values.view(torch.uint8)[0, :4].tolist() == [0x66, 0xEE, 0x76, 0xFE]
    assert out.scales.item() == pytest.approx(1.735444 / qmax, rel=2**-8)
    assert norm(make([1, -1e-9], 128), fp8_dtype=dtype).values.view(torch.uint8)[0, 1] == minus_zero


def test_mxfp4_ties_go_to_the_even_code(norm, make):
    weight = make([6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5], 32)[0]
    out = norm(make([1], 32), weight, eps=0, quant="mxfp4")
    assert out.scales.tolist() == [[127]]
    assert out.values.tolist() == [[0x07, 0x22, 0x44, 0x66] * 4]
    assert out.dequantize().tolist() == [[6, 0, 1, 1, 2, 2, 4, 4] * 4]


@pytest.mark.parametrize(("amax", "byte"), [(1.6, 125), (6.5, 127), (7, 128), (0, 0)])
def test_mxfp4_scales_follow_the_even_rule(norm, make, amax, byte):
    assert norm(make([1], 32), make([amax], 32)[0], eps=0, quant="mxfp4").scales.item() == byte


@pytest.mark.parametrize("tokens", [1, 33])
def test_shuffled_scales_lie_where_aiters_gemms_look(norm, device, tokens):
    x = torch.randn(tokens, 320, device=device) * torch.logspace(-3, 3, 320, device=device)
    plain, shuffled = (norm(x, quant="mxfp4", scale_layout=s).scales for s in ("row", "shuffled"))
    m, n = torch.arange(tokens)[:, None], torch.arange(10)
    index = 32 * 16 * (m // 32) + 256 * (n // 8) + 64 * (n % 4) + 4 * (m % 16)
    want = torch.full((256 * 16,), 127, dtype=torch.uint8)
    want[index + 2 * (n % 8 // 4) + m % 32 // 16] = plain.cpu()
    assert torch.equal(shuffled.cpu(), want.view(256, 16))


def test_fp8_ties_go_to_even_and_carry_into_the_exponent(norm, make, device):
    weight, one = make([126, 17, 19, 1.96875], 32)[0], torch.ones(1, device=device)
    out = norm(make([1], 32), weight, eps=0, quant="fp8_static", scale=one)
    assert out.codes().tolist() == [[128, 16, 20, 2] * 8]


def test_an_odd_width_does_not_run_into_the_next_row(norm, make):
    x = make([1], 769, torch.float16).repeat(7, 1)
    x[:, -1] = 16
    out = norm(x)
    assert out.codes().tolist() == [[28] * 768 + [448]] * 7
    assert out.scales.flatten().tolist() == pytest.approx([0.0309496] * 7, rel=2**-11)


@pytest.mark.parametrize(
    "options",
    [
        {"quant": "fp8_per_token"},
        {"quant": "int8_per_token"},
        {"quant": "fp8_per_group", "group_size": 64, "scale_layout": "column_aligned"},
        {"quant": "fp8_per_group", "ue8m0": True},
        {"quant": "mxfp4"},
    ],
)
def test_the_unquantised_output_requantises_to_the_same_bytes(norm, device, options):
    torch.manual_seed(0)
    x, weight = torch.randn(2, 6, 2304, dtype=torch.bfloat16, device=device)
    out = norm(x, weight[0], keep_normed=True, **options)
    again = quantize(out.normed.cpu(), out.format)
    assert torch.equal(out.values.view(torch.uint8).cpu(), again.values.view(torch.uint8))
    assert torch.equal(out.scales.cpu(), again.scales)
    assert out.scales.stride() == again.scales.stride()


@pytest.mark.parametrize("module", [Olmo2RMSNorm, Gemma2RMSNorm])
def test_the_oracle_is_transformers_norm(module):
    torch.manual_seed(0)
    layer, (x, residual) = module(96, eps=1e-3), torch.randn(2, 5, 96)
    torch.nn.init.normal_(layer.weight)
    out = fl.FUSIONS["rms_norm_quant"].reference(
        x, layer.weight, eps=1e-3, residual=residual, gemma=module is Gemma2RMSNorm,
        keep_normed=True, precision=torch.float64,
    )  # fmt: skip
    torch.testing.assert_close(out.normed, layer(x + residual))


@pytest.mark.parametrize("shape", [(0, 64), (3, 100), (2, 3, 5120)])
def test_the_plain_norm_is_pytorchs(shape, device, backend):
    torch.manual_seed(0)
    x, residual = torch.randn(2, *shape, device=device).bfloat16()
    weight = torch.randn(shape[-1], device=device).bfloat16()

    def want(h):
        return torch.rms_norm(h.double(), shape[-1:], weight.double(), 1e-6).bfloat16()

    torch.testing.assert_close(fl.rms_norm(x, weight, eps=1e-6, backend=backend), want(x))
    got = fl.rms_norm(x, weight, eps=1e-6, residual=residual, backend=backend)
    torch.testing.assert_close(got, (want(x + residual), x + residual))


@pytest.mark.parametrize("quant", ["fp8_per_token", "fp8_per_group"])
def test_a_norm_and_then_quantize_give_the_fused_ops_bytes(quant, device, backend):
    torch.manual_seed(0)
    x, weight = torch.randn(3, 384, device=device).bfloat16(), torch.randn(384, device=device)
    fused = fl.rms_norm_quant(x, weight, eps=1e-6, quant=quant, backend=backend)
    apart = fl.quantize(fl.rms_norm(x, weight, eps=1e-6, backend=backend), quant=quant)
    assert torch.equal(apart.dequantize(), fused.dequantize())
