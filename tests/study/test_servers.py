"""The study against mock servers that these tests start on loopback."""

import asyncio
import json
import os
import shlex
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import typer
from typer.testing import CliRunner

from fusedlib import FusedlibError, InputError, load_run
from fusedlib.cli import serve
from fusedlib.cli.options import run_file
from fusedlib.evidence.files import reserved
from fusedlib.evidence.privacy import without_paths
from fusedlib.evidence.run import Run
from fusedlib.evidence.summary import Summary
from fusedlib.evidence.workload import Workload
from fusedlib.report.summary import summary_document
from fusedlib.study.serving.secrets import Secrets, harmless
from fusedlib.study.serving.server import Server
from fusedlib.study.serving.servers import compare_servers

MOCK = Path(__file__).with_name("mock_server.py")
PROMPTS = 3
WORKLOAD = Workload(PROMPTS, 12, 6)
FIRST_ROUND = 2 * PROMPTS
"""The most requests that the on server has had by then: a warm-up, and its run."""


@pytest.fixture
def mock(tmp_path):
    """Makes launch commands, and afterwards checks that none of their processes is left."""
    yield lambda *flags: shlex.join(
        map(str, [sys.executable, "-S", MOCK, tmp_path, "--port", "{port}", *flags])
    )
    pids = (tmp_path / "pids").read_text().split() if (tmp_path / "pids").exists() else []
    left = [psutil.Process(pid) for pid in map(int, pids) if psutil.pid_exists(pid)]
    assert [process for process in left if process.status() != psutil.STATUS_ZOMBIE] == []


@pytest.fixture
def compare(tmp_path):
    def call(off, on, **options):
        given = {"workload": WORKLOAD, "rounds": 3, "together": True, "out": tmp_path / "run.json"}
        return compare_servers(off, on, **given | options)

    return call


@pytest.fixture
def running(mock):
    """Starts a server that the study does not own, and gives its URL."""
    servers = []

    def start(*flags):
        servers.append(Server("own", mock(*flags), Secrets()))
        servers[-1].start()
        return str(servers[-1].client.url)

    yield start
    for server in servers:
        server.stop()


def test_a_faster_server_is_a_gain_counted_in_tokens_with_no_prompt_sent_twice(
    mock, compare, tmp_path
):
    run = compare(mock("--delay", 0.02), mock("--calls", '{"rope": 7}'), fusion="rope", rounds=6)
    assert load_run(tmp_path / "run.json") == run
    (serving,) = run.serving
    assert {arm: len(runs) for arm, runs in serving.runs.items()} == {
        "off": 6,
        "on": 6,
        "off_again": 6,
    }
    off = serving.runs["off"][0]
    assert (off["total_input_tokens"], off["total_output_tokens"]) == (36, 18)
    assert off["mean_tpot_ms"] == pytest.approx(off["mean_itl_ms"] * 2 / 5)  # 3 chunks, 6 tokens
    assert (serving.subject.kernel_calls, list(run.kernel_hashes)) == (
        {"rope": 7},
        ["rope", "vllm", "sglang"],
    )
    assert (
        Summary([run]).models[0].serving_verdicts[0].metrics["output_throughput"].finding
        == "better"
    )
    sent = [json.loads(line) for line in (tmp_path / "requests").read_text().splitlines()]
    assert len({tuple(body["prompt"][:4]) for body in sent}) == len(sent)
    assert all(body["ignore_eos"] and body["temperature"] == 0 for body in sent)


def test_one_command_sweeps_two_running_servers_and_prints_each_verdict(running, tmp_path):
    (tmp_path / "7.json").write_text('{"decode_layer": 5}')
    arguments = f"--off {running('--delay', 0.02)} --on {running()} --fusion decode_layer --waves 1"
    arguments += f" --concurrency 1,4 --input-len 20 --output-len 8 --rounds 3 --calls {tmp_path}"
    arguments += f" --no-control --device H200 --random-weights --out {tmp_path}/out/r.json"
    arguments += " --engine vLLM-0.36.0"
    app = typer.Typer()
    app.command()(serve.servers)
    output = CliRunner().invoke(app, arguments.split(), catch_exceptions=False).output

    run = load_run(tmp_path / "out/r.json")
    assert [(s.settings["max_concurrency"], list(s.runs)) for s in run.serving] == [
        (1, ["off", "on"]),
        (4, ["off", "on"]),
    ]
    assert [s.runs["on"][2]["total_output_tokens"] for s in run.serving] == [8, 32]
    assert (run.environment.device, run.serving[0].subject.pretrained) == ("H200", False)
    assert list(run.kernel_hashes) == ["decode_layer", "vllm"]
    for said in ("Serving, concurrency 4: ", "One launch served every run", "5 kernel calls"):
        assert said in output


