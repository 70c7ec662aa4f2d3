"""Mending Triton's interpreter, so that a kernel that is right on a GPU is right on the CPU.

fusedlib's own kernels avoid these faults, and run on Triton as it is.
"""

import ast
import warnings
from collections.abc import Callable
from functools import cache, partial, wraps
from types import FunctionType
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from triton.language.extra import cuda, hip, libdevice
from triton.runtime import autotuner, interpreter
from triton.runtime.interpreter import InterpreterBuilder, ReduceOps, TensorHandle

from fusedlib.study.bounds import check_bounds

_AS_BITS = {"bf16": torch.bfloat16, "fp8e4nv": torch.float8_e4m3fn, "fp8e5": torch.float8_e5m2}
"""NumPy lacks these types, so the interpreter holds their bits in integers."""


@cache
def mend() -> None:
    """Workers call this before they import a user's kernel."""
    if not triton.knobs.runtime.interpret:
        return
    warnings.filterwarnings("ignore", "All-NaN slice")
    check_bounds()
    builder = InterpreterBuilder
    for name in ("cast_impl", "create_fp_to_fp"):
        setattr(builder, name, _casting(getattr(builder, name)))
    for name in ("binary_op", "unary_op", "ternary_op", "create_fma"):
        setattr(builder, name, _widening(getattr(builder, name)))
    builder.create_dot = _dot(builder.create_dot)
    ReduceOps.apply_impl = _reducing(ReduceOps.apply_impl)
    builder.get_bf16 = lambda _, value: _narrow(np.array([value]), tl.bfloat16)
    # On a GPU these skip NaN unless they are asked to keep it.
    builder.create_minnumf = lambda self, a, b: self.binary_op(a, b, np.fmin)
    builder.create_maxnumf = lambda self, a, b: self.binary_op(a, b, np.fmax)
    builder.create_clampf = _clamp
    interpreter._patch_lang_tensor = _with_index(interpreter._patch_lang_tensor)
    interpreter._implicit_cvt = _with_floats(interpreter._implicit_cvt)
    for library in (libdevice, cuda.libdevice, hip.libdevice):
        for name, function in list(vars(library).items()):
            if isinstance(function, FunctionType) and function.__module__ == library.__name__:
                setattr(library, name, wraps(function)(partial(_lacking, f"libdevice.{name}")))
    for name in ("gdc_wait", "gdc_launch_dependents"):  # PDL: here every launch waits in full
        for home in (cuda, cuda.gdc):
            setattr(home, name, wraps(getattr(home, name))(lambda **_: None))
    interpreter.FunctionRewriter.ast_transformer = _BlockLogic()
    interpreter._fusedlib_logic, interpreter._fusedlib_not = _logic, _not  # kernels see its globals
    # There is nothing to time, so the first config is taken.
    autotuner.Autotuner._bench = lambda *_, **__: [0.0] * 3


def _wide(handle: Any) -> Any:
    if not isinstance(handle, TensorHandle) or handle.dtype.scalar.name not in _AS_BITS:
        return handle
    bits = torch.from_numpy(np.array(handle.data))
    return TensorHandle(bits.view(_AS_BITS[handle.dtype.scalar.name]).float().numpy(), tl.float32)


def _narrow(data: np.ndarray, dtype: Any) -> TensorHandle:
    """Round to nearest, ties to even. FP8 saturates, as it does on NVIDIA."""
    kind, values = _AS_BITS[dtype.name], torch.from_numpy(np.array(data, np.float32))
    if kind.itemsize == 1:
        values = values.clamp(torch.finfo(kind).min, torch.finfo(kind).max)
    bits = values.to(kind).view(torch.uint8 if kind.itemsize == 1 else torch.uint16)
    return TensorHandle(bits.numpy(), dtype)


