"""Triton kernels and their launchers. A launcher has its op's signature and checks nothing."""

import os
import sys


def interpret_without_gpu() -> None:
    """Let Triton kernels run on CPU tensors where there is no GPU.

    Triton reads the setting once, so this has no effect after `triton` has been imported.
    """
    import torch

    if "triton" not in sys.modules and not torch.cuda.is_available():
        os.environ.setdefault("TRITON_INTERPRET", "1")
