"""Time per output token of a model that was never run, fitted to those that were.

A step takes its bytes over the bandwidth, plus costs that cannot be negative, most of them a time
for each block. A block that fusedlib leaves keeps stock's costs. No step beats the host's loop.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from fusedlib.advice.blocks import ATTENTION, DELTA, MLP, MOE, blocks, limit, refusal
from fusedlib.evidence.served import ServedPoint
from fusedlib.evidence.served_records import verifying
from fusedlib.limits import GEMV_TOKENS
from fusedlib.models import Model, model_names, step_bytes
from fusedlib.models.quantization import quantization

FEWEST_MODELS = 3
_HOST_BOUND = 1.1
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
        self.stored = stored and stored.format
        self.limit = limit(model, self.blocks)

    @cached_property
    def kinds(self) -> list[str]:
        """What the model has that runs on kernels of its own, whose cost no other model shows."""
        model = self.model
        found = {
            "verify step": self.tokens > 1,
            DELTA: model.delta,
            f"model with {self.stored} weights": self.stored not in (None, "fp8"),
            "sliding window": any(layer.attention == "sliding_attention" for layer in model.layers),
            "attention sink": model.sinks,
            "activation other than SwiGLU": not model.swiglu,
            MOE: model.experts,
        }
        return [kind for kind, present in found.items() if present]

    @property
    def traits(self) -> list[str]:
        """Its kinds, and what has launch rules of its own but no cost of its own."""
        return self.kinds + ["16-bit experts"] * bool(self.model.experts and not self.stored)

    @cached_property
    def identity(self) -> tuple[object, ...]:
        """Equal for two configs whose steps launch the same kernels on the same sizes."""
        sizes = step_bytes(self.model, 2, 2**20).values()
        return self.model.kind, self.model.ranks, self.tokens, self.scaling, *self.blocks, *sizes


class Work(NamedTuple):
    """A step's floor in µs, and the amount of each term that has a cost."""

    floor: float
    stock: Counter[str]
    """Of all blocks, on the engine's kernels."""
    left: Counter[str]
    """The part of that in the blocks that fusedlib leaves."""
    ours: Counter[str]
    """Of the blocks that it takes, on its kernels."""


def work(
    shape: Shape, batch: int, context: int, bandwidth: float, experts: float | None = None
) -> Work:
    """Terms are counts of blocks, but those that name bytes are in µs at the bandwidth."""
    sizes = step_bytes(shape.model, batch, context, experts, tokens=shape.tokens)
    us = {kind: size / bandwidth for kind, size in sizes.items()}
    step = Work(sum(us.values()), Counter(), Counter(), Counter())
    total, tokens, fp8 = len(shape.model.layers), batch * shape.tokens, bool(shape.scaling)
    routed = sum(group.layers for group in shape.blocks if group.kind == MOE)
    tiled, mxfp4 = 1 < tokens <= GEMV_TOKENS, shape.stored == "mxfp4"
    for kind, layers, reason in shape.blocks:
        cache = us["attention"] * layers / total * (kind in (ATTENTION, DELTA))
        chosen = us["experts"] * layers / routed if kind == MOE else 0
        # These come with dynamic activation scales, whose reductions stock cannot fuse away.
        dynamic = layers * fp8 * (shape.scaling != "tensor")
        stock = {
            "block": layers,
            "block, for each token": layers * tokens,
            "FP8 block with channel or block scales": dynamic,
            "FP8 MLP with those scales, for each token": dynamic * tokens * (kind == MLP),
            "MoE block": layers * (kind == MOE),
            "expert bytes": chosen,
            "MLA block": layers * (kind == ATTENTION and bool(shape.model.latents)),
            "MXFP4 block": layers * (mxfp4 and kind == MOE),
            "MXFP4 expert bytes": chosen * mxfp4,
            "cache bytes": cache,
        }
        ours = {
            "block": layers,
            "FP8 MLP": layers * fp8 * (kind == MLP),
            "MoE block": layers * (kind == MOE),
            f"block at 2 to {GEMV_TOKENS} tokens": layers * tiled,
            f"block above {GEMV_TOKENS} tokens": layers * (tokens > GEMV_TOKENS),
            "expert bytes, for each token": chosen * tokens,
            "Gated DeltaNet block": layers * (kind == DELTA),
            "Gated DeltaNet block, for each token": layers * tokens * (kind == DELTA),
            "MXFP4 expert bytes": chosen * mxfp4,
            "cache bytes": cache,
        }
        step.stock.update(stock)
        (step.left if reason else step.ours).update(stock if reason else ours)
    return Work(step.floor, +step.stock, +step.left, +step.ours)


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
    def device(self) -> str:
        return self.point.run.environment.device

    @property
    def chained(self) -> bool:
        return self.point.step.launches is not None

    def busy(self, arm: str) -> float:
        """The step's time; or if it waits for the host, that of its graph and its output head."""
        step = self.point.step
        whole, replay = float(np.median(step.us[arm])), step.replay_us.get(arm)
        kernels = float(np.median(replay)) + self.outside_graph if replay else whole
        return kernels if whole > _HOST_BOUND * kernels else whole


