"""Swapping the fusions into a loaded transformers model, and out again.

Only this model's modules change: each gets a `forward` of its own. No class or weight is touched.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any, NamedTuple, NoReturn, Self

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.integrations.finegrained_fp8 import FP8Linear

from fusedlib.engine.decoder import FAMILIES
from fusedlib.engine.feed_forward import routing_options
from fusedlib.engine.linear import Linear
from fusedlib.engine.weights import Weights
from fusedlib.errors import InputError
from fusedlib.ops.dispatch import check_backend
from fusedlib.ops.fp8_linear.library import EMULATED, fastest
from fusedlib.ops.gradients import without_gradient
from fusedlib.ops.grouped_topk import grouped_topk
from fusedlib.ops.mla_norm_quant import mla_norm_quant
from fusedlib.ops.qk_norm_rope import qk_norm_rope
from fusedlib.ops.rms_norm_quant import rms_norm_quant
from fusedlib.ops.rope import rope
from fusedlib.plugins.sites import Left, Report, Site, chosen
from fusedlib.reference.formats import BLOCK, Format, Quantized
from fusedlib.reference.weights import Weight

Forwards = dict[nn.Module, Callable[..., Any]]

FUSIONS = ("qk_norm_rope", "rope", "grouped_topk", "rms_norm_quant", "mla_norm_quant")
"""In the order of swapping: a later one builds on, or gives way to, an earlier one."""

_FORMAT = Format("fp8_per_group", BLOCK, "column")
_READERS = {
    "input_layernorm": ("q_proj", "k_proj", "v_proj", "q_a_proj", "kv_a_proj_with_mqa"),
    "post_attention_layernorm": ("gate_proj", "up_proj"),
}


def fuse_model(
    model: Any, fusions: str | Iterable[str] | None = None, backend: str = "auto"
) -> "Swap":
    """Make a model run fusedlib's ops, for inference. By default, every fusion that suits it."""
    names = chosen(fusions, FUSIONS)
    check_backend(backend)
    family = getattr(getattr(model, "config", None), "model_type", type(model).__name__)
    if family not in FAMILIES:
        raise InputError(f"model must be of the type {', '.join(FAMILIES)}; got {family}")
    if not model.base_model.layers:
        raise InputError("model has no layers, so there is nothing to fuse")
    if model.training:
        raise InputError("model is in training mode, and the ops have no gradient: call eval()")
    if hooked := [name for name, module in model.named_modules() if "forward" in vars(module)]:
        raise InputError(
            f"model: {hooked[0] or 'it'} already has a forward of its own, as after fuse_model "
            "(undo that first) or with a device_map over several devices"
        )
    return Swap(model, names, backend)


