"""GPUs by name, with their makers' nominal memory bandwidth and size."""

import re
from typing import NamedTuple

from fusedlib.errors import InputError


class Device(NamedTuple):
    name: str
    terabytes_per_s: float
    gigabytes: float | None = None


DEVICES = [
    Device(*row)
    for row in (
        ("H200", 4.8, 141), ("H200 NVL", 4.8, 141), ("H100", 3.35, 80), ("H100 PCIe", 2.0, 80),
        ("H100 NVL", 3.9, 94), ("H800", 3.35, 80), ("H20", 4.0, 96), ("GH200", 4.0, 96),
        ("B200", 8.0, 180), ("A100", 2.039, 80), ("A100 40GB", 1.555, 40), ("L40S", 0.864, 48),
        ("L4", 0.3, 24), ("A10", 0.6, 24), ("RTX 4090", 1.008, 24), ("RTX 5090", 1.792, 32),
        ("MI300X", 5.3, 192), ("MI325X", 6.0, 256), ("MI355X", 8.0, 288),
    )
]  # fmt: skip


def known_device(name: str) -> Device | None:
    """The one that shares most words with a name as nvidia-smi prints it, or as people type it."""
    words = _words(name)
    found = [device for device in DEVICES if _words(device.name) <= words]
    return max(found, key=lambda device: len(device.name), default=None)


def find_device(name: str) -> Device:
    stated = re.fullmatch(r"\s*(\d{1,3}(?:\.\d{1,4})?) ?TB/s\s*", name, re.IGNORECASE)
    if stated and float(stated[1]):
        return Device(f"a GPU with {stated[1]} TB/s", float(stated[1]))
    if device := known_device(name):
        return device
    names = ", ".join(device.name for device in DEVICES)
    raise InputError(f"device: {name!r} is none of {names}; give its bandwidth, as in 1.8TB/s")


def _words(name: str) -> set[str]:
    return set(re.findall(r"[a-z0-9]+", name.lower().replace("rtx", "rtx ")))
