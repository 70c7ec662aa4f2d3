"""What a model's config says about the sizes that one tensor-parallel rank gives each op."""

import math
import re
from functools import cached_property
from typing import Any, NamedTuple

import torch

from fusedlib.errors import InputError
from fusedlib.fusions.configs import read_config

MAX_SIZE = 2**20
_EXPERTS = ("n_routed_experts", "num_experts", "num_local_experts", "moe_num_experts")
_TOP_K = ("num_experts_per_tok", "moe_topk", "moe_k", "top_k_experts", "experts_per_token")
_NEIGHBOUR_PAIRS = (
    *("codegen", "cohere", "cohere2", "cohere2_moe", "ernie4_5", "ernie4_5_moe", "glm", "glm4"),
    *("ernie4_5_vl_moe_text", "glm4v_text", "glm_ocr_text", "gptj", "helium", "llama4_text"),
)
"""The model types that rotate in the GPT-J style, which no config states."""
_SCORING = {"ernie4_5_moe": "softmax", "llama4_text": "sigmoid", "longcat_flash": "softmax"}
"""Any other router that does not state its scoring takes sigmoids if it has a bias."""
_NOT_RENORMALISED = ("jamba", "llama4_text", "longcat_flash")
_DOWN = re.compile(r"(?<!\.gate)\.(down_proj|w2)(\.weight)?$")  # a router may have one too
_LAYERS_BUILT = 8
"""Enough to pass the leading dense or linear-attention layers."""


class Heads(NamedTuple):
    query: int
    key: int
    width: int


class Latents(NamedTuple):
    """MLA's widths. `unrotated` and `rotary` are the two parts of a query head."""

    key_value: int
    unrotated: int
    rotary: int


