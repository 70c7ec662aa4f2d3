"""Runs a tiny transformers model, and finds the options with which our reading computes the same.

Each function below returns a part's options, or why the part is refused. An exception, from our
reading or from a module of another shape, also refuses it.
"""

import contextlib
import copy
import inspect
import itertools
import re
import sys
from collections import Counter

import torch
import transformers
from torch.nn import functional
from transformers.initialization import no_init_weights

from fusedlib.models import Model
from fusedlib.models.model import EPS
from fusedlib.models.traffic import weights
from fusedlib.ops.grouped_topk.reference import grouped_topk
from fusedlib.reference.rope_table import model_table

POSITIONS = torch.tensor([0, 1, 7, 60])
TOKENS = torch.cat([torch.full_like(POSITIONS, 5), torch.arange(6, 34)])
MAX_PARAMETERS = 12e6
SEEN = []


def spy(module, query, key, value, attention_mask=None, **options):
    """Attention over one token, whose output no position changes."""
    SEEN.append((module, query[:, :, -1], key[:, :, -1], options.get("sliding_window")))
    return value.repeat_interleave(query.shape[1] // value.shape[1], 1).transpose(1, 2), None


transformers.AttentionInterface.register("spy", spy)


def meta_model(fields):
    """The text decoder that transformers builds, with no memory behind its weights."""
    config = transformers.CONFIG_MAPPING[fields["model_type"]].from_dict(copy.deepcopy(fields))
    home = type(config).__module__.replace("configuration_", "modeling_")
    __import__(home)
    classes = [
        found
        for name, found in vars(sys.modules[home]).items()
        if name.endswith("Model") and getattr(found, "config_class", None) is type(config)
        if "PreTrained" not in name and "Pretrained" not in name
    ]
    with torch.device("meta"):
        return min(classes, key=lambda found: len(found.__name__))(config)


def close(found, wanted):
    return found.shape == wanted.shape and (found - wanted).abs().max() <= 2e-4 * wanted.abs().max()


def rms(x, weight, eps):
    return functional.rms_norm(x, x.shape[-1:], weight, eps)


def named(module, *endings):
    return [found for name, found in module.named_modules() if name.endswith(endings)]


def is_norm(module):
    return "norm" in type(module).__name__.lower()


class Shapes:
    """What can be compared with no weights, and so at any size."""

    def __init__(self, fields, known, model):
        self.fields, self.known, self.model, self.traits = fields, known, model, {}

    def reading(self, **traits):
        return Model(
            self.fields, known=self.known | {"traits": self.traits | traits, "switches": {}}
        )

    def projections(self):
        hidden = self.reading().hidden
        blocks = [m for m in named(self.model, "self_attn", "attention") if hasattr(m, "o_proj")]
        for gated in (False, True):
            first, last = self.reading(projections={"gated": gated}).projections.values()
            if blocks and all(
                block.o_proj.weight.shape == last and self.readers(block, hidden) == first[0]
                for block in blocks
            ):
                sinks = any("sink" in name for name in blocks[0].state_dict())
                return {"gated": gated} | ({"sinks": True} if sinks else {})
        return None

    @staticmethod
    def readers(block, hidden):
        """The outputs of the linear layers that read a block's input."""
        linears = [m for m in block.children() if isinstance(m, torch.nn.Linear)]
        return sum(m.out_features for m in linears if m.in_features == hidden and m != block.o_proj)

    def downs(self):
        """Each MLP, with the weight of its down projection."""
        for name, tensor in self.model.state_dict().items():
            owner, _, last = name.removesuffix(".weight").rpartition(".")
            if last in ("down_proj", "w2") and not owner.endswith((".gate", "router")):
                yield owner, tensor

    def mlp(self):
        hidden = self.reading().hidden
        found = {
            ("expert" if "experts" in owner else "", down.shape[-2:].numel() // hidden)
            for owner, down in self.downs()
            if "shared" not in owner
        }
        return {} if found == set(self.reading(mlp={}).mlp_widths.items()) else None


class Probe(Shapes):
    def __init__(self, fields, known):
        meta = meta_model(fields)
        assert meta.num_parameters() < MAX_PARAMETERS
        meta.config._attn_implementation_internal = "spy"
        meta.config._experts_implementation_internal = "eager"
        torch.manual_seed(0)
        with no_init_weights():
            super().__init__(fields, known, type(meta)(meta.config).float().eval())
        self.model.requires_grad_(False)
        for name, tensor in self.model.state_dict().items():
            if tensor.is_floating_point():
                tensor.fill_(1) if "norm" in name else tensor.uniform_(-0.1, 0.1)

    def run(self):
        """Each module's arguments and result, and what attention was given."""
        calls = {}
        # Mamba's scan in plain PyTorch takes gigabytes.
        assert not re.search("Mamba|Mixer", str({type(module) for module in self.model.modules()}))

        def keep(module, args, kwargs, out):
            calls[module] = [*args, *kwargs.values()], out

        hooks = [m.register_forward_hook(keep, with_kwargs=True) for m in self.model.modules()]
        SEEN.clear()
        positions = functional.pad(POSITIONS, (0, len(TOKENS) - len(POSITIONS)))
        try:
            self.model(input_ids=TOKENS[:, None], position_ids=positions[:, None], use_cache=False)
        finally:
            for hook in hooks:
                hook.remove()
        return calls, list(SEEN)

    def find(self):
        with contextlib.suppress(Exception):
            self.ran = self.run()
        for part, noun in PARTS.items():
            try:
                found = getattr(self, part)()
            except Exception:
                found = None
            unconfirmed = f"fusedlib's {noun} could not be matched with transformers' modules"
            self.traits[part] = unconfirmed if found is None else found
        return self.traits

    def norm(self):
        ours = self.reading(norm={})
        norms = [m for m in self.model.modules() if is_norm(m) and not list(m.children())]
        if all(isinstance(m, torch.nn.LayerNorm) for m in norms):
            return "it has no RMSNorm"
        norms = [m for m in norms if [p.shape for p in m.parameters()] == [(ours.hidden,)]]
        x = torch.rand(3, ours.hidden)
        for offset, found in (0, {}), (1, "its RMSNorm scales by 1 + weight, and ours by weight"):
            if norms and all(close(m(x), rms(x, m.weight + offset, ours.eps)) for m in norms):
                return found
        return None

    def table(self):
        if not (turning := rotations(self.model)):
            source = inspect.getsource(sys.modules[type(self.model).__module__])
            return None if "rotary" in source.lower() else "it has no RoPE"
        if not all(torch.equal(turning[0][0], frequencies) for frequencies, _ in turning):
            return "its layers turn by different RoPE tables"
        self.rows = model_table(self.reading(table={}), 64)
        return {} if turns_like(self.model, self.rows) else None

    def turned(self, x, style, rows=None):
        """x [tokens, heads, width] at POSITIONS."""
        cos, sin = (self.rows if rows is None else rows)[POSITIONS, None].chunk(2, -1)
        half = cos.shape[-1]
        low = torch.arange(half) * (1 if style == "neox" else 2)
        high = low + (half if style == "neox" else 1)
        out = x.clone()
        out[..., low] = x[..., low] * cos - x[..., high] * sin
        out[..., high] = x[..., high] * cos + x[..., low] * sin
        return out

    def rotary(self):
        if isinstance(self.traits["table"], str):
            return self.traits["table"]
        ours, (calls, seen) = self.reading(), self.ran
        # Some models leave the heads of every few layers unturned.
        seen = [(m, q[:4], k[:4]) for m, q, k, _ in seen if not close(k[3], k[0])]

        def agrees(module, q, k, style):
            if latents := ours.latents:  # transformers may reorder the channels of both q and k
                raw = calls[module.kv_a_proj_with_mqa][1][:4, :, -latents.rotary :]
                found = k[:, :1, -latents.rotary :].sort()[0]
                return q.shape[1] == ours.heads.query and close(
                    found, self.turned(raw, style).sort()[0]
                )
            query, key, width = ours.heads
            unit = self.rows / self.rows[0, 0]
            return (q.shape[1:], k.shape[1:]) == ((query, width), (key, width)) and all(
                close(x, self.turned(x[:1].expand_as(x), style, unit)) for x in (q, k)
            )

        for style in ("neox", "gptj"):
            if seen and all(agrees(*call, style) for call in seen):
                return {"style": style}
        return None

    def qk_norm(self):
        ours, attentions = self.reading(), [call[0] for call in self.ran[1]]
        norms = [m for attention in attentions for m in attention.modules() if is_norm(m)]
        if not attentions:
            return None
        if not norms or ours.latents:
            return {"present": False}
        query, key, width = ours.heads
        heads = [p for norm in norms for p in norm.parameters() if p.shape == (width,)]
        if not heads:
            return "its attention has norms, but no weighted RMSNorm of each head"
        x = torch.rand(3, width)
        if all(close(m(x), rms(x, m.weight + 1, ours.number(*EPS))) for m in norms[:2]):
            return "it has a QK-norm that scales by 1 + weight, where ours scales by weight"
        for weight in heads:
            weight.uniform_(0.5, 1.5)
        calls, seen = self.run()

        def agrees(module, found, count, *names):
            (norm,) = named(module, *names)
            raw = calls[norm][0][0].reshape(len(TOKENS), count, width)[:4]
            wanted = self.turned(rms(raw, norm.weight, ours.eps), ours.rotary["style"])
            return close(found[:4], wanted)

        queries = "q_norm", "q_layernorm", "query_layernorm"
        keys = "k_norm", "k_layernorm", "key_layernorm"
        if all(agrees(m, q, query, *queries) and agrees(m, k, key, *keys) for m, q, k, _ in seen):
            return {"present": True}
        return "its heads are normalised, but not by an RMSNorm before RoPE in every layer"

    def routing(self):
        if not any("expert" in name or "moe" in name for name in self.model.state_dict()):
            return "it has no mixture of experts"
        blocks = [m for m in self.model.modules() if hasattr(m, "experts")]
        for options in itertools.product(("softmax", "sigmoid"), (True, False), (False, True)):
            found = dict(zip(("scoring", "renormalize", "grouped"), options, strict=True))
            found["biased"] = self.router_bias(blocks[0]) is not None
            if all(self.routes(block, self.reading(routing=found).routing) for block in blocks):
                return found
        return None

    @staticmethod
    def router_bias(block):
        ends = "e_score_correction_bias", "expert_bias"
        return next((t for name, t in block.state_dict().items() if name.endswith(ends)), None)

    def routes(self, block, options):
        calls, experts = self.ran[0], options.pop("experts")
        del options["biased"]
        x, ids, chosen = calls[block.experts][0][:3]
        state = {k: v for k, v in block.state_dict().items() if "experts." not in k}
        (name,) = [name for name, tensor in state.items() if tensor.shape == (experts, x.shape[-1])]
        logits = functional.linear(x, state[name], state.get(name.replace("weight", "bias")))
        bias = self.router_bias(block)
        bias = None if bias is None else bias.flatten()
        ours, our_ids = grouped_topk(logits, bias=bias, **options)
        spread = torch.zeros_like(logits).scatter
        return close(spread(1, our_ids.long(), ours), spread(1, ids.long(), chosen))

    def swiglu(self):
        x = 100 * torch.randn(4, self.reading().hidden)  # large enough to meet any clamp
        agree = []
        for owner, down in self.downs():
            mlp = self.model.get_submodule(owner)
            state = mlp.state_dict()
            if down.dim() == 3:
                gate, up = (x @ state["gate_up_proj"][0].T).chunk(2, -1)
                found = mlp(x, torch.zeros(4, 1, dtype=torch.int64), torch.ones(4, 1))
                wanted = (functional.silu(gate) * up) @ down[0].T
            else:
                ups = [m for m in mlp.children() if getattr(m, "in_features", 0) == x.shape[1]]
                gate, up = torch.cat([m(x) for m in ups], -1).chunk(2, -1)
                (last,) = named(mlp, "down_proj", "w2")
                found, wanted = mlp(x[None])[0], last(functional.silu(gate) * up)
            agree.append(close(found, wanted))
        if not agree:
            return None
        return {} if all(agree) else "it has no SwiGLU that is plain silu(gate) * up in every MLP"

    def layers(self):
        for found in ({}, {"shared": 1}):
            ours = self.reading(layers=found)
            windows = [
                ours.get("sliding_window") if layer.attention == "sliding_attention" else None
                for layer in ours.layers
                if layer.attention != "linear_attention"
            ]
            if our_sizes(ours) == sizes(self.model) and windows == [s[3] for s in self.ran[1]]:
                return found
        return None


def rotations(model):
    """The frequencies and the magnitude of each RoPE in a model."""
    return [
        (buffer, getattr(module, name.replace("inv_freq", "attention_scaling"), 1))
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
        if name.endswith("inv_freq") and "original" not in name
    ]


def turns_like(model, table):
    angles = [(torch.arange(len(table))[:, None] * each, gain) for each, gain in rotations(model)]
    tables = [torch.cat([a.cos(), a.sin()], -1) * gain for a, gain in angles]
    return bool(tables) and all(close(table, theirs) for theirs in tables)


def sizes(model):
    """The weights in each layer's routed experts, and in its other matrices."""
    found = Counter()
    for name, weight in model.named_parameters():
        if weight.dim() > 1 and min(weight.shape[-2:]) > 1 and not name.endswith("bias"):
            if name.startswith("layers."):
                found[int(name.split(".")[1]), ".experts." in name] += weight.numel()
            elif "embed_tokens." not in name:
                found[name] += weight.numel()
    return found


def our_sizes(ours):
    found = Counter()
    for index, layer in enumerate(ours.layers):
        for module, count in weights(ours, layer):
            if count > ours.hidden:  # like `sizes`, without the router of a single expert
                found[index, module == "mlp.experts"] += count
    return found


PARTS = {
    "norm": "RMSNorm",
    "table": "RoPE table",
    "rotary": "RoPE",
    "qk_norm": "QK-norm",
    "projections": "reading of attention's GEMMs",
    "routing": "top-k router",
    "mlp": "reading of the MLP's widths",
    "swiglu": "plain SwiGLU",
    "layers": "count of the weights and cache",
}
