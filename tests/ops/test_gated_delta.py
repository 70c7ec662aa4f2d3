"""gated_delta and its block: against transformers, under speculation, and its judge and errors."""

from dataclasses import replace

import pytest
import torch
from transformers import Qwen3_5TextConfig
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5GatedDeltaNet, Qwen3_5RMSNorm

import fusedlib as fl
from fusedlib.layers.delta import Delta, DeltaState, delta_block
from fusedlib.study.benchmarks.timing import Graph
from fusedlib.study.checks.awkward import PLAIN
from fusedlib.study.checks.check import check_one

FUSION, CPU = fl.FUSIONS["gated_delta"], torch.device("cpu")


def transformers_layer(device):
    """The block as transformers computes it for whole sequences, and the same weights as ours."""
    torch.manual_seed(0)
    config = Qwen3_5TextConfig(
        hidden_size=48, linear_num_key_heads=2, linear_num_value_heads=4, linear_key_head_dim=16,
        linear_value_head_dim=24, num_hidden_layers=1,
    )  # fmt: skip
    norm, m = Qwen3_5RMSNorm(48).to(device), Qwen3_5GatedDeltaNet(config, 0).to(device)
    for weight in (norm.weight, m.norm.weight, m.dt_bias):
        weight.data += torch.randn_like(weight) / 4
    m.A_log.data = torch.linspace(-5, 1, 4, device=device)
    delta = Delta(
        fl.Norm(norm.weight, norm.eps, gemma=True),
        fl.Weight(torch.cat([m.in_proj_qkv.weight, m.in_proj_z.weight])),
        torch.cat([m.in_proj_b.weight, m.in_proj_a.weight]), m.conv1d.weight[:, 0], m.A_log,
        m.dt_bias, fl.Norm(m.norm.weight, m.norm.variance_epsilon), fl.Weight(m.out_proj.weight),
    )  # fmt: skip
    return lambda x: x + m(norm(x)), delta


@torch.no_grad()
@pytest.mark.parametrize(("backend", "steps"), [("reference", 300), ("triton", 4)])
def test_decoding_gives_what_transformers_gives_for_the_whole_sequence(backend, steps, device):
    layer, delta = transformers_layer(device)
    x = torch.randn(2, steps, 48, device=device)
    caches = (torch.zeros(4, *shape, device=device) for shape in [(3, 160), (4, 24, 16)])
    state = DeltaState(*caches, torch.tensor([[3], [1]], dtype=torch.int32, device=device))
    got = [delta_block(x[:, step], delta, state, backend=backend) for step in range(steps)]
    torch.testing.assert_close(torch.stack(got, 1), layer(x), rtol=1e-4, atol=1e-5)


@torch.no_grad()
def test_a_rank_adds_the_residual_after_its_all_reduce():
    layer, delta = transformers_layer(CPU)
    x, slots = torch.randn(1, 48), torch.ones(1, 1, dtype=torch.int32)
    state = DeltaState(torch.zeros(2, 3, 160), torch.zeros(2, 4, 24, 16), slots)
    got = delta_block(x, delta, state, all_reduce=lambda y: 2 * y)
    torch.testing.assert_close(got, 2 * layer(x[None])[0] - x)


