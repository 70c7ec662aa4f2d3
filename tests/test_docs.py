"""The README and the manual: each page's code runs in order, in an empty folder.

Python blocks run as written. Those marked "needs a GPU" run under the `gpu` mark, and otherwise
only compile. Commands run in this process, and all run as written but these:

    narrowed   check and measure: one case, token count, prompt and problem, and a small model
               report --study: nothing is measured live
               servers: one short round, with a mock server in place of `vllm serve`
               the notebooks' refresh: a copy of one notebook
    dry run    make
               a full report: names, parameters and run files are checked, and no notebook runs
               lab: up to the start of JupyterLab
               measure, if it needs a GPU: up to its first part
               block, layouts and check, if they need a GPU: parsed
    read       pip install: it names the checkout, and extras that exist
    elsewhere  vllm and sglang: tests/servers/test_*_docs.py

A command inside a sentence is parsed.
"""

import json
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import tomllib
from dataclasses import fields
from pathlib import Path
from statistics import median
from types import ModuleType

import nbformat
import pytest
import typer
from torch._inductor import config as inductor
from transformers import AutoConfig

from fusedlib import cli
from fusedlib.evidence.run import Run, load_run, load_runs
from fusedlib.evidence.statistics import paired_ratio
from fusedlib.evidence.summary import Summary
from fusedlib.ops.catalog import FUSIONS
from fusedlib.paths import NOTEBOOKS, RECORDED_RUNS
from fusedlib.report.headline import leading
from fusedlib.report.summary import summary_document
from fusedlib.report.wording import NONE, factor
from tests.doc_blocks import PAGES, ROOT, Block, blocks, commands, spans, tokens

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MOCK_SERVER = ROOT / "tests/study/mock_server.py"
COMMANDS = typer.main.get_command(cli.app).commands
CODE = re.compile(
    r"^\s*(\$|>>>|fusedlib [a-z-]+|make|pip|uv|python3?|vllm|import|from \S+ import) "
)

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def recorded(name):
    return (RECORDED_RUNS / name).read_text()


def results_to_audit(_):
    def result(rate):
        return json.dumps({"output_throughput": rate, "completed": 8, "duration": 8000 / rate})

    return {
        "off.json": result(1000),
        "on.json": result(1020),
        **{f"runs/off/{i}.json": result(1000 + i) for i in range(3)},
        **{f"runs/on/{i}.json": result(1020 + 2 * i) for i in range(3)},
        "pull-request.md": "| | before | after |\n|-|-|-|\n| Mean TPOT (ms) | 20 | 19 |\n",
        "table.csv": "metric,Triton,aiter\nMean TPOT (ms),20,19\n",
    }


def traces_to_read(_):
    names = ["attention", "gemm", "attention", "gemm", "sample"] * 5
    events = [{"cat": "kernel", "name": name, "ts": at, "dur": 1} for at, name in enumerate(names)]
    return dict.fromkeys(["stock.json.gz", "fused.json.gz"], json.dumps({"traceEvents": events}))


INPUTS = {
    "advise.md": traces_to_read,
    "audit.md": results_to_audit,
    "integration.md": lambda _: {"runs/block.json": recorded("extra/block.json")},
    "measuring.md": lambda _: {"runs/rope.json": recorded("rope.bench.json")},
    "notebooks.md": lambda _: dict.fromkeys(
        ["runs/rope.json", "before.json", "after.json"], recorded("rope.bench.json")
    ),
    "your-kernel.md": lambda page: {"my_kernel.py": blocks(page)[0].text},
}
"""The files that a page assumes its reader has, or that its GPU commands would write."""


class Stopped(Exception):
    """A dry run got as far as it goes."""


def stop(*_):
    raise Stopped