def test_a_switch_that_no_plugin_takes_up_is_an_error_at_the_first_launch(
    mock, compare, tmp_path, monkeypatch
):
    with pytest.raises(InputError, match="on: fusedlib's plugin did not load"):
        compare(mock(), f"FUSEDLIB_FUSIONS=rope {mock()}", together=False)
    assert not (tmp_path / "run.json").exists()
    monkeypatch.setenv("FUSEDLIB_FUSIONS", "rope")
    with pytest.raises(InputError, match="off: the server would inherit"):
        compare(mock(), mock())


def test_a_name_that_is_being_measured_is_refused(mock, compare, tmp_path):
    with reserved(tmp_path / "run.json"), pytest.raises(InputError, match="another measurement"):
        compare(mock(), mock())
    assert list(tmp_path.iterdir()) == []
    assert run_file(tmp_path, "rope") != run_file(tmp_path, "rope")


def test_servers_that_do_not_fit_together_take_turns(mock, compare):
    command = mock("--fault", "exclusive")
    with pytest.raises(FusedlibError, match=r"(?s)on server did not come up.*BlockingIOError"):
        compare(command, command)
    run = compare(command, command + " --calls '{\"rope\": 0}'", together=False, rounds=1)
    assert [runs[0]["launch"] for runs in run.serving[0].runs.values()] == [1, 1, 2]
    assert "Kernel not exercised" in Summary([run]).models[0].speed.reasons[0]


def test_urls_are_used_and_left_running_also_inside_a_notebooks_event_loop(running, compare):
    off, on = running(), running()

    async def cell():
        return compare(off, f"{on}/v1/", rounds=1, wiring_only=True)

    run = asyncio.run(cell())
    assert len(run.serving[0].runs["on"]) == 1
    assert Summary([run]).models == []
    assert Server("on", on, Secrets()).client.models() == ["mock"]


def test_gsm8k_is_answered_by_both_servers(mock, compare):
    pytest.importorskip("lm_eval")
    (scores,) = compare(*[mock("--model", "m18")] * 2, parts=["gsm8k"], problems=2).scores
    assert [a.correct["strict-match"] for a in scores.off + scores.on] == [True, False] * 2


def test_the_answers_of_one_server_outlive_the_others_failure(mock, compare, tmp_path):
    pytest.importorskip("lm_eval")
    with pytest.raises(FusedlibError, match="on server failed"):
        compare(mock(), mock("--fault", "refuse"), parts=["gsm8k"], problems=2)
    run = load_run(tmp_path / "run.json")
    assert [answer.text for answer in run.unpaired["off"]] == [" #### ck"] * 2
    assert "the on server failed" in summary_document(Summary([run])).text()


@pytest.mark.parametrize(
    ("fault", "seconds", "said"),
    [
        ("crash", 30, "status 1.*not enough free memory"),
        ("stall", 1, "within 1 s.*loading weights"),
    ],
)
def test_a_server_that_never_comes_up_is_an_error_with_its_log(
    mock, compare, tmp_path, fault, seconds, said
):
    with pytest.raises(FusedlibError, match=f"(?s)off server did not come up.*{said}"):
        compare(mock("--fault", fault), mock(), start_timeout=seconds)
    assert not (tmp_path / "run.json").exists()


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ("die", "status 3.*illegal memory access"),
        ("refuse", "HTTP 500.*the scheduler is unwell"),
        ("stream", "engine dead"),
        ("cut", "ended before"),
        ("uncounted", "no count"),
        ("cache", "8 prompt tokens came from its cache"),
        ("hang", "Timeout"),
        ("pings", "Timeout"),
        ("endless", "ran on past max_tokens"),
        ("infinite", "usage is impossible"),
    ],
)
def test_a_failure_mid_run_is_an_error_and_the_finished_rounds_stay(
    mock, compare, tmp_path, fault, said
):
    on = mock("--fault", fault, "--after", FIRST_ROUND + 1)
    with pytest.raises(FusedlibError, match=f"(?s)on server failed a request.*{said}"):
        compare(mock(), on, rounds=6, timeout=1 if said == "Timeout" else 30)
    run = load_run(tmp_path / "run.json")
    assert 0 < len(run.serving[0].runs["on"]) == len(run.serving[0].runs["off"]) < 6
    speed = Summary([run]).models[0].speed
    assert speed.verdict == "not comparable"
    assert speed.reasons[0].startswith("The study broke off: the on server failed a request")


