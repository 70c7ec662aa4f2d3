"""my_op as a Fusion: all that fusedlib needs to check it and time it.

fusedlib check my_op:FUSION
fusedlib measure my_op:FUSION
"""

from collections.abc import Callable
from functools import partial

import torch
from my_op_kernel import launch
from my_op_reference import judge, reference
from torch import Tensor

from fusedlib.fusions import Awkward, Case, Fusion
from fusedlib.fusions.fusion import Adapter, Inputs, nbytes


def make_inputs(tokens: int, dtype: torch.dtype, device: torch.device, *, width: int) -> Inputs:
    """The op's arguments by name. The keywords come from a case."""
    gate, up = torch.randn(tokens, 2 * width, dtype=dtype, device=device).chunk(2, 1)
    return {"gate": gate, "up": up}


def least_bytes(gate: Tensor, up: Tensor) -> int:
    """Each input is read once, and each output is written once."""
    out = reference(gate, up)
    return nbytes(gate, up, *(out if isinstance(out, tuple) else [out]))


def peers() -> dict[str, Adapter]:
    """Rivals by name. Each takes the inputs, and returns a call that only launches kernels."""

    def inductor(**inputs: Tensor) -> Callable[[], object]:
        return partial(compiled, **inputs)

    compiled = torch.compile(reference, fullgraph=True)
    return {"inductor": inductor}


FUSION = Fusion(
    name="my_op",
    title="SiLU and multiply",
    op=launch,
    reference=reference,
    make_inputs=make_inputs,
    cases=[Case("Llama-3-8B", {"width": 14336}), Case("Qwen3-235B expert", {"width": 1536})],
    # Any other model's cases, for --case org/model --tp 4
    cases_for=lambda model: {kind: {"width": width} for kind, width in model.mlp_widths.items()},
    activations=["gate", "up"],  # the awkward inputs change these
    odd_sizes={"width": 769},  # also what a failure may shrink
    # Inputs of your own, beside those that every op gets
    awkward=[Awkward("large gates", "exp overflows", edit=lambda x: {"gate": x["gate"] + 100})],
    least_bytes=least_bytes,
    judge=judge,
    peers=peers,
)
