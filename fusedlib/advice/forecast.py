"""Time per output token of a model that was never run, fitted to those that were.

A step takes its bytes over the bandwidth, plus costs that cannot be negative: a share of the
cache's and the experts' bytes, and a time for each block by its kind and the batch. Dense weights
cost no share, since a large GEMM reads as fast as a copy. A step never beats the host's loop.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cache, cached_property
from math import log2
from typing import NamedTuple

import numpy as np

from fusedlib.advice.blocks import ATTENTION, DELTA, MOE, blocks, refusal
from fusedlib.evidence.served import ServedPoint
from fusedlib.models import Model, model_names, step_bytes
from fusedlib.models.quantization import quantization
from fusedlib.plugins.rules import batch_limit

FEWEST_MODELS = 3
_HOST_BOUND = 1.3
"""A step this many times as long as its graph and its output head waits for the host."""
_RIDGE = 0.03
"""Of fits that are about as good, take the one that spreads the time over more of its terms."""


class Shape:
    """What a forecast needs of a model in an engine, whose steps have `tokens` of each request."""

    def __init__(self, model: Model, engine: str, tokens: int = 1) -> None:
        self.model, self.tokens = model, tokens
        stored = quantization(model.config, model.source)
        self.scaling = stored and stored.scaling
        self.blocks = [] if refusal(model, engine, tokens) else blocks(model, engine)
        moe = any(group.kind == MOE and not group.left for group in self.blocks)
        self.limit = batch_limit(moe) if self.blocks else 0
        self.stored = stored and stored.format

    @cached_property
    def kinds(self) -> list[str]:
        """What the model has that runs on kernels of its own, whose cost no other model shows."""
        model = self.model
        found = {
            "verify step": self.tokens > 1,
            DELTA: model.delta,
            "MLA": model.latents,
            f"model with {self.stored} weights": self.stored not in (None, "fp8"),
            "sliding window": any(layer.attention == "sliding_attention" for layer in model.layers),
            "attention sink": model.sinks,
            "activation other than SwiGLU": not model.swiglu,
            MOE: model.experts,
        }
        return [kind for kind, present in found.items() if present]

    @cached_property
    def identity(self) -> tuple[object, ...]:
        """Equal for two configs whose steps launch the same kernels on the same sizes."""
        sizes = step_bytes(self.model, 2, 2**20).values()
        return self.model.kind, self.model.ranks, self.tokens, self.scaling, *self.blocks, *sizes


class Work(NamedTuple):
    """A step's floor in µs, and its terms in the blocks that fusedlib takes and in the others."""

    floor: float
    taken: Counter[str]
    left: Counter[str]


def work(
    shape: Shape, batch: int, context: int, bandwidth: float, experts: float | None = None
) -> Work:
    sizes = step_bytes(shape.model, batch, context, experts, tokens=shape.tokens)
    us = {kind: size / bandwidth for kind, size in sizes.items()}
    taken, left = Counter[str](), Counter[str]()
    total = len(shape.model.layers)
    routed = sum(group.layers for group in shape.blocks if group.kind == MOE)
    for kind, layers, reason in shape.blocks:
        terms: dict[str, float] = {"block": layers, "block, for each sequence": layers * batch}
        terms["block, for each doubling of the batch"] = layers * log2(batch)
        terms["FP8 block"] = layers * bool(shape.scaling)
        if shape.scaling in ("tensor", "channel"):  # vLLM has other GEMMs for these
            terms["FP8 block without block scales, for each sequence"] = layers * batch
        if kind in (ATTENTION, DELTA):
            terms["cache bytes"] = us["attention"] * layers / total
        if kind == MOE:
            terms["MoE block"] = layers
            terms["MoE block, for each doubling of the batch"] = layers * log2(batch)
            terms["expert bytes"] = us["experts"] * layers / routed
        (left if reason else taken).update(terms)
    return Work(sum(us.values()), +taken, +left)


class Sample(NamedTuple):
    point: ServedPoint
    shape: Shape
    work: Work
    stock: float
    ours: float
    outside_graph: float
    """The floor of the output head, which the graph's replay leaves out."""

    @property
    def name(self) -> str:
        return self.point.served.subject.model

    @property
    def chained(self) -> bool:
        return self.point.step.launches is not None

    def waits(self, arm: str) -> bool:
        step = self.point.step
        replay = step.replay_us.get(arm)
        busy = replay and np.median(replay) + self.outside_graph
        return bool(busy and np.median(step.us[arm]) > _HOST_BOUND * busy)


