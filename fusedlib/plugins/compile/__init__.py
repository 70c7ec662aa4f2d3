"""A torch.compile pass that turns plain PyTorch into fusedlib's ops."""

import hashlib
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, ClassVar

from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.pattern_matcher import stable_topological_sort
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from fusedlib.ops.dispatch import check_backend
from fusedlib.paths import PACKAGE
from fusedlib.plugins.compile.editor import Editor, register
from fusedlib.plugins.compile.norm import statistic
from fusedlib.plugins.compile.quant import drop_unread_norms, norm_quant
from fusedlib.plugins.compile.rope import norm_rope
from fusedlib.plugins.sites import Left, Report, Site, chosen

Rule = Callable[[Editor, Node], bool]
"""Fuses the site that ends at a node, raises Left, or returns False if no site ends there."""


class FusionPass(CustomGraphPass):
    """Use it as `torch.compile(model, options=fuse.options)`, then read `fuse.report`.

    cache: let Inductor reuse graphs that the same fusedlib compiled with the same options.
        The pass does not run on those, so `report` lacks them.
    """

    rules: ClassVar[dict[str, Rule]] = {"rms_norm_quant": norm_quant, "qk_norm_rope": norm_rope}

    def __init__(
        self, fusions: str | Iterable[str] | None = None, backend: str = "auto", cache: bool = False
    ) -> None:
        check_backend(backend)
        self.fusions, self.backend, self.cache = chosen(fusions, list(self.rules)), backend, cache
        self.report = Report()
        """The sites of every graph compiled so far."""
        for name in self.fusions:
            register(name)  # a graph from a cache calls the op, and never meets this pass

    @property
    def options(self) -> dict[str, Any]:
        # Ahead of Inductor's own patterns, one of which folds the residual add into a GEMM.
        return {"post_grad_custom_pre_pass": self}

    def __call__(self, graph: Graph) -> None:
        editor, nodes = Editor(graph, self.backend), list(graph.nodes)
        norms = {node: _where(node) for node in nodes if statistic(node)}
        for node in nodes:
            for fusion in self.fusions:
                try:
                    with graph.inserting_before(node):
                        if self.rules[fusion](editor, node):
                            self.report.append(Site(fusion, _where(node)))
                except Left as reason:
                    self.report.append(Site(fusion, _where(node), str(reason)))
                except GuardOnDataDependentSymNode:
                    self.report.append(Site(fusion, _where(node), "its sizes depend on data"))
        why = f"the graph shows no {' or '.join(self.fusions)} that this norm is part of"
        self.report += [Site("RMSNorm", norms[n], why) for n in norms if n not in editor.seen]
        stable_topological_sort(graph)
        graph.eliminate_dead_code()
        drop_unread_norms(editor)

    def uuid(self) -> str | None:
        return self.fingerprint() if self.cache else None

    def fingerprint(self) -> str:
        """Changes with the options, and with any code that shapes a rewritten graph."""
        digest = hashlib.sha256(repr((self.fusions, self.backend)).encode())
        for folder in ("plugins", "ops", "reference", "kernels"):
            for path in sorted((PACKAGE / folder).rglob("*.py")):
                digest.update(path.read_bytes())
        return digest.hexdigest()


def _where(node: Node) -> str:
    """The innermost module, else the innermost line of source, else the node's name."""
    paths = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values()]
    if own := [path for path in paths if not path.startswith("G[")]:  # G holds global helpers
        return re.sub(r"^L\['\w+'\]\.", "", own[-1])
    if frames := (node.stack_trace or "").split('File "')[1:]:
        file, line = frames[-1].split(",")[:2]
        return f"{Path(file[:-1]).name}:{line.split()[-1]}"
    return node.name
