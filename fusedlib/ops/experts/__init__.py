"""The routed experts of an MoE layer, for a decode step."""

import torch
from torch import Tensor

from fusedlib.arguments import check_choice, check_rows, flag, number
from fusedlib.errors import InputError
from fusedlib.ops.declare import op
from fusedlib.ops.dispatch import SHAPES, implementation
from fusedlib.ops.weights import check_weight, checked_norm
from fusedlib.reference.activation import ACTIVATIONS
from fusedlib.reference.mxfp4 import HOPPER
from fusedlib.reference.weights import Norm, Weight

MAX_TOKENS = 256


@op()
def experts(
    x: Tensor,
    gate_up: Weight,
    down: Weight,
    weights: Tensor,
    ids: Tensor,
    *,
    norm: Norm | None = None,
    activation: str = "silu",
    limit: float | None = None,
    interleaved: bool = False,
    scale: float = 1.0,
    residual: Tensor | None = None,
    constant: bool = False,
    backend: str = "auto",
) -> Tensor:
    """residual + scale * the weighted sum of each token's gated experts on rms_norm(x).

    x: [tokens, hidden], with at most 256 tokens. It is not quantised.
    gate_up, down: [experts, 2 * inner, hidden], gate then up, and [experts, hidden, inner].
        Either may be MXFP4, and may have a bias for each expert.
    activation: "silu", "gelu_tanh", or gpt-oss's "swiglu_oai", which clamps at `limit`.
    interleaved: gate's and up's rows alternate.
    weights, ids: float32 and int32 [tokens, top_k], as `grouped_topk` returns them. An id that
        names no expert, such as -1, adds nothing. A repeated id counts each time.
    constant: a promise that no kernel of this step writes the two weights or the norm's.
        The kernels then load them while the one before is still running.
    """
    check_rows("x", x)
    if x.dim() != 2 or x.shape[0] > MAX_TOKENS:
        raise InputError(
            f"x must be [tokens, hidden] with at most {MAX_TOKENS} tokens; got {list(x.shape)}"
        )
    tokens, hidden = x.shape
    check_choice("activation", activation, ACTIVATIONS)
    if activation == "swiglu_oai":
        limit = number("limit", limit, 0)
    elif limit is not None:
        raise InputError(f"limit applies to activation 'swiglu_oai' only; got {activation!r}")
    check_weight("down", down, x, {"experts": None, "hidden": hidden, "inner": None})
    count, _, inner = down.shape
    check_weight("gate_up", gate_up, x, {"experts": count, "rows": 2 * inner, "hidden": hidden})
    if (gate_up.scaling == HOPPER) != (down.scaling == HOPPER):
        raise InputError(f"gate_up.scaling and down.scaling must both be {HOPPER!r}, or neither")
    check_rows("ids", ids, (torch.int32,), x.device)
    if ids.dim() != 2 or ids.shape[0] != tokens:
        raise InputError(f"ids must be [{tokens}, top_k]; got {list(ids.shape)}")
    check_rows("weights", weights, (torch.float32,), x.device, ids.shape)
    if residual is not None:
        check_rows("residual", residual, (x.dtype,), x.device, x.shape)
    if backend == SHAPES:
        return x.new_empty(x.shape)
    return implementation("experts", backend, x.device)(
        x, gate_up, down, weights, ids, norm=checked_norm(norm, x), activation=activation,
        limit=limit, interleaved=flag("interleaved", interleaved),
        scale=number("scale", scale), residual=residual, constant=flag("constant", constant),
    )  # fmt: skip
