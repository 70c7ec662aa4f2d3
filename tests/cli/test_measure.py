import io
import runpy
import sys

import pytest

import fusedlib as fl
from fusedlib.cli import main
from fusedlib.paths import RECORDED_RUNS

QUICK = ("--case", "Llama-3-8B", "--tokens", "1")
KERNELS = """
from fusedlib.ops.rope import reference

def right(positions, q, k, table):
    return reference.rope(positions, q, k, table)

def wrong(positions, q, k, table):
    return reference.rope(positions, q, k, table, style="gptj")
"""


@pytest.fixture
def fusedlib(tmp_path, monkeypatch, capsys):
    """Runs a command in an empty folder, and gives its exit status and all that it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["fusedlib", *words])
        with pytest.raises(SystemExit) as stopped:
            main()
        return stopped.value.code, "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("check softmax", "fusion must be one of"),
        ("check os:sep", "not a Fusion"),
        ("check rope --tokens 1;2", "--tokens"),
        ("check --kernel a:b", "name the one fusion"),
        ("check rope --kernel f", "not of the form"),
        ("check rope --kernel absent.py:f", "there is no file"),
        ("check rope --kernel os:absent", "defines no absent"),
        ("measure all --kernel os:getcwd", 'not "all"'),
        ("measure rope --goodput ttft", "--goodput"),
        ("measure rope grouped_topk --out one.json", "a file holds one fusion"),
        ("measure rope grouped_topk --case Llama-3-8B", "(llama): it has no mixture of experts"),
        ("check rope --shape Qwen3-32B --tp 5", "5 does not divide num_attention_heads"),
        ("check --shape absent.json", "fusedlib: absent.json: No such file"),
        ("check --quant fp9", "quant 'fp9'"),
        ("measure rope --seed 99999999999999999999", "seed must be below"),
        ("measure decode_layer --engine trt --model m", "--engine must be vllm"),
        ("measure decode_layer --engine vllm", "one model with --speed-model"),
        ("measure decode_layer --engine vllm --model m --slots 4", "--slots does not apply"),
        ("measure decode_layer --engine vllm --model m --engine-args [1]", "a JSON object"),
        ("measure decode_layer --engine vllm --model m --parts bench", "parts must be"),
        ("measure decode_layer --batches 1,8", "--batches needs --engine"),
        ("new 3d", "must be a Python name"),
        ("new ../up", "must be a Python name"),
        ("new torch", "already uses"),
        ("new rope", "already uses"),
        ("new decode_layer", "already uses"),
        ("new layouts", "already uses"),
    ],
)
def test_a_bad_argument_gets_a_message_and_writes_nothing(words, message, fusedlib, tmp_path):
    status, printed = fusedlib(*words.split())
    assert (status, list(tmp_path.iterdir())) == (2, [])
    assert message in printed


def test_an_existing_run_file_is_kept(fusedlib, tmp_path):
    (tmp_path / "run.json").write_text("mine")
    assert fusedlib("measure", "rope", "--out", "run.json")[0] == 2
    assert (tmp_path / "run.json").read_text() == "mine"


def test_an_out_that_cannot_be_written_is_refused_before_measuring(fusedlib, tmp_path):
    (tmp_path / "notes").write_text("mine")
    status, printed = fusedlib("measure", "rope", "--out", "notes", *QUICK)
    assert status == 2
    assert "notes is not a writable folder" in printed


def test_a_filter_with_no_fusion_named_checks_those_that_it_fits(fusedlib):
    status, printed = fusedlib(
        "check", "--quant", "mxfp4", "--tokens", "1", "--backend", "reference"
    )
    assert status == 0
    assert "skipped rope: quant 'mxfp4'" in printed
    assert "mla_norm_quant" in printed.splitlines()


def test_results_print_on_an_ascii_terminal(fusedlib, monkeypatch):
    terminal = io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", terminal)
        assert fusedlib("summary", str(RECORDED_RUNS / "rope.bench.json"))[0] == 0
    assert b"rope" in terminal.buffer.getvalue()


def test_a_failed_check_exits_with_1_and_its_run_is_still_written(fusedlib, tmp_path):
    (tmp_path / "my_rope.py").write_text(KERNELS)
    assert fusedlib("check", "rope", "--kernel", "my_rope:right", *QUICK)[0] == 0
    status, printed = fusedlib("check", "rope", "--kernel", "my_rope.py:wrong", *QUICK)
    assert status == 1
    assert "Smallest failing input" in printed
    wrong = ("--kernel", "my_rope:wrong", "--parts", "check", "--out", "run.json")
    assert fusedlib("measure", "rope", *wrong, *QUICK)[0] == 1
    assert fl.load_run(tmp_path / "run.json").checks[0].status == "failed"


def test_a_new_quantising_study_passes_and_can_fail(fusedlib, tmp_path):
    assert fusedlib("new", "squeeze", "--quantize")[0] == 0
    check = ("check", "squeeze:FUSION", "--case", "Qwen3-235B expert", "--tokens", "2")
    assert fusedlib(*check)[0] == 0
    kernel = tmp_path / "squeeze_kernel.py"
    kernel.write_text(kernel.read_text().replace("peak / 448", "peak / 440"))
    assert "scales[" in fusedlib(*check)[1]


def test_a_new_study_passes_as_it_stands_and_is_never_overwritten(fusedlib, tmp_path):
    assert fusedlib("new", "swish")[0] == 0
    assert (
        fusedlib("measure", "swish:FUSION", "--parts", "check", "--out", "run.json", *QUICK)[0] == 0
    )
    status, printed = fusedlib("summary", "run.json")
    assert status == 0
    assert "swish" in printed
    assert "none failed" in printed
    runpy.run_path("test_swish.py")["test_the_kernel_matches_the_oracle_on_every_awkward_input"]()

    (tmp_path / "swish.ipynb").unlink()
    (tmp_path / "swish_kernel.py").write_text("mine")
    assert fusedlib("new", "swish")[0] == 2
    assert (tmp_path / "swish_kernel.py").read_text() == "mine"
    assert not (tmp_path / "swish.ipynb").exists()