class Reader:
    """Follows one page in the current folder."""

    def __init__(self, monkeypatch, capsys):
        self.monkeypatch, self.capsys, self.gpu = monkeypatch, capsys, False
        self.main = ModuleType("__main__")  # torch.compile looks a script's names up here
        monkeypatch.setitem(sys.modules, "__main__", self.main)

    def follow(self, block):
        self.capsys.readouterr()
        if block.language == "python":
            self.python_block(block)
        elif block.language == "sh":
            for command in commands(block):
                self.command(command)
        else:
            assert block.language == "text", "fence the block as python, sh or text"
            assert not any(map(CODE.match, block.text.splitlines())), "this text is code"
            return
        if block.output is not None:
            assert self.capsys.readouterr().out == block.output

    def python_block(self, block):
        code = compile("\n" * block.line + block.text, block.page, "exec")
        assert block.needs <= {"GPU"}, "no test runs Python that needs a server"
        if self.gpu or not block.needs:
            exec(code, vars(self.main))

    def command(self, command):
        with self.monkeypatch.context() as patch:
            for name, value in command.variables.items():
                patch.setenv(name, value)
            match command.words:
                case ["fusedlib", *words] | ["python", "-m", "fusedlib", *words]:
                    self.fusedlib(words, command.needs, patch)
                case ["make", *words]:
                    make(words)
                case ["pip", "install", *words] | ["uv", "pip", "install", *words]:
                    pip_install(words)
                case ["python", "-m", "fusedlib.report.refresh"]:
                    refresh(patch)
                case ["vllm", "serve", *_]:
                    assert "vLLM" in command.needs
                case ["sglang", "serve", *_]:
                    assert "SGLang" in command.needs
                case _:
                    pytest.fail(f"no test runs {shlex.join(command.words)}")

    def fusedlib(self, words, needs, patch):
        name, given = words[0], parse(words)
        patch.setattr(sys, "argv", ["fusedlib", *words])
        match name:
            case "check" | "block" | "layouts" if "GPU" in needs:
                return
            case "measure" if "GPU" in needs:
                patch.setattr("fusedlib.study.parts.Measurement.take", stop)
                patch.setattr("fusedlib.study.installed.find_spec", stop)  # looks for vLLM
                with pytest.raises(Stopped):
                    cli.main()
                return
            case "lab":
                patch.setattr(os, "execv", stop)
                with pytest.raises(Stopped):
                    cli.main()
                assert Path(given["folder"], "rope.ipynb").is_file()
                return
            case "check" | "measure":
                sys.argv += narrowed(name, given, patch)
            case "report" if given["study"]:
                sys.argv += ["-p", "live=[]"]
            case "report":
                patch.setattr("fusedlib.report.build._execute", lambda p, *_: nbformat.read(p, 4))
            case "servers":
                assert "vLLM" in needs
                mock_vllm(patch)
                sys.argv += ["--together", "--rounds=1", "--scale=0.002", "--problems=1"]
                sys.argv += ["--waves=1" if given["fusion"] == "decode_layer" else "--prompts=2"]
        with pytest.raises(SystemExit) as ended:
            cli.main()
        assert not ended.value.code, self.capsys.readouterr()


def parse(words):
    """The options of a fusedlib command. An unknown one raises."""
    if "--help" in words:
        return {}
    return COMMANDS[words[0]].make_context(words[0], words[1:]).params


def narrowed(name, given, patch):
    words = [] if given["tokens"] else ["--tokens=2"]
    if not given["cases"] and not given["quant"] and len(given["fusions"] or []) == 1:
        fusion = FUSIONS.get(given["fusions"][0])
        words += ["--case", fusion.cases[0].name] if fusion else []
    if name == "measure" and {"logits", "gsm8k"} & set(given["parts"].split(",")):
        patch.setattr("fusedlib.study.models.gsm8k.MAX_NEW_TOKENS", 2)
        words += [f"--model={SMALL_MODEL}", "--logit-prompts=1", "--logit-tokens=1"]
        words += ["--dtype=float32"]  # a CPU multiplies it several times as fast as bfloat16
        words += ["--problems=1", "--resume=replies"]
    return words


