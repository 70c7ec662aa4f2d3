"""An in-place op refuses exactly those arguments that share a byte with one that it writes."""

from itertools import product

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fusedlib as fl
from fusedlib.kernels import Launch
from fusedlib.ops import replay
from fusedlib.ops.overlap import check_apart, overlap_finder
from fusedlib.ops.rope import reference

MEMORY = torch.zeros(1024, dtype=torch.uint8)


@st.composite
def views(draw):
    dims = draw(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 9)), max_size=3))
    shape, strides = [size for size, _ in dims], [stride for _, stride in dims]
    dtype = draw(st.sampled_from([torch.uint8, torch.bfloat16, torch.float32]))
    return MEMORY.view(dtype).as_strided(shape, strides, draw(st.integers(0, 12)))


def bytes_of(x):
    elements = torch.arange(1024).as_strided(x.shape, x.stride(), x.storage_offset())
    places = product(elements.flatten().tolist(), range(x.itemsize))
    return {element * x.itemsize + byte for element, byte in places}


@settings(max_examples=400)
@given(views(), views())
def test_overlap_is_found_exactly_when_a_byte_is_shared(a, b):
    addresses = [a.data_ptr(), b.data_ptr()]
    shared = bool(bytes_of(a) & bytes_of(b))
    assert overlap_finder([a, b], [0])(addresses) == ((0, 1) if shared else None)
    assert overlap_finder([a, b], [1])(addresses) == ((1, 0) if shared else None)
    assert overlap_finder([a, b], [])(addresses) is None


def test_slices_of_a_cache_of_a_hundred_gigabytes_are_told_apart():
    cache = torch.empty(1_600_000, 2, 16, 8, 128, dtype=torch.bfloat16, device="meta")
    for axis in (1, 3, 4):
        halves = cache.chunk(2, axis)
        find, gap = overlap_finder(halves, [0, 1]), halves[1].storage_offset() * 2
        assert find([0, gap]) is None
        assert find([0, gap - 2]) == (0, 1)


@pytest.mark.parametrize(
    ("q", "k"),
    [
        ((slice(0, 3), slice(0, 4)), (slice(0, 3), slice(3, 5))),  # a head
        ((slice(0, 3), slice(0, 4)), (slice(1, 4), slice(0, 2))),  # two tokens
        ((slice(1, 4), slice(2, 6)), (slice(0, 3), slice(1, 3))),  # k comes first
    ],
)
def test_rope_refuses_a_partial_overlap_and_writes_nothing(q, k, device, backend):
    qkv, table = torch.randn(4, 6, 16, device=device), fl.rope_table(16, 8, base=1e4, device=device)
    before, positions = qkv.clone(), torch.arange(1, 4, device=device)
    with pytest.raises(fl.InputError, match=r"^k shares memory with q"):
        fl.rope_(positions, qkv[q], qkv[k], table, backend=backend)
    assert torch.equal(qkv, before)


def test_what_is_only_read_may_not_lie_in_what_is_written(device):
    qkv, ones = torch.randn(2, 3, 16, device=device), torch.ones(16, device=device)
    positions, table = torch.arange(2, device=device), fl.rope_table(16, 8, base=1e4, device=device)
    options = {"num_q_heads": 1, "num_kv_heads": 1, "eps": 1e-6}
    with pytest.raises(fl.InputError, match=r"^table shares memory with q,"):
        fl.rope_(positions, qkv, None, qkv[1])
    with pytest.raises(fl.InputError, match=r"^k_weight shares memory with qkv"):
        fl.qk_norm_rope_(positions, qkv.flatten(1), table, ones, qkv[1, 1], **options)
    fl.qk_norm_rope_(positions, qkv.flatten(1), table, ones, ones, **options)


def test_rope_cache_takes_interleaved_slices_and_refuses_overlapping_ones(device):
    qkv, cache = torch.randn(2, 8, 16, device=device), torch.zeros(5, 2, 4, 2, 16, device=device)
    index, table = torch.arange(2, device=device), fl.rope_table(16, 8, base=1e4, device=device)
    inputs = {
        "positions": index, "q": qkv[:, :4], "k": qkv[:, 4:6], "v": qkv[:, 6:], "table": table,
        "key_cache": cache[:4, 0], "value_cache": cache[:4, 1], "slots": index,
    }  # fmt: skip
    wrong = [
        ("v", qkv[:, 5:7], "k"),
        ("value_cache", cache[1:, 0], "key_cache"),
        ("v", cache[3, 1, 2:], "value_cache"),
    ]
    for name, view, written in wrong:
        fl.rope_cache_(**inputs)  # on a GPU, the next call has a launch that it could replay
        with pytest.raises(fl.InputError, match=rf"^{name} shares memory with {written},"):
            fl.rope_cache_(**inputs | {name: view})
    assert torch.equal(cache[0, 1, :2], qkv[:, 6:])


def test_a_replay_serves_new_addresses_but_no_overlap(monkeypatch):
    """The GPU is faked, so that this much is tested without one."""
    ran = []

    def body(a, b):
        check_apart({"a": a}, b=b)
        ran.append("body")

    rows = torch.zeros(2, 16)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    monkeypatch.setattr(torch._C, "_cuda_isCurrentStreamCapturing", lambda: False, raising=False)
    monkeypatch.setattr(torch._C, "_cuda_getDevice", lambda: -1, raising=False)
    monkeypatch.setattr(replay, "watch", lambda call: (call(), [Launch(1, (rows,), (), 0, list)]))
    monkeypatch.setattr(replay, "_record", lambda *_: lambda addresses: ran.append("replay"))
    call = replay.replaying(body, 2, [0], lambda: None)

    call(rows[:, :8], rows[:, 8:])
    call(rows[:, 8:], rows[:, :8])
    call(rows[:, :8], torch.zeros(2, 16)[:, :8])
    with pytest.raises(fl.InputError, match=r"^b shares memory with a"):
        call(rows[:, :8], rows[:, 4:12])
    assert ran == ["body", "replay", "replay"]


@pytest.mark.gpu
def test_on_a_gpu_new_buffers_are_replayed_and_an_overlap_is_not(monkeypatch):
    positions = torch.arange(1, 4, device="cuda")
    table = fl.rope_table(64, 8, base=1e4, device="cuda")
    first, second, third = (torch.randn(3, 7, 64, device="cuda") for _ in range(3))
    fl.rope_(positions, first[:, :4], first[:, 4:6], table)

    with pytest.raises(fl.InputError, match=r"^k shares memory with q"):
        fl.rope_(positions, first[:, :4], first[:, 3:5], table)
    monkeypatch.setattr(replay, "watch", lambda call: pytest.fail("the call was not replayed"))
    for q, k in ((second[:, :4], second[:, 4:6]), (third[:, 3:], second[:, :2])):
        want = reference.rope(positions, q, k, table)
        torch.testing.assert_close(fl.rope_(positions, q, k, table), want)


@pytest.mark.gpu
def test_on_a_gpu_inputs_that_are_only_read_may_be_aliased_in_a_replay():
    x, y, weight = (torch.randn(*shape, device="cuda") for shape in [(3, 96), (3, 96), (96,)])
    fl.rms_norm_quant(x, weight, eps=1e-6, residual=y)
    assert torch.equal(fl.rms_norm_quant(x, weight, eps=1e-6, residual=x).residual, 2 * x)
