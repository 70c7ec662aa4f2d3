"""Writes data/models/types.json from the installed transformers: `make model-types`.

Each model type is probed at tiny sizes, and again with each field that fusedlib does not read
changed. With types as arguments, only those are written anew.
"""

import ast
import contextlib
import dataclasses
import inspect
import json
import re
import sys
import warnings

import transformers
from probe import PARTS, Probe
from transformers.models.auto import modeling_auto

from fusedlib.models import Model
from fusedlib.models.fields import TYPES, model_types
from fusedlib.models.model import EPS, EXPERTS, SHARE, SHARED, TOP_K

TINY = {
    "vocab_size": 96, "hidden_size": 128, "num_hidden_layers": 6, "max_position_embeddings": 512,
    "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "rotary_dim": 16,
    "intermediate_size": 72, "intermediate_size_mlp": 88, "ffn_hidden_size": 104,
    "moe_intermediate_size": 24, "expert_ffn_hidden_size": 24, "zero_expert_num": 4,
    "shared_expert_intermediate_size": 40, "shared_intermediate_size": 40, "share_expert_dim": 40,
    "n_shared_experts": 2, "num_shared_experts": 2, "moe_num_shared_experts": 2,
    "n_group": 4, "topk_group": 2, "routed_scaling_factor": 1.7, "route_scale": 1.7,
    "first_k_dense_replace": 1, "num_dense_layers": 1, "moe_layer_start_index": 1,
    "moe_layer_end_index": 4,
    "decoder_sparse_step": 2, "interleave_moe_layer_step": 2, "mlp_only_layers": [1],
    "kv_lora_rank": 48, "q_lora_rank": 56, "qk_nope_head_dim": 24, "qk_rope_head_dim": 8,
    "v_head_dim": 20, "sliding_window": 16,
    "linear_num_key_heads": 2, "linear_num_value_heads": 4,
    "linear_key_head_dim": 8, "linear_value_head_dim": 12, "linear_conv_kernel_dim": 5,
    "full_attention_interval": 3, "sliding_window_pattern": 3,
    **dict.fromkeys(EXPERTS, 12), **dict.fromkeys(TOP_K, 3), **dict.fromkeys(EPS, 0.03),
}  # fmt: skip
"""The fields that fusedlib reads, each with a value that no other size could stand in for."""
ALSO_READ = {"partial_rotary_factor", "rotary_pct", "rotary_emb_base", "use_sliding_window"}
PATTERNS = {"layer_types", "mlp_layer_types"}
IRRELEVANT = re.compile(
    "drop|init|token_id|token_index|cache|loss|^output_|^rope_(theta|scaling|parameters)$|"
    "^original_max|tie_word|pretraining|jitter|^_|mtp|nextn|logits_to_keep|dtype"
)
OTHER_WORDS = {
    "hidden_act": ["gelu", "silu"], "hidden_activation": ["gelu", "silu"],
    "scoring_func": ["sigmoid", "softmax"], "topk_method": ["group_limited_greedy", "greedy"],
}  # fmt: skip
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}


def consulted(config_class):
    """Every field that the config or its model looks at, with its default."""
    found = {}
    modeling = config_class.__module__.replace("configuration_", "modeling_")
    with contextlib.suppress(ImportError):
        source = inspect.getsource(__import__(modeling, fromlist=["_"]))
        for name, default in re.findall(r'getattr\([\w.]*config, "(\w+)", ([^()\n]*)', source):
            found[name] = literal(default)
    pattern = r'kwargs\.(?:pop|get)\("(\w+)"(?:, ([^()\n]*))?'
    for name, default in re.findall(pattern, inspect.getsource(config_class)):
        found[name] = literal(default)
    inherited = {field.name for field in dataclasses.fields(transformers.PreTrainedConfig)}
    for field in dataclasses.fields(config_class):
        if field.name not in inherited:
            found[field.name] = None if field.default is dataclasses.MISSING else field.default
    return json.loads(json.dumps(found, default=str))


def literal(text):
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return None


def other_values(name, value):
    if name in OTHER_WORDS:
        return [word for word in OTHER_WORDS[name] if word != value]
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int | float):
        return [value * 2, value + 1] if value else [value + 2]
    if isinstance(value, list) and value:
        return [[*value[:-1], other] for other in other_values("", value[-1])]
    return [2, 2.0, True, [2] * TINY["num_hidden_layers"]] if value is None else []


def entry(kind, switches=True):
    config_class = transformers.CONFIG_MAPPING[kind]
    aliases = dict(config_class.attribute_map)
    fields = {aliases.get(name, name): value for name, value in consulted(config_class).items()}
    read = {aliases.get(name, name) for name in {*TINY, *ALSO_READ, *PATTERNS}}
    defaults = dict.fromkeys(("head_dim", "partial_rotary_factor"))
    defaults |= {name: value for name, value in fields.items() if name in read}
    known = {"defaults": defaults, "aliases": {a: b for a, b in aliases.items() if b in read}}
    try:
        usual = config_class().to_dict()
        for name in PATTERNS & usual.keys():
            derived = name == "mlp_layer_types" and "first_k_dense_replace" in defaults
            defaults[name] = (
                usual[name] if len(set(usual[name] or ())) > 1 and not derived else None
            )
        rope = usual.get("rope_parameters") or {}
        nested = {name: value for name, value in rope.items() if isinstance(value, dict)}
        first = next(iter(nested.values()), rope)
        known["rope"] = first if all(value == first for value in nested.values()) else nested
        rope = {key: first[key] for key in first if key not in SHARE} | {"rope_theta": 777.0}
        rope = dict.fromkeys(nested, first | rope) or rope
        tiny, probe = smallest(kind, known, fields, {"rope_parameters": rope} if first else {})
    except Exception:
        why = "fusedlib could not build a small model of this type to compare with transformers"
        return {"defaults": {}, "traits": dict.fromkeys(PARTS, why)}
    known["traits"] = probe.find()
    if switches and any(isinstance(found, dict) for found in known["traits"].values()):
        resolved = json.loads(probe.model.config.to_json_string(use_diff=False))
        changes = [
            (name, [value, usual.get(name)], other, [{name: value} for value in other])
            for name, value in fields.items()
            if (name not in read or name == "use_sliding_window") and not IRRELEVANT.search(name)
            for other in [other_values(name, resolved.get(name, value))]
        ]
        changes += derived_changes(tiny, known, resolved)
        probed = {name: switch(tiny, known, *change) for name, *change in changes}
        known["switches"] = {name: found for name, found in probed.items() if found["traits"]}
    return known


