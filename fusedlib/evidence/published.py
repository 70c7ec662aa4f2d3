"""The public pull request behind each fusion, audited from the tables that it published."""

import tomllib
from dataclasses import dataclass, replace

from fusedlib.evidence.audit import Audit, audit
from fusedlib.evidence.files import read_text
from fusedlib.paths import DATA

FOLDER = DATA / "published"


@dataclass(frozen=True)
class PullRequest:
    """What its authors changed, claimed and ran, and what their figures show."""

    source: str
    url: str
    change: str
    claim: str
    workload: str
    audit: Audit


def published(fusion: str) -> PullRequest | None:
    """The fusion's pull request, or None if it has none."""
    about = tomllib.loads(read_text(FOLDER / "index.toml")).get(fusion)
    if about is None:
        return None
    comparisons, notes = [], []
    for options in about.pop("audits"):
        model = options.pop("model", None)
        found = audit([FOLDER / fusion / name for name in options.pop("files")], **options)
        comparisons += [replace(c, title=model or c.title) for c in found.comparisons]
        notes += found.notes
    return PullRequest(**about, audit=Audit(comparisons, notes))
