import json
from pathlib import Path

import pytest

from fusedlib.errors import InputError
from fusedlib.evidence.fingerprint import built_in_hash
from fusedlib.evidence.kernel_records import Bench, Timing
from fusedlib.evidence.run import Environment, Run, load_run
from fusedlib.paths import RECORDED_RUNS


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
        ('"format":2}', "", "damaged"),
        ('"format":2', '"format":3', "format 3"),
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


FORMAT_1 = Path(__file__).with_name("format_1")


def assert_holds(new, old):
    if isinstance(old, dict):
        for key in old:
            assert_holds(new[key], old[key])
    elif isinstance(old, list):
        for pair in zip(new, old, strict=True):
            assert_holds(*pair)
    else:
        assert new == old


@pytest.mark.parametrize("folder", [FORMAT_1, RECORDED_RUNS], ids=["frozen", "recorded"])
def test_every_run_file_opens_whole_and_survives_a_new_save(folder, tmp_path):
    files = sorted(folder.rglob("*.json"))
    assert files
    for file in files:
        run = load_run(file)
        run.save(tmp_path / "again.json")
        saved = json.loads((tmp_path / "again.json").read_text())
        assert_holds(saved, json.loads(file.read_text()) | {"format": 2})
        assert load_run(tmp_path / "again.json") == run


@pytest.mark.parametrize(
    ("file", "part", "baseline", "attention", "cuts"),
    [
        ("chain", "steps", "best_peers", "triton", []),
        ("model", "serving", "unfused", "flash", ["fewer layers", "one rank"]),
        ("accuracy", "logits", "unfused", "", []),
        ("servers", "serving", "server", "", []),
    ],
)
def test_a_format_1_run_says_what_it_was(file, part, baseline, attention, cuts):
    about = getattr(load_run(FORMAT_1 / f"{file}.json"), part)[0].subject
    assert (about.baseline, about.attention, list(about.cuts)) == (baseline, attention, cuts)
