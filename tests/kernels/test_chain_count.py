"""PDL launches are counted, and a break is named. The capture is faked, so no GPU is needed."""

import pytest
import torch

from fusedlib.kernels import capture, launch

PLAN = launch.Plan(
    warps=4, ptx=True, release="at once", prefetch=False, registers=None, early=False
)
MEMORY = {"attention": "shared", "gate_up": "L1"}


class Kernel:
    def __init__(self, name, nodes):
        self.__name__, self.nodes = name, nodes

    def __getitem__(self, grid):
        return lambda *_, **options: self.nodes.append(options.get("launch_pdl", False))


@pytest.fixture
def captured(monkeypatch):
    """Captures the named kernels, of which "copy" is not ours."""
    nodes = []
    monkeypatch.setattr(launch, "capturing", lambda _: True)
    monkeypatch.setattr(capture, "_last", {})
    monkeypatch.setattr(capture, "_tail", lambda: (0, (1, len(nodes)) if nodes else None))

    def run(names):
        for name in names:
            if name == "copy":
                nodes.append(False)
            else:
                launch.launch(Kernel(name, nodes), 1, (torch.zeros(1),), (), PLAN, MEMORY.get(name))
        return nodes

    return lambda *names: capture.chain_of(lambda: run(names))


def test_every_launch_of_a_whole_chain_but_the_first_uses_pdl(captured):
    pdl, chain = captured("copy", "qkv", "attend", "output", "copy")
    assert pdl == [False, False, True, True, False]
    assert (chain.breaks, str(chain)) == (0, "2 of 3 launches use PDL")


def test_one_foreign_kernel_breaks_the_chain_and_is_reported(captured):
    pdl, chain = captured("qkv", "attend", "copy", "output", "mlp")
    assert pdl == [False, True, False, False, True]
    assert str(chain) == "2 of 4 launches use PDL: the chain is broken in 1 place, before output"


def test_a_kernel_that_needs_l1_lets_the_gpu_drain_after_one_that_shrank_it(captured):
    pdl, chain = captured("qkv", "attention", "output", "gate_up", "down", "gate_up")
    assert pdl == [False, True, True, False, True, True]
    assert (chain.drained, chain.breaks, str(chain)) == (1, 0, "4 of 6 launches use PDL")


def test_after_a_foreign_kernel_the_gpu_has_drained_already(captured):
    pdl, chain = captured("attention", "copy", "output", "gate_up")
    assert (pdl, chain.drained) == ([False, False, False, True], 0)
