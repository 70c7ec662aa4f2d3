"""Correctness: every back end against the float64 oracle, on real shapes and awkward inputs."""

import inspect
import math
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from fusedlib.errors import Unavailable
from fusedlib.evidence.kernel_records import YOURS, Check
from fusedlib.fusions.fusion import Case, Fusion, Inputs
from fusedlib.fusions.judges import Finding
from fusedlib.kernels import watch
from fusedlib.ops.dispatch import BACKENDS
from fusedlib.study.checks.awkward import AWKWARD, HUGE_STRIDE, PLAIN, Awkward

Kernel = Callable[..., Any]


def backend_kernels(fusion: Fusion, backends: Iterable[str] = BACKENDS) -> dict[str, Kernel]:
    """Each form of the fusion's op on each back end, by the name that its checks carry."""
    forms = {"": fusion.op} | ({" in place": fusion.in_place} if fusion.in_place else {})
    if "backend" not in inspect.signature(fusion.op).parameters:
        return {f"kernel{form}": op for form, op in forms.items()}
    return {f"{b}{form}": partial(op, backend=b) for b in backends for form, op in forms.items()}


def check(
    fusion: Fusion,
    kernels: Mapping[str, Kernel],
    cases: Sequence[Case],
    device: torch.device,
    tokens: Sequence[int] = (5,),
    dtype: torch.dtype = torch.bfloat16,
    seed: int = 0,
) -> list[Check]:
    """Check plain input at every token count, and each awkward input at the first."""
    jobs = [
        (name, kernel, case, awkward, count)
        for case in cases
        for name, kernel in kernels.items()
        for awkward, count in trials(fusion, tokens)
    ]
    progress = tqdm(jobs, f"check {fusion.name}", leave=False, disable=None)
    return [check_one(fusion, n, k, c, a, t, dtype, device, seed) for n, k, c, a, t in progress]


def trials(fusion: Fusion, tokens: Sequence[int]) -> list[tuple[Awkward, int]]:
    awkward = [(a, tokens[0]) for a in AWKWARD if a is not PLAIN and a.applies(fusion)]
    return [(PLAIN, count) for count in tokens] + awkward


def check_one(
    fusion: Fusion,
    name: str,
    kernel: Kernel,
    case: Case,
    awkward: Awkward,
    tokens: int,
    dtype: torch.dtype,
    device: torch.device,
    seed: int = 0,
    guard_inputs: bool = True,
) -> Check:
    """One kernel on one input. A kernel that raises fails; one that is Unavailable is skipped."""
    record = partial(Check, name, case.name, awkward.name, awkward.count(tokens))
    make = partial(awkward.inputs, fusion, case, tokens, dtype, device, seed)
    try:
        pristine = {name: _compact(value) for name, value in make().items()}
        given = make()
    except torch.OutOfMemoryError:
        return record("skipped", detail="this input does not fit in the GPU's memory")
    try:
        with torch.no_grad(), _poisoned_allocations(), np.errstate(all="ignore"):
            result, _ = watch(lambda: kernel(**given))  # a replayed call would skip the poison
    except Unavailable as reason:
        return record("skipped", detail=str(reason))
    except Exception as error:
        if awkward.refusable and isinstance(error, ValueError | IndexError):
            return record("passed", 0.0)
        return record("failed", None, raised(error))
    try:
        findings = list(fusion.judge(result, **pristine))
        if awkward.judge and all(finding.error <= 1 for finding in findings):
            findings.append(awkward.judge(fusion, result, pristine))
        if guard_inputs:
            in_place = bool(fusion.in_place) or name == YOURS
            writable = [*(fusion.activations if in_place else ()), *fusion.overwrites]
            findings += _overwritten(writable, result, given, pristine)
    except Exception as error:
        return record("failed", None, f"judging the {type(result).__name__} result {raised(error)}")

    worst = max((finding.error for finding in findings), default=0.0)
    if worst <= 1:
        return record("passed", round(worst, 3))
    detail = next(finding.detail for finding in findings if finding.error > 1)
    return record("failed", round(worst, 3) if math.isfinite(worst) else None, detail)


def raised(error: BaseException) -> str:
    """An exception on one line, with the function that it came from."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    text = " ".join(str(error).split())[-500:]
    return f"raised {type(error).__name__} in {frame.f_code.co_name}" + f": {text}" * bool(text)


@contextmanager
def _poisoned_allocations() -> Iterator[None]:
    """torch.empty gives NaN in here, so that an output left unwritten cannot pass by luck."""
    before = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("warn")
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(before)


def _overwritten(
    writable: Sequence[str], result: Any, given: Inputs, pristine: Inputs
) -> list[Finding]:
    """Inputs, and the buffers around them, must not change unless they are returned in place."""
    outputs = result if isinstance(result, tuple) else (result,)
    tensors = {name: value for name, value in given.items() if isinstance(value, Tensor)}
    for name, value in tensors.items():
        returned = any(isinstance(o, Tensor) and o.data_ptr() == value.data_ptr() for o in outputs)
        if name in writable and returned:
            value.copy_(pristine[name])
    return [
        Finding(math.inf, f"the input {name}, or memory beside its rows, was overwritten")
        for name, value in tensors.items()
        if not torch.equal(_surroundings(value), _surroundings(pristine[name]))
    ]


def _compact(x: Any) -> Any:
    """Rows that lie gigabytes apart as a small copy; anything else as it is."""
    huge = isinstance(x, Tensor) and x._base is not None and x._base.numel() >= HUGE_STRIDE
    return x.contiguous() if huge else x


def _surroundings(x: Tensor) -> Tensor:
    x = _compact(x)
    whole = x if x._base is None else x._base
    return whole.flatten().contiguous().view(torch.uint8)
