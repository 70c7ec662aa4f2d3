"""Starting a real vLLM engine in the test's own process."""

import gc
from contextlib import contextmanager

import pytest
import torch
from cpu_platform.worker import STAND_INS
from vllm import distributed
from vllm.model_executor.layers.rotary_embedding import _ROPE_DICT
from vllm.model_executor.models import registry

from fusedlib.plugins.switches import Switches
from fusedlib.study.installed.arms import Arms

SETTINGS = {
    "load_format": "dummy", "skip_tokenizer_init": True, "enforce_eager": True, "block_size": 32,
    "max_num_seqs": 4, "max_num_batched_tokens": 128,
    "kv_cache_memory_bytes": 2**22, "kernel_config": {"enable_jit_warmup": False},
    "compilation_config": {"custom_ops": ["none"]},
}  # fmt: skip


@pytest.fixture(scope="module", autouse=True)
def quick_starts(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch, torch.compiler.set_stance("force_eager"):
        patch.setenv("VLLM_CACHE_ROOT", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("VLLM_MLA_DISABLE", "1")  # the CPU has no MLA kernel
        patch.setattr(registry, "_run_in_subprocess", lambda inspect: inspect())
        yield
    STAND_INS.undo()


@contextmanager
def engine(folder, backend="reference", **settings):
    gc.collect()  # the last engine ends its process groups when it is freed
    _ROPE_DICT.clear()
    try:
        arms = Arms(str(folder), SETTINGS | settings)
        if backend:
            arms.check(switches := Switches(["decode_layer"], backend, strict=True))
            arms.switch_on(switches, [])
        yield arms
    finally:
        distributed.cleanup_dist_env_and_memory()
