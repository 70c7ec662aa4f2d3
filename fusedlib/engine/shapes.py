"""Real models' shapes, and the cuts that make a large one fit a single card."""

import copy
from typing import Any

from transformers import AutoConfig

from fusedlib.errors import InputError
from fusedlib.models import Model, model_names, read_config
from fusedlib.models.model import heads_per_rank, per_rank

__all__ = ["cut", "model_config", "model_names"]


def model_config(name: str) -> Any:
    """The transformers config of one of `model_names()`."""
    if name not in model_names():
        raise InputError(f"model: no shapes for {name!r}; choose from {', '.join(model_names())}")
    return AutoConfig.for_model(**read_config(name))


def cut(config: Any, layers: int | None, tensor_parallel: int) -> tuple[Any, dict[str, str]]:
    """A copy of the config with fewer layers or one rank's widths, and a label for each cut."""
    if layers is None and tensor_parallel == 1:
        return copy.deepcopy(config), {}
    if config.get_text_config() is not config:
        raise InputError("layers and tensor_parallel do not cut a multimodal model")
    if tensor_parallel > 1 and Model(config.to_dict()).delta:
        raise InputError("tensor_parallel does not cut Gated DeltaNet layers")
    config, cuts = copy.deepcopy(config), {}
    total = config.num_hidden_layers
    if layers is not None and layers != total:
        if layers > total:
            raise InputError(f"layers is {layers}, but the model has only {total}")
        config.num_hidden_layers = layers
        for field in ("layer_types", "mlp_layer_types"):
            if kinds := vars(config).get(field):
                setattr(config, field, kinds[:layers])
        cuts["fewer layers"] = f"Only the first {layers} of {total} layers."
    if tensor_parallel > 1:
        _shard(config, tensor_parallel)
        cuts["one rank"] = (
            f"One rank's shapes at tensor parallel {tensor_parallel}, with no all-reduce."
        )
    return config, cuts


def _shard(config: Any, ranks: int) -> None:
    if not getattr(config, "head_dim", None):
        config.head_dim = config.hidden_size // config.num_attention_heads
    config.num_attention_heads, config.num_key_value_heads = heads_per_rank(
        config.num_attention_heads, config.num_key_value_heads, ranks
    )
    config.vocab_size = -(-config.vocab_size // ranks)
    config.pad_token_id = None
    for field in ("intermediate_size", "moe_intermediate_size"):
        if size := getattr(config, field, None):
            setattr(config, field, per_rank(field, size, ranks))