def _casting(original: Callable[..., Any]) -> Callable[..., Any]:
    def cast(self: Any, source: Any, to: Any, *mode: Any) -> Any:
        if any(getattr(rounding, "name", "") == "RTZ" for rounding in mode):
            return original(self, source, to, *mode)
        data = _wide(source).data
        if to.scalar.name in _AS_BITS:
            return _narrow(data, to.scalar)
        return TensorHandle(data.astype(interpreter._get_np_dtype(to)), to.scalar)

    return cast


def _widening(original: Callable[..., Any]) -> Callable[..., Any]:
    """The interpreter adds and compares bfloat16's bits as integers."""

    def compute(self: Any, *args: Any) -> Any:
        narrow = [a.dtype.scalar for a in args if _is_bf16(a)]
        result = original(self, *(map(_wide, args) if narrow else args))
        if narrow and result.data.dtype != bool:
            return _narrow(result.data, narrow[0])
        return result

    return compute


def _dot(original: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, a, b, *rest: original(self, _wide(a), _wide(b), *rest)


def _lacking(name: str, *_: Any, **__: Any) -> None:
    raise NotImplementedError(f"Triton's interpreter cannot run {name}, so this needs a GPU")


def _with_floats(original: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """On a GPU a float argument is a float32 scalar, with methods such as `to`."""

    def convert(value: Any) -> Any:
        if not isinstance(value, float):
            return original(value)
        return tl.tensor(TensorHandle(np.array([value], np.float32), tl.float32), tl.float32)

    return convert


def _reducing(original: Callable[..., Any]) -> Callable[..., Any]:
    def reduce(self: Any, tensors: Any) -> Any:
        if len(tensors) > 1 or not _is_bf16(tensors[0].handle):
            return original(self, tensors)
        result = original(self, (tensors[0].to(tl.float32),))
        return (result[0] if isinstance(result, list) else result).to(tl.bfloat16)

    return reduce


def _is_bf16(value: Any) -> bool:
    """A comparison's result keeps its operands' Triton type, so the NumPy type must agree."""
    return (
        isinstance(value, TensorHandle)
        and value.data.dtype == np.uint16
        and value.dtype.scalar.is_bf16()
    )


def _clamp(self: Any, x: Any, low: Any, high: Any, nan: Any) -> Any:
    at_least, at_most = (np.maximum, np.minimum) if nan.name == "ALL" else (np.fmax, np.fmin)
    return self.binary_op(self.binary_op(x, low, at_least), high, at_most)


def _with_index(original: Callable[..., None]) -> Callable[..., None]:
    """`range(n)` needs a run-time n as an int, which NumPy 2.4 no longer makes of [n]."""

    def patch(kind: type, scope: Any) -> None:
        original(kind, scope)
        scope.set_attr(kind, "__index__", lambda tensor: int(tensor.handle.data.item()))

    return patch


class _BlockLogic(interpreter.ASTTransformer):
    """`and`, `or` and `not` act on each element of a block. In Python, any block is true."""

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        return super().visit_Assign(self.generic_visit(node))

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        terms = ", ".join(f"lambda: ({ast.unparse(self.visit(term))})" for term in node.values)
        return _parsed(f"_fusedlib_logic({isinstance(node.op, ast.And)}, {terms})")

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        if not isinstance(node.op, ast.Not):
            return self.generic_visit(node)
        return _parsed(f"_fusedlib_not({ast.unparse(self.visit(node.operand))})")


def _parsed(code: str) -> ast.AST:
    return ast.parse(code, mode="eval").body


def _is_block(value: Any) -> bool:
    return isinstance(value, tl.tensor) and value.type.is_block()


def _not(value: Any) -> Any:
    return value == 0 if _is_block(value) else not value


def _logic(both: bool, first: Callable[[], Any], *rest: Callable[[], Any]) -> Any:
    value = first()
    if rest and _is_block(value):
        other = _logic(both, *rest)
        return value & other if both else value | other
    return _logic(both, *rest) if rest and bool(value) == both else value
