import json
import time
from collections import Counter

import pytest

from fusedlib import ops
from fusedlib.errors import InputError, Unavailable
from fusedlib.evidence.model_records import STANDALONE
from fusedlib.ops.catalog import FUSIONS
from fusedlib.plugins.sites import Report, Site
from fusedlib.plugins.switches import read_switches


@pytest.fixture
def asking(monkeypatch):
    def read(fusions, backend=""):
        monkeypatch.setenv("FUSEDLIB_FUSIONS", fusions)
        monkeypatch.setenv("FUSEDLIB_BACKEND", backend)
        return read_switches()

    return read


def test_each_fusion_has_its_own_switch(asking):
    assert asking(" ") is None
    assert asking("qk_norm_rope, rope") == (["rope", "qk_norm_rope"], "auto", True)
    assert asking("all", "triton") == (list(STANDALONE), "triton", False)
    assert set(STANDALONE) <= set(FUSIONS)


@pytest.mark.parametrize(
    ("fusions", "backend", "variable"),
    [("rpoe", "", "FUSIONS"), ("all,rope", "", "FUSIONS"), ("rope", "cuda", "BACKEND")],
)
def test_a_wrong_value_names_its_variable(asking, fusions, backend, variable):
    with pytest.raises(InputError, match=f"^FUSEDLIB_{variable} must be"):
        asking(fusions, backend)


def test_every_named_fusion_must_hook_and_all_needs_one(asking):
    report = Report([Site("grouped_topk", "layers.3", "it routes by token id")])
    with pytest.raises(Unavailable, match=r"grouped_topk: at layers\.3, it routes by token id"):
        asking("rope,grouped_topk").require(iter(["rope"]), report)
    asking("rope,grouped_topk").require(iter(["grouped_topk", "rope"]), report)
    asking("all").require(["rope"], report)
    with pytest.raises(Unavailable):
        asking("all").require([], report)


def test_a_workers_file_follows_its_kernel_launches(asking, monkeypatch, tmp_path):
    monkeypatch.setattr(ops, "calls", Counter({("rope", "reference"): 5}))
    monkeypatch.setenv("FUSEDLIB_CALLS_DIR", str(tmp_path))
    asking("rope").publish()
    (path,) = tmp_path.glob("[0-9]*.json")
    assert json.loads(path.read_text()) == {"rope": 0}
    ops.calls["rope", "triton"] += 3
    deadline = time.monotonic() + 10
    while json.loads(path.read_text()) != {"rope": 3}:
        assert time.monotonic() < deadline
        time.sleep(0.05)
