"""The hooks that go through SGLang's registry: on start-up, a step and choosing experts."""

import logging
import pkgutil
from functools import partial
from typing import Any

from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from fusedlib.errors import Unavailable
from fusedlib.evidence.model_records import DECODE_LAYER
from fusedlib.ops import calls
from fusedlib.plugins import random_weights
from fusedlib.plugins.layers import hook_model
from fusedlib.plugins.rules import refusal
from fusedlib.plugins.sglang import attention, quant, routing
from fusedlib.plugins.sglang.decode import Decode, check_config
from fusedlib.plugins.sites import Report
from fusedlib.plugins.switches import Switches

logger = logging.getLogger("sglang.fusedlib")

LOAD_MODEL = "sglang.srt.model_executor.model_runner.ModelRunner.load_model"
FORWARD = "sglang.srt.model_executor.model_runner.ModelRunner.forward"
INIT_GRAPHS = "sglang.srt.model_executor.model_runner.ModelRunner.init_cuda_graphs"
DUMMY_WEIGHTS = "sglang.srt.model_loader.loader.initialize_dummy_weights"
SELECT_EXPERTS = "sglang.srt.layers.moe.topk.select_experts"
HOOKS = {
    "rms_norm_quant": quant.rms_norm_quant,
    "rope": attention.rope,
    "grouped_topk": routing.grouped_topk,
    "qk_norm_rope": attention.qk_norm_rope,
    "mla_norm_quant": quant.mla_norm_quant,
}
_BYPASSED = (
    "a decode step did not launch it, since another kernel does that work, such as qk_norm_rope "
    "or SGLang's RoPE fused with the KV-cache write"
)


def install(switches: Switches) -> None:
    hooks: dict[str, Any] = {
        LOAD_MODEL: partial(load_model, switches),
        FORWARD: partial(forward, switches),
    }
    if "grouped_topk" in switches.fusions:
        hooks[SELECT_EXPERTS] = routing.select_experts
    if DECODE_LAYER in switches.fusions:
        hooks[INIT_GRAPHS] = partial(init_graphs, switches.backend)
    _register(hooks)


def fill_dummy_weights() -> None:
    """Make `--load-format dummy` give weights on which the model routes like a trained one."""
    _register({DUMMY_WEIGHTS: lambda _, model: random_weights.fill(model)})


def _register(hooks: dict[str, Any]) -> None:
    for target, hook in hooks.items():
        try:
            pkgutil.resolve_name(target)  # the registry only logs a path that it cannot find
        except (ImportError, AttributeError) as error:
            raise Unavailable(f"{target} is missing: {error}") from error
        HookRegistry.register(target, hook, HookType.AROUND)


def load_model(switches: Switches, original: Any, runner: Any) -> None:
    if DECODE_LAYER in switches.fusions:
        check_config(runner.model_config)
    original(runner)
    report = hook_model(runner.model, HOOKS, switches)
    if not runner.is_draft_worker:  # a draft model may lack what its target has
        _require(switches, report)
        switches.publish()
        if report:
            runner.fusedlib_hooked = report


def init_graphs(backend: str, original: Any, runner: Any, *args: Any, **kwargs: Any) -> None:
    decode = Decode(runner, backend)
    original(runner, *args, **kwargs)
    share, finding = decode.check()
    if share > 1:
        raise refusal(finding)
    decode.spare_the_host()
    logger.info("fusedlib is on: %s\n%s", decode.chain.summary(), finding)


def forward(switches: Switches, original: Any, runner: Any, *args: Any, **kwargs: Any) -> Any:
    """A hook may never be called, so a fusion counts only once a decode step has launched it.

    SGLang's warm-up request takes that step. Its CUDA graph made its launches at capture.
    """
    output = original(runner, *args, **kwargs)
    mode = (args[0] if args else kwargs["forward_batch"]).forward_mode
    if "fusedlib_hooked" in vars(runner) and (mode.is_decode() or mode.is_target_verify()):
        report = vars(runner).pop("fusedlib_hooked").launched(calls, _BYPASSED)
        _require(switches, report)
        logger.info("fusedlib:\n%s", report)
    return output


def _require(switches: Switches, report: Report) -> None:
    """`decode_layer` has a check of its own."""
    switches.require([DECODE_LAYER, *(site.fusion for site in report.fused)], report)
