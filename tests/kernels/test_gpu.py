"""What only a GPU can show: graphs, dependent launch, the eager replay, and huge outputs."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

import fusedlib as fl
from fusedlib.kernels import watch
from fusedlib.ops import calls
from fusedlib.study.benchmarks.timing import Graph

pytestmark = pytest.mark.gpu
FIVE = ["rms_norm_quant", "rope", "grouped_topk", "qk_norm_rope", "mla_norm_quant"]


def tensors(result):
    return [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]


def same(a, b):
    pairs = zip(tensors(a), tensors(b), strict=True)
    return all(x.stride() == y.stride() and torch.equal(x.float(), y.float()) for x, y in pairs)


@pytest.mark.parametrize("name", FIVE)
def test_a_repeated_eager_call_reads_its_own_inputs_and_is_counted(name):
    fusion = fl.FUSIONS[name]
    for case in fusion.cases[:3]:
        first, second = (fusion.inputs(case, 7, device="cuda") for _ in range(2))
        fusion.op(**first)
        before = calls[name, "triton"]
        replayed = fusion.op(**second)
        assert calls[name, "triton"] == before + 1
        assert same(replayed, watch(lambda: fusion.op(**second))[0])  # noqa: B023


def test_aliased_arguments_are_not_mistaken_for_a_call_seen_before():
    x, y, weight = (torch.randn(*shape, device="cuda") for shape in [(2, 64), (2, 64), (64,)])
    fl.rms_norm_quant(x, weight, eps=1e-6, residual=x)
    assert torch.equal(fl.rms_norm_quant(x, weight, eps=1e-6, residual=y).residual, x + y)

    positions, table = torch.arange(2, device="cuda"), fl.rope_table(64, 8, base=1e4).cuda()
    fl.rope_(positions, x[:, None], y[:, None], table)
    with pytest.raises(fl.InputError, match="shares memory"):
        fl.rope_(positions, x[:, None], x[:, None], table)


@pytest.mark.parametrize("name", FIVE)
def test_a_call_needs_no_host_sync_and_allocates_only_its_outputs(name):
    fusion = fl.FUSIONS[name]
    inputs = fusion.inputs(fusion.cases[0], 33, device="cuda")
    for _ in range(2):  # the first call plans, the second replays
        before = torch.cuda.memory_stats()["allocation.all.allocated"]
        torch.cuda.set_sync_debug_mode("error")
        try:
            result = fusion.op(**inputs)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        made = torch.cuda.memory_stats()["allocation.all.allocated"] - before
        assert made == len(tensors(result))


@pytest.mark.parametrize("tokens", [3, 100, 600])
@pytest.mark.parametrize("name", FIVE)
def test_a_graph_of_chained_calls_follows_new_inputs(name, tokens):
    fusion = fl.FUSIONS[name]
    inputs, results = fusion.inputs(fusion.cases[0], tokens, device="cuda"), []
    graph, launches = watch(lambda: Graph([lambda: results.append(fusion.op(**inputs))] * 2))
    if torch.cuda.get_device_capability() >= (9, 0) and not torch.version.hip:
        assert [launch.constants[-1].early for launch in launches] == [False, False, False, True]
    inputs[fusion.activations[0]].normal_()
    graph.replay()
    assert same(results[-1], fusion.op(**inputs))


def test_a_bias_or_weight_written_by_the_kernel_just_before_is_never_stale():
    """Only our own kernels are followed early, so one of them writes the constant."""
    wide, ones = 2**16, torch.ones(2**16, device="cuda")
    x, zeros = torch.zeros(1, wide, device="cuda"), torch.zeros(1, wide, device="cuda")
    seen = {}

    def step():
        for name in ("ids", "normed"):
            fresh = fl.rms_norm_quant(x, ones, eps=1e-6, keep_normed=True).normed[0, -8:]
            if name == "ids":
                seen[name] = fl.grouped_topk(zeros[:, :8], top_k=1, scoring="sigmoid", bias=fresh)[
                    1
                ]
            else:
                seen[name] = fl.rms_norm_quant(
                    ones[None, :8], fresh, eps=0, keep_normed=True
                ).normed

    graph, found = Graph([step]), []
    for expert in [2, 5] * 500:
        x.zero_()[0, wide - 8 + expert] = 1
        graph.replay()
        found.append(torch.stack([seen["ids"][0, 0], seen["normed"].argmax()]))
    assert torch.stack(found).tolist() == [[2, 2], [5, 5]] * 500


def test_outputs_past_element_two_to_the_31_land_in_their_rows():
    x = torch.ones(2**23 + 16, 256, dtype=torch.bfloat16, device="cuda")
    x[-1] = torch.tensor([1.0, -2, 4, -8]).repeat(64)
    out = fl.rms_norm_quant(x, x[0], eps=1e-6, quant="fp8_per_group", scale_layout="column")
    assert out.values[-1].float().tolist() == [56, -112, 224, -448] * 64
    assert out.scales[-1].tolist() == pytest.approx([0.00387376] * 2, rel=2**-8)
