"""Which of a model's blocks the plugins take, as far as its config can tell."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import NamedTuple

from fusedlib.errors import FusedlibError, Unavailable
from fusedlib.models import Model
from fusedlib.models.quantization import quantization
from fusedlib.plugins import rules

ATTENTION, DELTA, MLP, MOE = "attention", "Gated DeltaNet", "MLP", "MoE"


class Blocks(NamedTuple):
    """The blocks of one kind that share a fate."""

    kind: str
    layers: int
    left: str | None
    """Why they stay the engine's; None if `decode_layer` takes them."""


def refusal(model: Model) -> str | None:
    """Why the plugins would refuse to start with `decode_layer`."""
    float16 = "float16" in (model.config.get("dtype"), model.config.get("torch_dtype"))
    kind = model.config.get("model_type")
    try:
        rules.check_model(SimpleNamespace(**{**model.written, "model_type": kind}), float16)
    except Unavailable as error:
        return str(error).removeprefix(str(rules.refusal("")))
    found = blocks(model)
    return found[-1].left if all(group.left for group in found) else None


def blocks(model: Model) -> list[Blocks]:
    stored = quantization(model.config, model.source)
    counts: dict[tuple[str, str | None], int] = {}
    for index, layer in enumerate(model.layers):
        attention = {
            "it is MLA, not grouped-query attention": model.latents,
            "it has a sliding window": layer.attention == "sliding_attention",
            f"its heads have {model.heads.width} channels": not 16 <= model.heads.width <= 256,
        }
        mlp = {"its activation is not plain SwiGLU": not model.swiglu}
        second = (MOE, "mlp.experts", mlp) if layer.routed else (MLP, "mlp.down_proj", mlp)
        first = ATTENTION, "self_attn.o_proj", attention
        if layer.attention == "linear_attention":
            first = DELTA, "linear_attn.out_proj", {}
        for kind, module, obstacles in first, second:
            left = next((reason for reason, holds in obstacles.items() if holds), None)
            if stored and not stored.scaling and stored.covers(f"model.layers.{index}.{module}"):
                left = (
                    f"its weights are {stored.format} ({stored.method}), not 16-bit or FP8 "
                    "with tensor, channel or 128 x 128 block scales"
                )
            counts[kind, left] = counts.get((kind, left), 0) + 1
    return [Blocks(kind, layers, left) for (kind, left), layers in counts.items()]


def single_fusions(model: Model) -> dict[str, str | None]:
    """For each single fusion, why the model has no place for it, or may have none."""

    def unquantised() -> str | None:
        stored = quantization(model.config, model.source)
        return None if stored and stored.format == "fp8" else "its linear layers are not FP8"

    latent = model.latents and model.get("q_lora_rank")
    reasons: dict[str, Callable[[], object]] = {
        "rms_norm_quant": unquantised,
        "rope": lambda: not model.rotary,
        "qk_norm_rope": lambda: not model.qk_norm and "its heads have no norm",
        "grouped_topk": lambda: not model.routing,
        "mla_norm_quant": lambda: unquantised() if latent else "it has no MLA with a query latent",
    }
    found = {}
    for name, reason in reasons.items():
        try:
            found[name] = f"no: {why}" if (why := reason()) else None
        except FusedlibError as error:
            why = str(error).removeprefix(model.source).split("): ", 1)[-1].lstrip(": ")
            found[name] = f"{'no' if why.startswith('it has no ') else 'not confirmed'}: {why}"
    return found
