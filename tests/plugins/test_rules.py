import pytest

from fusedlib.kernels.launch import bucket
from fusedlib.ops.experts.kernel import job_size
from fusedlib.plugins.rules import batch_limit


@pytest.mark.parametrize(
    ("experts", "top_k", "limit"),
    [(0, 0, 32), (128, 8, 32), (64, 6, 32), (32, 4, 32), (63, 8, 8), (8, 2, 8), (2, 2, 8)],
)
def test_the_default_limit_falls_where_few_experts_share_the_tokens(experts, top_k, limit):
    assert batch_limit(experts, top_k) == limit


def test_no_default_limit_reaches_a_wider_tile_of_the_experts():
    for experts in range(1, 130):
        for top_k in range(1, min(experts, 16) + 1):
            assert job_size(bucket(batch_limit(experts, top_k)), experts, top_k) == 8


def test_a_limit_that_is_set_holds_for_any_model(monkeypatch):
    monkeypatch.setenv("FUSEDLIB_MAX_BATCH", "48")
    assert batch_limit() == batch_limit(8, 2) == 48
