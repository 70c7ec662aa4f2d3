"""What describes a fusion: its cases, a model's sizes, and the judges of its output."""

from fusedlib.fusions.fusion import Awkward, Case, Fusion

__all__ = ["Awkward", "Case", "Fusion"]