class Architecture:
    """The language model of a config. Asking for a part that it lacks is an InputError."""

    def __init__(self, source: str, ranks: int = 1) -> None:
        self.source, self.ranks = source, ranks
        self._config, self._fields = _language_model(source, read_config(source))
        self.hidden = self.size("hidden_size")

    def lacks(self, part: str, why: str) -> InputError:
        return InputError(f"{self.source} has no {part}: {why}")

    def get(self, *names: str) -> Any:
        """The first of these fields that is set, at the top or among the RoPE parameters."""
        places = [self._fields, *_rope_fields(self._fields)]
        found = (place.get(name) for name in names for place in places)
        return next((value for value in found if value is not None), None)

    def size(self, *names: str, default: int | None = None) -> int:
        """A count, which may be given once for each layer if they all agree."""
        value = self.get(*names)
        if isinstance(value, list) and value and value.count(value[0]) == len(value):
            value = value[0]
        value = default if value is None else value
        if type(value) is not int or not 0 < value <= MAX_SIZE:
            raise self._wrong(names, f"a whole number from 1 to {MAX_SIZE}")
        return value

    def number(self, *names: str, default: float | None = None) -> float:
        value = default if self.get(*names) is None else self.get(*names)
        if not isinstance(value, int | float) or not 0 < value < math.inf:
            raise self._wrong(names, "a positive number")
        return float(value)

    @property
    def eps(self) -> float:
        if self.get("rms_norm_eps") is None:
            raise self.lacks("RMSNorm", "its config has no rms_norm_eps")
        return self.number("rms_norm_eps")

    @property
    def heads(self) -> Heads:
        query = self.size("num_attention_heads")
        key = self.size("num_key_value_heads", "num_kv_heads", default=query)
        if self.get("multi_query") and not self.get("new_decoder_architecture"):  # Falcon-7B
            key = 1
        width = self.size("head_dim", default=self.hidden // query)
        return Heads(*heads_per_rank(query, key, self.ranks), width)

    @property
    def latents(self) -> Latents | None:
        names = ("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim")
        return Latents(*map(self.size, names)) if self.get(names[0]) else None

    @property
    def rotary(self) -> dict[str, Any]:
        """`head_dim`, `rotary_dim` and `style`. In MLA, the head is its rotary part alone."""
        if self.get("rope_theta", "rotary_emb_base", "rotary_dim") is None:
            raise self.lacks("RoPE", "its config has no rope_theta")
        if latents := self.latents:
            halves = self.get("rope_interleave") is False or self.get("model_type") == "minicpm3"
            style = "neox" if halves else "gptj"
            return {"head_dim": latents.rotary, "rotary_dim": latents.rotary, "style": style}
        width = self.heads.width
        share = self.number("partial_rotary_factor", "rotary_pct", default=1)
        turned = self.size("rotary_dim", default=int(width * share) or 1)
        if turned % 2 or turned > width:
            raise InputError(f"{self.source}: RoPE cannot turn {turned} of {width} channels")
        style = "gptj" if self.get("model_type") in _NEIGHBOUR_PAIRS else "neox"
        return {"head_dim": width, "rotary_dim": turned, "style": style}

    @property
    def qk_norm(self) -> bool:
        """Whether each query and key head gets an RMSNorm before RoPE."""
        if self._weights is None:
            return self.get("use_qk_norm") is True
        sizes = {size for name, size in self._weights.items() if name.endswith(".q_norm.weight")}
        return (self.heads.width,) in sizes and self.get("rms_norm_eps") is not None

    @property
    def gated_attention(self) -> bool:
        """Whether the query projection also makes a gate for each head's output."""
        weights = self._weights or {}
        return any(
            weights.get(name.replace("o_proj", "q_proj")) == (2 * size[1], size[0])
            for name, size in weights.items()
            if name.endswith(".o_proj.weight")
        )

    @property
    def routing(self) -> dict[str, Any]:
        """`experts`, `biased`, and the keywords of grouped_topk."""
        if self._dense:
            raise self.lacks("mixture of experts", "its config has no num_experts or the like")
        biased = self.get("topk_method") == "noaux_tc" or any(
            name.endswith(("e_score_correction_bias", "expert_bias"))
            for name in self._weights or ()
        )
        kind = str(self.get("model_type"))
        usual = "sigmoid" if biased else "softmax"
        idle = self.size("zero_expert_num") if self.get("zero_expert_num") else 0  # LongCat's
        found = {
            "experts": self.size(*_EXPERTS) + idle,
            "biased": biased,
            "top_k": self.size(*_TOP_K),
            "scoring": self.get("scoring_func") or _SCORING.get(kind, usual),
            "renormalize": self.get("norm_topk_prob") is not False
            and kind not in _NOT_RENORMALISED,
            "scale": self.number("routed_scaling_factor", "route_scale", default=1),
        }
        if self.get("topk_method") != "greedy" and (groups := self.size("n_group", default=1)) > 1:
            found |= {"num_groups": groups, "topk_groups": self.size("topk_group")}
        return found

    @property
    def swiglu(self) -> bool:
        return self.get("hidden_act", "hidden_activation") in ("silu", "swish")

    @property
    def mlp_widths(self) -> dict[str, int]:
        """The inner width of the dense MLP, under "", and of an expert, under "expert"."""
        if self._dense:
            names = {"": "intermediate_size"}
        elif not self.get("moe_intermediate_size"):
            names = {"expert": "intermediate_size"}
        else:
            names = {"": "intermediate_size", "expert": "moe_intermediate_size"}
            if not (self.get("first_k_dense_replace") or self.get("mlp_only_layers")):
                del names[""]
        widths = {kind: self.size(name) for kind, name in names.items() if self.get(name)}
        for name, size in (self._weights or {}).items():  # configs name these in many ways
            if _DOWN.search(name) and "shared" not in name and self.hidden in size[-2:]:
                widths["expert" if "experts" in name else ""] = math.prod(size[-2:]) // self.hidden
        return {
            kind: per_rank(names.get(kind, "the MLP's width"), width, self.ranks)
            for kind, width in sorted(widths.items())
        }

    @property
    def _dense(self) -> bool:
        return self.get(*_EXPERTS) in (None, 0, 1)

    @cached_property
    def _weights(self) -> dict[str, tuple[int, ...]] | None:
        """The shapes of what transformers would build, which show what a config leaves unsaid."""
        from transformers import MODEL_MAPPING, AutoModel

        if type(self._config) not in MODEL_MAPPING:
            return None
        try:
            self._config.num_hidden_layers = min(self._config.num_hidden_layers, _LAYERS_BUILT)
            with torch.device("meta"):
                model = AutoModel.from_config(self._config)
        except Exception as error:
            raise _refused(self.source, error) from None
        return {name: tuple(weight.shape) for name, weight in model.state_dict().items()}

    def _wrong(self, names: tuple[str, ...], wanted: str) -> InputError:
        for name in names:
            if (value := self.get(name)) is not None:
                return InputError(f"{self.source}: {name} must be {wanted}, not {value!r}")
        return InputError(f"{self.source}: its config has no {' or '.join(names)}")


def per_rank(name: str, size: int, ranks: int) -> int:
    if size % ranks:
        raise InputError(f"tensor_parallel {ranks} does not divide {name}, {size}")
    return size // ranks


def heads_per_rank(query: int, key: int, ranks: int) -> tuple[int, int]:
    """With fewer key heads than ranks, each rank holds a copy of one."""
    query = per_rank("num_attention_heads", query, ranks)
    return query, 1 if ranks % key == 0 else per_rank("num_key_value_heads", key, ranks)


def _language_model(source: str, written: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """transformers' config of the text decoder, and its fields with their defaults filled in.

    A model type that transformers does not know has only the fields that are written.
    """
    from transformers import CONFIG_MAPPING

    kind = written.get("model_type")
    if not isinstance(kind, str) or kind not in CONFIG_MAPPING:
        inner = written.get("text_config") or written.get("llm_config")
        return _language_model(source, inner) if isinstance(inner, dict) else (None, written)
    try:
        config = CONFIG_MAPPING[kind].from_dict(written).get_text_config(decoder=True)
        aliases = {name: getattr(config, name, None) for name in config.attribute_map}
        return config, config.to_dict() | aliases
    except Exception as error:
        raise _refused(source, error) from None


def _rope_fields(fields: dict[str, Any]) -> list[dict[str, Any]]:
    """A model with several kinds of attention has RoPE parameters for each; most layers slide."""
    rope = fields.get("rope_parameters")
    kinds = ("sliding_attention", "full_attention")
    nested = [rope, rope.get(kinds[0]) or rope.get(kinds[1])] if isinstance(rope, dict) else []
    return [found for found in nested if isinstance(found, dict)]


def _refused(source: str, error: Exception) -> InputError:
    cause = " ".join(str(error).split())
    return InputError(f"{source}: transformers refuses its config: {type(error).__name__}: {cause}")
