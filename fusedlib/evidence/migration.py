"""Bringing the records of an earlier run format up to today's."""

from dataclasses import replace
from typing import Any

from fusedlib.evidence.model_records import Subject

_MODEL_PARTS = ("steps", "logits", "scores", "serving", "overhead")

_CUTS = {"Only the first": "fewer layers", "One rank": "one rank"}
_BASELINES = {"Peers between the GEMMs": "best_peers", "Linear layers": "unfused", "": "server"}
_ATTENTIONS = {"Decode attention: fusedlib": "triton", "Decode attention: PyTorch": "flash"}


def from_format_1(run: Any) -> Any:
    """Format 1 held a subject's cuts, baseline and attention only as these fixed sentences."""
    parts = {
        part: [replace(record, subject=_typed(record.subject)) for record in getattr(run, part)]
        for part in _MODEL_PARTS
    }
    return replace(run, **parts, format=2)


def _typed(subject: Subject) -> Subject:
    def noted(starts: dict[str, str]) -> dict[Any, str]:
        notes = [*subject.notes, ""]
        return {name: n for start, name in starts.items() for n in notes if n.startswith(start)}

    baseline, attention = next(iter(noted(_BASELINES))), next(iter(noted(_ATTENTIONS)), "")
    return replace(subject, cuts=noted(_CUTS), baseline=baseline, attention=attention)
