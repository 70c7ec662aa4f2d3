"""A fusion as data. Checks, benchmarks, notebooks and the command line all work from this value."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fusedlib.arguments import count
from fusedlib.errors import InputError
from fusedlib.fusions.judges import Finding
from fusedlib.models import Model, configs
from fusedlib.peers import Adapter

Inputs = dict[str, Any]
"""An op's arguments by name."""

_OR_A_CONFIG = "for other shapes, give a Hugging Face name (org/model), a folder or a config.json"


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
    cases_for: Callable[[Model], Mapping[str, Mapping[str, Any]]] | None = None
    """The params of any model's cases, by label."""
    odd_sizes: Mapping[str, Any] = field(default_factory=dict)
    """Params that replace a case's own to give sizes that no vector width divides."""
    awkward: Sequence["Awkward"] = ()
    """Inputs for faults that only this op can have, beside those that every op gets."""
    in_place: Callable[..., Any] | None = None
    """A form of the op that overwrites its activations. If there is one, it is what is timed."""
    overwrites: Sequence[str] = ()
    """The inputs that `op` itself changes and returns, such as a cache."""
    tokens: Sequence[int] = ()
    """The token counts to time, where the usual ones do not suit."""
    most_tokens: int | None = None
    """The default checks stop here: the op takes no more, or its inputs would not fit."""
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
        self,
        names: Iterable[str | Path | Case] = (),
        quant: str | None = None,
        variants: bool = False,
        tensor_parallel: int | None = None,
    ) -> list[Case]:
        """The cases of these names or models, in any letter case; by default all of them.

        A model that has no case here is read from its config, as is any with `tensor_parallel`.
        """
        known = [*self.cases, *self.variants]
        ranks = 1 if tensor_parallel is None else count("tensor_parallel", tensor_parallel, 1)
        chosen: list[Case] = []
        for name in [names] if isinstance(names, str | Path | Case) else names:
            if isinstance(name, Case):
                found = [name]
            else:
                found = _named(str(name), known) if ranks == 1 else []
                found = found or self._from_config(str(name), ranks)
            chosen += [case for case in found if case not in chosen]
        if quant is None:
            return chosen or (known if variants else list(self.cases))
        for pool in [chosen] if chosen else [known] if variants else [self.cases, known]:
            if matching := [case for case in pool if case.quant == quant]:
                return matching
        choices = ", ".join(sorted({case.quant for case in pool if case.quant})) or "none"
        raise InputError(f"quant {quant!r} is in none of the chosen cases, which have: {choices}")

    def _from_config(self, name: str, ranks: int) -> list[Case]:
        """The cases of "SOURCE[ TP n][ label]", which is also how they are named."""
        words = name.split(" ")
        starts = (" ".join(words[:end]) for end in range(len(words), 1, -1))
        source = next(filter(configs.is_local, starts), words[0])  # a path may hold spaces
        if not configs.names_a_config(source):
            known = [*self.cases, *self.variants]
            if _named(name, known):
                raise InputError(f"tensor_parallel: {name!r} has fixed shapes; {_OR_A_CONFIG}")
            raise InputError(f"{self._unknown(name, known)}; {_OR_A_CONFIG}")
        if self.cases_for is None:
            raise InputError(f"case {name!r}: {self.name} has no cases_for to read a config with")
        label = name.removeprefix(source).strip()
        if stated := re.match(r"TP ([1-9]\d*)\b ?", label, re.IGNORECASE):
            if ranks not in (1, int(stated[1])):
                raise InputError(f"tensor_parallel is {ranks}, but the case is {name!r}")
            ranks, label = int(stated[1]), label[stated.end() :]
        model = source + f" TP {ranks}" * (ranks > 1)
        described = Model(source, ranks)
        described.size("hidden_size")  # whatever the op needs, a file without one is no model
        made = self.cases_for(described)
        if not made:
            raise InputError(f"{source}: its config gives {self.name} no case")
        cases = [Case(model, params, words) for words, params in made.items()]
        if not (found := _named(f"{model} {label}".strip(), cases)):
            raise InputError(self._unknown(name, cases))
        return found

    def _unknown(self, name: str, cases: Iterable[Case]) -> str:
        return f"case {name!r} is not one of {self.name}'s: {', '.join(c.name for c in cases)}"


