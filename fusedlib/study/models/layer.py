"""The study "decode_layer": layers that are one chain of our kernels, against the peers' best."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial
from statistics import median
from typing import Any

import torch

from fusedlib.engine import Engine, model_config, model_names
from fusedlib.engine.ops import GLUE
from fusedlib.evidence.model_records import FLASH_ARMS, Logits, Step
from fusedlib.fusions.fusion import nbytes
from fusedlib.ops.experts.cases import experts_in_use
from fusedlib.study.benchmarks.timing import copy_bandwidth
from fusedlib.study.models.logits import measure_against_float32
from fusedlib.study.models.model import STEP_CONTEXT, ModelMeasurement, named_model
from fusedlib.study.step import Prepare, StepTimer, alone, decode_batch, interleave, off_and_on

BATCHES = (1, 8, 32)
LARGE_BATCHES = (64, 128, 256)
"""Timed on a model cut to CUT_LAYERS, with LARGE_CONTEXT tokens a sequence, so that they fit."""
LARGE_CONTEXT = 256
CUT_LAYERS = 8
FLOAT32_LAYERS = 4
ROUNDS = 20


class LayerStudy(ModelMeasurement):
    """Its steps add the fusions between the GEMMs one at a time, and then the blocks.

    Its logits come from decode steps, and are compared with a float32 model's.
    """

    @cached_property
    def _step_timers(self) -> list[StepTimer]:
        """Decode steps with a waterfall, then large batches and a prefill chunk without."""
        engine, arms = self.speed_engine, self._speed_arms
        ops = self._on(engine, "auto")
        glue = [name for name in GLUE if engine.suits(name)]
        stages = {
            f"+{name}": engine.arm({n: ops[n] for n in glue[: index + 1]}, best_peers=True)
            for index, name in enumerate(glue)
        }
        with_flash = partial(engine.arm, best_peers=True, attention="flash")
        stages |= dict(zip(FLASH_ARMS, (with_flash(), with_flash(ops)), strict=True))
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
        bandwidth = copy_bandwidth(7)
        for step, parts in zip(steps, floors, strict=False):
            weights_us = _weight_bytes(self.speed_engine, step.batch) / bandwidth
            measured = {name: median(us) for name, us in parts.items()}
            yield replace(step, floor_us={"weights": weights_us, **measured})
        yield from steps[len(floors) :]

    def _logits(self) -> Iterator[Logits]:
        options = self.options
        build = partial(self._cut, options.accuracy_model, FLOAT32_LAYERS, slots=1, context=2048)
        engine = build()
        prompts, tokens = (4, 9) if engine.device.type == "cpu" else (32, 64)
        # The interpreter takes minutes for a real model's token, so a CPU must ask for it by name.
        ops = self._on(engine, "auto")
        arms = off_and_on(engine, ops)
        yield measure_against_float32(
            build(quant=None, dtype=torch.float32), arms["on"], arms["off"],
            prompts=options.logit_prompts or prompts, tokens=options.logit_tokens or tokens,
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


def _weight_bytes(engine: Engine, batch: int) -> int:
    """What a step must read of the layers' projections, and of uniformly routed experts."""
    total = 0
    for layer in engine.decoder.layers:
        for block in filter(None, (layer.attention, layer.mlp)):
            total += nbytes(*block.input.weight[:2], *block.output.weight[:2])
        if routed := layer.experts:
            in_use = experts_in_use(batch, len(routed.down), routed.routing["top_k"])
            total += in_use * nbytes(routed.gate_up[0], routed.down[0])
    return total


def _unfusable(engine: Engine, batch: int) -> dict[str, Prepare]:
    """Graphs of the two parts of a step that every arm runs alike."""
    decoder, step = engine.decoder, decode_batch(engine, batch, STEP_CONTEXT)
    blocks, hidden = [layer.attention for layer in decoder.layers], decoder.embedding[:batch]
    q = hidden.new_empty(len(step.rows), blocks[0].heads, blocks[0].cache.keys.shape[2]).normal_()
    return {
        "attention": alone(lambda: [step.attend(b.cache, q, b.scale) for b in blocks]),
        "head": alone(lambda: decoder.scores(hidden).argmax(-1)),
    }
