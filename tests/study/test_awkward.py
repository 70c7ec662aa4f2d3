import pytest
import torch

import fusedlib as fl
from fusedlib.reference.weights import Norm
from fusedlib.study.checks.awkward import AWKWARD, PLAIN, TARGETED

CPU = torch.device("cpu")


def described(inputs):
    return {
        name: (value.shape, value.stride(), value.dtype, value.double().nan_to_num(7).sum().item())
        for name, given in inputs.items()
        for value in [given.weight if isinstance(given, Norm) else given]
        if isinstance(value, torch.Tensor) and name != "table"
    }


@pytest.mark.parametrize("fusion", fl.FUSIONS.values(), ids=list(fl.FUSIONS))
def test_each_awkward_input_is_repeatable_and_differs_from_the_plain_one(fusion):
    for awkward in (*AWKWARD[1:], *TARGETED.get(fusion.name, ())):
        if not awkward.applies(fusion) or (fusion.name, awkward.name) == (
            "grouped_topk",
            "float32",
        ):
            continue  # its logits are float32 already
        case = next(
            case
            for case in (fusion.variants if fusion.large else fusion.cases)
            if awkward.suits(case)
        )
        first, again, plain = (
            described(a.inputs(fusion, case, 3, torch.bfloat16, CPU))
            for a in (awkward, awkward, PLAIN)
        )
        assert first == again != plain, awkward.name
        assert awkward.suspect


def test_making_inputs_leaves_the_callers_random_state_alone():
    before = torch.get_rng_state()
    fl.inputs("rope", "Llama-3-8B")
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize(
    ("options", "named"),
    [({"awkward": "bent"}, "awkward"), ({"depth": 4}, "depth"), ({"tokens": -1}, "tokens")],
)
def test_a_bad_argument_of_inputs_is_named(options, named):
    with pytest.raises(fl.InputError, match=named):
        fl.inputs("rope", "Llama-3-8B", **options)
