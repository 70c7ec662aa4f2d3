"""The sizes that one tensor-parallel rank of a model gives each op."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

from fusedlib.errors import InputError
from fusedlib.models.configs import read_config
from fusedlib.models.fields import Fields

MAX_LAYERS = 1024
EXPERTS = ("n_routed_experts", "num_experts", "num_local_experts", "moe_num_experts")
TOP_K = ("num_experts_per_tok", "moe_topk", "moe_k", "top_k_experts")
SHARED = ("n_shared_experts", "num_shared_experts", "moe_num_shared_experts")
EPS = ("rms_norm_eps", "norm_eps", "layer_norm_epsilon")
SHARE = ("partial_rotary_factor", "rotary_pct")
_BETWEEN_FULL_LAYERS = {
    "full_attention_interval": "linear_attention",
    "sliding_window_pattern": "sliding_attention",
}


class Heads(NamedTuple):
    query: int
    key: int
    width: int


class Latents(NamedTuple):
    """MLA's widths. `unrotated` and `rotary` are the two parts of a query head."""

    key_value: int
    unrotated: int
    rotary: int


class Delta(NamedTuple):
    """A Gated DeltaNet layer's heads, the channels of one head, and its convolution's taps."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int

    @property
    def channels(self) -> int:
        """Of the packed queries, keys and values, which the convolution runs over."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim


class Layer(NamedTuple):
    attention: str
    """full_attention, sliding_attention or linear_attention."""
    routed: bool


