"""The Gated DeltaNet block, which Qwen3.5 has in place of most attention blocks."""

from typing import NamedTuple

from torch import Tensor

from fusedlib.layers.blocks import AllReduce, add_output, chain_options
from fusedlib.ops.gated_delta import gated_delta
from fusedlib.ops.linear import linear
from fusedlib.reference.weights import Norm, Weight


class Delta(NamedTuple):
    """The rows of `qkvz` are all heads' q, then k, v and z. `gated_delta` describes the rest."""

    norm: Norm
    qkvz: Weight
    ba: Tensor
    conv: Tensor
    a_log: Tensor
    dt_bias: Tensor
    head_norm: Norm
    output: Weight


class DeltaState(NamedTuple):
    """One layer's two caches and this step's place in them, as `gated_delta` takes them."""

    conv: Tensor
    recurrent: Tensor
    slots: Tensor
    accepted: Tensor | None = None


def delta_block(
    x: Tensor,
    delta: Delta,
    state: DeltaState,
    *,
    all_reduce: AllReduce | None = None,
    backend: str = "auto",
) -> Tensor:
    """Norm and input projection; convolution, delta rule and gated norm; output projection.

    Each request has the same number of adjacent rows in x: one, or up to 8 in a verify step.
    """
    d, chained = delta, chain_options(backend)
    qkvz = linear(x, d.qkvz, norm=d.norm, **chained)
    heads = gated_delta(
        qkvz, x, state.conv, state.recurrent, state.slots, accepted=state.accepted, norm=d.norm,
        ba_weight=d.ba, conv_weight=d.conv, a_log=d.a_log, dt_bias=d.dt_bias,
        head_norm=d.head_norm, **chained,
    )  # fmt: skip
    return add_output(x, heads, d.output, 1.0, None, all_reduce, backend)
