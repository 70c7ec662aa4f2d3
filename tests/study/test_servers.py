"""The study against mock servers that these tests start on loopback."""

import asyncio
import json
import os
import shlex
import signal
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest
import typer
from typer.testing import CliRunner

from fusedlib import FusedlibError, InputError, load_run
from fusedlib.cli import serve
from fusedlib.evidence.summary import Summary
from fusedlib.evidence.workload import Workload
from fusedlib.report.summary import summary_document
from fusedlib.study.serving.secrets import Secrets
from fusedlib.study.serving.server import Server
from fusedlib.study.serving.servers import compare_servers

MOCK = Path(__file__).with_name("mock_server.py")
PROMPTS = 3
WORKLOAD = Workload(PROMPTS, 12, 6)
FIRST_ROUND = 4 * PROMPTS
"""The most requests that the on server has had by then: warm-ups, and its run."""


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
    assert (serving.subject.kernel_calls, list(run.kernel_hashes)) == ({"rope": 7}, ["rope"])
    assert (
        Summary([run]).models[0].serving_verdicts[0].metrics["output_throughput"].finding
        == "better"
    )
    sent = [json.loads(line) for line in (tmp_path / "requests").read_text().splitlines()]
    assert len({tuple(body["prompt"][:4]) for body in sent}) == len(sent)
    assert all(body["ignore_eos"] and body["temperature"] == 0 for body in sent)


def test_servers_that_do_not_fit_together_take_turns(mock, compare):
    command = mock("--fault", "exclusive")
    with pytest.raises(FusedlibError, match=r"(?s)on server did not come up.*BlockingIOError"):
        compare(command, command)
    run = compare(command, command + " --calls '{\"rope\": 0}'", together=False, rounds=1)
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
    ],
)
def test_a_failure_mid_run_is_an_error_and_the_finished_rounds_stay(
    mock, compare, tmp_path, fault, said
):
    on = mock("--fault", fault, "--after", FIRST_ROUND + 1)
    with pytest.raises(FusedlibError, match=f"(?s)on server failed a request.*{said}"):
        compare(mock(), on, rounds=6, timeout=1 if fault == "hang" else 30)
    runs = load_run(tmp_path / "run.json").serving[0].runs
    assert 0 < len(runs["on"]) == len(runs["off"]) < 6


@pytest.mark.parametrize(
    ("number", "raised"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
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
    threading.Thread(target=interrupt).start()
    try:
        with pytest.raises(raised):
            compare(mock(), mock("--fault", "hang", "--after", FIRST_ROUND + 1), rounds=6)
    finally:
        ended.set()
        signal.signal(signal.SIGINT, before)
    assert time.monotonic() - start < 30
    assert load_run(tmp_path / "run.json").serving[0].runs["on"]


def test_a_server_that_ignores_the_request_to_stop_is_killed(mock, compare, monkeypatch):
    monkeypatch.setattr("fusedlib.study.serving.server._GRACE_SECONDS", 0.5)
    assert compare(mock(), mock("--fault", "stubborn"), rounds=1).serving


def test_no_key_reaches_the_run_file_the_logs_the_error_or_the_report(
    mock, running, tmp_path, monkeypatch
):
    keys = {
        name: f"k{name}-9f3a7c"
        for name in ("option", "env", "own", "flag", "json", "login", "query")
    }
    monkeypatch.setenv("MOCK_HF_TOKEN", keys["env"])
    off = running().replace("//", f"//me:{keys['login']}@") + f"?key={keys['query']}"
    flags = [f"--api-key={keys['flag']}", "--extra", json.dumps({"hf_token": keys["json"]})]
    on = mock(*flags, "--fault", "refuse", "--after", FIRST_ROUND + 1)
    arguments = ["--off", off, f"--on=MOCK_API_KEY={keys['own']} {on}", "--api-key", keys["option"]]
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
    assert "'MOCK_HF_TOKEN': '***'" in files["r.on.log"]
    report = summary_document(Summary([load_run(tmp_path / "out/r.json")])).markdown()
    assert "fusedlib servers" in report
    written = "".join([*files.values(), report, result.output, str(result.exception)])
    assert [name for name, key in keys.items() if key in written] == []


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
        ('serve --hf-token "it\'s"', 'serve --hf-token "***"'),
        ("serve --hf-token a\\'b", "serve --hf-token '***'"),
        ("bash -c 'env HF_TOKEN=abcd serve'", "bash -c 'env HF_TOKEN=*** serve'"),
        ("serve --tokenizer t5 --max-num-batched-tokens 8192", None),
    ],
)
def test_a_command_loses_its_keys_and_nothing_else(command, shown):
    assert Secrets([command]).hide_command(command) == (shown or command)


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
