"""Times one decode step with a fusion off and on, and what the scheduler adds to it."""

import time
from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from statistics import median
from typing import Any

import numpy as np
import torch

from fusedlib.engine import Arm, Engine, Ops, Request
from fusedlib.engine.cache import Batch
from fusedlib.engine.loaded import check_positive
from fusedlib.engine.runner import StepGraph
from fusedlib.engine.switches import LayerSwitches
from fusedlib.errors import InputError, Unavailable
from fusedlib.evidence.model_records import (
    DECODE_LAYER,
    LAUNCH_PROBE,
    PROBE_KERNELS,
    STANDALONE,
    Overhead,
    Step,
)
from fusedlib.reference.formats import round_up

QUEUES = (50, 500)
_STEPS = 48
"""How many decode steps of a full batch each overhead figure rests on."""
_HEAD_START = 500_000
"""GPU cycles spent idling before a timed replay, so that the host has queued all of it."""
_SITES = {
    "add_norm_quant": {"rms_norm_quant"},
    "multiply": {"fp8_linear"},
    "quantize": {"silu_mul_quant", "fp8_linear"},  # the linear's epilogue takes SiLU-mul from here
    "rotate_and_cache": {"rope_cache"},
    "rotate": {"rope", "qk_norm_rope"},
    "rotate_tail": {"rope"},
    "norm_latents": {"mla_norm_quant"},
    "route": {"grouped_topk"},
}
"""Each method of `LayerSwitches`, and the fusions that replace its work."""

Prepare = Callable[[int], StepGraph]
"""Gets a graph ready for the round with this number."""


def measure_step(
    engine: Engine, ops: Ops, *, batch: int = 32, context: int = 1024, rounds: int = 30
) -> Step:
    """Replay the decode graphs of the off arm, a second off arm and the on arm, interleaved."""
    _check(engine, batch, context)
    return StepTimer(off_and_on(engine, ops), batch, context).measure(rounds)


def off_and_on(engine: Engine, ops: Ops) -> dict[str, Arm]:
    """The standalone fusions meet a library's attention, as they would in a server.

    The others are links of the chain, and are compared with the best mix of peers.
    """
    if not ops:
        raise InputError("ops: name at least one fusion to switch on")
    chain = not ops.keys() <= set(STANDALONE)
    arm = partial(engine.arm, best_peers=chain, attention="triton" if chain else "flash")
    return {"off": arm(), "on": arm(ops), "off_again": arm()}


class StepTimer:
    """One step of one engine's arms, captured and ready to time.

    With `prefill` the step is a chunk of `context` tokens. `sites` adds the time of only the work
    that the on arm's fusions replace, unless they replace whole layers.
    """

    def __init__(
        self,
        arms: Mapping[str, Arm],
        batch: int,
        context: int,
        prefill: bool = False,
        sites: bool = True,
    ) -> None:
        self.on, self.batch, self.context, self.prefill = arms["on"], batch, context, prefill
        engine = self.on.engine
        _check(engine, batch, context)
        for name in ("off", "on"):  # Inductor tunes for the first size it meets, as when serving
            _decode_graph(arms[name], engine.slots, context)
        self._steps = {
            name: _prefill_graph(arm, context) if prefill else _decode_graph(arm, batch, context)
            for name, arm in arms.items()
        }
        counter = torch.zeros(1, device=engine.device)
        self._steps[LAUNCH_PROBE] = alone(lambda: [counter.add_(1) for _ in range(PROBE_KERNELS)])
        sites &= DECODE_LAYER not in self.on.switches.ops
        self._sites = {
            name: _sites_alone(arms[name], self.on.switches.ops, batch, context)
            for name in (("off", "on") if sites else ())
        }

    def measure(self, rounds: int) -> Step:
        check_positive(rounds=rounds)
        for layer in self.on.engine.decoder.layers:
            for part in layer.attention.cache:
                part.normal_()
        us = interleave(self._steps, rounds)
        sites = map(median, interleave(self._sites, rounds).values()) if self._sites else ()
        unfused, fused = list(sites) or (None, None)
        return Step(
            self.on.subject(), self.batch, self.context, us, unfused, fused, prefill=self.prefill,
            chain=self._steps["on"](0).chain,
        )  # fmt: skip


def measure_overhead(engine: Engine, *, batch: int = 32, context: int = 1024) -> Overhead:
    """Served time per token beside the bare replay, and host time per step as the queue grows."""
    # One chunk enters a step, so with prompts of one chunk the batch is whole after `batch` steps.
    prompt = min(context, engine.chunk)
    output = batch + _STEPS
    _check(engine, batch, prompt + output)
    arm, random = engine.arm(attention="flash"), np.random.default_rng(0)
    prompts = random.integers(engine.vocab_size, size=(batch, prompt)).tolist()
    replies = arm.serve([Request(tokens, output) for tokens in prompts])
    whole_from = max(reply.times[1] for reply in replies)
    times = [moment for moment in replies[0].times if moment >= whole_from]

    middle = prompt + output // 2
    replay = interleave({"off": _decode_graph(arm, batch, middle)}, _STEPS)["off"]
    host = {str(queued): host_time_per_step(arm, queued) for queued in QUEUES}
    return Overhead(arm.subject(), batch, middle, (np.diff(times) * 1e6).tolist(), replay, host)