def mock_vllm(patch):
    script = Path("bin/vllm").absolute()
    script.parent.mkdir(exist_ok=True)
    mock = shlex.join(map(str, [sys.executable, "-S", MOCK_SERVER, script.parent]))
    plugin = """${FUSEDLIB_FUSIONS:+--calls "{}"}"""
    script.write_text(f'#!/bin/sh\nexec {mock} "$@" {plugin}\n')
    script.chmod(0o755)
    patch.setenv("PATH", str(script.parent), prepend=os.pathsep)


def make(words):
    command = ["make", "--dry-run", "--always-make", "--no-print-directory", *words]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Nothing to be done" not in done.stdout


def pip_install(words):
    (target,) = [word for word in words if not word.startswith("-")]
    checkout = re.fullmatch(r"\.(?:\[(.*)\])?", target)
    assert checkout, "fusedlib is installed from its checkout"
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert set(re.findall(r"[\w-]+", checkout[1] or "")) <= set(project["optional-dependencies"])


def refresh(patch):
    copy = Path(shutil.copy(NOTEBOOKS / "audit.ipynb", "."))
    os.utime(copy, (0, 0))
    patch.setattr(os, "environ", os.environ.copy())
    patch.setattr(sys, "argv", ["refresh", str(copy)])
    runpy.run_module("fusedlib.report.refresh", run_name="__main__")
    assert copy.stat().st_mtime > 0


