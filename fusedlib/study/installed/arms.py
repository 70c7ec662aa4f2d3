"""One vLLM engine in this process, with a set of decode CUDA graphs for each arm."""

import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Any
from unittest.mock import patch

import torch
from vllm import LLM, SamplingParams
from vllm.compilation.wrapper import reset_compile_wrapper
from vllm.config import CUDAGraphMode, set_current_vllm_config
from vllm.sampling_params import RequestOutputKind

from fusedlib.errors import Unavailable
from fusedlib.evidence.model_records import DECODE_LAYER
from fusedlib.plugins.layers import around
from fusedlib.plugins.sites import Report
from fusedlib.plugins.switches import Switches
from fusedlib.plugins.vllm.decode import Decode, check_config, without_graphs
from fusedlib.plugins.vllm.worker import (
    configure,
    fill_dummy_weights,
    hook_loaded,
    require_launches,
)


class Arms:
    """Starts stock vLLM. `switch_on` then adds the other arms, and `use` picks one."""

    def __init__(self, model: str, settings: dict[str, Any]) -> None:
        fill_dummy_weights()
        with patch.dict(os.environ, VLLM_ENABLE_V1_MULTIPROCESSING="0", FUSEDLIB_FUSIONS=""):
            self.llm = LLM(model, **settings)
        self.runner = self.llm.collective_rpc(lambda worker: worker.model_runner)[0]
        self.manager = self.runner.cudagraph_manager
        self.graphs = {"off": dict(self.manager.graphs)}
        self.memory = {"off": _memory()}
        self.decode: Decode | None = None
        self.log = ""
        self.failure = ""
        """What the start-up check found, if it failed."""
        self._finding = "the start-up check did not finish"
        self._requests = count()
        self._stock_kernels: dict[str, Any] = {}

    def _chain(self, switches: Switches) -> Decode:
        if self.decode is None:
            check_config(self.runner.vllm_config)
            self.decode = Decode(self.runner, switches.backend)
            self.decode.starting = False
        return self.decode

    def check(self, switches: Switches) -> None:
        """The chain's start-up check. A chain that fails it can still be timed."""
        share, self._finding = self._chain(switches).check()
        self.failure = self._finding if share > 1 else ""

    def switch_on(self, switches: Switches, batches: Collection[int]) -> None:
        """Capture the on arm's graphs for these batches, and the off arm's once more."""
        if switches.fusions == [DECODE_LAYER]:
            decode = self._chain(switches)
            self._capture("on", batches)
            self.memory["on"] = _memory()
            self.log = f"{decode.chain.summary()}\n{self._finding}"
            decode.enabled = False
            self._capture("off_again", batches)
        else:
            self._capture("off_again", batches)
            self._recompile(switches, batches)
        self.forget_prefixes()  # the check wrote to blocks that the cache may hold

    def _recompile(self, switches: Switches, batches: Collection[int]) -> None:
        """A single fusion changes the compiled model, so from here on prefill has it too."""
        runner, report, model = self.runner, Report(), self.runner.get_model()
        self._stock_kernels = dict(vars(model.model))  # the off arm's graphs launch them
        passes = configure(runner.vllm_config, switches, report)
        hook_loaded(model, switches, passes, report)
        with set_current_vllm_config(runner.vllm_config), without_graphs(runner):
            torch.compiler.reset()
            reset_compile_wrapper(model)
            runner._dummy_run(runner.max_num_tokens, skip_eplb=True)
        self.log = f"fusedlib is on for {require_launches(switches, report)}"
        self._capture("on", batches, piecewise=True)

    def _capture(self, arm: str, batches: Collection[int], piecewise: bool = False) -> None:
        manager, needed = self.manager, {self.descriptor(batch) for batch in batches}
        wanted = {
            mode: [step for step in steps if mode != CUDAGraphMode.FULL or step in needed]
            for mode, steps in manager._capture_descs.items()
            if piecewise or mode == CUDAGraphMode.FULL
        }
        manager.graphs = {}
        if self.graphs["off"]:
            with (
                patch.object(manager, "_capture_descs", wanted),
                set_current_vllm_config(self.runner.vllm_config),
            ):
                self.runner.capture_model()
        self.graphs[arm] = self.graphs["off"] | manager.graphs
        self.use(arm)

    def use(self, arm: str) -> None:
        if arm != "on" and self._stock_kernels and not self.graphs["off"]:
            raise Unavailable("a single fusion's off arm exists only in CUDA graphs; vLLM has none")
        self.manager.graphs = self.graphs[arm]
        if self.decode:
            self.decode.enabled = arm == "on"

    def forget_prefixes(self) -> None:
        if not self.llm.reset_prefix_cache():  # a step that was scheduled ahead may hold blocks
            for _ in range(3):
                self.llm.llm_engine.step()
            if not self.llm.reset_prefix_cache():
                raise Unavailable("vLLM would not empty its prefix cache between the arms")

    def descriptor(self, batch: int) -> Any:
        """The key of the graph that decodes this batch. Its `num_tokens` includes the padding."""
        each = self.runner.decode_query_len
        return self.manager.dispatch(batch, batch * each, each, 0, max_query_len=each)

    def draft_at_random(self) -> None:
        """Such drafts route to different experts, and are rejected: a step gives one token."""
        vocab = self.runner.model_config.get_vocab_size()
        around(self.runner.speculator, "propose", lambda f, *a, **k: f(*a, **k).random_(vocab))

    @contextmanager
    def requests(self, prompts: Sequence[list[int]], tokens: int) -> Iterator[list[str]]:
        """Queue a greedy request for each prompt, and yield the engine's ids for them."""
        engine, names = self.llm.llm_engine, [str(next(self._requests)) for _ in prompts]
        options = SamplingParams(
            temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False,
            output_kind=RequestOutputKind.DELTA,
        )  # fmt: skip
        try:
            yield [
                engine.add_request(name, {"prompt_token_ids": prompt}, options)
                for name, prompt in zip(names, prompts, strict=True)
            ]
        finally:
            engine.abort_request(names)

    def step(self) -> int:
        """Run until a step delivers tokens, and return the number of requests that got one."""
        engine = self.llm.llm_engine
        while engine.has_unfinished_requests():
            if outputs := engine.step():
                return len(outputs)
        raise Unavailable("vLLM ended the requests before the whole batch had decoded together")

    def generate(self, prompts: Sequence[list[int]], tokens: int) -> None:
        with self.requests(prompts, tokens):
            self.finish()

    def finish(self) -> None:
        while self.llm.llm_engine.has_unfinished_requests():
            self.llm.llm_engine.step()


def _memory() -> int:
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved()
