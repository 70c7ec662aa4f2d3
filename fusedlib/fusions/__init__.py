"""What describes a fusion: its cases, a model's sizes, and the judges of its output."""

from fusedlib.fusions.fusion import Case, Fusion

__all__ = ["Case", "Fusion"]
