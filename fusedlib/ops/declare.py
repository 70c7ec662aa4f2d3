"""`op`: from a function's signature to a torch op, so that its arguments are written once."""

import inspect
from collections.abc import Callable
from functools import wraps
from types import NoneType
from typing import Any, Literal, TypeVar, cast, get_args, get_origin, get_type_hints

import torch
from torch import Tensor

from fusedlib.errors import InputError
from fusedlib.ops import calls
from fusedlib.ops.dispatch import SHAPES, check_backend
from fusedlib.ops.gradients import needs_gradient, without_gradient
from fusedlib.ops.replay import replaying

Function = TypeVar("Function", bound=Callable[..., Any])
Given = dict[str, Any]
"""A call's arguments by name, with the defaults."""

_SCHEMA = {
    Tensor: "Tensor", bool: "bool", int: "SymInt", float: "float", str: "str",
    torch.dtype: "ScalarType",
}  # fmt: skip
_RETURNS = {Tensor: "Tensor", tuple[Tensor, Tensor]: "(Tensor, Tensor)"}
_TAGS = (torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag)
_library = torch.library.Library("fusedlib", "FRAGMENT")


def op(
    mutates: tuple[str, ...] = (), result: Callable[[list[Tensor], Given], Any] | None = None
) -> Callable[[Function], Function]:
    """Make a function torch.ops.fusedlib.<name>, which takes its tensors and then the rest.

    The function checks its arguments and calls its `implementation`. Its last one is `backend`;
    if that is `SHAPES`, it only allocates its outputs. An argument may be a NamedTuple, such as a
    `Weight`. A function whose name ends in "_" returns the arguments that it `mutates`.

    A torch op returns only new tensors. For any result but one or two of those, `result` takes
    them, in the order in which the function's result holds them, and builds it again.
    """

    def declare(function: Function) -> Function:
        name, arguments = function.__name__, _Arguments(function)
        in_place, written = name.endswith("_"), [arguments.flat.index(name) for name in mutates]
        returns = "()" if in_place else "Tensor[]" if result else _RETURNS[arguments.returns]
        _library.define(f"{name}({arguments.schema(mutates)}) -> {returns}", tags=_TAGS)
        registered = getattr(torch.ops.fusedlib, name).default
        bind, key = arguments.bind, (name.rstrip("_"), "triton")

        def body(*flat: Any, shapes: bool = False) -> Any:
            check_backend(flat[-1])
            made = function(**arguments.unflatten(flat) | ({"backend": SHAPES} if shapes else {}))
            torch._C._increment_version([flat[i] for i in written if flat[i] is not None])
            return None if in_place else _new_tensors(made, flat) if result else made

        def count() -> None:
            calls[key] += 1

        def below_autograd(*flat: Any) -> Any:
            with torch._C._AutoDispatchBelowAutograd():
                return registered(*flat)

        def autograd(*flat: Any) -> Any:
            if needs_gradient(flat[: arguments.tensors]):
                return without_gradient(name, below_autograd, flat, written)
            return below_autograd(*flat)

        run = replaying(body, arguments.tensors, written, count)
        _library.impl(name, run, "CompositeExplicitAutograd")
        _library.impl(name, autograd, "Autograd")
        torch.library.register_fake(registered, lambda *x: body(*x, shapes=True), lib=_library)

        def call(*args: Any, **keywords: Any) -> Any:
            given = bind(*args, **keywords)
            flat = arguments.flatten(given)
            # A plain eager call skips torch's dispatcher, which costs as much as the launch.
            if torch.compiler.is_compiling() or _intercepted(flat[0]):
                made = registered(*flat)
            elif needs_gradient(flat[: arguments.tensors]):
                made = without_gradient(name, run, flat, written)
            else:
                made = run(*flat)
            if in_place:
                return tuple([flat[i] for i in written]) if written[1:] else flat[written[0]]
            return result(made, given) if result else made

        # torch.compile keeps its graphs, and counts recompilations, by code object.
        call.__code__ = call.__code__.replace(co_name=name)
        return cast(Function, wraps(function)(call))

    return declare


