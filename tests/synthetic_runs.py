"""Made-up runs with known answers, for the tests of what reads run files."""

import random
from dataclasses import replace

from fusedlib.evidence.kernel_records import Bench, Check, HostCost, Timing
from fusedlib.evidence.model_records import (
    Answer,
    Divergence,
    Logits,
    Scores,
    Serving,
    Step,
    Subject,
)
from fusedlib.evidence.run import Environment, Run
from fusedlib.evidence.served_records import Served, ServedStep

COPY = 1e6  # bytes per microsecond
_noise = random.Random(0)


def samples(median, rounds=9):
    """Within 0.4% of the median, which they have exactly."""
    return [median * (1 + 0.001 * (i - rounds // 2)) for i in range(rounds)]


def noisy(value, rounds=8):
    return [value * _noise.gauss(1, 0.001) for _ in range(rounds)]


def timing(us, tokens=1, case="Model fp8", mode="alone", floor_us=None, missing=None):
    moved = round(COPY * (floor_us or 0.01 * tokens))
    return Timing(case, tokens, mode, moved, {a: samples(t) for a, t in us.items()}, missing or {})


def run(*timings, fusion="rope", device="Synthetic GPU", day=1, interpreted=False, **parts):
    created = f"2020-01-{day:02}T00:00:00+00:00"
    made = Environment(device, interpreted, {"torch": "0.0"}, f"measure {fusion}", created, 0)
    host = parts.pop("host", None)
    bench = Bench(COPY, list(timings), host) if timings else None
    return Run(fusion, made, parts.pop("kernel_hashes", {}), bench=bench, **parts)


def subject(fusion="rope", model="Model", pretrained=False, calls=64):
    return Subject(model, pretrained, [fusion], {fusion: calls})


def step(on_us, about=None, batch=32):
    us = {"off": noisy(1000), "off_again": noisy(1000), "on": noisy(on_us)}
    return Step(about or subject(), batch, 1024, us, 60, 40)


def serving(gain, about=None):
    def arm(speed):
        return [
            {"output_throughput": rate, "duration": 8000 / rate, "mean_tpot_ms": 1e4 / rate}
            | {"total_output_tokens": 8000, "completed": 8, "mean_ttft_ms": 1e5 / rate}
            for rate in noisy(1000 * speed)
        ]

    runs = {"off": arm(1), "off_again": arm(1), "on": arm(gain)}
    return Serving(about or subject(), "made-up", {"seed": 0}, runs)


def logits(multiple, about=None):
    on, control = (
        Divergence(noisy(kl, 16), noisy(9 * kl, 16), [0.99] * 16) for kl in (multiple / 1e3, 1e-3)
    )
    about = about or subject(model="Small", pretrained=True)
    return Logits(about, 2000, on, control, "rounding", context=2048)


def scores(about, text="#### 3"):
    filters = ("strict-match", "flexible-extract")
    answers = [Answer(i, text, dict.fromkeys(filters, i % 2 == 0)) for i in range(20)]
    return Scores(about, answers, answers)


def full_run(fusion, case="Qwen3-14B fp8_per_token"):
    """Every part, with one loss and one missing peer."""
    timings = [
        timing(
            {"fusedlib": 1.2 * slow + 0.0105 * n, "vllm/fused": 3 + 0.015 * n}
            | {"inductor": 2 + 0.011 * n, "flashinfer": 1.9 + 0.013 * n},
            *(n, name, mode),
            missing={"sglang": "sglang is not installed"},
        )
        for name, slow in ((case, 1), ("Other fp8_static", 1.2))
        for n in (1, 8, 64, 1024, 16384)
        for mode in ("alone", "between_gemms")
    ]
    timings[-2] = timing({"fusedlib": 200, "inductor": 180}, 16384, "Other fp8_static")
    small = subject(fusion, "Small", pretrained=True)
    return run(
        *timings,
        fusion=fusion,
        host=HostCost(case, {"fusedlib": samples(12), "triton": samples(10), "vllm": samples(17)}),
        checks=[Check("triton", case, kind, 3, "passed", 0.4) for kind in ("plain", "strided")],
        steps=[step(980, subject(fusion), batch) for batch in (1, 32)],
        serving=[serving(1.02, subject(fusion))],
        logits=[logits(1.1, small)],
        scores=[scores(subject(fusion, "Small", pretrained=True, calls=0))],
    )


def served_run(fusion="decode_layer", day=1, on_us=2000, failure="", model="Model", **parts):
    """Stock takes 4,000 µs at batch 1, where the floor is 1,000."""
    steps = [
        ServedStep(
            batch, 1024, {"off": samples(4000 * batch), "on": samples(on_us * batch)[::-1]}, {},
            4 * 10**9 * batch, 8.0 * batch, lengths, launches=(9, 10),
        )
        for batch, lengths in [(1, None), (2, None), (2, (48, 2000))]
    ]  # fmt: skip
    kernels = [("void flash::attention<128>(Params)", 0.0, 6.0), ("gemm", 5.0, 9.5)]
    about = replace(subject(fusion, model), failure=failure)
    found = Served("vllm 0.36.0", about, 4e6, steps, timeline={"off": kernels, "on": kernels[1:]})
    return run(fusion=fusion, day=day, served=[found], **parts)
