import pytest
import torch
import triton
import triton.language as tl

from fusedlib.kernels.quant_blocks import e2m1_bits
from fusedlib.kernels.row_blocks import row_plan
from fusedlib.kernels.target import e4m3_bits, narrow
from fusedlib.reference.formats import E2M1, Format

BLOCK = 4096


@triton.jit
def cast_kernel(x_ptr, out_ptr, KIND: tl.constexpr, P: tl.constexpr):
    offsets = tl.program_id(0) * 4096 + tl.arange(0, 4096)
    x = tl.load(x_ptr + offsets)
    if KIND == "e4m3":
        tl.store(out_ptr + offsets, e4m3_bits(x, P))
    elif KIND == "e2m1":
        tl.store(out_ptr + offsets, e2m1_bits(x, 1.0) & 15)
    else:
        tl.store(out_ptr + offsets, narrow(x, tl.bfloat16))


@pytest.fixture
def floats(device):
    """Every upper half of a float32, with the lower halves on and around a tie."""
    lower = torch.tensor([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
    bits = (torch.arange(2**16)[:, None] << 16) | lower
    return bits.flatten().to(torch.int32).view(torch.float32).to(device)


def cast(x, kind, dtype, plan=None):
    out = torch.empty_like(x, dtype=dtype)
    cast_kernel[(len(x) // BLOCK,)](x, out, kind, plan)
    return out


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e4m3fnuz])
def test_the_fp8_cast_equals_torchs_on_every_tie(floats, dtype):
    format = Format("fp8_static", fp8_dtype=dtype)
    got = cast(floats, "e4m3", torch.uint8, row_plan(floats.device, 1, BLOCK, format))
    want = floats.clamp(-format.qmax, format.qmax).to(dtype)
    number = ~floats.isnan()
    assert torch.equal(got[number], want.view(torch.uint8)[number])
    assert got.view(dtype)[~number].float().isnan().all()


def test_the_bfloat16_cast_equals_torchs_on_every_tie(floats):
    got = cast(floats, "bf16", torch.bfloat16)
    torch.testing.assert_close(got, floats.bfloat16(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_the_e2m1_cast_takes_the_nearest_value_and_the_even_code_on_a_tie(floats):
    finite = floats.isfinite()
    got = cast(floats, "e2m1", torch.uint8)[finite].cpu()
    x = floats[finite].cpu().double()
    evens_first = torch.tensor([0, 2, 4, 6, 1, 3, 5, 7])
    distance = (x.abs().clamp(max=6)[:, None] - torch.tensor(E2M1)[evens_first]).abs()
    assert torch.equal(got.long(), evens_first[distance.argmin(1)] + 8 * x.signbit())
