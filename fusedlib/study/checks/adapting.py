"""Calling a user's function as if it had the op's whole signature and result."""

import inspect
import re
import traceback
from collections.abc import Iterator
from inspect import Parameter
from typing import Any

import torch
from torch import Tensor

from fusedlib.errors import InputError, OutOfBounds, Unavailable
from fusedlib.fusions.fusion import Fusion, Inputs
from fusedlib.ops.catalog import FUSIONS
from fusedlib.reference.formats import Format, Quantized
from fusedlib.reference.quant import default_fp8
from fusedlib.study.checks.adapters import ADAPTERS, ANY_OP
from fusedlib.study.checks.check import Kernel
from fusedlib.study.environment import default_device

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_NEEDS_GPU = re.compile(r"""\.is_cuda\b|["']cuda\b|_cuda_init|\bCUDA\b|0 active drivers""")


def declining(function: Kernel, /, *args: Any, **keywords: Any) -> Any:
    """Call a user's function. What it or this machine cannot do is Unavailable, not a failure."""
    try:
        return function(*args, **keywords)
    except Exception as error:
        for cause in _causes(error):  # the interpreter wraps what a kernel raises
            if isinstance(cause, OutOfBounds):
                raise cause from None
            if isinstance(cause, NotImplementedError):
                raise Unavailable(f"NotImplementedError: {cause}") from None
        if isinstance(error, AssertionError | RuntimeError | ValueError):
            line = traceback.extract_tb(error.__traceback__)[-1].line
            if not torch.cuda.is_available() and _NEEDS_GPU.search(f"{line} {error}"):
                raise Unavailable(f"it asks for a GPU, and there is none: {line}") from None
        raise


class Adapted:
    """Passes only the arguments that the function names. A call that needs more is Unavailable."""

    def __init__(self, fusion: Fusion, function: Kernel) -> None:
        if type(function).__module__.startswith("triton."):
            raise InputError("kernel: pass the Python function that launches this Triton kernel")
        if not callable(function):
            raise InputError(f"kernel must be callable; got a {type(function).__name__}")
        if _writes_outputs(function) and not fusion.in_place:
            raise InputError("kernel returns nothing" + _wrap_it(fusion, function))
        self.fusion, self.__wrapped__ = fusion, function
        self.built_in = any(fusion.reference is known.reference for known in FUSIONS.values())
        offered = _named(fusion.op) | _named(fusion.reference)
        self.order = [name for name, p in offered.items() if p.kind in _POSITIONAL]
        self.defaults = {name: p.default for name, p in offered.items() if p.default is not p.empty}
        if self.built_in:
            fp8 = default_fp8(torch.empty(0, device=default_device()))
            own = Format._field_defaults | {"fp8_dtype": fp8}
            self.defaults |= {name: value for name, value in own.items() if name in offered}

        parameters = _parameters(function)
        self.open = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self.takes: dict[str, Parameter] = {}
        for index, p in enumerate(parameters):
            if p.kind is p.VAR_POSITIONAL:
                self.takes |= {
                    n: Parameter(n, p.POSITIONAL_ONLY, default=None) for n in self.order[index:]
                }
            elif p.name in offered:
                self.takes[p.name] = p
            elif p.kind is not p.VAR_KEYWORD and p.default is p.empty:
                # A leading tensor may go by another name, such as w for weight.
                name = self.order[index] if index < len(self.order) else None
                if name is None or p.kind not in _POSITIONAL or name in _named(function):
                    problem = f"kernel needs {p.name!r}, but {fusion.name} has only: "
                    raise InputError(problem + ", ".join(offered) + _wrap_it(fusion, function))
                self.takes[name] = p
        # With *args, no earlier argument can be passed by name.
        self.by_place = any(p.kind is p.VAR_POSITIONAL for p in parameters)

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        given = dict(zip(self.order, args, strict=False)) | keywords
        extra = {name: value for name, value in given.items() if name not in self.takes}
        if not self.open and (lacking := [n for n, v in extra.items() if self._matters(n, v)]):
            wanted = ", ".join(
                n if isinstance(extra[n], Tensor) else f"{n}={extra[n]!r}" for n in lacking
            )
            raise Unavailable(f"the case needs {wanted}, which the kernel does not take")
        positional, named = [], extra if self.open else {}
        for name, p in self.takes.items():
            value = given.get(name, self.defaults.get(name))
            if value is None and p.default is p.empty and name in self.defaults:
                raise Unavailable(
                    f"the case has no {name}, and the kernel's has no default of None"
                )
            if p.kind is p.POSITIONAL_ONLY or (self.by_place and p.kind in _POSITIONAL):
                positional.append(value)
            else:
                named[p.name] = value
        result = declining(self.__wrapped__, *positional, **named)
        return self._completed(result, given) if self.built_in else result

    def _matters(self, name: str, value: Any) -> bool:
        return isinstance(value, Tensor) or value not in (None, self.defaults.get(name))

    def _completed(self, result: Any, given: Inputs) -> Any:
        if result is None and self.fusion.in_place:
            changed = tuple(given.get(name) for name in self.fusion.activations)
            return changed if len(changed) > 1 else changed[0]
        if "quant" not in self.defaults or not isinstance(result, tuple | list):
            return result
        if "kv" not in given:
            return self._quantized(result, given)
        q = result[0] if isinstance(result[0], tuple | list) else result[:-1]
        return self._quantized(q, given), result[-1]

    def _quantized(self, result: Any, given: Inputs) -> Any:
        """(values, scales), then the residual and the normed tensor if the call has them."""
        if isinstance(result, Quantized) or not 2 <= len(result) <= 4:
            return result
        values, scales, *rest = result
        if scales is None:
            scales = given.get("scale")
        elif isinstance(scales, Tensor) and scales.dim() == 1 and given.get("scale") is None:
            scales = scales[:, None]
        residual = rest[0] if rest and given.get("residual") is not None else None
        normed = rest[-1] if rest and given.get("keep_normed") else None
        format = Format(*(given.get(name) or self.defaults[name] for name in Format._fields))
        return Quantized(values, scales, residual, normed, format)


def _writes_outputs(function: Kernel) -> bool:
    """Whether it is a torch.ops entry that only fills its arguments, as vLLM's are."""
    schema = getattr(getattr(function, "default", function), "_schema", None)
    return schema is not None and not schema.returns


def _wrap_it(fusion: Fusion, function: Kernel) -> str:
    name = getattr(function, "__name__", "")
    return (
        ".\nIf it takes its outputs as arguments or has another order, as vLLM's kernels do, pass "
        "an adapter such as this:\n\n"
        + ADAPTERS.get(fusion.name, ANY_OP).replace("yours", name * name.isidentifier() or "yours")
    )


def _parameters(function: Kernel) -> list[Parameter]:
    try:
        return list(inspect.signature(getattr(function, "forward", function)).parameters.values())
    except ValueError:  # a compiled extension's function
        return [
            Parameter("args", Parameter.VAR_POSITIONAL),
            Parameter("rest", Parameter.VAR_KEYWORD),
        ]


def _named(function: Kernel) -> dict[str, Parameter]:
    """The op's arguments, without those that only choose how it is computed."""
    return {
        p.name: p
        for p in _parameters(function)
        if p.name not in ("backend", "precision")
        and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    }


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__
