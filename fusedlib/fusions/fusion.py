"""A fusion as data. Checks, benchmarks, notebooks and the command line all work from this value."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fusedlib.errors import InputError
from fusedlib.fusions.judges import Finding

Inputs = dict[str, Any]
"""An op's arguments by name."""

Adapter = Callable[..., Callable[[], Any]]
"""Takes an op's arguments, does all set-up, and returns a call that only launches kernels."""


@dataclass(frozen=True)
class Case:
    """A model's shapes and options, as keywords of its fusion's `make_inputs`."""

    model: str
    params: Mapping[str, Any]
    label: str = ""

    @property
    def name(self) -> str:
        return f"{self.model} {self.label}".strip()

    @property
    def quant(self) -> str | None:
        return self.params.get("quant")


@dataclass(frozen=True)
class Fusion:
    name: str
    title: str
    op: Callable[..., Any]
    """Takes the inputs as keywords. It is asked for each back end if it takes `backend=`."""
    reference: Callable[..., Any]
    """Plain PyTorch with the same keywords. `precision=torch.float64` makes it the oracle."""
    make_inputs: Callable[..., Inputs]
    """(tokens, dtype, device, **case.params) -> random inputs, from torch's global generator."""
    cases: Sequence[Case]
    """Real shapes, which are checked and timed."""
    activations: Sequence[str]
    """The inputs that hold a row per token. The previous GEMM writes the first."""
    least_bytes: Callable[..., int]
    """(**inputs) -> the fewest bytes that a call must read and write."""
    judge: Callable[..., Iterable[Finding]]
    """(result, **inputs) -> how far each output lies from the oracle's."""
    weights: Sequence[str] = ()
    """The inputs that a model may keep in a wider dtype than its activations."""
    variants: Sequence[Case] = ()
    """Further options and sizes, which are only checked."""
    odd_sizes: Mapping[str, Any] = field(default_factory=dict)
    """Params that replace a case's own to give sizes that no vector width divides."""
    in_place: Callable[..., Any] | None = None
    """A form of the op that overwrites its activations. If there is one, it is what is timed."""
    overwrites: Sequence[str] = ()
    """The inputs that `op` itself changes and returns, such as a cache."""
    tokens: Sequence[int] = ()
    """The token counts to time, where the usual ones do not suit."""
    large: bool = False
    """The cases are too large for a CPU, which by default checks only the variants."""
    peers: Callable[[], Mapping[str, Adapter]] = dict
    speed_model: str | None = None
    """The model, with seeded weights, whose decode step and serving speed are compared."""
    accuracy_model: str | None = None
    workload: str | None = None

    def inputs(
        self,
        case: Case,
        tokens: int,
        dtype: torch.dtype = torch.bfloat16,
        device: torch.device | str = "cpu",
    ) -> Inputs:
        return self.make_inputs(tokens, dtype, torch.device(device), **case.params)

    def bytes(self, case: Case, tokens: int, dtype: torch.dtype = torch.bfloat16) -> int:
        """The fewest bytes that a call moves. Nothing is allocated."""
        return self.least_bytes(**self.inputs(case, tokens, dtype, "meta"))

    def select(
        self, names: Iterable[str | Case] = (), quant: str | None = None, variants: bool = False
    ) -> list[Case]:
        """The cases of these names or models, in any letter case; by default all of them."""
        known = [*self.cases, *self.variants]
        chosen: list[Case] = []
        for name in [names] if isinstance(names, str | Case) else names:
            if isinstance(name, Case):
                chosen.append(name)
                continue
            found = [c for c in known if str(name).lower() in (c.name.lower(), c.model.lower())]
            if not found:
                choices = ", ".join(case.name for case in known)
                raise InputError(f"case {name!r} is not one of {self.name}'s: {choices}")
            chosen += [case for case in found if case not in chosen]
        if quant is None:
            return chosen or (known if variants else list(self.cases))
        for pool in [chosen] if chosen else [known] if variants else [self.cases, known]:
            if matching := [case for case in pool if case.quant == quant]:
                return matching
        choices = ", ".join(sorted({case.quant for case in pool if case.quant})) or "none"
        raise InputError(f"quant {quant!r} is in none of the chosen cases, which have: {choices}")


def nbytes(*tensors: Tensor | None) -> int:
    return sum(t.numel() * t.element_size() for t in tensors if t is not None)


def norm_weight(width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Near 1, as trained weights are, but different enough that a misplaced one shows."""
    return torch.empty(width, dtype=dtype, device=device).normal_(1, 0.25)


def quant_case(model: str, width: int, quant: str, note: str = "", **params: Any) -> Case:
    return Case(model, {"width": width, "quant": quant, **params}, f"{quant} {note}".strip())


def quant_scales(quant: str, bound: float | None, device: torch.device) -> Inputs:
    """The `scale` and `scale_ub` arguments of a quantising op, where it takes them."""
    inputs: Inputs = {}
    if quant == "fp8_static":
        inputs["scale"] = torch.full((1,), 0.01, device=device)  # the largest values saturate
    if bound is not None:
        inputs["scale_ub"] = torch.full((1,), bound, device=device)
    return inputs
