"""Rotary position embedding."""

from typing import Any

import torch
from torch import Tensor

from fusedlib.arguments import (
    FLOATS,
    INDICES,
    as_tokens,
    as_writable_tokens,
    check_choice,
    check_rows,
    check_tensor,
    with_leading,
)
from fusedlib.errors import InputError
from fusedlib.ops.declare import op
from fusedlib.ops.dispatch import SHAPES, implementation
from fusedlib.ops.overlap import check_apart

MAX_HEAD_DIM = 4096


@op(result=lambda made, given: (made[0], None if given["k"] is None else made[1]))
def rope(
    positions: Tensor,
    q: Tensor,
    k: Tensor | None,
    table: Tensor,
    *,
    style: str = "neox",
    offsets: Tensor | None = None,
    backend: str = "auto",
) -> tuple[Tensor, Tensor | None]:
    """Rotate the leading channels of q and k [..., heads, head_dim] into new tensors.

    table: [rows, rotary_dim] from `rope_table`; a token reads row `positions + offsets`. A row
        outside the table is an error on the CPU, and gives NaN on a GPU, where no host can look.
    style: "neox" pairs channels i and i + rotary_dim / 2; "gptj" pairs 2i and 2i + 1.
    """
    positions, offsets = check_rope(positions, q, k, table, offsets, style, backend)
    if backend == SHAPES:
        return q.new_empty(q.shape), None if k is None else k.new_empty(k.shape)
    leading = q.shape[:-2]
    q, k = implementation("rope", backend, q.device)(
        positions, as_tokens(q, 2), None if k is None else as_tokens(k, 2), table,
        style=style, offsets=offsets,
    )  # fmt: skip
    return with_leading(q, leading), None if k is None else with_leading(k, leading)


@op(mutates=("q", "k"))
def rope_(
    positions: Tensor,
    q: Tensor,
    k: Tensor | None,
    table: Tensor,
    *,
    style: str = "neox",
    offsets: Tensor | None = None,
    backend: str = "auto",
) -> tuple[Tensor, Tensor | None]:
    """`rope` in place. q and k may be views, such as slices of packed QKV."""
    positions, offsets = check_rope(positions, q, k, table, offsets, style, backend)
    q, k = as_writable_tokens("q", q, 2), None if k is None else as_writable_tokens("k", k, 2)
    if backend != SHAPES:
        check_apart({"q": q, "k": k}, positions=positions, table=table, offsets=offsets)
        run = implementation("rope_", backend, q.device)
        run(positions, q, k, table, style=style, offsets=offsets)
    return q, k


def check_rope(
    positions: Tensor,
    q: Tensor,
    k: Tensor | None,
    table: Tensor,
    offsets: Tensor | None,
    style: str,
    backend: str,
) -> tuple[Tensor, Tensor | None]:
    check_rows("q", q)
    shape = q.shape
    if len(shape) < 2 or shape[-1] % 2 or shape[-1] > MAX_HEAD_DIM or not shape[-2]:
        raise InputError(
            f"q must be [..., heads, head_dim] with at least one head and an even head_dim up to "
            f"{MAX_HEAD_DIM}; got {list(shape)}"
        )
    if k is not None:
        check_rows("k", k, (q.dtype,), q.device)
        if k.shape[:-2] != shape[:-2] or k.dim() < 2 or k.shape[-1] != shape[-1] or not k.shape[-2]:
            raise InputError(
                f"k must have a head, and q's other sizes {list(shape)}; got {list(k.shape)}"
            )
    return check_angles(positions, offsets, table, style, q, 2, shape[-1], backend)


def check_angles(
    positions: Tensor,
    offsets: Tensor | None,
    table: Tensor,
    style: str,
    x: Tensor,
    trailing: int,
    head_dim: int,
    backend: str,
) -> tuple[Tensor, Tensor | None]:
    """Check what picks the angles for x, and return positions and offsets as vectors."""
    device, leading = x.device, x.shape[:-trailing]
    check_table(table, style, head_dim, device)
    check_tensor("positions", positions, INDICES, device, leading)
    if offsets is not None:
        check_tensor("offsets", offsets, INDICES, device, leading)
    if x.is_cpu and backend != SHAPES:
        rows = positions if offsets is None else positions.long() + offsets
        if len(outside := rows[(rows < 0) | (rows >= len(table))]):
            name = "positions" if offsets is None else "positions + offsets"
            raise InputError(f"{name} holds {outside[0]}, outside the table's {len(table)} rows")
    return as_tokens(positions, 0), None if offsets is None else as_tokens(offsets, 0)


def check_table(table: Any, style: str, head_dim: int, device: torch.device) -> None:
    check_choice("style", style, ("neox", "gptj"))
    check_rows("table", table, FLOATS, device)
    if table.dim() != 2 or table.shape[1] % 2 or table.shape[1] > head_dim or not table.shape[0]:
        raise InputError(
            f"table must be [rows, rotary_dim] with an even rotary_dim of at most the head size "
            f"{head_dim}; got {list(table.shape)}"
        )
