"""Describing the machine that a run is made on."""

import platform
from datetime import UTC, datetime
from importlib.metadata import version
from importlib.util import find_spec

import torch

from fusedlib import __version__
from fusedlib.evidence.privacy import without_paths
from fusedlib.evidence.run import Environment


def default_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def device_name() -> str:
    return (
        torch.cuda.get_device_name() if torch.cuda.is_available() else f"{platform.machine()} CPU"
    )


def interpreted() -> bool:
    if find_spec("triton") is None:
        return False
    from fusedlib.kernels.target import INTERPRETED

    return bool(INTERPRETED)


def versions() -> dict[str, str]:
    found = {
        "fusedlib": __version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
    }
    if find_spec("triton"):
        import triton  # ROCm ships it under other distribution names

        found["triton"] = triton.__version__
    return found | {"transformers": version("transformers")}


def environment(command: str, seed: int) -> Environment:
    now = datetime.now(UTC).isoformat(timespec="seconds")
    return Environment(device_name(), interpreted(), versions(), without_paths(command), now, seed)
