"""The study "decode_layer": layers that are one chain of our kernels, against the peers' best."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial
from statistics import median
from typing import Any

import torch

from fusedlib.engine import Engine, model_config, model_names
from fusedlib.engine.linear import Fp8Linear
from fusedlib.errors import InputError
from fusedlib.evidence.model_records import FLASH_ARMS, Logits, Step
from fusedlib.ops.fp8_linear import KERNEL_TOKENS
from fusedlib.study.benchmarks.timing import copy_bandwidth
from fusedlib.study.models.logits import measure_against_float32
from fusedlib.study.models.model import STEP_CONTEXT, ModelStudy, named_model
from fusedlib.study.step import Prepare, StepTimer, alone, decode_batch, interleave, off_and_on

BATCHES = (1, 8, 32)
LARGE_BATCHES = (64, 128, 256)
"""Timed on a model cut to CUT_LAYERS, with LARGE_CONTEXT tokens a sequence, so that they fit."""
LARGE_CONTEXT = 256
CUT_LAYERS = 8
FLOAT32_LAYERS = 4
ROUNDS = 20


class LayerStudy(ModelStudy):
    """Its steps add one fusion at a time, and its logits are compared with a float32 model's."""

    @cached_property
    def _step_timers(self) -> list[StepTimer]:
        """Decode steps with a waterfall, then large batches and a prefill chunk without."""
        engine, arms = self.speed_engine, self._speed_arms
        ops = list(self._on(engine, "auto").items())
        stages = {
            f"+{name}": engine.arm(dict(ops[: index + 1]), best_peers=True)
            for index, (name, _) in enumerate(ops[:-1])
        }
        with_flash = partial(engine.arm, best_peers=True, attention="flash")
        stages |= dict(zip(FLASH_ARMS, (with_flash(), with_flash(dict(ops))), strict=True))
        timer = partial(StepTimer, sites=False)
        batches = sorted({min(batch, engine.slots) for batch in (*BATCHES, engine.slots)})
        timers = [timer(arms | stages, batch, STEP_CONTEXT) for batch in batches]
        self._unfusable = {batch: _unfusable(engine, batch) for batch in batches}

        name = self.options.speed_model
        wide = self._cut(name, CUT_LAYERS, slots=max(LARGE_BATCHES), context=LARGE_CONTEXT)
        wide_arms = off_and_on(wide, self._on(wide, "auto"))
        timers += [timer(wide_arms, batch, LARGE_CONTEXT) for batch in LARGE_BATCHES]
        return [*timers, timer(arms, 1, STEP_CONTEXT, prefill=True)]

    def _step(self) -> Iterator[Step]:
        steps = [timer.measure(ROUNDS) for timer in self._step_timers]
        floors = [interleave(parts, ROUNDS) for parts in self._unfusable.values()]
        # Last, since it can leave the GPU slow to start kernels, which would flatter the chain.
        weights_us = _weight_bytes(self.speed_engine) / copy_bandwidth(7)
        for step, parts in zip(steps, floors, strict=False):
            measured = {name: median(us) for name, us in parts.items()}
            yield replace(step, floor_us={"weights": weights_us, **measured})
        yield from steps[len(floors) :]

    def _logits(self) -> Iterator[Logits]:
        options = self.options
        build = partial(self._cut, options.accuracy_model, FLOAT32_LAYERS, slots=1, context=2048)
        engine = build()
        prompts, tokens = (4, 9) if engine.device.type == "cpu" else (32, KERNEL_TOKENS)
        if (tokens := options.logit_tokens or tokens) > KERNEL_TOKENS:
            raise InputError(f"logit_tokens: fp8_linear's kernel takes at most {KERNEL_TOKENS}")
        ops = self._on(engine, "triton")
        arms = off_and_on(engine, ops)
        yield measure_against_float32(
            build(quant=None, dtype=torch.float32), arms["on"], arms["off"],
            prompts=options.logit_prompts or prompts, tokens=tokens,
        )  # fmt: skip

    def _cut(self, name: str, most_layers: int, **settings: Any) -> Engine:
        """A seeded model keeps only its first layers; any other stays whole."""
        options = self.options
        chosen: dict[str, Any] = {key: getattr(options, key) for key in ("quant", "dtype", "seed")}
        if name in model_names():
            layers = options.layers or model_config(name).num_hidden_layers
            chosen["layers"] = min(layers, most_layers)
            chosen["tensor_parallel"] = options.tensor_parallel or 1
        return Engine(named_model(name), **chosen | settings)


def _weight_bytes(engine: Engine) -> int:
    """What a step must read of the dense FP8 layers, whatever its batch."""
    blocks = [b for layer in engine.decoder.layers for b in (layer.attention, layer.mlp) if b]
    linears = [x for b in blocks for x in (b.input, b.output) if isinstance(x, Fp8Linear)]
    return sum(tensor.nbytes for linear in linears for tensor in linear.stored)


def _unfusable(engine: Engine, batch: int) -> dict[str, Prepare]:
    """Graphs of the two parts of a step that every arm runs alike."""
    decoder, step = engine.decoder, decode_batch(engine, batch, STEP_CONTEXT)
    blocks, hidden = [layer.attention for layer in decoder.layers], decoder.embedding[:batch]
    q = hidden.new_empty(len(step.rows), blocks[0].heads, blocks[0].cache.keys.shape[2]).normal_()
    return {
        "attention": alone(lambda: [step.attend(b.cache, q, b.scale, "triton") for b in blocks]),
        "head": alone(lambda: decoder.scores(hidden).argmax(-1)),
    }
