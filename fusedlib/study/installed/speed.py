"""Timing an installed engine's arms in turn, on the same running requests."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch.profiler import ProfilerActivity, profile
from vllm.model_executor.layers.fused_moe.fused_moe import get_moe_configs

from fusedlib.errors import Unavailable
from fusedlib.evidence.served import one_layer
from fusedlib.evidence.served_records import ServedStep
from fusedlib.models import Model
from fusedlib.models.traffic import step_bytes
from fusedlib.plugins.vllm.adapter import router_of
from fusedlib.plugins.vllm.decode import text_model, without_graphs
from fusedlib.study.benchmarks.timing import in_turn
from fusedlib.study.gpu_lock import gpu_turn
from fusedlib.study.installed.arms import Arms
from fusedlib.study.installed.options import ARMS, SETTLING_STEPS, TIMED_STEPS, EngineOptions, Load

SPARE_STEPS = 64
"""Tokens that a sequence may gain before its batch is timed, while the others prefill."""

_PROMPTS = 4
"""For TTFT, in each round and arm. A prefill mostly waits for the host, whose speed varies."""

_SKEW = 0.5
"""The log-normal spread of the factors on a router's rows. A longer row wins more often."""


def time_load(arms: Arms, model: Model, load: Load, options: EngineOptions) -> ServedStep:
    us: dict[str, list[float]] = {arm: [] for arm in ARMS}
    with ExitStack() as stack:
        with gpu_turn(timed=False):
            stack.enter_context(_skewed(arms, load.skewed))
            stack.enter_context(_decoding(arms, load, options))
            experts = _distinct_experts(arms, load.batch)
        with gpu_turn(timed=True):
            for arm in in_turn(list(ARMS), options.rounds):
                arms.use(arm)
                _steps(arms, load.batch, SETTLING_STEPS)
                start = time.perf_counter()
                _steps(arms, load.batch, TIMED_STEPS)
                us[arm].append(round((time.perf_counter() - start) * 1e6 / TIMED_STEPS, 1))
            replay_us = _replays(arms, load.batch, options.rounds)
    context, padded = round(fmean(load.contexts)), arms.descriptor(load.batch).num_tokens
    return ServedStep(
        load.batch, context, us, replay_us, _step_bytes(arms, model, load, experts), experts,
        load[1:3] if load.longest > load.shortest else None, load.skewed,
        arms.decode.chain.launches.get(padded) if arms.decode else None,
    )  # fmt: skip


def cache_bytes(model: Model, context: int, tokens: int, itemsize: int = 2) -> int:
    """What a step of so many tokens moves of one request's KV cache and recurrent state."""
    return step_bytes(model, 1, context, cache_itemsize=itemsize, tokens=tokens)["attention"]


def _step_bytes(arms: Arms, model: Model, load: Load, experts: float | None) -> int:
    """From the tensors that vLLM holds. Of the embedding, a step reads only a row a sequence."""
    runner, text = arms.runner, text_model(arms.runner.get_model())
    weights = text.lm_head.weight.nbytes + sum(
        p.nbytes * (experts / len(p) if experts and ".routed_experts.w" in name and p.dim() else 1)
        for name, p in text.model.layers.named_parameters()
    )
    itemsize = 1 if "fp8" in runner.cache_config.cache_dtype else runner.dtype.itemsize
    caches = (cache_bytes(model, n, runner.decode_query_len, itemsize) for n in load.contexts)
    return round(weights + sum(caches))


def time_first_token(arms: Arms, options: EngineOptions) -> dict[str, list[float]]:
    """Milliseconds for one prompt, which is new each time so that no prefix is cached."""
    random = np.random.default_rng([options.seed, 0])

    def once() -> float:
        prompt = _tokens(arms, random, options.context)
        start = time.perf_counter()
        arms.generate([prompt], 1)
        return round((time.perf_counter() - start) * 1e3, 3)

    ms: dict[str, list[float]] = {arm: [] for arm in ARMS}
    with gpu_turn(timed=False):
        once()  # compiles for this length
    with gpu_turn(timed=True):
        once()
        for arm in in_turn(list(ARMS), _PROMPTS * options.rounds):
            arms.use(arm)
            ms[arm].append(once())
    return ms


def trace(arms: Arms, arm: str, options: EngineOptions, path: Path) -> list[Any]:
    """Save a profile of a few steps of the first batch, and return one layer's kernels."""
    load = options.loads[0]
    with ExitStack() as stack:
        with gpu_turn(timed=False):
            stack.enter_context(_decoding(arms, load, options))
        with gpu_turn(timed=True):
            arms.use(arm)
            _steps(arms, load.batch, SETTLING_STEPS)
            with profile(activities=[ProfilerActivity.CUDA]) as profiler:
                _steps(arms, load.batch, 6)
    events = (event for event in profiler.events() if event.device_type.name == "CUDA")
    kernels = [(event.name, event.time_range.start, event.time_range.end) for event in events]
    profiler.export_chrome_trace(str(path))
    layers = arms.runner.model_config.hf_text_config.num_hidden_layers
    return one_layer(kernels, layers)


