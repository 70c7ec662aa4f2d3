import nbformat
import pytest

from fusedlib.errors import InputError, Unavailable
from fusedlib.ops.rms_norm_quant import kernel
from fusedlib.paths import NOTEBOOKS
from fusedlib.workbook import Overview, Study, source
from tests.synthetic_runs import full_run, run, scores, subject, timing


@pytest.fixture
def recorded(tmp_path):
    full_run("rms_norm_quant").save(tmp_path / "run.json")
    return str(tmp_path)


def notebook(recorded, *cells):
    """The variables of a kernel that has run these cells, each after some parameters."""
    usual = f"run = {recorded!r}\nlive = []\ndevice = None\nquick = True\n"
    variables = {"In": ["", *(cell.replace("...", usual) for cell in cells)]}
    for cell in variables["In"]:
        exec(cell, variables)
    return variables


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("tokns = [1]", "^'tokns' is not one of"),
        ("tokens = '[1, 8]'", r"^tokens must be a count or a list of counts; got '\[1, 8]'$"),
        ("tokens = [0]", "^tokens"),
        ("shape = 'Qwen3-41B'", "^shape 'Qwen3-41B'"),
        ("quant = 'fp8_per_tokn'", "fp8_per_tokn"),
        ("dtype = 'bf16'", "^dtype"),
        ("backend = 'tritn'", "^backend"),
        ("live = ['chek']", "^live must be .*chek"),
    ],
)
def test_a_misspelt_parameter_or_value_is_a_short_error_in_a_warm_kernel_too(recorded, line, named):
    with pytest.raises(InputError, match=named) as error:
        Study.from_notebook("rms_norm_quant", notebook(recorded, "...", f"...{line}", "n = 3"))
    assert error.value._render_traceback_() == [f"InputError: {error.value}"]


def test_a_misspelt_parameter_from_papermill_is_an_error(recorded):
    with pytest.raises(InputError, match="tokns"):
        Overview.from_notebook(notebook(recorded, "...", "# Parameters\ntokns = 1"))


def test_other_variables_and_corrected_misspellings_do_no_harm(recorded):
    variables = notebook(recorded, "n = 3", "...tokns = 1", "...", "places = [1]")
    assert Study.from_notebook("rms_norm_quant", variables).failures == []


def test_a_token_count_that_was_not_timed_lists_those_that_were(recorded):
    study = Study("rms_norm_quant", run=recorded, live=[], tokens=[8, 9])
    assert study.notes[-1].startswith("No run has timed tokens = 9. The runs have 1, 8")


def test_shape_and_tokens_choose_among_recorded_times(recorded):
    study = Study("rms_norm_quant", run=recorded, live=[], shape="Qwen3-14B", tokens=[8])
    assert {(p.timing.case, p.timing.tokens) for p in study.summary.kernels[0].points} == {
        ("Qwen3-14B fp8_per_token", 8)
    }
    assert "Recorded 2020-01-01 on Synthetic GPU" in study.speed("alone").text()


def test_a_study_shows_the_answers_of_a_run_with_all_fusions_on(tmp_path):
    run(fusion="all", scores=[scores(subject("rope", calls=0))]).save(tmp_path / "all.json")
    shown = {n: Study(n, run=str(tmp_path), live=[]).accuracy() for n in ("rope", "grouped_topk")}
    assert "rope: kernel not exercised" in shown["rope"].text()
    assert "GSM8K" not in shown["grouped_topk"].text()


def test_the_live_check_runs_the_real_kernel(recorded, monkeypatch):
    def without_eps(kernel_, grid, tensors, strides, scalars, plan):
        launch(kernel_, grid, tensors, strides, (*scalars[:-1], 1.0), plan)

    launch = kernel.launch
    monkeypatch.setattr(kernel, "launch", without_eps)
    study = Study("rms_norm_quant", run=recorded, shape="SmolLM2-135M", tokens=1)
    assert study.failures
    assert "Leave it off with triton" in study.conclusion().text()


def test_a_model_that_cannot_be_fetched_is_explained_and_the_rest_is_shown(recorded, monkeypatch):
    def offline(*_, **__):
        raise Unavailable("no network")

    monkeypatch.setattr("fusedlib.study.models.model.Engine", offline)
    text = Study("rms_norm_quant", run=recorded, live=["logits"]).conclusion().text()
    assert "Not run here: logits (no network)" in text
    assert "Kernel speed (recorded on Synthetic GPU)" in text


def test_source_shows_whole_functions_and_refuses_a_renamed_one():
    assert source("ops.rope.kernel", "rope_kernel").text().lstrip().startswith("@triton.jit")
    with pytest.raises(InputError, match="gone"):
        source("ops.rope.kernel", "gone")


@pytest.mark.parametrize("path", sorted(NOTEBOOKS.glob("*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_keeps_the_counts_and_outputs_that_nbval_compares(path):
    cells = [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
    assert all(cell.execution_count for cell in cells)
    assert any(cell.outputs for cell in cells)


def test_pages_lead_with_one_device_and_name_the_other(recorded, tmp_path):
    newer = run(timing({"fusedlib": 1, "vllm": 7}), fusion="rms_norm_quant", device="Next", day=2)
    newer.save(tmp_path / "next" / "run.json")
    runs = [recorded, str(tmp_path / "next")]
    overview = Overview.from_notebook({"run": runs})
    assert "7.00x" not in overview.kernels().text()
    assert "7.00x" in overview.other_devices().text()
    assert "7.00x" in Overview.from_notebook({"run": runs, "device": "next"}).kernels().text()

    study = Study("rms_norm_quant", run=runs, live=[], device="next")
    assert "on Next" in study.speed("alone").text()
    assert "on Synthetic GPU" in study.model_speed().text()  # the only one that timed a model
