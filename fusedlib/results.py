"""`check` and `measure` as a notebook calls them: the run that they return shows as tables."""

from typing import Any

from fusedlib.errors import Unavailable
from fusedlib.evidence.run import Run
from fusedlib.fusions import Fusion
from fusedlib.report.diagnosis import run_blocks
from fusedlib.report.render import Document
from fusedlib.study import measure as study
from fusedlib.study.checks.check import Kernel


class LiveRun(Run):
    live = True

    @property
    def failures(self) -> list[str]:
        """Each failed check, in words."""
        failed = (check for check in self.checks if check.status == "failed")
        return [f"{c.backend}, {c.case}, {c.input}, {c.tokens} tokens: {c.detail}" for c in failed]

    @property
    def passed(self) -> bool:
        """Whether something was checked, and nothing failed."""
        return not self.failures and any(check.status == "passed" for check in self.checks)

    def document(self) -> Document:
        return Document(run_blocks(self, self.live))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Run) and vars(self) == vars(other)

    def __str__(self) -> str:
        return self.document().text()

    def __repr__(self) -> str:
        return f"<the results for {self.fusion}: print them, or show them in a notebook>"

    def _repr_html_(self) -> str:
        return self.document().html()


def measure(fusion: str | Fusion, kernel: Kernel | str | None = None, **options: Any) -> LiveRun:
    """Check and time a fusion, and study a model with it off and on.

    fusion: a built-in one's name, a `Fusion`, or "module:NAME".
    kernel: your callable, or "module:function", in place of the fusion's own op.
    options: parts, out, cases, tensor_parallel, quant, tokens, dtype, timeout, and the
        model study's. A case may be a config: a Hugging Face name, a folder or a config.json.
    """
    return LiveRun(**vars(study.measure(fusion, kernel=kernel, **options)))


def check(fusion: str | Fusion, kernel: Kernel | str | None = None, **options: Any) -> LiveRun:
    """Only the checks of `measure`. Raises Unavailable if none of them could run."""
    result = measure(fusion, kernel, parts=["check"], **options)
    if "check" in result.skipped:
        raise Unavailable(f"nothing of {result.fusion} was checked: {result.skipped['check']}")
    return result
