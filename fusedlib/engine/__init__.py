"""The embedded engine: one model served with each fusion off or on, with no server to install."""

from fusedlib.engine.arm import Arm, Engine
from fusedlib.engine.ops import Ops, fused_ops, recording
from fusedlib.engine.scheduler import Reply
from fusedlib.engine.shapes import model_config, model_names
from fusedlib.evidence.workload import Request

__all__ = [
    "Arm",
    "Engine",
    "Ops",
    "Reply",
    "Request",
    "fused_ops",
    "model_config",
    "model_names",
    "recording",
]
