import pytest
import torch
import transformers
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3RotaryEmbedding
from transformers.models.glm4_moe.modeling_glm4_moe import Glm4MoeRotaryEmbedding
from transformers.models.hunyuan_v1_moe.modeling_hunyuan_v1_moe import HunYuanMoEV1RotaryEmbedding

from fusedlib.errors import InputError
from fusedlib.reference.rope_table import rope_table, rope_table_for

YARN = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 256}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 128,
}


def assert_matches(table, rotary):
    cos, sin = rotary(torch.zeros(1), torch.arange(len(table))[None])
    half = cos.shape[-1] // 2
    expected = torch.cat([cos[0, :, :half], sin[0, :, :half]], -1)
    # One float32 step in a frequency moves the angle at position p by up to p * 2**-23.
    torch.testing.assert_close(table, expected, rtol=0, atol=len(table) * 2**-22)


@pytest.mark.parametrize("share", [1.0, 0.5])
@pytest.mark.parametrize("length", [300, 700])
@pytest.mark.parametrize(
    "scaling",
    [
        {"rope_type": "default"},
        {"type": "linear", "factor": 4.0},
        {"rope_type": "dynamic", "factor": 4.0},
        LLAMA3,
        LLAMA3 | {"low_freq_factor": 2.0, "high_freq_factor": 9.0, "factor": 32.0},
        YARN,
        YARN | {"factor": None},
        YARN | {"attention_factor": 0.8, "mscale": 1.0, "mscale_all_dim": 0.5},
        YARN | {"mscale": 1.0, "mscale_all_dim": 0.707},
        YARN | {"mscale": 0.707},
        YARN | {"beta_fast": 8.0, "beta_slow": 2.0},
        YARN | {"truncate": False},
        YARN | {"truncate": False, "beta_fast": 4.0, "beta_slow": 4.0},
        {"rope_type": "yarn", "factor": 4.0},
    ],
)
def test_each_kind_and_key_matches_transformers(scaling, length, share):
    config = transformers.Glm4MoeConfig(
        head_dim=64,
        max_position_embeddings=512,
        partial_rotary_factor=share,
        rope_parameters=scaling | {"rope_theta": 5e4},
    )
    assert_matches(rope_table_for(config, length), Glm4MoeRotaryEmbedding(config))


def test_ntk_alpha_matches_hunyuan():
    scaling = {"rope_type": "dynamic", "alpha": 1000.0, "factor": 1.0, "rope_theta": 1e4}
    config = transformers.HunYuanMoEV1Config(head_dim=128, rope_parameters=scaling)
    assert_matches(rope_table_for(config), HunYuanMoEV1RotaryEmbedding(config))


def test_deepseek_rotates_only_its_rope_channels():
    scaling = YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}
    config = transformers.DeepseekV3Config(rope_parameters=scaling)
    assert_matches(rope_table_for(config), DeepseekV3RotaryEmbedding(config))


def test_a_config_file_with_the_older_keys_covers_its_extended_context():
    fields = {"hidden_size": 256, "num_attention_heads": 4, "max_position_embeddings": 256}
    table = rope_table_for(fields | {"rope_theta": 1e6, "rope_scaling": YARN})
    assert torch.equal(table, rope_table(64, 4096, base=1e6, scaling=YARN))


@pytest.mark.parametrize(
    ("keys", "magnitude"),
    [({}, 1.277259), ({"mscale": 1, "mscale_all_dim": 1}, 1), ({"attention_factor": 1}, 1)],
)
def test_yarn_keeps_its_magnitude_keys(keys, magnitude):
    assert rope_table(64, 1, 1e4, YARN | keys)[0, 0].item() == pytest.approx(magnitude)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((63, 8, 1e4), "rotary_dim"),
        ((64, 0, 1e4), "max_positions"),
        ((64, 8), "base is missing"),
        ((64, 8, -1.0), "base must be"),
        ((64, 8, 1e4, {"rope_theta": 1e6}), "rope_theta 1000000"),
        ((64, 8, 1e4, {"rope_type": "longrope"}), "'longrope'; choose from"),
        ((64, 8, 1e4, {"factor": 2.0}), "rope_type is None"),
        ((64, 8, 1e4, {"rope_type": "linear"}), "factor"),
        ((64, 8, 1e4, "yarn"), "scaling must be"),
    ],
)
def test_a_wrong_argument_is_named(arguments, message):
    with pytest.raises(InputError, match=message):
        rope_table(*arguments)


@pytest.mark.parametrize("width", [{"rotary_pct": 0.25}, {"rotary_dim": 16}])
def test_older_names_for_the_rotary_width_and_base_are_honoured(width):
    config = {"head_dim": 64, "max_position_embeddings": 8, "rotary_emb_base": 500} | width
    assert torch.equal(rope_table_for(config), rope_table(16, 8, base=500))


def test_a_long_table_is_the_same_across_the_rows_computed_at_a_time():
    angles = torch.arange(2**17 + 3, dtype=torch.float32)[:, None]
    want = torch.cat([angles.cos(), angles.sin()], -1)
    torch.testing.assert_close(rope_table(2, len(angles), 1e4), want)
