import gc

import pytest
import torch
from hypothesis import settings

from fusedlib.kernels import interpret_without_gpu

SLOWEST = ("kernels/test_compile.py", "study/", "report/", "test_", "fusions/", "plugins/")
"""These go first, so that xdist's workers end together."""

interpret_without_gpu()
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def device():
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def pytest_configure():
    from tests.quick_interpreter import speed_up  # Triton must load after its mode is set

    speed_up()


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Each full garbage collection would take a second to walk torch and transformers."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.unfreeze = lambda: None  # a serving study calls it after its rounds
        gc.enable()


def pytest_collection_modifyitems(items):
    def place(item):
        file = item.nodeid.removeprefix("tests/")
        return next((i for i, start in enumerate(SLOWEST) if file.startswith(start)), len(SLOWEST))

    items.sort(key=place)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
