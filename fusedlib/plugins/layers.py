"""What the vLLM and SGLang plugins share: hooking the layers of a loaded model.

Hooks go on instances, so an engine's choice of class, platform method or compile mode cannot
route around them.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import Tensor, nn

from fusedlib.ops.mla_norm_quant import mla_norm_quant
from fusedlib.plugins.sites import Left, Report, Site
from fusedlib.plugins.switches import Switches
from fusedlib.reference.formats import Quantized

Hook = Callable[[Any, str], bool]
"""Hooks a module for a back end, raises Left, or returns False if the module is no site."""


class Slot:
    """Holds a result from the launch that makes it until the layer that would have made it."""

    value: Any = None

    def take(self) -> Any:
        value, self.value = self.value, None
        return value


def hook_model(model: nn.Module, hooks: Mapping[str, Hook], switches: Switches) -> Report:
    report = Report()
    for fusion in [name for name in switches.fusions if name in hooks]:
        for where, module in model.named_modules():
            try:
                if hooks[fusion](module, switches.backend):
                    report.append(Site(fusion, where))
            except Left as reason:
                report.append(Site(fusion, where, str(reason)))
    return report


def around(owner: Any, method: str, hook: Callable[..., Any]) -> None:
    """Make one object's method call `hook(original, ...)`."""
    setattr(owner, method, partial(hook, getattr(owner, method)))


def definer(module: Any, method: str) -> str:
    """The name of the class whose version of a method a module runs, or "" if it has none."""
    return next((cls.__name__ for cls in type(module).__mro__ if method in vars(cls)), "")


def is_rotary(module: nn.Module) -> bool:
    return type(module).__name__.endswith("RotaryEmbedding")


def rope_inputs(layer: Any, *also: str) -> tuple[Callable[[], Tensor], str]:
    """A way to read a RoPE layer's table, which an engine may regrow, and its style.

    Scaled kinds differ only in how they fill the table.
    also: further classes whose `forward_native` the caller can follow.
    """
    arithmetic = definer(layer, "forward_native") or definer(layer, "forward")
    if arithmetic == "Phi3LongRoPEScaledRotaryEmbedding" and hasattr(layer, "use_long_rope"):
        start = layer.original_max_position_embeddings * layer.use_long_rope
        return lambda: layer.long_short_cos_sin_cache[start:], "neox"
    if type(layer).__module__.startswith("transformers."):
        raise Left("the engine runs transformers' code for this model, whose RoPE is no layer")
    plain = arithmetic in ("RotaryEmbedding", "DeepseekScalingRotaryEmbedding", *also)
    if not plain or definer(layer, "forward") not in ("CustomOp", "BaseFusedOp"):
        raise Left(f"{type(layer).__name__} does not turn leading channels by one table row")
    return lambda: layer.cos_sin_cache, "neox" if layer.is_neox_style else "gptj"


def rotate(
    rope: Callable[..., Any],
    positions: Tensor,
    query: Tensor,
    key: Tensor | None,
    table: Tensor,
    head_size: int,
    offsets: Tensor | None,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    """Call `rope` or `rope_` on an engine's tensors, whose heads may be flattened."""
    if not (tokens := positions.numel()):
        return query, key
    q, k = (x if x is None else x.view(tokens, -1, head_size) for x in (query, key))
    offsets = offsets if offsets is None else offsets.flatten()
    q, k = rope(positions.flatten(), q, k, table, offsets=offsets, **options)
    return q.view(query.shape), None if key is None else k.view(key.shape)


def check_plain_norms(*norms: Any) -> None:
    for norm in norms:
        if type(norm).__name__ not in ("RMSNorm", "TPAwareRMSNorm"):
            raise Left(f"its norm is a {type(norm).__name__}")
        if not norm.has_weight or norm.variance_size_override is not None:
            raise Left("its norm has no weight, or measures only part of a row")
        if getattr(norm, "fp32_residual", False) or getattr(norm, "override_orig_dtype", None):
            raise Left("its norm changes the dtype")


def hook_latent_norms(
    layer: Any,
    latents: Callable[[], Tensor | None],
    options: Callable[[], dict[str, Any]],
    deliver: Callable[[Quantized], None],
) -> None:
    """Let MLA's query norm do the key-value norm's work too, and quantise for `q_b_proj`.

    latents: the packed projection that both norms read; None leaves them unfused for this call.
    """
    q_norm, kv_norm, kv_normed = layer.q_a_layernorm, layer.kv_a_layernorm, Slot()
    check_plain_norms(q_norm, kv_norm)

    def norm_q(original: Any, q: Tensor) -> Any:
        if (packed := latents()) is None:
            return original(q)
        out, kv_normed.value = mla_norm_quant(
            q, packed.narrow(-1, layer.q_lora_rank, layer.kv_lora_rank), q_norm.weight,
            kv_norm.weight, eps=q_norm.variance_epsilon, kv_eps=kv_norm.variance_epsilon,
            keep_normed=True, **options(),  # a sparse indexer reads the unquantised query
        )  # fmt: skip
        deliver(out)
        return out.normed

    def norm_kv(original: Any, kv: Tensor) -> Tensor:
        normed = kv_normed.take()
        return original(kv) if normed is None else normed

    around(q_norm, "forward", norm_q)
    around(kv_norm, "forward", norm_kv)
