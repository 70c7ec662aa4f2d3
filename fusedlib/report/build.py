"""Running the notebooks under papermill, and writing their pages."""

import sys
import tempfile
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import papermill
from nbclient.exceptions import DeadKernelError
from nbformat import NotebookNode
from traitlets.config import Config

from fusedlib.errors import FusedlibError, InputError, Unavailable
from fusedlib.evidence.files import read_text, write_text
from fusedlib.evidence.run import load_runs
from fusedlib.paths import NOTEBOOKS, recorded_folders
from fusedlib.report import checks
from fusedlib.report.navigation import OVERVIEW, file_name
from fusedlib.report.new_ops import NEW_OPS, as_notebook
from fusedlib.report.page import page
from fusedlib.report.style import in_reading_order

EVERY_PART = ["check", "bench", "step", "logits", "gsm8k", "serving"]
KERNEL = Config({"KernelManager": {"transport_encryption": "auto"}})


def build_report(
    out: Path,
    runs: Sequence[Path] = (),
    only: Sequence[str] = (),
    parameters: Mapping[str, Any] | None = None,
    notebooks: Path = NOTEBOOKS,
) -> Path:
    """Write a page per notebook into `out`, and return the index's path.

    With a GPU and no `runs`, the studies measure everything and save it under `out`/runs.
    With no GPU each checks one case, since the interpreter takes minutes over all of them.
    No page is replaced until every notebook has run.
    """
    parameters = parameters or {}
    found = {path.stem: path for path in notebooks.glob("*.ipynb")}
    _refuse_unknown("study", only, in_reading_order(found))
    chosen = [name for name in in_reading_order(found) if not only or name in (*only, OVERVIEW)]
    loaded = load_runs(runs) if runs else []
    new_ops = [r for r in loaded if r.fusion not in found and checks.of_yours(r.checks)]
    alone = bool(new_ops) and new_ops == loaded and not only
    chosen = [] if alone else chosen
    for name in [name for name in chosen if _lacks_triton(found[name])]:
        reason = f"{name}.ipynb defines a Triton kernel, and Triton is not installed"
        if only:
            raise Unavailable(reason)
        print(f"Left out: {reason}.", file=sys.stderr)
        chosen.remove(name)
    declared = {name: list(papermill.inspect_notebook(str(found[name]))) for name in chosen}
    _refuse_unknown("parameter", list(parameters), sorted(set().union(*declared.values())))
    _check_writable(out)

    fresh = out.resolve() / "runs" / datetime.now(UTC).strftime("%Y%m%dT%H%M%S.%fZ")
    executed, gpu = {}, any("live" in names for names in declared.values()) and _has_gpu()
    # The overview goes last, so that it sees what the studies timed.
    for index, name in enumerate(sorted(chosen, key=lambda n: n == OVERVIEW), 1):
        sources = [path.resolve() for path in runs]
        if not runs and _holds_timings(fresh):
            sources = [fresh, *recorded_folders()]
        offered = {
            "run": list(map(str, sources)) or None,
            "live": EVERY_PART if gpu and not runs else ["check"],
            "quick": not gpu,
            "save": str(fresh / f"{name}.json"),
            **parameters,
        }
        given = {key: value for key, value in offered.items() if key in declared[name]}
        executed[name] = _execute(found[name], given, f"{index}/{len(chosen)} {name}")

    pages = [n for n in in_reading_order(found) if n in chosen or (out / file_name(n)).exists()]
    if new_ops:
        own = OVERVIEW if alone else NEW_OPS
        executed[own], pages = as_notebook(new_ops), [own] if alone else [*pages, own]
    for name, text in [(name, page(name, ran, pages)) for name, ran in executed.items()]:
        write_text(out / file_name(name), text)
    return out / file_name(OVERVIEW)


def _refuse_unknown(kind: str, names: Sequence[str], known: Sequence[str]) -> None:
    for name in names:
        if name not in known:
            raise InputError(f"no {kind} is named {name!r}; choose from {', '.join(known)}")


def _has_gpu() -> bool:
    import torch

    return torch.cuda.is_available()


def _lacks_triton(notebook: Path) -> bool:
    return find_spec("triton") is None and '"import triton' in read_text(notebook)


def _holds_timings(folder: Path) -> bool:
    runs = load_runs([folder]) if folder.exists() else []
    return any(run.timed for run in runs)


def _check_writable(out: Path) -> None:
    """Fail now rather than after minutes of work."""
    try:
        out.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out).close()
    except OSError as error:
        raise InputError(f"{out}: cannot be written: {error.strerror}") from None


def _execute(path: Path, parameters: dict[str, Any], title: str) -> NotebookNode:
    try:
        return papermill.execute_notebook(
            str(path),
            None,
            parameters,
            progress_bar={"desc": title, "unit": "cell"},
            config=KERNEL,
            # A kernel that Ctrl-C shuts down in the middle of a cell logs a traceback.
            extra_arguments=["--log-level=CRITICAL"],
            stderr_file=sys.stderr if sys.stderr.isatty() else None,  # the parts' own progress bars
        )
    except papermill.PapermillExecutionError as error:
        raise FusedlibError(
            f"{path.name} stopped in cell {error.exec_count}, and no page was changed: "
            f"{error.ename}: {error.evalue}"
        ) from None
    except DeadKernelError:
        raise FusedlibError(f"{path.name}: its kernel died, and no page was changed") from None
    except KeyboardInterrupt:
        print("Interrupted: no page was changed.", file=sys.stderr)
        raise