class _Arguments:
    """A function's arguments as a flat list, in which each NamedTuple gives its fields."""

    def __init__(self, function: Callable[..., Any]) -> None:
        hints = get_type_hints(function)
        self.returns = hints.pop("return")
        self.records: list[tuple[str, Any, bool, list[str]]] = []
        self.types: dict[str, str] = {}
        for name, hint in hints.items():
            kind, optional = _required(hint)
            if not hasattr(kind, "_fields"):
                self.types[name] = _SCHEMA[kind] + "?" * optional
                continue
            fields = {f"{name}_{f}": _required(h) for f, h in get_type_hints(kind).items()}
            self.records.append((name, kind, optional, list(fields)))
            self.types |= {f: _SCHEMA[k] + "?" * (o or optional) for f, (k, o) in fields.items()}
        self.flat = sorted(self.types, key=lambda name: "Tensor" not in self.types[name])
        self.tensors = sum("Tensor" in kind for kind in self.types.values())
        self.bind = _binder(function, list(hints) if self.records else self.flat)

    def schema(self, mutates: tuple[str, ...]) -> str:
        marks = {name: f"Tensor(a{self.flat.index(name)}!)" for name in mutates}
        kinds = {
            n: kind.replace("Tensor", marks.get(n, "Tensor")) for n, kind in self.types.items()
        }
        return ", ".join(f"{kinds[name]} {name}" for name in self.flat)

    def flatten(self, given: Given) -> list[Any]:
        if not self.records:
            return [*given.values()]
        for name, kind, optional, fields in self.records:
            record = given[name]
            if not isinstance(record, kind) and not (optional and record is None):
                got = type(record).__name__
                raise InputError(f"{name} must be a fusedlib.{kind.__name__}; got {got}")
            given.update(zip(fields, record or [None] * len(fields), strict=True))
        return [given[name] for name in self.flat]

    def unflatten(self, flat: tuple[Any, ...]) -> Given:
        given = dict(zip(self.flat, flat, strict=True))
        for name, kind, optional, fields in self.records:
            values = [given.pop(field) for field in fields]
            given[name] = None if optional and all(v is None for v in values) else kind(*values)
        return given


def _binder(function: Callable[..., Any], names: list[str]) -> Callable[..., Given]:
    """A function with the same parameters, which returns them by name, in the order of `names`.

    It is generated, as a dataclass's methods are: `Signature.bind` costs more than a launch.
    """
    parameters = inspect.signature(function).parameters.values()
    bare = inspect.Signature([inspect.Parameter(p.name, p.kind) for p in parameters])
    entries = ", ".join(f"{name!r}: {name}" for name in names)
    bind = eval(f"lambda {str(bare)[1:-1]}: {{{entries}}}")
    bind.__defaults__, bind.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
    bind.__qualname__ = function.__name__  # for Python's own messages about a wrong call
    return bind


def _required(hint: Any) -> tuple[Any, bool]:
    """An annotation without its `| None`, and whether it had one."""
    optional = NoneType in get_args(hint)
    kind = get_args(hint)[0] if optional else hint
    return str if get_origin(kind) is Literal else kind, optional


def _intercepted(x: Any) -> bool:
    """Whether a dispatch mode, a tensor subclass or the meta device must see the call."""
    if torch._C._len_torch_dispatch_stack():
        return True
    return (type(x) is not Tensor or x.is_meta) and isinstance(x, Tensor)


def _new_tensors(result: Any, given: tuple[Any, ...]) -> list[Tensor]:
    if isinstance(result, tuple):
        return [tensor for part in result for tensor in _new_tensors(part, given)]
    return [result] if isinstance(result, Tensor) and all(result is not x for x in given) else []