@pytest.fixture
def reader(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    with inductor.patch({"cpp.vec_isa_ok": False}):  # skips a slow probe of the CPU
        yield Reader(monkeypatch, capsys)
    for file in tmp_path.glob("*.py"):
        sys.modules.pop(file.stem, None)


def runs_of_pages():
    for page in PAGES:
        yield pytest.param(page, False, id=page.name)
        if any(block.language == "python" and block.needs for block in blocks(page)):
            yield pytest.param(page, True, id=f"{page.name} on a GPU", marks=pytest.mark.gpu)


@pytest.mark.parametrize(("page", "gpu"), list(runs_of_pages()))
def test_a_reader_can_follow_the_page(page, gpu, reader):
    found, reader.gpu = blocks(page), gpu
    if any(SMALL_MODEL in block.text or "--parts logits" in block.text for block in found):
        try:
            AutoConfig.from_pretrained(SMALL_MODEL)
        except OSError as error:
            pytest.skip(f"{SMALL_MODEL} cannot be downloaded: {error}")
    for name, text in INPUTS.get(page.name, lambda _: {})(page).items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    for block in found:
        try:
            reader.follow(block)
        except BaseException as error:
            error.add_note(f"in the block at {block.where}")
            raise


@pytest.mark.parametrize(
    ("markdown", "complaint"),
    [
        ("Run:\n\n    fusedlib doctor", "fence the block"),
        ("- Run:\n\n  ```bash\n  fusedlib doctor\n  ```", "fence the block"),
        ("```text\nfusedlib summary runs\n```", "this text is code"),
        ("```sh\ntrue && frobnicate\n```", "no test runs frobnicate"),
        ("```sh\nfusedlib summary absent.json\n```", "absent.json"),
        ("```sh\nfusedlib measure rope --parts step --tokens 0  # needs a GPU\n```", "^2$"),
        ("```sh\n# needs a GPU\nfusedlib block --sizes 1\n```", "--sizes"),
        ("```sh\nvllm serve MODEL\n```", "vLLM"),
        ("```sh\nmake docs\n```", "Nothing to be done"),
        ("```sh\npip install '.[plots]'\n```", "plots"),
        ("```python\nprint(1)\n```\n\n```text\n2\n```", r"1\\n"),
    ],
)
def test_a_wrong_or_untested_block_is_caught(markdown, complaint, reader, tmp_path):
    (tmp_path / "page.md").write_text(markdown)
    with pytest.raises((Exception, SystemExit, pytest.fail.Exception), match=complaint):
        reader.follow(blocks(tmp_path / "page.md")[0])


@each_page
def test_commands_in_sentences_parse(page):
    for span in spans(page):
        if span.startswith(("fusedlib ", "make ")):
            (command,) = commands(Block(page, 0, "sh", span, None))
            match command.words:
                case ["make", *words]:
                    make(words)
                case ["fusedlib", name]:
                    assert name in (*COMMANDS, "--help")
                case ["fusedlib", *words]:
                    parse(words)


@each_page
def test_tables_list_options_that_exist(page):
    cells = re.findall(r"^\| (`--[^|]*)\|", page.read_text(), re.MULTILINE)
    options = [option for command in COMMANDS.values() for option in command.params]
    known = {name for option in options for name in (*option.opts, *option.secondary_opts)}
    assert set(re.findall(r"--[\w-]+", " ".join(cells))) <= known


@pytest.mark.parametrize(
    ("page", "section", "names"),
    [
        ("install.md", "Commands", list(COMMANDS)),
        ("run-file.md", "Keys", [field.name for field in fields(Run)]),
    ],
)
def test_a_reference_table_is_complete(page, section, names):
    text = (ROOT / "docs" / page).read_text().split(f"\n## {section}\n")[1].split("\n## ")[0]
    cells = re.findall(r"^\| (`[^|]*)\|", text, re.MULTILINE)
    assert set(re.findall(r"\w+", " ".join(cells))) == set(names)


def test_the_readmes_timings_are_those_of_the_served_runs():
    rows = []
    on_h200 = [p for p in Summary(load_runs()).served_of() if "H200" in p.run.environment.device]
    for points in leading(on_h200):
        at = {p.step.batch: p for p in points if p.step.context == 1024}
        times = [f"{median(at[1].step.us[arm]) / 1000:.2f}" for arm in ("off", "on")]
        gains = [factor(at[batch].speedup) if batch in at else NONE for batch in (1, 8, 32)]
        rows.append(f"| {' | '.join([at[1].served.subject.model, *times, *gains])} |")
    assert len(rows) >= 4
    assert "\n".join(rows) in (ROOT / "README.md").read_text()


def test_the_decode_layer_pages_speed_ups_are_those_of_served_runs():
    lines = (ROOT / "docs/decode-layer.md").read_text().splitlines()
    shown = re.findall(r"\d\.\d\dx \(.*?\)", "\n".join(x for x in lines if x.startswith("|")))
    assert len(shown) >= 20
    summary = Summary(load_runs())
    points = [*summary.served, *summary.http_points()]
    assert set(shown) <= {factor(point.speedup) for point in points}


def test_each_fusions_figures_are_those_of_the_summary():
    summary = summary_document(Summary(load_runs())).markdown().splitlines()
    page = ROOT / "docs/measuring.md"
    rows = re.findall(r"^\| `(\w+)` \|(.*)", page.read_text(), re.MULTILINE)
    figures = [(name, f) for name, row in rows for f in re.findall(r"[+±]?[\d.]+[x%]", row)]
    assert len(figures) >= 15
    for name, figure in figures:
        assert any(line.startswith(f"| {name} ") and figure in line for line in summary), figure


def test_the_compile_passs_figures_are_those_of_its_run():
    rows = []
    for timing in load_run(RECORDED_RUNS / "extra/block.json").bench.timings:
        alone, fused = timing.us["inductor"], timing.us["fusedlib"]
        times = [f"{us:,.{int(us < 1000)}f}" for us in (median(alone), median(fused))]
        gain = paired_ratio(alone, fused)
        speed_up = "{:.3f} ({:.3f} to {:.3f})".format(gain.value, *gain.interval)
        rows.append(f"| {timing.tokens:,} | {' | '.join(times)} | {speed_up} |")
    assert "\n".join(rows) in (ROOT / "docs/integration.md").read_text()


def anchors(page):
    found = tokens(page)
    titles = (found[i + 1].content for i, t in enumerate(found) if t.type == "heading_open")
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@each_page
def test_links_lead_to_files_and_headings(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (file or page.name)
        assert target.exists()
        if anchor and target.suffix == ".md":
            assert anchor in anchors(target), file
