"""A fusion off and on inside an installed engine, in one process.

Two starts of an engine differ by more than most fusions gain. So the engine starts once, each arm
gets its own CUDA graphs, and the arms take turns on the same running requests.
"""

import traceback
from collections.abc import Callable, Iterable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from tqdm.auto import tqdm

from fusedlib.arguments import check_choice
from fusedlib.errors import FusedlibError, Unavailable
from fusedlib.evidence.files import reserved
from fusedlib.evidence.model_records import DECODE_LAYER, MODEL_STUDIES, STANDALONE
from fusedlib.evidence.run import Run
from fusedlib.ops.dispatch import check_backend
from fusedlib.study.environment import environment
from fusedlib.study.installed.options import PARTS, EngineOptions
from fusedlib.study.models.gsm8k import check_problems


def measure_in_vllm(
    fusion: str, parts: Iterable[str], options: EngineOptions, out: Path | None, command: str
) -> Run:
    """Each part is saved as it ends. One that fails is listed in `Run.skipped`, with why."""
    check_choice("fusion", fusion, (*MODEL_STUDIES, *STANDALONE), " in vLLM")
    check_backend(options.backend)
    parts = list(parts)
    for part in parts:
        check_choice("parts", part, PARTS, " in vLLM")
    if "gsm8k" in parts:
        check_problems(options.problems)
    if find_spec("vllm") is None:
        raise Unavailable("engine: vLLM is not installed; install fusedlib into its environment")
    from fusedlib.study.installed.study import VllmStudy

    run = Run(fusion, environment(command, options.seed), {})
    if "step" in parts and not (torch.cuda.is_available() or run.environment.interpreted):
        raise Unavailable("timing needs a GPU")

    def attempt(name: str, part: Callable[[], Any]) -> None:
        try:
            part()
        except Exception as error:  # a start takes minutes, so the other parts still get theirs
            if not isinstance(error, FusedlibError):
                traceback.print_exc()
            run.skipped[name] = str(error) or type(error).__name__
        if out is not None and run.measured:
            run.save(out)

    with reserved(out), TemporaryDirectory() as scratch:
        study = VllmStudy(run, parts, options, Path(scratch))
        if "logits" in parts:
            attempt("float32 logits", study.float32)
        study.start()
        if "gsm8k" in parts:  # first, as a single fusion stays compiled into prefill
            attempt("gsm8k, off", study.gsm8k_off)
        if fusion == DECODE_LAYER:
            attempt("start-up check", study.check)
        study.switch_on()
        if "step" in parts:
            attempt("floor", study.baseline)
            for load in tqdm(options.loads, desc="step", unit="batch"):
                attempt(f"step {load}", partial(study.step, load))
            if fusion == DECODE_LAYER:  # a single fusion is compiled into both arms' prefill
                attempt("TTFT", study.first_token)
        if "logits" in parts:
            attempt("logits", study.logits)
        if "gsm8k" in parts:
            attempt("gsm8k", study.gsm8k_on)
        if "step" in parts and options.trace:  # last, as the profiler slows later launches
            attempt("trace", partial(study.trace, options.trace))
    return run
