import pytest
import torch

import fusedlib as fl
from fusedlib import peers
from fusedlib.errors import Unavailable
from fusedlib.evidence.model_records import STANDALONE
from fusedlib.ops.catalog import FUSIONS
from fusedlib.peers import inductor, sglang
from fusedlib.study.checks.awkward import PLAIN
from fusedlib.study.checks.check import check_one

ARMS = [(name, arm) for name in FUSIONS for arm in peers.adapters(name)]


def checked(fusion, kernel, case, device):
    return check_one(fusion, "peer", kernel, case, PLAIN, 5, torch.bfloat16, device, 0, False)


def test_a_library_has_arms_only_for_the_ops_that_it_has():
    for name in STANDALONE:
        lacking = (
            set(peers.LIBRARIES) - {"pytorch"} - {arm.split("/")[0] for arm in peers.adapters(name)}
        )
        assert lacking == ({"flashinfer"} if name == "qk_norm_rope" else set())
    assert peers.adapters("a users own fusion") == {}


@pytest.mark.parametrize(("name", "arm"), ARMS)
def test_an_arm_that_can_run_here_is_right(name, arm, device):
    fusion, adapter = FUSIONS[name], peers.adapters(name)[arm]

    case = (fusion.variants if fusion.large else fusion.cases)[0]

    outcome = checked(fusion, lambda **inputs: adapter(**inputs)(), case, device)

    if outcome.status == "skipped" and outcome.detail:
        pytest.skip(outcome.detail)
    assert outcome.status == "passed", outcome


@pytest.mark.parametrize("name", ["rope", "qk_norm_rope"])
def test_the_forms_given_to_inductor_agree_with_the_oracle(name):
    fusion = FUSIONS[name]
    for case in [*fusion.cases, *fusion.variants]:
        outcome = checked(fusion, getattr(inductor, name), case, torch.device("cpu"))
        assert outcome.status == "passed", outcome


def test_the_cache_write_given_to_inductor_agrees_with_the_oracle():
    fusion = FUSIONS["rope_cache"]
    for case in fusion.cases:
        assert checked(fusion, inductor.rope_cache, case, torch.device("cpu")).status == "passed"


def test_inductor_compiles_once_a_shape_and_past_dynamos_limit_of_eight(monkeypatch):
    graphs, compile = [], torch.compile

    def counting(graph, _):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(inductor, "load", lambda: "any")
    monkeypatch.setattr(
        torch, "compile", lambda f, options, **how: compile(f, backend=counting, **how)
    )
    adapter = inductor.adapter(lambda x: x + 1)

    for size in range(1, 11):
        assert adapter(torch.zeros(size))().sum() == size
        torch.set_deterministic_debug_mode("warn")
        try:
            adapter(torch.ones(size))()
        finally:
            torch.set_deterministic_debug_mode("default")

    assert len(graphs) == 10


@pytest.mark.parametrize(("rotary_dim", "base"), [(128, 1e6), (64, 1e6), (128, 5e5), (16, 1e4)])
def test_a_plain_table_gives_its_base_back(rotary_dim, base):
    assert sglang.base_of(fl.rope_table(rotary_dim, 4, base=base)) == base


def test_a_scaled_table_is_not_passed_off_as_a_plain_one():
    table = fl.rope_table(128, 4, base=1e4, scaling={"rope_type": "linear", "factor": 4.0})
    with pytest.raises(Unavailable, match="unscaled"):
        sglang.base_of(table)
