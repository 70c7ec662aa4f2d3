"""The torch.compile pass inside vLLM's pass manager, with rules for vLLM's own nodes."""

import operator
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch._higher_order_ops.auto_functionalize import auto_functionalized
from torch.fx import Graph, Node
from vllm.compilation.passes.inductor_pass import InductorPass
from vllm.compilation.passes.ir.lowering_pass import VllmIRLoweringPass
from vllm.compilation.passes.pass_manager import PostGradPassManager

from fusedlib.plugins.compile import FusionPass
from fusedlib.plugins.compile.editor import Editor
from fusedlib.plugins.compile.graph import aten, calls, equal, peel, source, value, window
from fusedlib.plugins.compile.norm import find_norm
from fusedlib.plugins.compile.quant import fuse_site, norm_quant
from fusedlib.plugins.sites import Left, Report
from fusedlib.plugins.vllm.hooks import scale_layout
from fusedlib.reference.formats import Format

NAMES = ("rms_norm_quant", "qk_norm_rope")
_NORM, _ROPE = torch.ops.vllm_ir.rms_norm, torch.ops.vllm_ir.rotary_embedding
_QUANTS = {
    "_C::static_scaled_fp8_quant": "fp8_static",
    "_C::dynamic_per_token_scaled_fp8_quant": "fp8_per_token",
    "_C::per_token_group_fp8_quant": "fp8_per_group",
    "_C::dynamic_scaled_int8_quant": "int8_per_token",
}


def packed_norm_rope(editor: Editor, node: Node) -> bool:
    """Fuse a rotation of q and k that were cut from packed QKV and normalised head by head."""
    args: Any = node.args
    if calls(node, _ROPE):
        positions, q, k, head_size, table, neox = args
        style, offsets = "neox" if neox else "gptj", None
    elif calls(node, torch.ops.fusedlib.rope):  # the RoPE switch is on too
        positions, q, k, table, offsets, style, _ = args
        head_size = value(q).shape[-1]
    else:
        return False
    norms: Any = source(q), source(k)
    if offsets or not all(calls(n, _NORM) and value(n).shape[-1] == head_size for n in norms):
        raise Left("no RMSNorm over each head comes just before it")
    (q_in, q_weight, eps, *q_part), (k_in, k_weight, k_eps, *k_part) = (n.args for n in norms)
    if eps != k_eps or not (q_weight and k_weight) or any(q_part + k_part):
        raise Left("its norms differ in eps, have no weight, or measure only part of a head")
    (qkv, start, middle), (k_whole, k_start, end) = window(source(q_in)), window(source(k_in))
    packed = (0, middle, 2 * end - middle) == (start, k_start, value(qkv).shape[-1])
    if qkv is not k_whole or not packed or value(qkv).dim() != value(positions).dim() + 1:
        raise Left("q and k are not the first two parts of one packed QKV tensor")
    if value(qkv).dtype != value(q).dtype:
        qkv = editor.call(torch.ops.prims.convert_element_type.default, qkv, value(q).dtype)
    heads = middle // head_size, (end - middle) // head_size
    out = editor.fused(
        "qk_norm_rope", positions, qkv, table, q_weight, k_weight, *heads, style, eps=eps
    )
    parts = [
        editor.call(aten.slice.Tensor, out, -1, *span) for span in ((0, middle), (middle, end))
    ]
    # Attention takes strided q and k, as it does from vLLM's own version of this fusion.
    for old in list(node.users):
        part = parts[old.args[1] == 1]
        old.replace_all_uses_with(editor.reshape(part, value(old).shape))
    return True


def any_norm_quant(editor: Editor, node: Node) -> bool:
    """Fuse a quantiser that is one of vLLM's kernels, or else plain arithmetic."""
    kernel: Any = node.args[0] if calls(node, auto_functionalized) else None
    if not (quant := kernel and _QUANTS.get(kernel._schema.name)):
        return norm_quant(editor, node)
    given: Any = node.kwargs
    y = given["input"]
    norm = editor.made.get(peel(y)) or find_norm(y)
    if not norm or not equal(norm.shape[-1], value(y).shape[-1]):
        raise Left("it quantises something other than an RMSNorm's rows")
    editor.seen.add(norm.root)
    if given.get("scale_ub") or given.get("azp"):
        raise Left("it bounds its scale, or has a zero point")
    codes, *scales = (_output(editor, node, i) for i in range(1, 2 + (quant != "fp8_static")))
    if not equal(value(codes).numel(), value(y).numel()):
        raise Left("it pads its output")
    format = Format(quant)
    if quant != "int8_per_token":
        format = format._replace(fp8_dtype=value(codes).dtype)
    if quant == "fp8_per_group":
        layout = scale_layout(given["dummy_is_scale_transposed"], given["dummy_is_tma_aligned"])
        format = Format(quant, given["group_size"], layout, given["scale_ue8m0"], format.fp8_dtype)
        if layout == "column_aligned" and value(y).dim() == 2:
            # The same stride, but torch cannot equate vLLM's formula for it with ours.
            scales[0].meta["val"] = format.empty_scales(value(y))
    fuse_site(editor, norm, y, codes, format, None if scales else given["scale"], scales)
    return True


def _output(editor: Editor, node: Node, index: int) -> Node:
    found = (user for user in node.users if user.args[1] == index)
    return next(found, None) or editor.call(operator.getitem, node, index)


class _Rules(FusionPass):
    rules: ClassVar = {"rms_norm_quant": any_norm_quant, "qk_norm_rope": packed_norm_rope}


class VllmPass(InductorPass):
    def __init__(self, config: Any, fusions: Sequence[str], backend: str, report: Report) -> None:
        self.steps = {name: _Rules(name, backend) for name in fusions}
        self.lower = VllmIRLoweringPass(config)
        for step in self.steps.values():
            step.report = report

    def __call__(self, graph: Graph) -> None:
        if "qk_norm_rope" in self.steps:
            self.steps["qk_norm_rope"](graph)
        if "rms_norm_quant" in self.steps:
            self.lower(graph)  # vLLM's next step, taken early: the rule reads a norm's arithmetic
            self.steps["rms_norm_quant"](graph)

    def uuid(self) -> str:
        return "".join(step.fingerprint() for step in self.steps.values())


def add_pass(fusions: Sequence[str], backend: str, report: Report) -> None:
    """Run after vLLM's own fusions, and leave its one slot for a custom pass to the user."""
    configure = PostGradPassManager.configure

    def configure_and_add(manager: Any, config: Any) -> None:
        configure(manager, config)
        manager.add(VllmPass(config, fusions, backend, report))

    PostGradPassManager.configure = configure_and_add


def fingerprint() -> str:
    return FusionPass().fingerprint()
