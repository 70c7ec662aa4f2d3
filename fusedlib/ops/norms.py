"""Applying a `Norm` in a launch of its own."""

from typing import cast

from torch import Tensor

from fusedlib.ops.rms_norm_quant import rms_norm
from fusedlib.reference.weights import Norm


def normed(x: Tensor, norm: Norm | None, backend: str = "triton") -> Tensor:
    if norm is None:
        return x
    return cast(Tensor, rms_norm(x, norm.weight, eps=norm.eps, gemma=norm.gemma, backend=backend))