class Model(Fields):
    """A config by name, path or hub name, or its fields.

    Asking for a part that the model lacks, or computes in another way than ours, is an InputError.
    """

    def __init__(
        self, config: str | Mapping[str, Any], ranks: int = 1, known: Mapping | None = None
    ) -> None:
        named = isinstance(config, str)
        self.config = read_config(config) if isinstance(config, str) else config
        self.ranks = ranks
        super().__init__(str(config) if named else "config", self.config, known)
        if self.has("num_hidden_layers") and self.written.get("num_hidden_layers") is not None:
            self.size("num_hidden_layers")  # with no layer, it has none of a layer's parts

    @property
    def hidden(self) -> int:
        return self.size("hidden_size")

    @property
    def eps(self) -> float:
        self.trait("norm")
        return self.number(*EPS)

    @cached_property
    def heads(self) -> Heads:
        query = self.size("num_attention_heads")
        key = self.size("num_key_value_heads", default=query)
        width = self.hidden // query if self.get("head_dim") is None else self.size("head_dim")
        return Heads(*heads_per_rank(query, key, self.ranks), width)

    @cached_property
    def latents(self) -> Latents | None:
        names = ("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim")
        if self.get(names[0]) is None:
            return None
        self.size("q_lora_rank", default=1)  # transformers takes 0 for a width, not for unset
        return Latents(*map(self.size, names))

    @cached_property
    def delta(self) -> Delta | None:
        """The sizes of the `layers` whose attention is linear_attention, if there are any."""
        if not self.get("linear_num_key_heads"):
            return None
        if all(layer.attention != "linear_attention" for layer in self.layers):
            return None
        heads = ("linear_num_key_heads", "linear_num_value_heads")
        sizes = ("linear_key_head_dim", "linear_value_head_dim", "linear_conv_kernel_dim")
        keys, values = (per_rank(name, self.size(name), self.ranks) for name in heads)
        return Delta(keys, values, *map(self.size, sizes))

    @property
    def sinks(self) -> bool:
        """Whether each query head has a learned logit that joins its softmax."""
        return self.trait("projections").get("sinks", False)

    @property
    def rope(self) -> dict[str, Any]:
        """transformers' `rope_parameters`, whichever way the config spells them."""
        given, usual = self._written_rope, self.known.get("rope", {})
        given = given or {key: usual[key] for key in usual if key not in ("rope_theta", *SHARE)}
        if not isinstance(given, Mapping):
            raise InputError(f"{self.source}: its rope_scaling must be a dict, not {given!r}")
        if nested := _by_layer_kind(given) or _by_layer_kind(usual):
            if nested.count(nested[0]) < len(nested):
                raise InputError(f"{self.source}: its layers turn by different RoPE tables")
            given = nested[0]
        elif self.kind == "step3p5" and self.written.get("rope_parameters"):
            raise InputError(f"{self.source}: transformers reads its rope_parameters by layer type")
        outer = {
            "rope_theta": self.written.get("rope_theta", self.get("rotary_emb_base")),
            SHARE[0]: self.get(*reversed(SHARE)),  # a type that has rotary_pct reads only that
        }
        places = [{key: usual.get(key) for key in outer}, outer, given]
        found = {key: v for place in places for key, v in place.items() if v is not None}
        if "alpha" in found and self.listed and not self.kind.startswith("hunyuan"):
            raise InputError(f"{self.source}: transformers reads RoPE's alpha only for HunYuan")
        return found | ({"truncate": False} if given.get("truncate", True) is None else {})

    @property
    def rotary_dim(self) -> int:
        """How many channels of a head RoPE turns, which is the width of its table."""
        self.trait("table")
        if "rope_theta" not in self.rope:
            raise self.lacks("RoPE", "its config has no rope_theta")
        if self.get("qk_rope_head_dim"):
            return self._latent_rotary_dim()
        width = self.size("head_dim") if self.get("head_dim") else self.heads.width
        share, usual = self.rope.get(SHARE[0], 1), self.known.get("rope", {})
        if share != 1 and _scaled(usual) and not _scaled(self.rope):
            # Partial RoPE was probed with the type's usual scaling, which reads the share itself.
            raise self._uncompared(f"{SHARE[0]} = {share!r} and no RoPE scaling")
        turned = int(width * share) if isinstance(share, int | float) and 0 < share <= 1 else 0
        turned = self.count("rotary_dim") or turned
        if turned % 2 or not 0 < turned <= width:
            raise InputError(f"{self.source}: RoPE cannot turn {turned} of {width} channels")
        return turned

    @property
    def rotary(self) -> dict[str, Any]:
        """`head_dim`, `rotary_dim` and `style`. In MLA, the head is its rotary part alone."""
        turned, style = self.rotary_dim, self.trait("rotary")["style"]
        width = turned if self.latents else self.heads.width
        return {"head_dim": width, "rotary_dim": turned, "style": style}

    @property
    def qk_norm(self) -> bool:
        """Whether each query and key head gets an RMSNorm before RoPE."""
        return self.trait("qk_norm")["present"]

    @cached_property
    def projections(self) -> dict[str, tuple[int, int]]:
        """The outputs and inputs of attention's first GEMM and of its last."""
        gated = self.trait("projections").get("gated", False)
        heads, hidden = self.heads, self.hidden
        if latents := self.latents:
            query = self.count("q_lora_rank") or heads.query * (latents.unrotated + latents.rotary)
            first = {"latents": (query + latents.key_value + latents.rotary, hidden)}
            return first | {"output": (hidden, heads.query * self.size("v_head_dim"))}
        packed = (heads.query * (1 + gated) + 2 * heads.key) * heads.width
        return {"qkv": (packed, hidden), "output": (hidden, heads.query * heads.width)}

    @cached_property
    def experts(self) -> int:
        """The number of routed experts; 0 for a dense model.

        Most mixtures keep their router and shared experts when given none, so 0 is refused there.
        """
        mixture = self.listed and any(map(self.has, EXPERTS))
        return self.size(*EXPERTS) if mixture else self.count(*EXPERTS)

    @property
    def top_k(self) -> int:
        """The routed experts that each token takes; 0 for a dense model."""
        return self.size(*TOP_K) if self.experts else 0

    @property
    def routing(self) -> dict[str, Any]:
        """`experts`, `biased`, and the keywords of grouped_topk."""
        found = dict(self.trait("routing"))
        if self.listed and not any(self._routed()):
            raise self.lacks("mixture of experts", "each of its layers is dense")
        scale = self.number("routed_scaling_factor", "route_scale", default=1)
        experts = self.size(*EXPERTS) + self.count("zero_expert_num")  # LongCat's idle experts
        if (top_k := self.size(*TOP_K)) > experts:
            raise self._wrong(TOP_K, f"at most its number of experts, {experts}")
        found |= {"experts": experts, "top_k": top_k, "scale": scale}
        if found.pop("grouped") and (groups := self.count("n_group")) > 1:
            found |= {"num_groups": groups, "topk_groups": self.size("topk_group")}
        return found

    @cached_property
    def swiglu(self) -> bool:
        """Whether every MLP computes silu(gate) * up, with no clamp or offset."""
        try:
            self.trait("swiglu")
        except InputError:
            return False
        return True

    @cached_property
    def mlp_widths(self) -> dict[str, int]:
        """The inner width of the dense MLP, under "", and of an expert, under "expert"."""
        self.trait("mlp")
        dense = ("intermediate_size_mlp", "intermediate_size", "ffn_hidden_size")
        expert = ("moe_intermediate_size", "expert_ffn_hidden_size", "intermediate_size")
        kinds = sorted(set(self._routed())) if self.experts else [False]
        named = {"expert" if routed else "": expert if routed else dense for routed in kinds}
        return {
            kind: per_rank(next(filter(self.get, names), ""), self.size(*names), self.ranks)
            for kind, names in named.items()
        }

    @cached_property
    def layers(self) -> list[Layer]:
        self.trait("layers")
        slides = self.get("sliding_window") and self.get("use_sliding_window") is not False
        own_rule = self.has("layer_types") and self.has("use_sliding_window")
        if slides and own_rule and not self._layer_types():
            raise InputError(f"{self.source}: layer_types must say which of its layers slide")
        usual = "sliding_attention" if slides else "full_attention"
        kinds = self._layer_types() or [usual] * self.size("num_hidden_layers")
        for kind in kinds:
            if kind not in ("full_attention", "sliding_attention", "linear_attention"):
                raise InputError(f"{self.source}: fusedlib cannot count the bytes of {kind!r}")
        return list(map(Layer, kinds, self._routed()))

    def setting(self, name: str) -> Any:
        match name:
            case "older RoPE fields":
                return "rope_theta" in self.written and not self.written.get("rope_parameters")
            case "RoPE scaling":
                return _scaled(self.rope)
            case "partial RoPE":
                return self.rope.get(SHARE[0], 1) != 1
            case "wide heads":
                return self.heads.width * self.size("num_attention_heads") != self.hidden
            case "shared experts":
                return bool(self.get(*SHARED))
            case "sliding layers":
                return "sliding_attention" in self._layer_types()
            case "q_lora_rank" | "sliding_window":
                return bool(self.get(name))
        return super().setting(name)

    @property
    def _written_rope(self) -> Any:
        return self.written.get("rope_scaling") or self.written.get("rope_parameters") or {}

    def _latent_rotary_dim(self) -> int:
        """transformers sizes MLA's table by head_dim and its share, which must give this width."""
        turned = whole = self.size("qk_rope_head_dim")
        if not self.listed:
            return turned
        if SHARE[0] in self.known["rope"]:  # Mistral 4's head includes its unrotated part
            whole += self.size("qk_nope_head_dim")
        head = self.written.get("head_dim", whole)
        if head != whole and not self.known["defaults"]["head_dim"]:  # with one, it is overruled
            raise self._uncompared(f"head_dim = {head!r} in place of {whole}")
        share = self._written_rope.get(SHARE[0], self.get(SHARE[0]))
        if share is not None and share != turned / whole:
            raise self._uncompared(f"{SHARE[0]} = {share!r} in place of {turned / whole:g}")
        return turned

    def _uncompared(self, fields: str) -> InputError:
        return InputError(
            f"{self.source}: its RoPE table has not been matched with transformers' for {fields}"
        )

    def _layer_types(self) -> list[str]:
        """A config may say only that every nth layer has full attention."""
        for name, other in _BETWEEN_FULL_LAYERS.items():
            if self.get(name) and not self.written.get("layer_types"):
                places = range(1, self._layer_count() + 1)
                return [other if place % self.size(name) else "full_attention" for place in places]
        return self._each_layer("layer_types")

    def _layer_count(self) -> int:
        if (count := self.size("num_hidden_layers")) > MAX_LAYERS:
            raise self._wrong(("num_hidden_layers",), f"at most {MAX_LAYERS}")
        return count

    def _routed(self) -> list[bool]:
        count = self._layer_count()
        if not self.experts:
            return [False] * count
        if kinds := self._each_layer("mlp_layer_types"):
            return [kind != "dense" for kind in kinds]
        first = self.count("first_k_dense_replace", "num_dense_layers", "moe_layer_start_index")
        step = self.count("decoder_sparse_step", "interleave_moe_layer_step") or 1
        dense = set(self._listed("mlp_only_layers"))
        end = "moe_layer_end_index"
        last = count if self.get(end) in (None, -1) else self.count(end)
        return [first <= i <= last and (i + 1) % step == 0 and i not in dense for i in range(count)]

    def _each_layer(self, name: str) -> list[Any]:
        kinds, count = self._listed(name), self.size("num_hidden_layers")
        if kinds and len(kinds) < count:
            raise InputError(f"{self.source}: {name} must name each of its {count} layers")
        return kinds[:count]

    def _listed(self, name: str) -> list[Any]:
        items = self.get(name) or []
        if not isinstance(items, list) or not all(isinstance(item, int | str) for item in items):
            raise self._wrong((name,), "a flat list")
        return items


def _scaled(rope: Mapping[str, Any]) -> bool:
    return rope.get("rope_type", rope.get("type", "default")) != "default"


def _by_layer_kind(rope: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    return [value for value in rope.values() if isinstance(value, Mapping)]


def per_rank(name: str, size: int, ranks: int) -> int:
    if size % ranks:
        raise InputError(f"tensor_parallel {ranks} does not divide {name}, {size}")
    return size // ranks


def heads_per_rank(query: int, key: int, ranks: int) -> tuple[int, int]:
    """With fewer key heads than ranks, each rank holds a copy of one."""
    query = per_rank("num_attention_heads", query, ranks)
    return query, 1 if ranks % key == 0 else per_rank("num_key_value_heads", key, ranks)