def tuned_moe(arms: Arms) -> bool | None:
    """Whether vLLM's Triton experts found a tuned file for this model and GPU."""
    for module in _moe_modules(arms)[:1]:
        routed = module.experts.routed_experts
        method = routed.quant_method
        if method.experts_cls.__name__ == "TritonExperts" and routed.w2_weight.is_cuda:
            config, (experts, _, width) = method.moe_quant_config, routed.w2_weight.shape
            dtype = config.config_name(arms.runner.model_config.dtype)
            return bool(get_moe_configs(experts, width, dtype, *(config.block_shape or (0, 0))))
    return None


@contextmanager
def _decoding(arms: Arms, load: Load, options: EngineOptions) -> Iterator[None]:
    """Prefill the batch, so that its contexts are the load's halfway through the timed steps."""
    prompts = [
        _tokens(arms, np.random.default_rng([options.seed, 1, index]), context - options.steps // 2)
        for index, context in enumerate(load.contexts)
    ]
    arms.use("off")
    with arms.requests(prompts, options.steps + SPARE_STEPS):
        while arms.step() < load.batch:
            pass
        yield


def _tokens(arms: Arms, random: np.random.Generator, length: int) -> list[int]:
    return random.integers(arms.runner.model_config.get_vocab_size(), size=length).tolist()


def _steps(arms: Arms, batch: int, steps: int) -> None:
    for _ in range(steps):
        if (decoded := arms.step()) != batch:
            raise Unavailable(f"vLLM decoded only {decoded} of {batch} requests in a timed step")


def _replays(arms: Arms, batch: int, rounds: int) -> dict[str, list[float]]:
    """The engine's input buffers still hold its last step, so a replay repeats that step."""
    if (key := arms.descriptor(batch)) not in arms.graphs["off"]:
        return {}
    events: dict[str, list[Any]] = {arm: [] for arm in ARMS}
    torch.cuda.synchronize()
    for arm in in_turn(list(ARMS), rounds):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        arms.graphs[arm][key].replay()  # keeps the GPU busy while the host submits the next
        start.record()
        arms.graphs[arm][key].replay()
        end.record()
        events[arm].append((start, end))
    torch.cuda.synchronize()
    return {arm: [round(1e3 * a.elapsed_time(b), 1) for a, b in e] for arm, e in events.items()}


def _moe_modules(arms: Arms) -> list[Any]:
    modules = arms.runner.get_model().modules()
    return [module for module in modules if hasattr(getattr(module, "experts", None), "router")]


def _distinct_experts(arms: Arms, batch: int) -> float | None:
    """The mean over the layers, from vLLM's own routers in a few steps outside its graphs."""
    if not (modules := _moe_modules(arms)):
        return None
    _steps(arms, batch, SETTLING_STEPS)
    chosen: list[torch.Tensor] = []
    tokens = batch * arms.runner.decode_query_len

    def from_logits(prepare: Any, top_k: int, logits: torch.Tensor) -> Any:
        chosen.append(logits[:tokens].topk(top_k).indices)
        return prepare(logits)

    with ExitStack() as stack:
        stack.enter_context(without_graphs(arms.runner))
        for module in modules:
            router = module.experts.router
            if module.experts.is_monolithic:  # gpt-oss's kernel takes the top logits by itself
                hook = partial(from_logits, router.prepare_monolithic_logits, router.top_k)
                stack.enter_context(patch.object(router, "prepare_monolithic_logits", hook))
            else:
                router.set_capture_fn(lambda ids: chosen.append(ids[:tokens].clone()))
                stack.callback(router.set_capture_fn, None)
        _steps(arms, batch, 3)
    return round(fmean(len(ids.unique()) for ids in chosen), 1) if chosen else None


@contextmanager
def _skewed(arms: Arms, skewed: bool) -> Iterator[None]:
    """Scale the routers' rows in place, which both arms' graphs then read."""
    routers = [router_of(module).weight.data for module in _moe_modules(arms) if skewed]
    if skewed and not routers:
        raise Unavailable("the model has no router to skew")
    saved, random = [router.clone() for router in routers], torch.Generator().manual_seed(0)
    try:
        for router in routers:
            router *= torch.randn(len(router), 1, generator=random).mul(_SKEW).exp().to(router)
        yield
    finally:
        for router, before in zip(routers, saved, strict=True):
            router.copy_(before)
