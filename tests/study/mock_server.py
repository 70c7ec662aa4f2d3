"""A small stand-in for a vLLM server on loopback, with faults to order."""

import argparse
import fcntl
import json
import os
import signal
import subprocess
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

parser = argparse.ArgumentParser()
parser.add_argument("folder", type=Path, help="shared by launches: pids, requests, a lock")
parser.add_argument("--port", type=int)
parser.add_argument("--model", default="mock")
parser.add_argument("--delay", type=float, default=0.001)
parser.add_argument("--fault", default="")
parser.add_argument("--after", type=int, default=0, help="requests that this launch serves first")
parser.add_argument("--api-key")
parser.add_argument("--calls")
options, _ = parser.parse_known_args()
served = []


def note(name, line):
    with (options.folder / name).open("a") as file:
        file.write(f"{line}\n")


class Handler(BaseHTTPRequestHandler):
    def answer(self, status, body=None):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode() if body else b"")

    def allowed(self):
        given = self.headers["Authorization"]
        if options.api_key and given != f"Bearer {options.api_key}":
            return self.answer(401, {"error": f"refused {given} at {self.path}"})
        return True

    def do_GET(self):
        if self.allowed():
            self.answer(200, {"data": [{"id": options.model}]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        served.append(body)
        fault = options.fault if len(served) > options.after else ""
        note("requests", json.dumps(body))
        if not self.allowed():
            return None
        if fault == "refuse":
            print("the scheduler is unwell")
            return self.answer(500, {"error": f"no room, {self.headers['Authorization']}"})
        if not body.get("stream"):
            return self.answer(200, {"choices": [{"text": f" #### {options.model[-2:]}"}]})
        self.answer(200)
        return self.stream(body, fault)

    def stream(self, body, fault):
        def send(event):
            self.wfile.write(f"data: {json.dumps(event)}\n\n".encode())

        for _ in range(0, body["max_tokens"], 2):  # two tokens a chunk
            time.sleep(options.delay)
            send({"choices": [{"text": "a b"}]})
        while fault in ("endless", "pings"):
            time.sleep(0.01)
            send({"choices": [{"text": "a"}] * (fault == "endless")})
        if fault == "die":
            print("CUDA error: an illegal memory access")
            os._exit(3)
        if fault == "hang":
            note("hanging", 1)
            time.sleep(60)
        if fault == "stream":
            send({"error": {"message": "engine dead"}})
        usage = {"prompt_tokens": len(body["prompt"]), "completion_tokens": body["max_tokens"]}
        usage["prompt_tokens_details"] = {"cached_tokens": 8 * (fault == "cache")}
        if fault == "infinite":
            usage["completion_tokens"] = float("inf")
        if fault != "uncounted":
            send({"choices": [], "usage": usage})
        if fault != "cut":
            self.wfile.write(b"data: [DONE]\n\n")


def start_worker(**how):
    worker = subprocess.Popen(
        ["sleep", "60"], stdout=subprocess.DEVNULL, stderr=subprocess.STDOUT, **how
    )
    note("pids", f"{os.getpid()} {worker.pid}")


if options.fault == "stubborn":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # its workers inherit this
start_worker()
print("started with", sys.argv, {k: v for k, v in os.environ.items() if "MOCK" in k})
if options.calls:
    Path(os.environ["FUSEDLIB_CALLS_DIR"], f"{os.getpid()}.json").write_text(options.calls)
if options.fault == "crash":
    time.sleep(0.3)
    sys.exit("ValueError: not enough free memory")
if options.fault == "stall":
    print("loading weights")
    time.sleep(60)
if options.fault == "exclusive":
    fcntl.flock(gpu := (options.folder / "gpu").open("w"), fcntl.LOCK_EX | fcntl.LOCK_NB)
start_worker(start_new_session=True)
ThreadingHTTPServer.handle_error = lambda *_: None  # the client hung up
ThreadingHTTPServer.request_queue_size = 64
ThreadingHTTPServer(("127.0.0.1", options.port), Handler).serve_forever()
