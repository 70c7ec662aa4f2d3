import os
import shutil
import signal
import subprocess
import sys
from dataclasses import replace

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook

from fusedlib.errors import FusedlibError, InputError, Unavailable
from fusedlib.evidence.kernel_records import Check
from fusedlib.paths import NOTEBOOKS
from fusedlib.report.build import build_report
from tests.synthetic_runs import run, timing

KERNELSPEC = {"name": "python3", "language": "python", "display_name": "Python 3"}


@pytest.fixture
def build(tmp_path):
    """Builds a report from two tiny notebooks, over an earlier one."""
    (tmp_path / "out").mkdir()
    for name in ("index", "rope"):
        (tmp_path / "out" / f"{name}.html").write_text("earlier")
    for name, declared in (("rope", "tokens = None\nquick = True"), ("overview", "code = ''")):
        cells = [
            new_markdown_cell(f"# {name}\n[a](rope.ipynb#x) [b](absent.ipynb)"),
            new_code_cell(declared, metadata={"tags": ["parameters"]}),
            new_code_cell("print(tokens, quick, '<b>')" if name == "rope" else "exec(code)"),
        ]
        notebook = new_notebook(cells=cells, metadata={"kernelspec": KERNELSPEC})
        nbformat.write(notebook, tmp_path / f"{name}.ipynb")
    return lambda **given: build_report(tmp_path / "out", notebooks=tmp_path, **given)


def pages(tmp_path):
    return {path.name: path.read_text() for path in (tmp_path / "out").iterdir()}


def test_each_notebook_gets_the_parameters_that_it_declares(build, tmp_path):
    assert build(parameters={"tokens": [1, 8]}).name == "index.html"
    page = pages(tmp_path)["rope.html"]
    assert "[1, 8] True &lt;b&gt;" in page
    assert '<a href="rope.html#x">a</a> <a>b</a>' in page


@pytest.mark.parametrize(
    ("given", "named"), [({"parameters": {"tokns": 1}}, "tokns"), ({"only": ["rop"]}, "rop")]
)
def test_a_misspelt_name_is_refused_before_anything_runs(build, given, named):
    with pytest.raises(InputError, match=f"'{named}'; choose from"):
        build(**given)


def test_a_new_ops_run_is_rendered_alone_or_beside_the_notebooks(build, tmp_path):
    checked = Check("yours", "small", "plain", 3, "passed", 0.5, shape="x <bfloat16>[3, 8]")
    own = run(timing({"yours": 1, "inductor": 2}), fusion="swish")
    replace(own, checks=[checked]).save(tmp_path / "runs" / "swish.json")
    index = build(runs=[tmp_path / "runs"]).read_text()
    for shown in ("swish", "x &lt;bfloat16&gt;[3, 8]", "2.00x", "plotly-graph-div"):
        assert shown in index
    assert pages(tmp_path)["rope.html"] == "earlier"

    run().save(tmp_path / "runs" / "rope.json")
    assert "your_ops.html" in build(runs=[tmp_path / "runs"]).read_text()
    assert "2.00x" in pages(tmp_path)["your_ops.html"]


def test_a_damaged_run_file_is_named(build, tmp_path):
    run().save(tmp_path / "cut.json")
    (tmp_path / "cut.json").write_text((tmp_path / "cut.json").read_text()[:50])
    with pytest.raises(InputError, match=r"cut\.json"):
        build(runs=[tmp_path / "cut.json"])


def test_a_failure_in_the_last_notebook_changes_no_page(build, tmp_path):
    with pytest.raises(FusedlibError, match=r"overview\.ipynb.*wrong scale"):
        build(parameters={"code": "assert False, 'wrong scale'"})
    assert set(pages(tmp_path).values()) == {"earlier"}


def test_a_kernel_that_dies_is_a_message(build):
    with pytest.raises(FusedlibError, match="its kernel died"):
        build(only=["overview"], parameters={"code": "import os; os._exit(1)"})


def test_ctrl_c_changes_no_page_and_leaves_no_kernel(build, tmp_path):
    stall = (
        f"import os, time; open({str(tmp_path / 'pid')!r}, 'w').write(str(os.getpid())); "
        f"os.kill(os.getppid(), {signal.SIGINT.value}); time.sleep(60)"
    )
    script = (  # a background job starts with SIGINT ignored
        "import signal; signal.signal(signal.SIGINT, signal.default_int_handler); "
        "import sys; from pathlib import Path; from fusedlib.report.build import build_report; "
        "here = Path(sys.argv[1]); build_report(here / 'out', (), (), {'code': sys.argv[2]}, here)"
    )
    done = subprocess.run([sys.executable, "-c", script, tmp_path, stall], timeout=50, stderr=-1)
    assert done.stderr.splitlines()[-1] == b"KeyboardInterrupt"
    assert b"Interrupted: no page was changed." in done.stderr
    assert b"ipykernel" not in done.stderr
    assert set(pages(tmp_path).values()) == {"earlier"}
    with pytest.raises(ProcessLookupError):
        os.kill(int((tmp_path / "pid").read_text()), 0)


def test_with_no_triton_a_notebook_that_defines_a_kernel_is_left_out(
    build, tmp_path, monkeypatch, capsys
):
    monkeypatch.setitem(sys.modules, "triton", None)
    shutil.copy(NOTEBOOKS / "your_kernel.ipynb", tmp_path)
    build()
    assert pages(tmp_path).keys() == {"index.html", "rope.html"}
    assert "Left out: your_kernel.ipynb" in capsys.readouterr().err
    with pytest.raises(Unavailable, match="Triton is not installed"):
        build(only=["your_kernel"])