@pytest.mark.parametrize(
    ("number", "raised"),
    [
        (signal.SIGINT, KeyboardInterrupt),
        (signal.SIGTERM, SystemExit),
        (signal.SIGQUIT, SystemExit),
    ],
)
def test_ctrl_c_or_kill_stops_the_servers_and_keeps_the_rounds(
    mock, compare, tmp_path, number, raised
):
    def interrupt():
        while not ended.wait(0.02):
            if (tmp_path / "hanging").exists():
                return os.kill(os.getpid(), number)
        return None

    ended, start = threading.Event(), time.monotonic()
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs ignore it
    quit_before = signal.signal(signal.SIGQUIT, signal.SIG_DFL)
    threading.Thread(target=interrupt).start()
    try:
        with pytest.raises(raised):
            compare(mock(), mock("--fault", "hang", "--after", FIRST_ROUND + 1), rounds=6)
    finally:
        ended.set()
        signal.signal(signal.SIGINT, before)
        signal.signal(signal.SIGQUIT, quit_before)
    assert time.monotonic() - start < 30
    assert load_run(tmp_path / "run.json").serving[0].runs["on"]


def test_the_file_says_that_the_study_did_not_finish_until_it_has(mock, compare, monkeypatch):
    """SIGKILL leaves whichever of these was written last."""
    written, save = [], Run.save

    def keep(run, path):
        save(run, path)
        written.append(load_run(path))

    monkeypatch.setattr(Run, "save", keep)
    compare(mock(), mock(), rounds=2)
    first, *_, last = (summary_document(Summary([run])).text() for run in written)
    assert "it did not finish: the study was killed" in " ".join(first.split())
    assert "did not finish" not in " ".join(last.split())


def test_a_server_ends_with_a_study_that_is_killed_outright(mock, tmp_path):
    code = "import os, sys; from fusedlib.study.serving.server import Secrets, Server"
    code += "; Server('on', sys.argv[1], Secrets()).start(); os.kill(os.getpid(), 9)"
    assert subprocess.run([sys.executable, "-c", code, mock()], check=False).returncode == -9
    pids, deadline = (tmp_path / "pids").read_text().split(), time.monotonic() + 10
    os.kill(int(pids[-1]), signal.SIGKILL)  # the worker that left its server's process group
    for pid in map(int, pids):
        with suppress(psutil.NoSuchProcess):
            while psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                assert time.monotonic() < deadline
                time.sleep(0.02)


def test_a_server_that_ignores_the_request_to_stop_is_killed(mock, compare, monkeypatch):
    monkeypatch.setattr("fusedlib.study.serving.server._GRACE_SECONDS", 0.5)
    assert compare(mock(), mock("--fault", "stubborn"), rounds=1).serving


def test_no_key_reaches_the_run_file_the_logs_the_error_or_the_report(
    mock, running, tmp_path, monkeypatch
):
    keys = {
        name: f"k{name}-9f3a7c"
        for name in ("option", "env", "own", "flag", "json", "login", "query", "header", "bare")
    }
    monkeypatch.setenv("MOCK_TOKEN_READ", keys["env"])
    off = running().replace("//", f"//me:{keys['login']}@") + f"?key={keys['query']}"
    flags = [f"--api-key={keys['flag']}", "--extra", json.dumps({"hf_token": keys["json"]})]
    flags = [keys["bare"], *flags, "--header", f"Authorization: Basic {keys['header']}"]
    on = mock(*flags, "--fault", "refuse", "--after", FIRST_ROUND + 1)
    arguments = ["--off", off, f"--on=MOCK_KEY_2={keys['own']} {on}", "--api-key", keys["option"]]
    arguments += [
        "--together",
        "--scale",
        "0.01",
        "--prompts",
        "3",
        "--out",
        str(tmp_path / "out/r.json"),
    ]
    monkeypatch.setattr(sys, "argv", ["fusedlib", "servers", *arguments])
    app = typer.Typer()
    app.command()(serve.servers)
    result = CliRunner().invoke(app, arguments)

    assert "no room, Bearer ***" in str(result.exception)
    assert "Wrote what finished" in result.output
    files = {path.name: path.read_text() for path in (tmp_path / "out").iterdir()}
    assert sorted(files) == ["r.json", "r.on.log"]
    assert "'MOCK_TOKEN_READ': '***'" in files["r.on.log"]
    report = summary_document(Summary([load_run(tmp_path / "out/r.json")])).markdown()
    assert "fusedlib servers" in report
    written = "".join([*files.values(), report, result.output, str(result.exception)])
    assert [name for name, key in keys.items() if key in written] == []
    assert str(tmp_path.parent) not in files["r.json"] + report


