import json
import subprocess
import sys

from fusedlib.evidence.published import FOLDER

ROUTING = FOLDER / "grouped_topk" / "deepseek-v2-lite.txt"


def fusedlib(*arguments, **options):
    start = "from fusedlib.cli import main; main()"
    command = [sys.executable, "-X", "importtime", "-c", start, "audit", *arguments]
    return subprocess.run(command, capture_output=True, encoding="utf-8", check=False, **options)


def test_json_has_both_parts_and_torch_is_never_imported():
    done = fusedlib(ROUTING, "--off", "Triton", "--json")
    found = json.loads(done.stdout)
    assert (found["speed"]["verdict"], found["accuracy"]) == ("inconclusive", None)
    goodput = found["speed"]["metrics"]["request_goodput"]
    assert (goodput["off"], goodput["on"], goodput["interval"]) == (0.92, 0.36, None)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "numpy" in imported
    assert not imported & {"torch", "triton", "plotly", "scipy.stats"}


def test_a_table_on_standard_input_becomes_markdown_with_its_command():
    done = fusedlib("-", "--markdown", input="Metric\toff\ton\nMean TPOT (ms)\t20\t22\n")
    assert "fusedlib audit - --markdown" in done.stdout
    assert "| +10.00% |" in done.stdout


def test_unclear_arms_fail_with_the_option_to_use_and_no_traceback():
    done = fusedlib(ROUTING)
    assert done.returncode != 0
    assert "--off" in done.stderr
    assert "Traceback" not in done.stderr
