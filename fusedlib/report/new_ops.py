"""The report's page for runs of users' own ops, which have no notebook to execute."""

import json
from collections.abc import Sequence

from nbformat import NotebookNode
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook, new_output

from fusedlib.evidence.run import Run
from fusedlib.report.display import run_outputs
from fusedlib.report.document import Heading
from fusedlib.report.render import Document

NEW_OPS = "your_ops"


def as_notebook(runs: Sequence[Run]) -> NotebookNode:
    """What a notebook that had shown each run would hold."""
    cells = [new_markdown_cell("# Your ops")]
    for run in runs:
        shown = [Document([Heading(run.fusion, 2)]), *run_outputs(run)]
        bundles = [
            {"text/html": output.html()}
            if isinstance(output, Document)
            else {"application/vnd.plotly.v1+json": json.loads(output.to_json())}
            for output in shown
        ]
        outputs = [new_output("display_data", bundle) for bundle in bundles]
        cells.append(new_code_cell(run.environment.command, outputs=outputs))
    return new_notebook(cells=cells)
