import pickle

import pytest
import torch

from fusedlib.engine.ops import SITES
from fusedlib.errors import Unavailable
from fusedlib.study.benchmarks.layouts import COMPILED, measure_layouts, points
from fusedlib.study.checks.check import check_one


def test_each_engine_site_is_timed_in_four_layouts_on_shapes_that_are_no_case_of_its_own():
    found = pickle.loads(pickle.dumps(list(points([3]))))  # as worker processes get them
    assert len({point.case.name for point in found}) == 4 * len(SITES)
    for point in found:
        assert point.case.params not in [case.params for case in point.fusion.cases]


@pytest.mark.parametrize("name", ["rope strided", "grouped_topk float16"])
def test_the_compiled_arm_computes_its_fusion(name, device):
    [point] = [point for point in points([3]) if point.case.name == name]
    arm = (point.fusion, COMPILED, point.kernels[COMPILED], point.case, point.awkward)
    assert check_one(*arm, 3, point.dtype, device, guard_inputs=False).status == "passed"


def test_with_no_gpu_nothing_is_written(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(Unavailable, match="needs a GPU"):
        measure_layouts(out=tmp_path / "run.json")
    assert not list(tmp_path.iterdir())
