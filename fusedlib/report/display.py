"""Makes a notebook show the evidence's plain records as tables and figures, and not as reprs."""

import sys
import traceback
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
        shell.events.register("post_run_cell", _after_cell)


def _after_cell(result: Any) -> None:
    """Python cannot undo half an import, and importing torch takes long enough to interrupt."""
    if isinstance(error := getattr(result, "error_in_exec", None), KeyboardInterrupt):
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        loading = {f.f_globals.get("__name__") for f in frames if f.f_code.co_name == "<module>"}
        if loading - {"__main__"}:
            print("That interrupted an import. Restart the kernel to go on.", file=sys.stderr)


def run_outputs(run: Any) -> list[Any]:
    """One run as a document, and then a figure for each of its timings."""
    from fusedlib.evidence.summary import Summary
    from fusedlib.evidence.timings import in_mode
    from fusedlib.report.diagnosis import run_blocks
    from fusedlib.report.render import Document

    live = run if getattr(run, "live", False) else None
    shown: list[Any] = [Document(run_blocks(run, live is run))]
    if find_spec("plotly"):
        from fusedlib.report import figures

        summary = Summary([run])
        timed = [in_mode(kernels.points, "alone") for kernels in summary.kernels]
        shown += [*map(figures.times, filter(None, timed)), figures.gains(summary.models, live)]
    return [output for output in shown if output is not None]


def _show_run(run: Any) -> None:
    from IPython.display import display

    display(*run_outputs(run))


def _show_verdict(verdict: Any, title: str = "Verdict") -> None:
    from IPython.display import display

    from fusedlib.report.render import Document
    from fusedlib.report.verdicts import verdict_blocks

    display(Document(verdict_blocks(title, verdict)))


def _show_comparison(comparison: Any) -> None:
    _show_verdict(comparison.verdict, comparison.part.capitalize())