def samples(points: Iterable[ServedPoint]) -> list[Sample]:
    """The plain points of whole models whose configs are in data/models."""
    found, names = [], model_names()
    for point in points:
        step, bandwidth = point.step, point.served.copy_bytes_per_us
        if point.plain and bandwidth and point.served.subject.model in names:
            shape = _carried(point.served.subject.model, point.served.engine.split()[0])
            sized = work(shape, step.batch, step.context, bandwidth, step.experts)
            stock, ours = (float(np.median(step.us[arm])) for arm in ("off", "on"))
            head = step_bytes(shape.model, 1, 1)["head"] / bandwidth
            found.append(Sample(point, shape, sized, stock, ours, head))
    return found


@cache
def _carried(name: str, engine: str) -> Shape:
    return Shape(Model(name), engine)


class Fit:
    """The costs of both arms, from one engine on one GPU."""

    def __init__(self, recorded: Sequence[Sample]) -> None:
        self.stock = _costs(
            [
                (s.work.taken + s.work.left, s.work.floor, s.stock)
                for s in recorded
                if not s.waits("off")
            ]
        )
        fitted = [s for s in recorded if s.chained and not s.waits("on")]
        self.ours = _costs(
            [(s.work.taken, s.work.floor + _price(self.stock, s.work.left), s.ours) for s in fitted]
        )
        self.host = min((s.ours for s in recorded if s.waits("on")), default=0.0)
        self.kinds = {kind for sample in fitted for kind in sample.shape.kinds}

    def lacks(self, shape: Shape) -> str | None:
        """A part of this model that no recorded model has, and that rules a forecast out."""
        missing = (kind for kind in shape.kinds if kind not in self.kinds)
        return next(missing, None) if self.ours else "step on our kernels"

    def __call__(self, step: Work) -> tuple[float, float]:
        """Stock and with fusedlib."""
        shared = step.floor + _price(self.stock, step.left)
        stock, ours = (shared + _price(costs, step.taken) for costs in (self.stock, self.ours))
        return max(stock, self.host), max(ours, self.host)


def _price(costs: dict[str, float], terms: Counter[str]) -> float:
    return sum(costs.get(name, 0) * amount for name, amount in terms.items())


def _costs(rows: Sequence[tuple[Counter[str], float, float]]) -> dict[str, float]:
    """Least relative squares over rows of terms, time already explained and time measured."""
    from scipy.optimize import nnls

    if not (names := sorted({name for terms, _, _ in rows for name in terms})):
        return {}
    matrix = np.array([[terms[name] / time for name in names] for terms, _, time in rows])
    excess = [1 - explained / time for _, explained, time in rows]
    scales = matrix.max(0)
    damped = np.vstack([matrix / scales, _RIDGE * np.eye(len(names))])
    found, _ = nnls(damped, np.pad(excess, (0, len(names))))
    return dict(zip(names, (found / scales).tolist(), strict=True))


class LeftOut(NamedTuple):
    """A recorded speed-up, and its forecast from the other models alone."""

    model: str
    batch: int
    context: int
    measured: float
    forecast: float | None

    @property
    def error(self) -> float | None:
        return self.forecast and self.forecast / self.measured - 1


def leave_one_out(recorded: Sequence[Sample]) -> list[LeftOut]:
    """Like a user's forecast, each knows only the config, and so assumes uniform routing."""
    rows = []
    for name in dict.fromkeys(sample.name for sample in recorded):
        fit = Fit([sample for sample in recorded if sample.name != name])
        for sample in (s for s in recorded if s.name == name and s.chained):
            step, bandwidth = sample.point.step, sample.point.served.copy_bytes_per_us or 1
            stock, ours = fit(work(sample.shape, step.batch, step.context, bandwidth))
            forecast = None if fit.lacks(sample.shape) else stock / ours
            rows.append(
                LeftOut(name, step.batch, step.context, sample.stock / sample.ours, forecast)
            )
    return rows
