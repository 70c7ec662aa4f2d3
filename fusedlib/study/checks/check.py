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
from torch.utils._pytree import keystr, tree_leaves, tree_leaves_with_path
from tqdm.auto import tqdm

from fusedlib.errors import InputError, OutOfBounds, Unavailable
from fusedlib.evidence.kernel_records import YOURS, Check
from fusedlib.fusions.fusion import Awkward, Case, Fusion, Inputs
from fusedlib.fusions.judges import Finding
from fusedlib.kernels import watch
from fusedlib.ops.dispatch import BACKENDS
from fusedlib.study.checks.awkward import AWKWARD, HUGE_OFFSET, PLAIN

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
    largest: int | None = None,
) -> list[Check]:
    """Check plain input at every token count, and each awkward input at the first.

    largest: one more count, for the narrowest case alone.
    """
    jobs = [
        (name, kernel, case, awkward, count)
        for case in cases
        for name, kernel in kernels.items()
        for awkward, count in trials(fusion, case, tokens)
    ]
    if largest:
        case = narrowest(fusion, cases)
        jobs += [(name, kernel, case, PLAIN, largest) for name, kernel in kernels.items()]
    progress = tqdm(jobs, f"check {fusion.name}", leave=False, disable=None)
    return [check_one(fusion, n, k, c, a, t, dtype, device, seed) for n, k, c, a, t in progress]


def trials(
    fusion: Fusion, case: Case, tokens: Sequence[int], further: Sequence[Awkward] = ()
) -> list[tuple[Awkward, int]]:
    kinds = (*AWKWARD, *further, *fusion.awkward)
    awkward = [a for a in kinds if a is not PLAIN and a.applies(fusion) and a.suits(case)]
    return [(PLAIN, count) for count in tokens] + [(a, tokens[0]) for a in awkward]


def narrowest(fusion: Fusion, cases: Sequence[Case]) -> Case:
    """The case with the fewest elements a token, which the interpreter runs soonest."""

    def width(case: Case) -> int:
        inputs = PLAIN.inputs(fusion, case, 1, torch.bfloat16, torch.device("cpu"))
        return sum(x.numel() for name, x in _tensors(inputs).items() if name in fusion.activations)

    return min(cases, key=width) if len(cases) > 1 else cases[0]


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
    """One kernel on one input. A kernel that raises fails; one that is Unavailable is skipped.

    Trouble in making the input or in the oracle is not the kernel's. It skips an awkward input,
    and on plain input it is an InputError, since the case or the Fusion is then wrong.
    """
    record = partial(Check, name, case.name, awkward.name, awkward.count(tokens))
    make = partial(awkward.inputs, fusion, case, tokens, dtype, device, seed=seed)

    def not_its_fault(step: str, error: Exception) -> Check:
        if isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(error):
            return record("skipped", detail=f"{step} does not fit in memory")
        if awkward.name == PLAIN.name and not isinstance(error, Unavailable):
            raise InputError(f"{fusion.name}, {case.name}: {step} {raised(error)}") from error
        return record("skipped", detail=f"{step} {raised(error)}")

    try:
        pristine = {name: _compact(value) for name, value in make().items()}
        given = make()
        later = make(seed=seed + 1) if awkward.again else {}
    except Exception as error:
        return not_its_fault(f"making the {awkward.name} input", error)
    shape = _described(given) if awkward.name == PLAIN.name else ""
    try:
        with torch.no_grad(), _poisoned_allocations(), np.errstate(all="ignore"):
            result, _ = watch(lambda: kernel(**given))  # a replayed call would skip the poison
            if awkward.again:
                first = _output_bytes(result)
                kernel(**later)
                if not all(map(torch.equal, first, _output_bytes(result))):
                    return record("failed", None, "the next call overwrote this call's result")
    except Unavailable as reason:
        return record("skipped", detail=str(reason))
    except OutOfBounds as access:
        return record("failed", None, f"strayed: {access}")
    except Exception as error:
        if awkward.refusable and isinstance(error, ValueError | IndexError):
            return record("passed", 0.0)
        return record("failed", None, raised(error))
    try:
        findings = list(fusion.judge(result, **pristine))
        if not findings:
            raise ValueError("it yields no finding, so no kernel could fail")
        if awkward.judge and all(finding.error <= 1 for finding in findings):
            findings.append(awkward.judge(fusion, result, pristine))
        if guard_inputs:
            in_place = bool(fusion.in_place) or name == YOURS
            writable = [*(fusion.activations if in_place else ()), *fusion.overwrites]
            findings += _overwritten(writable, result, given, pristine)
    except Exception as error:
        try:  # if the reference's own result cannot be judged either, the kernel's is not the cause
            if not list(fusion.judge(fusion.reference(**make()), **make())):
                raise error
        except Exception as own:
            return not_its_fault("the reference or the judge", own)
        return record("failed", None, f"judging the {type(result).__name__} result {raised(error)}")

    rules = "; ".join(dict.fromkeys(f.allowed for f in findings if f.allowed)) if shape else ""
    record = partial(record, shape=shape, tolerance=rules)
    errors = [math.inf if math.isnan(f.error) else float(f.error) for f in findings]
    if (worst := max(errors)) <= 1:
        return record("passed", round(worst, 3))
    detail = " ".join(next(f.detail for f in findings if not f.error <= 1).split())
    return record("failed", round(worst, 3) if math.isfinite(worst) else None, detail)


def raised(error: BaseException) -> str:
    """An exception on one line, with the function that it came from."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    text = " ".join(str(error).split())[-500:]
    return f"raised {type(error).__name__} in {frame.f_code.co_name}" + f": {text}" * bool(text)


def _tensors(inputs: Inputs) -> dict[str, Tensor]:
    """Every tensor, also those inside an argument such as a Weight."""
    return {
        name + keystr(path): leaf
        for name, value in inputs.items()
        for path, leaf in tree_leaves_with_path(value)
        if isinstance(leaf, Tensor)
    }


def _described(inputs: Inputs) -> str:
    words = [f"{name} {x.dtype}{list(x.shape)}" for name, x in _tensors(inputs).items()]
    options = (str, int, float, torch.dtype)
    words += [f"{name}={value}" for name, value in inputs.items() if isinstance(value, options)]
    return ", ".join(words).replace("torch.", "")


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
    outputs, tensors, pristine = tree_leaves(result), _tensors(given), _tensors(pristine)
    for name, value in tensors.items():
        returned = any(isinstance(o, Tensor) and o.data_ptr() == value.data_ptr() for o in outputs)
        if name in writable and returned:
            value.copy_(pristine[name])
    return [
        Finding(math.inf, f"the input {name}, or memory beside its rows, was overwritten")
        for name, value in tensors.items()
        if not torch.equal(_surroundings(value), _surroundings(pristine[name]))
    ]


def _output_bytes(result: Any) -> list[Tensor]:
    outputs = _tensors({"": result}).values()
    return [_surroundings(x.clone(memory_format=torch.contiguous_format)) for x in outputs]


def _compact(x: Any) -> Any:
    """Rows that lie gigabytes apart as a small copy; anything else as it is."""
    huge = isinstance(x, Tensor) and x._base is not None and x._base.numel() >= HUGE_OFFSET // 2
    return x.contiguous() if huge else x


def _surroundings(x: Tensor) -> Tensor:
    x = _compact(x)
    whole = x if x._base is None else x._base
    return whole.flatten().contiguous().view(torch.uint8)
