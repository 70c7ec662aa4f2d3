"""Per-head RMSNorm of q and k, then their rotation, on packed QKV."""

from typing import Any

from torch import Tensor

from fusedlib.arguments import (
    FLOATS,
    as_tokens,
    as_writable_tokens,
    check_rows,
    count,
    number,
    with_leading,
)
from fusedlib.errors import InputError
from fusedlib.ops.declare import op
from fusedlib.ops.dispatch import SHAPES, implementation
from fusedlib.ops.overlap import check_apart
from fusedlib.ops.rope import MAX_HEAD_DIM, check_angles


@op()
def qk_norm_rope(
    positions: Tensor,
    qkv: Tensor,
    table: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    *,
    num_q_heads: int,
    num_kv_heads: int,
    eps: float,
    style: str = "neox",
    backend: str = "auto",
) -> Tensor:
    """RMS-normalise each q and k head of packed qkv, then rotate it as `rope` does.

    qkv: [..., (num_q_heads + 2 * num_kv_heads) * head_dim]; the weights are [head_dim].
    """
    options = _check_packed(qkv, q_weight, k_weight, num_q_heads, num_kv_heads, eps)
    positions, _ = check_angles(positions, None, table, style, qkv, 1, q_weight.shape[0], backend)
    if backend == SHAPES:
        return qkv.new_empty(qkv.shape)
    run = implementation("qk_norm_rope", backend, qkv.device)
    out = run(positions, as_tokens(qkv, 1), table, q_weight, k_weight, style=style, **options)
    return with_leading(out, qkv.shape[:-1])


@op(mutates=("qkv",))
def qk_norm_rope_(
    positions: Tensor,
    qkv: Tensor,
    table: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    *,
    num_q_heads: int,
    num_kv_heads: int,
    eps: float,
    style: str = "neox",
    backend: str = "auto",
) -> Tensor:
    """`qk_norm_rope` in place."""
    options = _check_packed(qkv, q_weight, k_weight, num_q_heads, num_kv_heads, eps)
    positions, _ = check_angles(positions, None, table, style, qkv, 1, q_weight.shape[0], backend)
    qkv = as_writable_tokens("qkv", qkv, 1)
    if backend != SHAPES:
        weights = {"q_weight": q_weight, "k_weight": k_weight}
        check_apart({"qkv": qkv}, positions=positions, table=table, **weights)
        run = implementation("qk_norm_rope_", backend, qkv.device)
        run(positions, qkv, table, q_weight, k_weight, style=style, **options)
    return qkv


def _check_packed(
    qkv: Tensor, q_weight: Tensor, k_weight: Tensor, q_heads: int, kv_heads: int, eps: float
) -> dict[str, Any]:
    check_rows("qkv", qkv)
    q_heads, kv_heads = count("num_q_heads", q_heads, 1), count("num_kv_heads", kv_heads, 0)
    heads = q_heads + 2 * kv_heads
    head_dim = qkv.shape[-1] // heads
    if qkv.shape[-1] % (2 * heads) or head_dim > MAX_HEAD_DIM:
        raise InputError(
            f"qkv must hold num_q_heads + 2 * num_kv_heads = {heads} heads of an even size up to "
            f"{MAX_HEAD_DIM}; got a width of {qkv.shape[-1]}"
        )
    check_rows("q_weight", q_weight, FLOATS, qkv.device, (head_dim,))
    check_rows("k_weight", k_weight, (q_weight.dtype,), qkv.device, (head_dim,))
    return {"num_q_heads": q_heads, "num_kv_heads": kv_heads, "eps": number("eps", eps, 0)}
