"""Every causal model type of transformers is read right, or refused."""

import contextlib
import copy
import json
from importlib import import_module
from pathlib import Path

import pytest
import torch
import transformers

from fusedlib.errors import InputError
from fusedlib.models import Model
from fusedlib.models.fields import model_types
from fusedlib.models.model import EXPERTS, TOP_K
from fusedlib.reference.rope_table import rope_table_for

KINDS = sorted(kind for kind, entry in model_types().items() if "traits" in entry)
LAYERS = 8
WITHOUT_DEFAULTS = {"doge", "dots1", "ministral", "nemotron"}
WITHOUT_DEFAULTS |= {"hunyuan_v1_dense", "hunyuan_v1_moe", "hunyuan_vl_text"}
NEEDED = {"head_dim": 128, "num_key_value_heads": 2, "num_experts_per_tok": 2}
NEEDED |= {"n_routed_experts": 16, "n_shared_experts": 1}
"""Sizes for the types that transformers cannot build, or builds ambiguously, from defaults."""


@pytest.fixture(scope="module")
def tools():
    """The two scripts beside this file."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parent)
        return import_module("probe"), import_module("write_types")


def accepted(fields):
    parts = {"table": "rotary_dim", "projections": "projections", "mlp": "mlp_widths"}
    found = {}
    for part, name in (parts | {"layers": "layers", "routing": "routing"}).items():
        with contextlib.suppress(InputError):
            found[part] = getattr(Model(fields), name)
    return found


def few_experts():
    """Each mixture with no expert and with one, where transformers' own types disagree."""
    for kind in KINDS:
        fields = model_types()[kind]["defaults"]
        for name in (name for name in EXPERTS if fields.get(name)):
            for count in (0, 1):
                few = {name: count} | {top: 1 for top in TOP_K if top in fields}
                yield pytest.param(kind, few | {"num_hidden_layers": 4}, id=f"{kind}-{count}")


@pytest.mark.parametrize(
    ("kind", "changed"), [*(pytest.param(kind, {}, id=kind) for kind in KINDS), *few_experts()]
)
def test_what_is_accepted_has_the_sizes_that_transformers_builds(tools, kind, changed):
    """At the type's own default sizes, which types.json was not written from."""
    probe, bare = tools[0], {"model_type": kind, "num_hidden_layers": LAYERS}
    defaults = model_types()[kind]["defaults"]
    unset = {name: size for name, size in NEEDED.items() if defaults.get(name, 0) is None}
    if kind in WITHOUT_DEFAULTS:
        bare |= unset | ({"num_experts": 16} if defaults.get("num_experts") == 1 else {})
    bare |= changed
    if changed and not accepted(bare).keys() & {"mlp", "layers", "routing"}:
        return
    if not accepted(bare):
        with pytest.raises(InputError):
            rope_table_for(bare, 2)
        return
    model = probe.meta_model(bare)
    for fields in bare, json.loads(model.config.to_json_string(use_diff=False)):
        ours, found = Model(fields), accepted(fields)
        shapes = probe.Shapes(fields, ours.known, model)
        for part in {"projections", "mlp"} & found.keys():
            assert getattr(shapes, part)() == ours.trait(part), part
        if "layers" in found:
            assert probe.our_sizes(ours) == probe.sizes(model)
            kinds = [layer.attention for layer in found["layers"]]
            assert kinds == (vars(model.config).get("layer_types") or kinds)
        if "routing" in found:
            routed = [p for name, p in model.named_parameters() if ".experts." in name]
            assert {len(weight) for weight in routed} == {found["routing"]["experts"]}
        if "table" in found:
            (rotary, *_) = [m for m in model.modules() if "RotaryEmbedding" in type(m).__name__]
            assert probe.turns_like(type(rotary)(model.config), rope_table_for(fields, 64))


UNSCALED, HALF = {"rope_type": "default", "rope_theta": 1e4}, {"partial_rotary_factor": 0.5}
YARN = UNSCALED | {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
ROPE_FIELDS = [
    *({"rope_parameters": rope} for rope in (YARN, YARN | HALF, UNSCALED | HALF)),
    *({"rope_parameters": rope} | HALF for rope in (YARN, UNSCALED)),
    *({"head_dim": width} for width in (None, 48)),
]


@pytest.mark.parametrize("changed", ROPE_FIELDS, ids=str)
def test_a_table_that_is_accepted_is_transformers_own_with_other_rope_fields(tools, changed):
    compared = {}
    for kind in KINDS:
        try:
            table = rope_table_for({"model_type": kind, **changed}, 64)
        except InputError:
            continue
        config = transformers.CONFIG_MAPPING[kind]
        home = vars(import_module(config.__module__.replace("configuration_", "modeling_")))
        names = [name for name in home if name.endswith("RotaryEmbedding") and "Vision" not in name]
        rotary = home[min(names, key=lambda name: ("Text" not in name, len(name)))]
        with contextlib.suppress(Exception):  # transformers has no table for some of these
            compared[kind] = rotary(config.from_dict(copy.deepcopy(changed))), table
    assert len(compared) > 10
    assert [kind for kind, pair in compared.items() if not tools[0].turns_like(*pair)] == []


def test_a_type_that_types_json_lacks_is_refused():
    for kind in transformers.CONFIG_MAPPING.keys() - model_types().keys():
        with pytest.raises(InputError, match="none of the causal language models"):
            Model({"model_type": kind})


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", KINDS)
def test_each_accepted_part_computes_what_transformers_modules_do(tools, kind):
    """Sizes alone show neither a RoPE's pairs, nor a router's scores, nor a clamp."""
    stated = model_types()[kind]["traits"]
    if parts := {part: found for part, found in stated.items() if isinstance(found, dict)}:
        with torch.random.fork_rng():
            probed = tools[1].entry(kind, switches=False)["traits"]
        assert {part: probed[part] for part in parts} == parts


@pytest.mark.parametrize("kind", ["qwen3", "deepseek_v2"])
def test_types_json_holds_what_transformers_does(tools, kind):
    with torch.random.fork_rng():
        written = json.loads(json.dumps(tools[1].entry(kind)))
    assert written["traits"] == model_types()[kind]["traits"]
    assert written["switches"]["hidden_act"] == model_types()[kind]["switches"]["hidden_act"]