def host_time_per_step(arm: Arm, queued: int) -> list[float]:
    """Microseconds of host work per step, with every slot busy and `queued` requests waiting."""
    slots = arm.engine.slots
    scheduler = arm.scheduler([Request([0], slots + _STEPS + 2)] * (slots + queued))
    samples = []
    for _ in range(slots + _STEPS):
        start, waited = time.perf_counter(), scheduler.waited
        scheduler.step()
        samples.append((time.perf_counter() - start - (scheduler.waited - waited)) * 1e6)
    return samples[slots:]


def _check(engine: Engine, batch: int, context: int) -> None:
    check_positive(batch=batch, context=context)
    if batch > engine.slots or context > engine.context:
        raise InputError(
            f"batch {batch} with context {context} does not fit the engine's cache of "
            f"{engine.slots} slots of {engine.context} tokens"
        )
    if not engine.graphed:
        cause = engine.notes[-1] if engine.device.type == "cuda" else "That needs a GPU."
        raise Unavailable(f"a decode step is timed by CUDA-graph replay. {cause}")


def decode_batch(engine: Engine, batch: int, context: int, attention: str = "triton") -> Batch:
    slots = torch.arange(round_up(batch, engine.row_multiple), device=engine.device) % batch
    return Batch(slots * 0 + context - 1, slots, engine.decoder.pages, True, attention)


def alone(call: Callable[[], object]) -> Prepare:
    graph = StepGraph(call, Counter())
    return lambda _: graph


def _decode_graph(arm: Arm, batch: int, context: int) -> Prepare:
    """Each round draws new tokens, the same for every arm.

    Rounding sends a few tokens to other experts in each arm. On fixed tokens that would be a bias.
    """
    runner, generator = arm.runner, torch.Generator(arm.runner.device)

    def prepare(number: int) -> StepGraph:
        runner.latest.random_(arm.engine.vocab_size, generator=generator.manual_seed(number))
        return runner.decode_graph(batch)

    return _loaded(partial(runner.decode, list(range(batch)), [context - 1] * batch), prepare)


def _prefill_graph(arm: Arm, tokens: int) -> Prepare:
    prompt = np.random.default_rng(0).integers(arm.engine.vocab_size, size=tokens).tolist()
    return _loaded(
        partial(arm.runner.prefill, 0, 0, prompt), lambda _: arm.runner.prefill_graph(tokens)
    )


def _loaded(run: Callable[[], object], prepare: Prepare) -> Prepare:
    """Running a step captures its graph. Round 0 runs it again, which restores its inputs."""
    run()

    def loaded(number: int) -> StepGraph:
        if number == 0:
            run()
        return prepare(number)

    return loaded


def _sites_alone(arm: Arm, ops: Ops, batch: int, context: int) -> Prepare:
    """A graph of only the work that `ops` replace, as this arm does it, on a step's tensors."""
    engine, switches = arm.engine, LayerSwitches(arm.switches.ops, arm.switches.best_peers)
    trace: list[Callable[[], object]] = []

    def traced(site: Callable[..., Any], *args: Any) -> Any:
        trace.append(partial(site, *args))
        return site(*args)

    for name, fusions in _SITES.items():
        if fusions & ops.keys():
            setattr(switches, name, partial(traced, getattr(switches, name)))
    step = decode_batch(engine, batch, context, arm.attention)
    tokens = torch.arange(len(step.rows), device=engine.device) % engine.vocab_size
    engine.decoder.hidden(tokens, step, switches)
    sites = trace.copy()
    return alone(lambda: [site() for site in sites])


def interleave(arms: Mapping[str, Prepare], rounds: int) -> dict[str, list[float]]:
    """Microseconds per replay. The order rotates, and a round to warm up is dropped."""
    names, events = list(arms), []
    for number in range(rounds + 1):
        first = number % len(names)
        for name in names[first:] + names[:first]:
            graph = arms[name](number)
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            torch.cuda._sleep(_HEAD_START)
            start.record()
            graph.replay()
            end.record()
            events.append((name, start, end))
    torch.cuda.synchronize()
    us: dict[str, list[float]] = {name: [] for name in names}
    for name, start, end in events[len(names) :]:
        us[name].append(start.elapsed_time(end) * 1e3)
    return us
