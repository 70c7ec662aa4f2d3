"""A worker's start-up: configure the compiler, hook the loaded model, check the warm-up."""

from functools import cache, partial
from typing import Any

from vllm.config import CompilationMode
from vllm.logger import init_logger
from vllm.v1.worker.worker_base import WorkerBase

from fusedlib.evidence.model_records import DECODE_LAYER
from fusedlib.ops import calls
from fusedlib.plugins import random_weights
from fusedlib.plugins.layers import around, hook_model
from fusedlib.plugins.rules import refusal
from fusedlib.plugins.sites import Report, Site
from fusedlib.plugins.switches import Switches

logger = init_logger("vllm.fusedlib")  # only names under "vllm" reach its log


def install(switches: Switches) -> None:
    create = WorkerBase.__init__

    def create_hooked(worker: Any, *args: Any, **kwargs: Any) -> None:
        create(worker, *args, **kwargs)
        singles = [name for name in switches.fusions if name != DECODE_LAYER]
        if singles:
            hook_worker(worker, switches._replace(fusions=singles))
        if DECODE_LAYER in switches.fusions:
            hook_decode(worker, switches.backend)
        around(worker, "compile_or_warm_up_model", publish)

    def publish(original: Any) -> Any:
        result = original()
        switches.publish()
        return result

    WorkerBase.__init__ = create_hooked


@cache
def fill_dummy_weights() -> None:
    """Make `--load-format dummy` give weights on which the model routes like a trained one."""
    from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

    load = DummyModelLoader.load_weights

    def load_and_fill(loader: Any, model: Any, model_config: Any) -> None:
        load(loader, model, model_config)
        random_weights.fill(model)

    DummyModelLoader.load_weights = load_and_fill


def hook_decode(worker: Any, backend: str) -> None:
    from fusedlib.plugins.vllm.decode import Decode, check_config, needs_triton_experts

    config = worker.vllm_config
    check_config(config)
    model, kernels = config.model_config, config.kernel_config
    routed = model.is_moe and not config.parallel_config.enable_expert_parallel
    if routed and needs_triton_experts(model.hf_config, kernels.moe_backend):
        logger.info("fusedlib selects --moe-backend triton, which keeps the checkpoint's layout")
        kernels.moe_backend = "triton"

    def load_model(original: Any, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        decode = Decode(worker.model_runner, backend)
        around(worker, "compile_or_warm_up_model", partial(warm_up, decode))

    def warm_up(decode: Decode, original: Any) -> Any:
        share, finding = decode.check()
        if share > 1:
            raise refusal(finding)
        result = original()
        decode.starting = False
        logger.info("fusedlib is on: %s\n%s", decode.chain.summary(), finding)
        return result

    around(worker, "load_model", load_model)


def hook_worker(worker: Any, switches: Switches) -> None:
    from fusedlib.plugins.vllm.hooks import HOOKS

    report = Report()
    passes = configure(worker.vllm_config, switches, report)
    switches.require([*passes, *HOOKS], report)  # before any weights load

    def load_model(original: Any, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        hook_loaded(worker.get_model(), switches, passes, report)

    def warm_up(original: Any) -> Any:
        result = original()
        if not calls:  # an eager server on a CPU skips its warm-up
            worker.model_runner._dummy_run(1, uniform_decode=True, skip_eplb=True)
        logger.info("fusedlib is on for %s", require_launches(switches, report))
        return result

    around(worker, "load_model", load_model)
    around(worker, "compile_or_warm_up_model", warm_up)


def hook_loaded(model: Any, switches: Switches, passes: list[str], report: Report) -> None:
    """Hook the layers, and stop before compiling if a fusion can already be ruled out."""
    from fusedlib.plugins.vllm.hooks import HOOKS, hidden_quantisers

    report.extend(hook_model(model, HOOKS, switches))
    if "rms_norm_quant" in passes and (hidden := hidden_quantisers(model)):
        report.extend(hidden)
        passes = [name for name in passes if name != "rms_norm_quant"]
    switches.require([*passes, *(site.fusion for site in report.fused)], report)


def require_launches(switches: Switches, report: Report) -> str:
    """Only calls prove a fusion: a cached graph meets no pass, and a model can bypass a hook."""
    report = report.launched(calls, "the model's code does that work without calling this layer")
    ran = sorted({fusion for fusion, _ in +calls}.intersection(switches.fusions))
    switches.require(ran, report)
    return f"{', '.join(ran)}\n{report or ''}"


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
