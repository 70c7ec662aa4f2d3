"""Run notebooks in place and keep the outputs that nbval compares.

Usage: python -m fusedlib.report.refresh [NOTEBOOK...]; by default every notebook.
"""

import os
import sys
from pathlib import Path

import nbformat
from nbclient import NotebookClient

from fusedlib.evidence.files import read_text, write_text
from fusedlib.paths import NOTEBOOKS
from fusedlib.report.build import KERNEL


def refresh(path: Path) -> None:
    notebook = nbformat.reads(read_text(path), as_version=4)
    NotebookClient(notebook, record_timing=False, coalesce_streams=True, config=KERNEL).execute()
    notebook.metadata.language_info = {"name": "python"}
    for cell in notebook.cells:
        if "nbval-ignore-output" in cell.metadata.get("tags", []):
            cell.outputs = []
        elif cell.cell_type == "code":
            cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
    write_text(path, nbformat.writes(notebook) + "\n")


if __name__ == "__main__":
    # Stored outputs are those of a machine with no GPU, which is what CI has.
    os.environ.update(CUDA_VISIBLE_DEVICES="", HIP_VISIBLE_DEVICES="")
    for found in [Path(name) for name in sys.argv[1:]] or sorted(NOTEBOOKS.glob("*.ipynb")):
        print(found.name, flush=True)
        refresh(found)
