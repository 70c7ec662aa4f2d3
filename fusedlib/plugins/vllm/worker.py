"""A worker's start-up: configure the compiler, hook the loaded model, check the warm-up."""

from typing import Any

from vllm.config import CompilationMode
from vllm.logger import init_logger
from vllm.v1.worker.worker_base import WorkerBase

from fusedlib.ops import calls
from fusedlib.plugins.layers import around, hook_model
from fusedlib.plugins.sites import Report, Site
from fusedlib.plugins.switches import Switches

logger = init_logger("vllm.fusedlib")  # only names under "vllm" reach its log


def install(switches: Switches) -> None:
    create = WorkerBase.__init__

    def create_hooked(worker: Any, *args: Any, **kwargs: Any) -> None:
        create(worker, *args, **kwargs)
        hook_worker(worker, switches)

    WorkerBase.__init__ = create_hooked


def hook_worker(worker: Any, switches: Switches) -> None:
    from fusedlib.plugins.vllm.hooks import HOOKS

    report = Report()
    passes = configure(worker.vllm_config, switches, report)
    switches.require([*passes, *HOOKS], report)  # before any weights load

    def load_model(original: Any, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        report.extend(hook_model(worker.get_model(), HOOKS, switches))
        switches.require([*passes, *(site.fusion for site in report.fused)], report)

    def warm_up(original: Any) -> Any:
        result = original()
        # A graph from the compile cache meets no pass, so only calls prove that one fired.
        ran = {fusion for (fusion, _), count in calls.items() if count}
        hooked = {site.fusion for site in report.fused if site.fusion in HOOKS}
        switches.require(ran | hooked, report)
        logger.info("fusedlib is on for %s\n%s", ", ".join(sorted(ran | hooked)), report or "")
        switches.publish()
        return result

    around(worker, "load_model", load_model)
    around(worker, "compile_or_warm_up_model", warm_up)


def configure(config: Any, switches: Switches, report: Report) -> list[str]:
    """Put the switches in the compile cache's key, add the passes, and return their names."""
    from fusedlib.plugins.vllm.passes import NAMES, add_pass, fingerprint

    config.additional_config |= {"fusedlib": [*switches.fusions, switches.backend, fingerprint()]}
    compilation = config.compilation_config
    passes = [name for name in switches.fusions if name in NAMES]
    if (compilation.mode, compilation.backend) != (CompilationMode.VLLM_COMPILE, "inductor"):
        reason = "it is a compiler pass, and vLLM runs this model without its Inductor passes"
        report += [
            Site(name, f"compilation mode {compilation.mode.name}", reason) for name in passes
        ]
        return []
    if "rms_norm_quant" in passes and compilation.pass_config.fuse_norm_quant:
        logger.info("fusedlib switches off fuse_norm_quant, which would take the same sites")
        compilation.pass_config.fuse_norm_quant = False
    if passes:
        add_pass(passes, switches.backend, report)
    return passes