@dataclass(frozen=True)
class Awkward:
    """A change to a case's random inputs that exposes one kind of fault."""

    name: str
    suspect: str = ""
    """What is probably wrong with a kernel that passes on plain input and fails on this."""
    rows: Callable[[Tensor], Tensor] | None = None
    """Applied to each activation."""
    weights: Callable[[Tensor], Tensor] | None = None
    tokens: int | None = None
    dtype: torch.dtype | None = None
    odd: bool = False
    params: Mapping[str, Any] = field(default_factory=dict)
    """These replace the case's own."""
    edit: Callable[[Inputs], Inputs] = dict
    """Returns arguments that replace the generated ones."""
    builds_on: str = "plain"
    """A kernel that fails on that input fails on this too, so `suspect` then means nothing."""
    suits: Callable[[Case], bool] = lambda _: True
    judge: Callable[[Fusion, Any, Inputs], Finding] | None = None
    """A stricter test, beside the fusion's own."""
    refusable: bool = False
    """Raising ValueError or IndexError is a right answer too."""
    again: bool = False
    """The kernel is then called on other values, which must leave the first result alone."""

    def inputs(
        self,
        fusion: Fusion,
        case: Case,
        tokens: int,
        dtype: torch.dtype,
        device: torch.device,
        seed: int = 0,
    ) -> Inputs:
        """The same inputs on every call. The caller's random state is left alone."""
        case = replace(case, params=self.params_for(fusion, case))
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            torch.manual_seed(seed)
            inputs = fusion.inputs(case, self.count(tokens), self.dtype or dtype, device)
        return self.changed(fusion, inputs)

    def changed(self, fusion: Fusion, inputs: Inputs) -> Inputs:
        for names, change in ((fusion.activations, self.rows), (fusion.weights, self.weights)):
            if change:
                inputs |= {n: change(inputs[n]) for n in names if inputs.get(n) is not None}
        return inputs | self.edit(inputs)

    def params_for(self, fusion: Fusion, case: Case) -> dict[str, Any]:
        return {**case.params, **(fusion.odd_sizes if self.odd else {}), **self.params}

    def count(self, tokens: int) -> int:
        return tokens if self.tokens is None else self.tokens

    def applies(self, fusion: Fusion) -> bool:
        return bool(fusion.odd_sizes if self.odd else fusion.weights if self.weights else True)


def _named(name: str, cases: Iterable[Case]) -> list[Case]:
    return [case for case in cases if name.lower() in (case.name.lower(), case.model.lower())]


def nbytes(*tensors: Tensor | None) -> int:
    return sum(t.numel() * t.element_size() for t in tensors if t is not None)


def norm_weight(width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Near 1, as trained weights are, but different enough that a misplaced one shows."""
    return torch.empty(width, dtype=dtype, device=device).normal_(1, 0.25)


def quant_case(model: str, width: int, quant: str, note: str = "", **params: Any) -> Case:
    return Case(model, {"width": width, "quant": quant, **params}, f"{quant} {note}".strip())


def fp8_formats(label: str = "", **params: Any) -> dict[str, dict[str, Any]]:
    """A quantising op's params for each FP8 format that servers use, by label."""
    layouts = {"fp8_per_token": {}, "fp8_static": {}, "fp8_per_group": {"scale_layout": "column"}}
    return {
        f"{quant} {label}".strip(): {**params, "quant": quant, **layout}
        for quant, layout in layouts.items()
    }


def quant_scales(quant: str, bound: float | None, device: torch.device) -> Inputs:
    """The `scale` and `scale_ub` arguments of a quantising op, where it takes them."""
    inputs: Inputs = {}
    if quant == "fp8_static":
        inputs["scale"] = torch.full((1,), 0.01, device=device)  # the largest values saturate
    if bound is not None:
        inputs["scale_ub"] = torch.full((1,), bound, device=device)
    return inputs