@pytest.mark.parametrize("state_dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("backend", ["reference", "triton"])
def test_rejected_drafts_leave_exactly_what_plain_decoding_holds(backend, state_dtype, device):
    torch.manual_seed(0)
    sizes = {"hidden": 32, "key_heads": 1, "value_heads": 1, "key_dim": 16, "value_dim": 40}
    given = FUSION.make_inputs(
        1, torch.bfloat16, device, **sizes, drafts=3, state_dtype=state_dtype
    )
    own, last = given["slots"][0], int(given["accepted"]) - 1
    plain = given | {"accepted": None, "slots": torch.ones_like(given["slots"][:, :1])}
    plain["conv_cache"] = given["conv_cache"][own[[0, 0]], last : last + 3]
    plain["state_cache"] = given["state_cache"][own[[last, last]]]

    for tokens, kept in [(4, 2), (4, 4), (1, 1), (3, 1), (2, 2)]:
        rows = {name: given[name].new_empty(tokens, given[name].shape[1]) for name in ("qkvz", "x")}
        rows = {name: x.normal_() for name, x in rows.items()}
        out = fl.gated_delta(**given | rows, backend=backend)
        given["accepted"].fill_(kept)
        for i in range(kept):
            one = {name: x[i : i + 1] for name, x in rows.items()}
            torch.testing.assert_close(fl.gated_delta(**plain | one, backend=backend)[0], out[i])
        assert torch.equal(given["conv_cache"][own[0], kept - 1 : kept + 2], plain["conv_cache"][1])
        exact = (
            {"rtol": 0, "atol": 0} if backend == "triton" else {}
        )  # a GEMM's sums follow its size
        state = given["state_cache"][own[kept - 1]]
        torch.testing.assert_close(state, plain["state_cache"][1], **exact)


@pytest.mark.gpu
@pytest.mark.parametrize("requests", [1, 16])
@pytest.mark.parametrize("case", FUSION.cases[:2], ids=["plain", "verify"])
def test_a_graph_whose_kernels_start_early_repeats_the_eager_step(case, requests):
    given, results = FUSION.inputs(case, requests, device="cuda"), []
    x, before = given["x"], {name: given[name].clone() for name in FUSION.overwrites}
    projection = fl.Weight(x.new_empty(given["qkvz"].shape[1], x.shape[1]).normal_(0, 0.02))

    def step():
        results.append(FUSION.op(**given | {"qkvz": fl.linear(x, projection, constant=True)}))

    def from_the_start(run):
        for name, cache in before.items():
            given[name].copy_(cache)
        run()

    graph = Graph([step])
    captured = results[-1]
    for _ in range(20):
        x.normal_()
        from_the_start(graph.replay)
        replayed = [part.clone() for part in captured]
        from_the_start(step)
        torch.testing.assert_close(replayed, results.pop(), rtol=0, atol=0, equal_nan=True)


def checked(kernel, variant=0, device=CPU, **params):
    case = FUSION.variants[variant]
    case = replace(case, params=case.params | params)
    return check_one(FUSION, "tested", kernel, case, PLAIN, 3, torch.bfloat16, device)


def changed(key, change):
    return lambda inputs: {key: change(inputs[key])}


def without_the_second_slots(slots):
    return slots * (torch.arange(slots.shape[1], device=slots.device) != 1)


def test_a_null_slot_within_a_request_is_neither_read_nor_written(device):
    torch.manual_seed(0)
    ours = FUSION.inputs(FUSION.variants[0], 3, torch.float32, device)
    ours["slots"], ours["accepted"][0] = without_the_second_slots(ours["slots"]), 2
    ours["conv_cache"].normal_()
    theirs = ours | {name: ours[name].clone() for name in FUSION.overwrites}
    got, want = FUSION.op(**ours, backend="triton"), FUSION.reference(**theirs)
    torch.testing.assert_close(got, want, equal_nan=True)
    assert got[0][:2].isfinite().all()
    assert got[2][0].isnan().all()


@pytest.mark.parametrize(
    "fault",
    [
        changed("a_log", lambda a_log: a_log + 0.15),
        changed("ba_weight", lambda weight: weight.roll(1, 0)),
        changed("conv_weight", lambda weight: weight * 1.05),
        changed("head_norm", lambda norm: norm._replace(weight=norm.weight * 1.05)),
        changed("norm", lambda norm: norm._replace(gemma=False)),
        changed("accepted", torch.ones_like),
        changed("slots", without_the_second_slots),
        changed("conv_cache", torch.clone),
    ],
)
def test_the_judge_sees_a_fault(fault):
    def faulty(**inputs):
        out = FUSION.reference(**inputs | fault(inputs))[0]
        return out, inputs["conv_cache"], inputs["state_cache"]

    found = checked(faulty)
    assert found.status == "failed"
    assert "raised" not in found.detail


@pytest.mark.parametrize("case", FUSION.cases[:2], ids=["plain", "verify"])
def test_vllms_kernels_are_right_or_say_why_they_cannot_run(case, device):
    case = case if device.type == "cuda" else FUSION.variants[1]
    found = check_one(
        FUSION, "vllm", lambda **inputs: FUSION.peers()["vllm"](**inputs)(), case, PLAIN, 4,
        torch.bfloat16, device, guard_inputs=False,
    )  # fmt: skip
    if found.status == "skipped":
        pytest.skip(found.detail)
    assert found.status == "passed", found


def test_the_byte_floor_is_one_state_read_and_one_written_for_each_token():
    state = 32 * 128 * 128 * 4
    for case, states in zip(FUSION.cases, (2, 5), strict=False):
        assert 1 < FUSION.bytes(case, 8) / (8 * states * state) < 1.05


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (changed("qkvz", lambda qkvz: qkvz[:, 1:]), r"qkvz must be \[tokens, 2 \* key_heads \* 16"),
        (changed("x", lambda x: x[1:]), r"x must be \[6, hidden\]"),
        (changed("state_cache", lambda cache: cache.mT), "state_cache must have stride 1"),
        (changed("state_cache", lambda cache: cache[:1].expand_as(cache)), "rows overlap"),
        (
            changed("conv_cache", lambda cache: cache[:, :3]),
            r"conv_cache must be \[slots, at least 4",
        ),
        (changed("conv_cache", torch.Tensor.half), "conv_cache must have dtype"),
        (changed("conv_weight", lambda weight: weight[:, :1]), "conv_weight must be"),
        (changed("ba_weight", lambda weight: weight[:2]), "ba_weight must have shape"),
        (changed("head_norm", lambda norm: norm._replace(eps=-1)), "head_norm.eps"),
        (changed("slots", lambda slots: slots[:, :1]), "each of those a column"),
        (changed("slots", lambda slots: slots[[0, 1, 2, 1]]), "every request the same"),
        (changed("slots", lambda slots: slots + 99), "slots holds"),
        (changed("slots", lambda slots: slots.clamp(max=1)), "names a slot twice"),
        (changed("accepted", lambda count: count + 3), "accepted holds .*, outside 1 to 3"),
        (lambda i: {"x": i["conv_cache"].view(-1, 64)[:9].view(6, 96)}, "x shares memory"),
    ],
)
def test_a_wrong_argument_is_named(wrong, message):
    inputs = PLAIN.inputs(FUSION, FUSION.variants[0], 3, torch.bfloat16, CPU)
    with pytest.raises(fl.InputError, match=message):
        FUSION.op(**inputs | wrong(inputs))
