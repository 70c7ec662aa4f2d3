import json
from pathlib import Path

import pytest

from fusedlib.errors import InputError
from fusedlib.evidence.fingerprint import built_in_hash
from fusedlib.evidence.kernel_records import Bench, Timing
from fusedlib.evidence.run import Environment, Run, load_run


@pytest.fixture
def run():
    environment = Environment(
        "A GPU", False, {}, "fusedlib measure", "2027-01-01T00:00:00+00:00", 0
    )
    bench = Bench(3e6, [Timing("case", 1, "alone", 10, {"fusedlib": [1.0, 2.0]})])
    return Run("rope", environment, {"rope": built_in_hash("rope")}, bench=bench)


@pytest.fixture
def path(run, tmp_path):
    run.save(tmp_path / "run.json")
    return tmp_path / "run.json"


def test_a_run_survives_being_saved_by_another_editor(run, path):
    path.write_text(json.dumps(json.loads(path.read_text()), indent=2), "utf-8-sig", newline="\r\n")
    assert load_run(path) == run


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"format":1}', "", "damaged"),
        ('"format":1', '"format":2', "format 2"),
        ('"tokens":1', '"tokens":"one"', "tokens"),
        ("[1.0,2.0]", "[]", "samples"),
        ("[1.0,2.0]", "[1.0,-2.0]", "positive"),
        ("2027-01-01", "New Year", "isoformat"),
    ],
)
def test_a_damaged_file_is_named_with_the_cause(path, old, new, cause):
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(InputError, match=f"run.json: .*{cause}"):
        load_run(path)


def test_an_interrupted_save_leaves_the_old_file_and_no_other(run, path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Path, "replace", interrupt)
    with pytest.raises(KeyboardInterrupt):
        Run("other", run.environment, {}).save(path)
    assert (load_run(path), list(path.parent.iterdir())) == (run, [path])


def test_a_run_is_stale_once_its_code_differs_or_is_gone(run):
    assert not run.stale
    assert Run("rope", run.environment, {"rope": "0" * 16}).stale
    assert Run("gone", run.environment, {"gone": built_in_hash("rope")}).stale
