"""Made-up traces and served runs, whose true figures the tests know."""

import gzip
import json

import pytest

from fusedlib.evidence.model_records import Subject
from fusedlib.evidence.run import Environment, Run
from fusedlib.evidence.served_records import Served, ServedStep
from fusedlib.models import Model, step_bytes

BANDWIDTH = 4e6
DYNAMIC = ("Qwen3-14B-FP8", "Qwen3-14B-FP8-dynamic", "Qwen3-30B-A3B-FP8")
LAYER = [  # name, start, end and stream
    ("triton_red_fused_cutlass_scaled_mm_fused_add_rms_norm_1", 0, 2, 7),
    ("nvjet_sm90_tst_64x8_TNT", 1, 12, 7),  # starts early, under PDL
    ("void cutlass::device_kernel<flash::FlashAttnFwdSm90<cute::C<1> > >(Params)", 13, 23, 7),
    ("fused_moe_kernel", 23, 43, 7),
    ("ncclDevKernel_AllReduce", 39, 47, 8),  # beside the experts for 4 µs
]
LAYER_US = 50
TAIL = [("nvjet_sm90_tst_384x8_TNT", 0, 30, 7), ("_gumbel_sample_kernel", 30, 35, 7)]


@pytest.fixture
def trace(tmp_path):
    """Writes a prefill and then decode steps of 4 layers, which take 300 µs each."""

    def write(steps=6, graphed=True, layer=LAYER, requests=1, name="node7_41.pt.trace.json.gz"):
        events, now = [{"ph": "X", "cat": "cpu_op", "name": "/home/ann/x.py", "ts": 0}], 1e11
        for slow in [9, *[1] * steps] * requests:
            graph = len(events) if graphed and slow == 1 else None
            for index, kernels in enumerate([*[layer] * 4, TAIL]):
                for kernel, start, end, stream in kernels:
                    launch = graph if graph and index < 4 else 10**6 + len(events)
                    at = now + slow * (index * LAYER_US + start)
                    args = {"stream": stream, "correlation": launch, "grid": [slow, 1, 1]}
                    event = {"cat": "kernel", "name": kernel, "ts": at, "dur": slow * (end - start)}
                    events.append(event | {"ph": "X", "pid": 0, "args": args})
            now += slow * 300
        header = {"deviceProperties": [{"name": "NVIDIA H200"}], "host_name": "node7"}
        data = json.dumps(header | {"traceEvents": events[::-1]}).encode()
        path = tmp_path / name
        path.write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
        return path

    return write


@pytest.fixture
def true_times():
    """Stock and with fusedlib, by a law that is near the forecast's, but not the same."""

    def times(name, batch, bandwidth=BANDWIDTH):
        model = Model(name)
        us = {kind: size / bandwidth for kind, size in step_bytes(model, batch, 1024).items()}
        floor, layers, moe = sum(us.values()) + 90, len(model.layers), bool(model.experts)
        dynamic = name in DYNAMIC
        stock = floor + layers * (35 + 10 * dynamic + 12 * moe + batch**0.5)
        ours = floor + 0.3 * us["attention"] + 0.004 * batch**1.1 * us["experts"]
        return stock, ours + layers * (13 + batch**0.7)

    return times


@pytest.fixture
def served(tmp_path, true_times):
    def write(names, host_us=0, device="NVIDIA H200", bandwidth=BANDWIDTH, speedups=None):
        engines = []
        for name in names:
            steps = []
            for batch in (1, 4, 8, 32):
                arms = dict(zip(("off", "on"), true_times(name, batch, bandwidth), strict=True))
                if speedups:
                    arms["on"] = arms["off"] / speedups[batch]
                us = {
                    arm: [max(time, host_us) * noise for noise in (0.99, 1, 1.01, 1, 1, 1)]
                    for arm, time in arms.items()
                }
                head = step_bytes(Model(name), 1, 1)["head"] / bandwidth
                replay = {arm: [time - head] * 6 for arm, time in arms.items()}
                steps.append(ServedStep(batch, 1024, us, replay, 1, launches=(8, 8)))
            subject = Subject(name, False, ["decode_layer"], {"decode_layer": 1})
            engines.append(Served("vllm 0.36.0", subject, bandwidth, steps))
        place = Environment(device, False, {}, "made up", "2027-01-01T00:00:00", 0)
        Run("decode_layer", place, {}, served=engines).save(path := tmp_path / f"{device}.json")
        return [path]

    return write
