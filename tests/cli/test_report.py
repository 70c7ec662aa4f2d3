import json
import os

import pytest
from typer.testing import CliRunner

from fusedlib import __version__
from fusedlib.cli import app
from fusedlib.errors import InputError
from fusedlib.paths import NOTEBOOKS
from tests.synthetic_runs import full_run, run, served_run, timing


def invoke(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture
def file(tmp_path):
    full_run("rope").save(tmp_path / "run.json")
    return tmp_path / "run.json"


def test_summary_writes_tables_json_or_markdown(file):
    assert json.loads(invoke("summary", file, "--json").stdout)["kernels"][0]["us"]["vllm"] == 3.015
    assert "| rope | **gain** | **equivalent** |" in invoke("summary", file, "--markdown").stdout
    assert "byte floor, µs" in invoke("summary", file, "--all").stdout


@pytest.mark.parametrize(
    ("place", "value"),
    [
        ("bench.copy_bytes_per_us", 0),
        ("bench.timings.0.us.fusedlib", []),
        ("bench.timings.0.us.fusedlib", [1.0]),
        ("bench.host.us", {}),
        ("steps.0.us.on", []),
        ("steps.0.us", {"off": [1.0]}),
        ("logits.0.on.mean_kl", []),
        ("logits.0.on.worst_kl", []),
        ("scores.0.on", []),
        ("serving.0.runs", {}),
        ("serving.0.runs.on", [{"output_throughput": 1.0}]),
    ],
)
def test_a_senseless_run_file_is_named(file, place, value):
    content = inner = json.loads(file.read_text())
    *path, last = [int(key) if key.isdigit() else key for key in place.split(".")]
    for key in path:
        inner = inner[key]
    inner[last] = value
    file.write_text(json.dumps(content))
    with pytest.raises(InputError, match=r"run\.json"):
        invoke("summary", file)


def test_compare_fails_on_a_regression_only_when_asked(tmp_path):
    a, b = tmp_path / "a.json", tmp_path / "b.json"
    run(timing({"fusedlib": 10})).save(a)
    run(timing({"fusedlib": 11})).save(b)
    assert "1.10x" in invoke("compare", a, b).stdout
    assert invoke("compare", a, b).exit_code == 0
    assert invoke("compare", a, b, "--fail-on-regression").exit_code == 1
    assert invoke("compare", b, a, "--fail-on-regression").exit_code == 0
    assert invoke("compare", a, b, "--fail-on-regression", "--tolerance", 0.2).exit_code == 0


def test_report_parameters_are_read_as_values(monkeypatch):
    calls = []
    monkeypatch.setattr("fusedlib.report.build.build_report", lambda *given: calls.append(given))
    invoke("report", "-ptokens=1,64", "-pquick=true", "-pshape=GLM-4.6 TP 8", "-plive=[]")
    assert calls[0][-1] == {"tokens": [1, 64], "quick": True, "shape": "GLM-4.6 TP 8", "live": []}
    with pytest.raises(InputError, match="NAME=VALUE"):
        invoke("report", "-p", "tokens")


def test_lab_copies_the_notebooks_and_keeps_the_users_edits(tmp_path, monkeypatch):
    started = []
    monkeypatch.setattr(os, "execv", lambda _, command: started.extend(command))
    (tmp_path / "rope.ipynb").write_text("mine")
    invoke("lab", "--folder", tmp_path, "--", "--no-browser")
    assert {path.name for path in tmp_path.iterdir()} == {p.name for p in NOTEBOOKS.glob("*.ipynb")}
    assert (tmp_path / "rope.ipynb").read_text() == "mine"
    assert started[-3:] == ["jupyterlab", f"--ServerApp.root_dir={tmp_path}", "--no-browser"]


def test_the_bare_summary_fits_a_screen_and_leads_with_the_served_results(monkeypatch):
    assert len(invoke("summary").stdout.splitlines()) <= 32
    runs = [full_run("rope"), *(served_run(model=f"Model-{n}") for n in range(6))]
    monkeypatch.setattr("fusedlib.evidence.run.load_runs", lambda _: runs)
    lines = invoke("summary").stdout.splitlines()
    assert len(lines) <= 24
    assert lines[2].split()[:6] == ["Model-0", "vllm", "0.36.0", "4.00", "2.00", "2.00x"]
    assert "FUSEDLIB_FUSIONS=decode_layer vllm serve MODEL" in map(str.strip, lines)

    assert "Model-3" not in invoke("summary", "--fusion", "rope").stdout
    served = json.loads(invoke("summary", "--model", "model-3", "--json").stdout)["served"]
    assert {row["model"] for row in served} == {"Model-3"}
    with pytest.raises(InputError, match="choose from decode_layer, rope"):
        invoke("summary", "--fusion", "rop")


def test_version():
    assert invoke("--version").stdout == f"fusedlib {__version__}\n"
