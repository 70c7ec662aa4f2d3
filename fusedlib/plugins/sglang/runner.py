"""The hooks that go through SGLang's registry: on loading a model, and on choosing experts."""

import logging
import pkgutil
from functools import partial
from typing import Any

from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from fusedlib.errors import Unavailable
from fusedlib.plugins.layers import hook_model
from fusedlib.plugins.sglang import attention, quant, routing
from fusedlib.plugins.switches import Switches

logger = logging.getLogger("sglang.fusedlib")

LOAD_MODEL = "sglang.srt.model_executor.model_runner.ModelRunner.load_model"
SELECT_EXPERTS = "sglang.srt.layers.moe.topk.select_experts"
HOOKS = {
    "rms_norm_quant": quant.rms_norm_quant,
    "rope": attention.rope,
    "grouped_topk": routing.grouped_topk,
    "qk_norm_rope": attention.qk_norm_rope,
    "mla_norm_quant": quant.mla_norm_quant,
}


def install(switches: Switches) -> None:
    hooks: dict[str, Any] = {LOAD_MODEL: partial(load_model, switches)}
    if "grouped_topk" in switches.fusions:
        hooks[SELECT_EXPERTS] = routing.select_experts
    for target, hook in hooks.items():
        try:
            pkgutil.resolve_name(target)  # the registry only logs a path that it cannot find
        except (ImportError, AttributeError) as error:
            raise Unavailable(f"{target} is missing: {error}") from error
        HookRegistry.register(target, hook, HookType.AROUND)


def load_model(switches: Switches, original: Any, runner: Any) -> None:
    original(runner)
    report = hook_model(runner.model, HOOKS, switches)
    if not runner.is_draft_worker:  # a draft model may lack what its target has
        switches.require((site.fusion for site in report.fused), report)
        switches.publish()
    logger.info("fusedlib:\n%s", report)
