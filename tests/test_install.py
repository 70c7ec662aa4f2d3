"""The built wheel, away from the checkout, where Jupyter or Triton is missing."""

import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from fusedlib.paths import DATA, NOTEBOOKS, PACKAGE

ROOT = PACKAGE.parent
UV = shutil.which("uv", path=f"{ROOT / '.uv/bin'}{os.pathsep}{os.environ['PATH']}")
JUPYTER = ["IPython", "ipykernel", "jupyterlab", "nbconvert", "nbformat", "papermill", "plotly"]

pytestmark = pytest.mark.skipif(UV is None, reason="needs uv to build the wheel")


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    subprocess.run([UV, "build", "--quiet", "--wheel", "--out-dir", folder, ROOT], check=True)
    zipfile.ZipFile(next(folder.glob("*.whl"))).extractall(folder)
    return folder


@pytest.fixture
def fusedlib(site, tmp_path):
    """Runs the wheel's command. Neither it nor a notebook's kernel finds the `missing` modules."""

    def run(*words, missing):
        hide = f"import sys; sys.modules.update(dict.fromkeys({missing}))"
        (tmp_path / "sitecustomize.py").write_text(hide)
        env = os.environ | {"PYTHONPATH": f"{tmp_path}{os.pathsep}{site}"}
        command = [sys.executable, "-m", "fusedlib", *words]
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        return done.returncode, done.stdout + done.stderr

    return run


@pytest.mark.parametrize("folder", [DATA, NOTEBOOKS, PACKAGE / "template"], ids=lambda f: f.name)
def test_the_wheel_holds_every_file_that_is_read_at_run_time(site, folder):
    files = [path.relative_to(folder) for path in folder.rglob("*.*") if path.is_file()]
    wanted = [f for f in files if not any(part.startswith((".", "__")) for part in f.parts)]
    assert wanted
    assert [f for f in wanted if not (site / "fusedlib" / folder.name / f).is_file()] == []


def test_the_wheel_holds_no_maintainers_script(site):
    assert [*site.rglob("refresh.py"), *site.rglob("picture.py")] == []


@pytest.mark.parametrize(
    ("words", "status", "expected"),
    [
        (["summary"], 0, "stock TPOT"),
        (["summary", "--full"], 0, "Kernels on NVIDIA H100"),
        (["audit", DATA / "published/rope/llama-3-8b.txt"], 0, "not comparable"),
        (["report"], 2, 'pip install ".[notebooks]"'),
        (["lab"], 2, 'pip install ".[notebooks]"'),
    ],
)
def test_results_are_read_with_no_jupyter_torch_or_triton(fusedlib, words, status, expected):
    ended, printed = fusedlib(*words, missing=[*JUPYTER, "torch", "triton"])
    assert ended == status, printed
    assert expected in printed


def test_help_loads_nothing_slow(fusedlib):
    slow = [*JUPYTER, "torch", "triton", "transformers", "numpy", "scipy", "aiohttp"]
    assert fusedlib("--help", missing=slow)[0] == 0


def test_the_references_are_checked_with_no_triton_or_jupyter(fusedlib):
    ended, printed = fusedlib("check", "rope", "--case=Llama-3-8B", missing=[*JUPYTER, "triton"])
    assert ended == 0, printed
    assert "none failed" in printed


def test_a_report_shows_recorded_timings_with_no_triton(fusedlib, tmp_path):
    ended, printed = fusedlib("report", "--study=qk_norm_rope", missing=["triton"])
    assert ended == 0, printed
    page = (tmp_path / "reports/qk_norm_rope.html").read_text("utf-8")
    assert "needs Triton, which is not installed" in page
    assert "recorded on NVIDIA H100" in page
