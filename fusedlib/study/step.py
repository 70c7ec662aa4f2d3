"""Times one decode step with a fusion off and on, and what the scheduler adds to it."""

import time
from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from statistics import median

import numpy as np
import torch

from fusedlib.engine import Arm, Engine, Ops, Request
from fusedlib.engine.arm import check_positive
from fusedlib.engine.cache import Batch
from fusedlib.engine.runner import Graph
from fusedlib.engine.switches import Switches
from fusedlib.errors import InputError, Unavailable
from fusedlib.evidence.model_records import Overhead, Step
from fusedlib.reference.formats import round_up

QUEUES = (50, 500)
_STEPS = 48
"""How many decode steps of a full batch each overhead figure rests on."""
_HEAD_START = 500_000
"""GPU cycles spent idling before a timed replay, so that the host has queued all of it."""

Prepare = Callable[[int], Graph]
"""Gets a graph ready for the round with this number."""


def measure_step(
    engine: Engine, ops: Ops, *, batch: int = 32, context: int = 1024, rounds: int = 30
) -> Step:
    """Replay the decode graphs of the off arm, a second off arm and the on arm, interleaved."""
    _check(engine, batch, context)
    check_positive(rounds=rounds)
    if not ops:
        raise InputError("ops: name at least one fusion to switch on")
    arms = {"off": engine.arm(), "off_again": engine.arm(), "on": engine.arm(ops)}
    for arm in arms.values():  # Inductor tunes for the first size it meets, as when serving
        _decode_graph(arm, engine.slots, context, seed=0)
    for layer in engine.decoder.layers:
        layer.attention.cache.normal_()
    steps = {name: partial(_decode_graph, arm, batch, context) for name, arm in arms.items()}
    us = _interleave(steps, rounds)

    alone = {name: _sites_alone(arms[name], ops, batch, context) for name in ("off", "on")}
    sites = {name: median(samples) for name, samples in _interleave(alone, rounds).items()}
    return Step(arms["on"].subject(), batch, context, us, sites["off"], sites["on"])


def measure_overhead(engine: Engine, *, batch: int = 32, context: int = 1024) -> Overhead:
    """Served time per token beside the bare replay, and host time per step as the queue grows."""
    # One chunk enters a step, so with prompts of one chunk the batch is whole after `batch` steps.
    prompt = min(context, engine.chunk)
    output = batch + _STEPS
    _check(engine, batch, prompt + output)
    arm, random = engine.arm(), np.random.default_rng(0)
    prompts = random.integers(engine.vocab_size, size=(batch, prompt)).tolist()
    replies = arm.serve([Request(tokens, output) for tokens in prompts])
    whole_from = max(reply.times[1] for reply in replies)
    times = [moment for moment in replies[0].times if moment >= whole_from]

    middle = prompt + output // 2
    replay = _interleave({"off": partial(_decode_graph, arm, batch, middle)}, _STEPS)["off"]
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


def _decode_graph(arm: Arm, batch: int, context: int, seed: int) -> Graph:
    """Each round draws new tokens, the same for every arm.

    Rounding sends a few tokens to other experts in each arm. On fixed tokens that would be a bias.
    """
    runner = arm.runner
    runner.decode(list(range(batch)), [context - 1] * batch)
    generator = torch.Generator(runner.device).manual_seed(seed)
    runner.latest.random_(arm.engine.vocab_size, generator=generator)
    return runner.decode_graph(batch)


def _sites_alone(arm: Arm, ops: Ops, batch: int, context: int) -> Prepare:
    """A graph of only the work that `ops` replace, as this arm does it, on a step's tensors."""
    engine, switches = arm.engine, Switches(arm.switches.ops, traced=ops)
    slots = torch.arange(round_up(batch, engine.row_multiple), device=engine.device) % batch
    step = Batch(slots * 0 + context - 1, slots, engine.decoder.slot_rows, decode=True)
    engine.decoder.hidden(arm.runner.latest[slots], step, switches)
    graph = Graph(lambda: [site() for site in switches.trace], Counter())
    return lambda _: graph


def _interleave(arms: Mapping[str, Prepare], rounds: int) -> dict[str, list[float]]:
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
