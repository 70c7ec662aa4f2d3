import pytest
import torch

import fusedlib as fl
from fusedlib.ops import find


def padded_batch(device, slots=(5, -1, 0), positions=(1, 1_000_000, 2)):
    q, k, v = torch.ones(3, 3, 1, 64, device=device)
    k[1] = v[1] = torch.nan
    keys, values = torch.full((2, 2, 4, 1, 64), 7.0, device=device)
    positions, slots = (torch.tensor(x, device=device) for x in (positions, slots))
    return positions, q, k, v, fl.rope_table(64, 16, base=1e4).to(device), keys, values, slots


def test_a_padding_token_with_a_junk_position_writes_nothing(device, backend):
    *_, keys, values = fl.rope_cache_(*padded_batch(device), backend=backend)

    keys, values = keys.view(8, 64).cpu(), values.view(8, 64).cpu()
    turned = torch.tensor([[-0.301169, 1.381773], [-1.325444, 0.493151]])
    torch.testing.assert_close(keys[[5, 0]][:, [0, 32]], turned)
    assert (values[[5, 0]] == 1).all()
    others = [1, 2, 3, 4, 6, 7]
    assert (keys[others] == 7).all()
    assert (values[others] == 7).all()


def test_a_short_slot_list_is_not_read_past_its_end(device, backend):
    *tensors, slots = padded_batch(device, slots=(5, 3, 0))

    q, _, keys, _ = fl.rope_cache_(*tensors, slots[:1], backend=backend)

    assert (keys.view(8, 64) != 7).any(1).nonzero().flatten().tolist() == [5]
    assert q[2, 0, 0].item() == pytest.approx(-1.325444)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"slots": (5, -1, 8)}, "slots holds 8, outside"),
        ({"slots": (5, -1, 5)}, "slots holds 5 more than once"),
        ({"slots": (5, 1, 0)}, "positions holds 1000000"),
    ],
)
def test_the_cpu_refuses_slots_and_positions_that_cannot_be_meant(wrong, message):
    with pytest.raises(fl.InputError, match=message):
        fl.rope_cache_(*padded_batch("cpu", **wrong))


def test_mlas_cache_holds_the_latent_and_then_the_rotated_key(device, backend):
    torch.manual_seed(0)
    q, entry = torch.randn(2, 4, 16, device=device), torch.randn(2, 1, 64 + 16, device=device)
    cache, table = entry.new_zeros(6, 1, 80), fl.rope_table(16, 8, base=1e4).to(device)
    positions, slots = torch.tensor([[3, 7], [4, 1]], device=device)
    (latent, k), (latents, keys) = entry.split([64, 16], -1), cache.split([64, 16], -1)
    want = torch.cat([latent, fl.rope(positions, k, None, table, style="gptj")[0]], -1)

    fl.rope_cache_(
        positions, q, k, latent, table, keys, latents, slots, style="gptj", backend=backend
    )

    torch.testing.assert_close(cache[slots], want)
    assert not cache[[0, 2, 3, 5]].any()


def test_an_fp8_cache_divides_by_each_heads_scale_and_saturates(device, backend):
    q, k, v = torch.full((3, 1, 2, 16), 600.0, device=device)
    keys, values = torch.zeros(2, 1, 2, 16, device=device).to(torch.float8_e4m3fn)
    zero, table = torch.zeros(1, dtype=torch.int64, device=device), fl.rope_table(16, 1, base=1e4)
    scales = {"k_scale": q.new_tensor([1, 100]), "v_scale": q.new_tensor([50])}

    fl.rope_cache_(zero, q, k, v, table.to(device), keys, values, zero, **scales, backend=backend)

    assert keys.float()[0, :, 0].tolist() == [448, 6]
    assert (values.float() == 12).all()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("scale", [-1.0, 0.0, torch.inf, torch.nan])
def test_a_scale_that_is_not_positive_is_refused_or_caches_nan(scale, device):
    q, k, v = torch.randn(3, 2, 1, 16, device=device)
    index, table = torch.arange(2, device=device), fl.rope_table(16, 8, base=1e4, device=device)
    scales = {"k_scale": torch.tensor(scale).to(device), "v_scale": torch.ones(1).to(device)}
    options = {"style": "neox", "q_weight": None, "k_weight": None, "eps": None}
    for file in ("kernel", "reference"):  # as on a GPU, where no host looks at the scale
        keys, values = torch.zeros(2, 1, 2, 1, 16, device=device).to(torch.float8_e4m3fn)
        find("rope_cache_", file)(index, q, k, v, table, keys, values, index, **scales, **options)
        assert keys.float().isnan().all()
        assert values.float().isfinite().all()
    if device.type == "cpu":
        with pytest.raises(fl.InputError, match="k_scale must be positive"):
            fl.rope_cache_(index, q, k, v, table, keys, values, index, **scales)
