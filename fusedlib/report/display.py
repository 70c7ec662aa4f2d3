"""Makes a notebook show the evidence's plain records as tables and figures, and not as reprs."""

from importlib.util import find_spec
from typing import Any


def register() -> None:
    """By name, so that nothing is imported until such a value is shown."""
    from IPython.core.getipython import get_ipython

    if (shell := get_ipython()) and shell.display_formatter:
        formatter: Any = shell.display_formatter.ipython_display_formatter
        formatter.for_type_by_name("fusedlib.evidence.run", "Run", _show_run)
        formatter.for_type_by_name("fusedlib.evidence.verdict", "Verdict", _show_verdict)
        formatter.for_type_by_name("fusedlib.evidence.audit", "Comparison", _show_comparison)


def _show_run(run: Any) -> None:
    from IPython.display import display

    from fusedlib.evidence.summary import Summary
    from fusedlib.evidence.timings import in_mode
    from fusedlib.report.diagnosis import run_blocks
    from fusedlib.report.render import Document

    live = run if getattr(run, "live", False) else None
    display(Document(run_blocks(run, live is run)))
    if find_spec("plotly"):
        from fusedlib.report import figures

        summary = Summary([run])
        timed = [in_mode(kernels.points, "alone") for kernels in summary.kernels]
        shown = [*map(figures.times, filter(None, timed)), figures.gains(summary.models, live)]
        display(*filter(None, shown))


def _show_verdict(verdict: Any, title: str = "Verdict") -> None:
    from IPython.display import display

    from fusedlib.report.render import Document
    from fusedlib.report.verdicts import verdict_blocks

    display(Document(verdict_blocks(title, verdict)))


def _show_comparison(comparison: Any) -> None:
    _show_verdict(comparison.verdict, comparison.part.capitalize())
