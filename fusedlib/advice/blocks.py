"""Which of a model's blocks the plugins take, as far as its config can tell."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import NamedTuple

from fusedlib.errors import FusedlibError, Unavailable
from fusedlib.models import Model
from fusedlib.models.quantization import quantization
from fusedlib.plugins import rules

ATTENTION, DELTA, MLP, MOE = "attention", "Gated DeltaNet", "MLP", "MoE"
NAMES = {"vllm": "vLLM", "sglang": "SGLang"}
_GELU = "gelu_pytorch_tanh"
_UNREADABLE = (
    "its weights are {} ({}), not 16-bit or FP8 with tensor, channel or 128 x 128 block scales"
)


class Blocks(NamedTuple):
    """The blocks of one kind that share a fate."""

    kind: str
    layers: int
    left: str | None
    """Why they stay the engine's; None if `decode_layer` takes them."""


def refusal(model: Model, engine: str, tokens: int = 1) -> str | None:
    """Why this engine's plugin would refuse to start with `decode_layer`."""
    float16 = "float16" in (model.config.get("dtype"), model.config.get("torch_dtype"))
    config = SimpleNamespace(**{**model.written, "model_type": model.config.get("model_type")})
    try:
        rules.check_model(config, float16, NAMES[engine])
        rules.check_features(rules.unserved_drafts(tokens - 1, NAMES[engine]))
        # The plugin sees this only in the loaded layers, whose norms hold the all-reduces.
        split = model.ranks > 1 and model.delta
        rules.check_features({"Gated DeltaNet layers under tensor parallelism": split})
    except Unavailable as error:
        return str(error).removeprefix(str(rules.refusal("")))
    found = blocks(model, engine)
    return found[-1].left if all(group.left for group in found) else None


def refused_images(model: Model) -> str | None:
    """What vLLM's plugin refuses of a multimodal model on the default settings."""
    bidirectional = model.config.get("is_mm_prefix_lm", model.config.get("model_type") == "gemma3")
    return _first(rules.unserved_images(bidirectional, attention=None))


def blocks(model: Model, engine: str) -> list[Blocks]:
    stored = quantization(model.config, model.source)
    gpt_oss = model.kind == "gpt_oss"
    geglu = model.kind == "gemma3_text" and model.written.get("hidden_activation", _GELU) == _GELU
    counts: Counter[tuple[str, str | None]] = Counter()
    soft_cap = model.written.get("attn_logit_softcapping")
    for index, layer in enumerate(model.layers):
        windowed = layer.attention == "sliding_attention"
        attention = {
            "it is MLA, not grouped-query attention": model.latents,
            **rules.attention_obstacles(NAMES[engine], model.heads.width, windowed, soft_cap),
        }
        mlp = {"its activation is not plain SwiGLU": not (model.swiglu or gpt_oss or geglu)}
        first = ATTENTION, "self_attn.o_proj", attention
        if layer.attention == "linear_attention":
            first = DELTA, "linear_attn.out_proj", {}
        second = (MOE, "mlp.experts", mlp) if layer.routed else (MLP, "mlp.down_proj", mlp)
        for kind, module, obstacles in first, second:
            left = _first(obstacles)
            if stored and stored.covers(f"model.layers.{index}.{module}"):
                readable = stored.scaling or (stored.method == "mxfp4" and gpt_oss and kind == MOE)
                left = left if readable else _UNREADABLE.format(stored.format, stored.method)
            counts[kind, left] += 1
    return [Blocks(kind, layers, left) for (kind, left), layers in counts.items()]


def limit(model: Model, found: Sequence[Blocks]) -> int:
    """The most tokens in a step that the plugin would take, given what `blocks` found."""
    if any(group.kind == MOE and not group.left for group in found):
        return rules.batch_limit(model.experts, model.top_k)
    return rules.batch_limit() if found else 0


def _first(reasons: Mapping[str, object]) -> str | None:
    return next((reason for reason, holds in reasons.items() if holds), None)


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
