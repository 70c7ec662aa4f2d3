import pytest
import torch
from transformers import Qwen3Config
from transformers.models.gptj.modeling_gptj import apply_rotary_pos_emb as gptj_rotate
from transformers.models.qwen3 import modeling_qwen3 as qwen3

import fusedlib as fl
from fusedlib.ops.rope import reference
from fusedlib.ops.rope.kernel import rope as rope_kernel


@pytest.fixture
def table(device):
    return fl.rope_table(64, 16, base=10000.0).to(device)


@pytest.mark.parametrize("tokens", [1, 9, pytest.param(512, marks=pytest.mark.gpu)])
def test_channels_past_the_rotary_ones_are_normalised_but_not_rotated(tokens, table, backend):
    qkv = table.new_full((tokens, 24 * 128), 2.0).bfloat16()
    positions, ones = torch.ones(tokens, dtype=torch.int64, device=qkv.device), qkv.new_ones(128)
    options = {"num_q_heads": 16, "num_kv_heads": 4, "eps": 1e-6, "backend": backend}
    assert fl.qk_norm_rope_(positions, qkv, table, ones, ones, **options) is qkv
    qk, v = qkv.view(tokens, 24, 128).split([20, 4], 1)
    assert qk[..., 0].unique().tolist() == [pytest.approx(-0.301169, rel=2**-8)]
    assert qk[..., 32].unique().tolist() == [pytest.approx(1.381773, rel=2**-8)]
    assert (qk[..., 64:].unique().tolist(), v.unique().tolist()) == ([1], [2])


def test_the_tables_last_row_is_read(table, backend):
    positions = torch.tensor([15], device=table.device)
    q, k = fl.rope(positions, table.new_ones(1, 1, 64), None, table, backend=backend)
    assert q[0, 0, ::32].tolist() == pytest.approx([-1.409976, -0.109400], abs=1e-6)
    assert k is None


@pytest.mark.parametrize("position", [16, -1])
def test_a_position_outside_the_table_is_an_error_on_the_cpu(position, table):
    with pytest.raises(fl.InputError, match=f"positions holds {position}.* 16 rows"):
        fl.rope(torch.tensor([3, position]), torch.ones(2, 1, 64), None, table.cpu())


@pytest.mark.parametrize("rope", [rope_kernel, reference.rope])
def test_a_position_outside_the_table_reads_nothing_and_gives_nan(rope, table):
    positions = torch.tensor([16, 15, -1, 2**40], device=table.device)
    q, _ = rope(positions, table.new_ones(4, 2, 96), None, table, style="neox", offsets=None)
    assert q[..., :64].isnan().flatten(1).all(1).tolist() == [True, False, True, True]
    assert (q[..., 64:] == 1).all()


def test_deepseeks_trailing_channels_turn_in_place_and_nothing_else_changes(table, backend):
    torch.manual_seed(0)
    q, positions = torch.randn(2, 3, 4, 192, device=table.device), torch.arange(6).view(2, 3)
    before, version = q.clone(), q._version
    fl.rope_(positions.to(q.device), q[..., 128:], None, table, style="gptj", backend=backend)
    cos, sin = table[positions].chunk(2, -1)
    torch.testing.assert_close(q[..., 128:], gptj_rotate(before[..., 128:], sin, cos))
    assert torch.equal(q[..., :128], before[..., :128])
    assert q._version > version


def test_qk_norm_rope_is_qwen3s_attention_prologue(device, backend):
    torch.manual_seed(0)
    config = Qwen3Config(head_dim=64, max_position_embeddings=50)
    qkv, positions = torch.randn(1, 5, 7, 64), torch.tensor([[0, 7, 8, 20, 49]])
    norms = [qwen3.Qwen3RMSNorm(64) for _ in "qk"]
    weights = [torch.nn.init.normal_(norm.weight).to(device) for norm in norms]
    q, k, v = qkv.split([3, 2, 2], 2)
    angles = qwen3.Qwen3RotaryEmbedding(config)(q, positions)
    want = qwen3.apply_rotary_pos_emb(norms[0](q), norms[1](k), *angles, unsqueeze_dim=2)
    got = fl.qk_norm_rope(
        positions.to(device), qkv.flatten(2).to(device), fl.rope_table_for(config).to(device),
        *weights, num_q_heads=3, num_kv_heads=2, eps=1e-6, backend=backend,
    )  # fmt: skip
    torch.testing.assert_close(got.cpu(), torch.cat([*want, v], 2).flatten(2))
