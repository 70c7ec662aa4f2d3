"""What the kernels of `gated_delta` share."""

from dataclasses import dataclass

import triton.language as tl

from fusedlib.kernels.launch import Plan
from fusedlib.kernels.matrix_blocks import keep_order
from fusedlib.kernels.target import block, wait


@dataclass(frozen=True, eq=False)
class DeltaPlan(Plan):
    each: int
    """Tokens of a request."""
    heads: int
    value_dim: int
    channels: int
    """Of the convolution: q, k and v."""
    constant: bool


@block
def wait_if(NOW: tl.constexpr, P: tl.constexpr) -> None:
    """A kernel waits either before its constant loads, or once they are all under way."""
    if NOW:
        keep_order(P)
        wait(P)


@block
def last_accepted(accepted_ptr: tl.tensor, stride: tl.tensor, request: tl.tensor) -> tl.tensor:
    """Which token of a request's last step this one follows."""
    count = 1 if accepted_ptr is None else tl.load(accepted_ptr + request * stride)
    return tl.full((), -1, tl.int64) + count