def smallest(kind, known, fields, rope):
    tiny = {known["aliases"].get(name, name): value for name, value in TINY.items()}
    always = {"num_key_value_heads", "n_group", "topk_group", "mlp_only_layers", *TOP_K}
    tiny = {
        name: value
        for name, value in tiny.items()
        if name in fields and (fields[name] is not None or name in always or "expert" in name)
    }
    tiny |= {"model_type": kind} | {name: 1 for name in fields if name.endswith("pad_token_id")}
    if "kv_lora_rank" in tiny:
        tiny |= {"num_key_value_heads": tiny["num_attention_heads"]}
        tiny.pop("head_dim", None)
    tiny |= rope
    try:
        probe = Probe(tiny, known)
    except TypeError:  # some models cannot derive it
        tiny["head_dim"] = TINY["head_dim"]
        probe = Probe(tiny, known)
    if "mrope_section" in inspect.getsource(sys.modules[type(probe.model).__module__]):
        tiny |= {"hidden_size": 512} | ({"head_dim": 128} if "head_dim" in tiny else {})
        probe = Probe(tiny, known)
    return tiny, probe


def derived_changes(tiny, known, resolved):
    """The switches of `Model.setting`, each with the fields that would throw it."""
    ours = Model(tiny, known=known)
    pattern = ["sliding_attention", "full_attention"] * 3
    older = {"rope_parameters": None, "rope_theta": 555.0}
    ways = {
        "older RoPE fields": ({}, older),
        "RoPE scaling": (
            older | {"rope_scaling": {"rope_type": "default"}},
            older | {"rope_scaling": YARN},
        ),
        "partial RoPE": ({"partial_rotary_factor": 1.0}, {"partial_rotary_factor": 0.5}),
        "wide heads": ({}, {"head_dim": tiny.get("hidden_size", 128) // 2}),
        "q_lora_rank": ({"q_lora_rank": None}, {"q_lora_rank": 56}),
        "sliding_window": ({"sliding_window": None}, {"sliding_window": 16}),
        "sliding layers": (
            {"layer_types": ["full_attention"] * 6},
            {"layer_types": pattern, "sliding_window": 16, "use_sliding_window": True},
        ),
    }
    if shared := next((name for name in SHARED if name in tiny), None):
        ways["shared experts"] = ({shared: 0}, {})
    needs = {"sliding layers": "layer_types", "q_lora_rank": "q_lora_rank"}
    needs["sliding_window"] = "sliding_window"
    for name, (off, on) in ways.items():
        applies = needs.get(name, "head_dim") in known["defaults"]
        if applies and not ("kv_lora_rank" in tiny and name in ("wide heads", "partial RoPE")):
            with contextlib.suppress(ValueError):
                now = ours.setting(name)
                yield name, [now], [not now], [off if now else on]


def switch(tiny, known, defaults, values, changes):
    """What the first of these changes that transformers accepts does to the traits."""
    found = {"defaults": defaults[: 1 + (defaults[0] != defaults[-1])]}
    for value, change in zip(values, changes, strict=True):
        try:
            traits = Probe(changed(tiny, change), known).find()
        except Exception:
            continue
        new = {part: traits[part] for part in PARTS if traits[part] != known["traits"][part]}
        if not isinstance(value, bool | str):  # a count may only seem harmless in so few layers
            new = {part: why for part, why in new.items() if isinstance(why, str)}
        return found | {"probed": value, "traits": new}
    accepted = [part for part in PARTS if isinstance(known["traits"][part], dict)]
    why = "the effect of this field could not be compared with transformers"
    return found | {"probed": None, "traits": dict.fromkeys(accepted, why)}


def changed(tiny, change):
    return {k: v for k, v in (tiny | change).items() if v is not None or k != "rope_parameters"}


def causal_types():
    """Each causal or multimodal model type, with the type of its text decoder."""
    mappings = "MODEL_FOR_CAUSAL_LM_MAPPING_NAMES", "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES"
    found = {}
    for kind in sorted({kind for name in mappings for kind in getattr(modeling_auto, name)}):
        found[kind] = kind
        if "text_config" in transformers.CONFIG_MAPPING[kind].sub_configs:
            with contextlib.suppress(Exception):
                found[kind] = transformers.CONFIG_MAPPING[kind]().text_config.model_type
    return {text: text for text in found.values() if text in transformers.CONFIG_MAPPING} | found


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    types = model_types() if sys.argv[1:] else {}
    texts = causal_types()
    types |= {kind: {"text": text} for kind, text in texts.items() if text != kind}
    for kind in sys.argv[1:] or [kind for kind, text in texts.items() if text == kind]:
        print(kind, flush=True)
        types[kind] = entry(kind)
        lines = (f"{json.dumps(kind)}: {json.dumps(types[kind])}" for kind in sorted(types))
        TYPES.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")