class Swap:
    """What `fuse_model` did. As a context manager, it undoes itself."""

    def __init__(self, model: Any, fusions: list[str], backend: str) -> None:
        self.report = Report()
        self._backend = backend
        self._forwards: Forwards = {}
        body, names = model.base_model, {module: name for name, module in model.named_modules()}
        for fusion in fusions:
            for layer in body.layers:
                for module, swap in self._sites(fusion, layer):
                    try:
                        self._forwards |= swap()
                        self.report.append(Site(fusion, names[module]))
                    except Left as reason:
                        self.report.append(Site(fusion, names[module], str(reason)))
        if body.layers[0].self_attn in self._forwards:  # all layers are built alike
            self._forwards[body.rotary_emb] = partial(_angles, body.rotary_emb.forward)
        for module, forward in self._forwards.items():
            vars(module).update(forward=forward, fusedlib_swap=_Uncopyable())

    def undo(self) -> None:
        while self._forwards:
            own = vars(self._forwards.popitem()[0])
            for name in ("forward", "fusedlib_swap"):
                own.pop(name, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()

    def __repr__(self) -> str:
        return repr(self.report)

    def _sites(self, fusion: str, layer: Any) -> Iterator[tuple[nn.Module, Callable[[], Forwards]]]:
        attention = layer.self_attn
        block = layer.mlp if hasattr(layer, "mlp") else layer.block_sparse_moe
        if fusion == "grouped_topk":
            yield block, partial(self._route, block)
        elif fusion == "rms_norm_quant":
            dense = getattr(block, "shared_experts", getattr(block, "shared_mlp", block))
            for owner, (name, readers) in zip((attention, dense), _READERS.items(), strict=True):
                norm, linears = getattr(layer, name), [getattr(owner, r, None) for r in readers]
                yield norm, partial(self._norm_quant, norm, [m for m in linears if m is not None])
        else:
            yield attention, partial(getattr(self, f"_{fusion}"), attention)

    def _qk_norm_rope(self, attention: Any) -> Forwards:
        if not hasattr(attention, "q_norm"):
            raise Left("no norm of each q and k head comes before RoPE")
        norms = (attention.q_norm, attention.k_norm)

        def turn(x: Tensor, norm: Any, positions: Tensor, table: Tensor) -> Tensor:
            heads = x.transpose(1, 2)
            out = qk_norm_rope(
                positions, heads.flatten(2), table, norm.weight, norm.weight,
                num_q_heads=heads.shape[2], num_kv_heads=0, eps=norm.variance_epsilon,
                backend=self._backend,
            )  # fmt: skip
            return out.view(heads.shape).transpose(1, 2)

        def both(q: Tensor, k: Tensor, *angles: Tensor) -> tuple[Tensor, Tensor]:
            return turn(q, norms[0], *angles), turn(k, norms[1], *angles)

        forward = _calling(attention, apply_rotary_pos_emb=both)
        return {attention: forward, **dict.fromkeys(norms, _unchanged)}

    def _rope(self, attention: Any) -> Forwards:
        if attention in self._forwards:
            raise Left("qk_norm_rope already does it")

        def turn(style: str, q: Tensor, k: Tensor, positions: Tensor, table: Tensor) -> list[Any]:
            heads = q.transpose(1, 2), k.transpose(1, 2)
            out: Any = rope(positions, *heads, table, style=style, backend=self._backend)
            return [x.transpose(1, 2) for x in out]

        def pairs_to_halves(*args: Tensor) -> list[Tensor]:
            """DeepSeek-V3's order, so that a cache suits the model with and without the swap."""
            return [torch.cat([x[..., ::2], x[..., 1::2]], -1) for x in turn("gptj", *args)]

        forward = _calling(
            attention,
            apply_rotary_pos_emb=partial(turn, "neox"),
            apply_rotary_pos_emb_interleave=pairs_to_halves,
            apply_rotary_emb=lambda q, k, angles: turn("gptj", q, k, *angles),
        )
        return {attention: forward}

    def _route(self, block: Any) -> Forwards:
        if not hasattr(block, "experts"):
            raise Left("the layer is dense")
        granite = hasattr(block, "router")
        router = block.router if granite else block.gate
        options = routing_options(router, Weights(torch.float32, None, torch.Generator()))
        wide = hasattr(router, "routed_scaling_factor")  # GLM and DeepSeek score in float32
        # Whether Granite's router returns its ids first depends on transformers' release.
        ids_first = granite and not router.forward(router.weight[:1])[0].is_floating_point()

        def forward(hidden: Tensor) -> tuple[Tensor, ...]:
            gate = getattr(router, "wg", router).weight
            gate = gate.float() if wide else gate
            logits = functional.linear(hidden.flatten(0, -2).to(gate.dtype), gate)
            live = {"bias": router.e_score_correction_bias} if "bias" in options else {}
            weights, ids = grouped_topk(logits, **options | live, backend=self._backend)
            weights, ids = weights.to(gate.dtype), ids.long()
            found = (logits.float() if granite else logits, weights, ids)
            return found[::-1] if ids_first else found

        return {router: forward}

    def _norm_quant(self, norm: Any, linears: list[Any]) -> Forwards:
        readers = {linear: _taking_codes(linear) for linear in linears}
        if not readers:
            raise Left("no linear layer reads it, only routed experts")

        def forward(x: Tensor) -> Tensor:
            out = rms_norm_quant(
                x.flatten(0, -2), norm.weight, eps=norm.variance_epsilon, **self._quantising
            )
            return _carrying(out, x)

        return {**readers, norm: forward}

    def _mla_norm_quant(self, attention: Any) -> Forwards:
        if not getattr(attention, "q_lora_rank", None):
            raise Left("the attention has no query latent")
        q_up = _taking_codes(attention.q_b_proj)
        q_norm, kv_norm = attention.q_a_layernorm, attention.kv_a_layernorm
        q_down, kv_down = attention.q_a_proj, attention.kv_a_proj_with_mqa
        projections = [self._forwards.get(linear, linear.forward) for linear in (q_down, kv_down)]

        # transformers is done with the query before it projects the other latent, so the query's
        # projection makes both, and leaves the second on its input.
        def queries(hidden: Any) -> Tensor:
            q, kv = (project(hidden) for project in projections)
            latent = kv.flatten(0, -2)[:, : attention.kv_lora_rank]
            out, normed = mla_norm_quant(
                q.flatten(0, -2), latent, q_norm.weight, kv_norm.weight,
                eps=q_norm.variance_epsilon, kv_eps=kv_norm.variance_epsilon, **self._quantising,
            )  # fmt: skip
            latent.copy_(normed)
            hidden.fusedlib_latent = kv
            return _carrying(out, q)

        forwards: Forwards = {q_down: queries, kv_down: lambda hidden: hidden.fusedlib_latent}
        return forwards | {attention.q_b_proj: q_up, q_norm: _unchanged, kv_norm: _unchanged}

    @property
    def _quantising(self) -> dict[str, Any]:
        return {**_FORMAT._asdict(), "keep_normed": True, "backend": self._backend}


class _Uncopyable:
    """A copy's swapped forwards would go on reading the original's weights."""

    def __reduce__(self) -> NoReturn:
        raise InputError("model: undo fuse_model before you copy or pickle it")


class _Angles(NamedTuple):
    """Travels through the model in place of (cos, sin)."""

    positions: Tensor
    table: Tensor

    def to(self, _: torch.device) -> "_Angles":
        return self


def _angles(original: Callable[..., Any], x: Tensor, position_ids: Tensor) -> _Angles:
    """The model's own cos and sin as a table with a row a token: any scaling carries over."""
    found = original(x, position_ids)
    if isinstance(found, Tensor):  # DeepSeek-V2's are complex numbers
        table = torch.cat([found.real, found.imag], -1)
    else:
        table = torch.cat([twice.chunk(2, -1)[0] for twice in found], -1)
    rows = torch.arange(position_ids.numel(), device=x.device).view(position_ids.shape)
    return _Angles(rows.expand(x.shape[:2]).contiguous(), table.flatten(0, 1))


def _calling(module: nn.Module, **functions: Callable[..., Any]) -> Callable[..., Any]:
    """The module's own forward, with these functions in place of those in its file."""
    return MethodType(_with_globals(type(module).forward, functions), module)


def _with_globals(function: Any, names: dict[str, Any]) -> FunctionType:
    """A copy of the function that sees other globals. Its decorators are copied around it."""
    scope, cells = function.__globals__, function.__closure__
    if inner := getattr(function, "__wrapped__", None):
        copy = CellType(_with_globals(inner, names))
        cells = tuple(copy if cell.cell_contents is inner else cell for cell in cells)
    else:
        scope = {**scope, **names}
        del scope["__name__"]  # or torch.compile would look the names up in that file again
    return FunctionType(function.__code__, scope, None, function.__defaults__, cells)


def _taking_codes(linear: Any) -> Callable[..., Any]:
    """An FP8 layer's forward that starts from the codes that its input carries."""
    if not isinstance(linear, FP8Linear) or linear.weight.dtype != _FORMAT.dtype:
        raise Left("the linear layers that read the norm are not transformers' FP8Linear")
    blocks = tuple(linear.block_size or ()) == (BLOCK, BLOCK)
    if not blocks or linear.activation_scale is not None or linear.weight_scale_inv.itemsize != 4:
        raise Left(f"its readers' FP8 is not dynamic, in blocks of {BLOCK} with float32 scales")
    weight = linear.weight.detach()
    if weight.is_cuda and fastest(weight.device, True, *weight.shape, torch.bfloat16) == EMULATED:
        raise Left("torch has no block FP8 GEMM for this GPU and these sizes")
    original = linear.forward

    def multiply(x: Any) -> Tensor:
        """Reads the weights at each call, since the model may be moved or loaded anew."""
        scales = linear.weight_scale_inv.detach().contiguous()
        stored = Weight(linear.weight.detach(), scales, "block", linear.bias)
        return Linear(stored, x.dtype)(x.fusedlib_codes)

    def forward(x: Any) -> Tensor:
        if not hasattr(x, "fusedlib_codes"):  # called by something other than the model
            return original(x)
        rows = without_gradient("fuse_model", multiply, [x], ()) if x.requires_grad else multiply(x)
        return rows[: x.numel() // x.shape[-1]].unflatten(0, x.shape[:-1])

    return forward


def _carrying(out: Quantized, like: Tensor) -> Tensor:
    """The unquantised output, which transformers' code passes on, with the codes attached."""
    if extra := -len(out.values) % 4:  # cuBLAS takes block scales for four rows at a time
        codes = functional.pad(out.values.view(torch.uint8), (0, 0, 0, extra))
        scales = functional.pad(out.scales.t(), (0, extra)).contiguous().t()
        out = out._replace(values=codes.view(_FORMAT.dtype), scales=scales)
    normed: Any = out.normed
    normed = normed.view(like.shape)
    normed.fusedlib_codes = out._replace(normed=None)
    return normed


def _unchanged(x: Tensor) -> Tensor:
    return x