def samples(points: Iterable[ServedPoint], tokens: int = 1) -> list[Sample]:
    """The plain points of whole models in data/models, with so many tokens of each request."""
    suffix = f" ({verifying(tokens)})" * (tokens > 1)
    found, names = [], {name + suffix: name for name in model_names()}
    for point in points:
        step, bandwidth = point.step, point.served.copy_bytes_per_us
        if point.plain and bandwidth and (name := names.get(point.served.subject.model)):
            shape = _carried(name, point.served.engine.split()[0], tokens)
            sized = work(shape, step.batch, step.context, bandwidth, step.experts)
            stock, ours = (float(np.median(step.us[arm])) for arm in ("off", "on"))
            head = step_bytes(shape.model, 1, 1)["head"] / bandwidth
            found.append(Sample(point, shape, sized, stock, ours, head))
    return found


def names(recorded: Iterable[Sample]) -> list[str]:
    return sorted({sample.name for sample in recorded})


def _current(recorded: Sequence[Sample]) -> Sequence[Sample]:
    """Those that timed today's kernels, or all if too few models did."""
    fresh = [sample for sample in recorded if not sample.point.run.stale]
    return fresh if len(names(fresh)) >= FEWEST_MODELS else recorded


@cache
def _carried(name: str, engine: str, tokens: int) -> Shape:
    return Shape(Model(name), engine, tokens)


class Fit:
    """The costs of both arms, from one engine on one GPU. A stale run still shows stock's."""

    def __init__(self, recorded: Sequence[Sample]) -> None:
        self.fitted = [sample for sample in _current(recorded) if sample.chained]
        self.stock = _costs(
            [(s.work.stock, s.work.floor, s.busy("off")) for s in recorded if s.chained]
        )
        self.ours = _costs(
            [
                (s.work.ours, s.work.floor + _price(self.stock, s.work.left), s.busy("on"))
                for s in self.fitted
            ]
        )
        self.host = min((s.ours for s in recorded if s.busy("on") < s.ours), default=0.0)

    def lacks(self, shape: Shape) -> str | None:
        """A part of this model that no recorded model has, and that rules a forecast out."""
        missing = (kind for kind in shape.kinds if not self._models_with(kind))
        return next(missing, None) if self.ours else "step on our kernels"

    def untested(self, shape: Shape) -> list[str]:
        """What this model has that at most one recorded model has, so that no other tested it."""
        return [trait for trait in shape.traits if self._models_with(trait) < 2]

    def _models_with(self, trait: str) -> int:
        return len(names(sample for sample in self.fitted if trait in sample.shape.traits))

    def __call__(self, step: Work) -> tuple[float, float]:
        """Stock and with fusedlib."""
        stock = step.floor + _price(self.stock, step.stock)
        ours = step.floor + _price(self.stock, step.left) + _price(self.ours, step.ours)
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
    device: str
    batch: int
    context: int
    measured: float
    forecast: float | None

    @property
    def error(self) -> float | None:
        return self.forecast and self.forecast / self.measured - 1


def leave_one_out(tested: Sequence[Sample], taught: Sequence[Sample]) -> list[LeftOut]:
    """Like a user's forecast, each knows only the config, and so assumes uniform routing."""
    rows = []
    for name in dict.fromkeys(sample.name for sample in tested):
        fit = Fit([sample for sample in taught if sample.name != name])
        for sample in (s for s in tested if s.name == name and s.chained):
            step, bandwidth = sample.point.step, sample.point.served.copy_bytes_per_us or 1
            stock, ours = fit(work(sample.shape, step.batch, step.context, bandwidth))
            forecast = None if fit.lacks(sample.shape) else stock / ours
            where = sample.device, step.batch, step.context
            rows.append(LeftOut(name, *where, sample.point.speedup.value, forecast))
    return rows