def test_a_wrong_key_is_an_error_at_once_that_does_not_repeat_it(running, compare):
    url = running("--api-key", "right-key")
    with pytest.raises(FusedlibError, match="HTTP 401") as error:
        compare(url, url, api_key="wrong-key")
    assert "wrong-key" not in str(error.value)
    assert compare(url, url, api_key="right-key", rounds=1).serving


@pytest.mark.parametrize(
    ("command", "shown"),
    [
        ("serve --api-key one1 two2 --port 80", "serve --api-key *** *** --port 80"),
        ('serve --hf-token "it\'s" -uname:word --pin=123456', "serve --hf-token *** *** --pin=***"),
        ("bash -c 'env HF_TOKEN_READ=abcd serve'", "bash -c 'env HF_TOKEN_READ=*** serve'"),
        ("A_2=abc /home/al/bin/vllm serve /home/al/m key", "A_2=*** .../vllm serve .../m ***"),
        ("vllm serve s3://al:word@b/m --x QUJD_A== -m a b", "vllm serve *** --x *** -m a ***"),
        ("""serve -cc '{"a": "word", "b": true}'""", """serve -cc '{"a": "***", "b": true}'"""),
        ("https://al:word@gpu7.corp:8000/abc?k=v", "https://***:8000"),
        (
            "fusedlib servers --off http://127.0.0.1:80/v1 --api-key=abc --out /home/al/r.json",
            "fusedlib servers --off http://127.0.0.1:80 --api-key=*** --out .../r.json",
        ),
        ("serve --tokenizer t5 --max-num-batched-tokens 8192", None),
        (
            "fusedlib servers --concurrency 1,8 --on 'FUSEDLIB_FUSIONS=rope,all VLLM_USE_X=1 "
            "vllm serve Qwen/Qwen3-8B -tp 2 --port {port} -cc.custom_ops+=+rotary_embedding'",
            None,
        ),
    ],
)
def test_a_command_keeps_only_what_is_known_to_be_harmless(command, shown):
    assert harmless(command) == (shown or command)


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"on": "vllm serve model"}, "on: give an http.s. URL, or a command with .port."),
        ({"on": "serve {port} > log"}, "without a shell"),
        ({"on": "http://"}, "not a valid URL"),
        ({"off": "/no/such/server {port}"}, "off: the server cannot start: /no/such/server"),
        ({"parts": ["logits"]}, "parts"),
        ({"fusion": "softmax"}, "fusion"),
        ({"rounds": 0}, "rounds"),
        ({"concurrency": [0]}, "concurrency"),
        ({"concurrency": [8], "prompts": 2}, "cannot fill"),
        ({"timeout": float("nan")}, "timeout"),
        ({"round": 3}, "round is not an option"),
        ({"seed": 2**32}, "seed"),
        ({"out": __file__}, "never overwritten"),
        ({"out": f"{__file__}/run.json"}, "not a writable folder"),
    ],
)
def test_bad_input_is_refused_before_any_launch(mock, compare, tmp_path, changes, said):
    with pytest.raises(InputError, match=said):
        compare(**{"off": mock(), "on": mock()} | changes)
    assert not (tmp_path / "pids").exists()


def test_servers_of_different_models_are_refused(mock, compare):
    with pytest.raises(InputError, match="differ in model"):
        compare(mock(), mock("--model", "other"))


@pytest.mark.parametrize("path", ["~bob/m", "../../home/bob/m"])
def test_a_relative_path_names_no_user(path):
    assert harmless(f"vllm serve {path}") == "vllm serve .../m"
    assert without_paths(f"cannot read {path}, ~5/s") == "cannot read .../m, ~5/s"


@pytest.mark.parametrize("key", ["--abc", "a.sh", "vllm", "1"])
def test_a_key_that_looks_harmless_is_hidden_all_the_same(key):
    assert (
        harmless(f"vllm serve m --api-key {key} --port 1") == "vllm serve m --api-key *** --port 1"
    )
