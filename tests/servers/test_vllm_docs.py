"""The manual's vLLM commands. Their models are too large, so a tiny one is served instead."""

import shlex
import sys
from pathlib import Path

import pytest
from tiny import write_qwen3
from vllm import envs
from vllm.entrypoints.cli.serve import make_arg_parser
from vllm.utils.argparse_utils import FlexibleArgumentParser

from fusedlib.study.serving.secrets import Secrets
from fusedlib.study.serving.server import Server
from tests.doc_blocks import launches

LAUNCHES = launches("vllm")
ON_A_CPU = (
    "--host 127.0.0.1 --port {port} --max-model-len 256 --max-num-seqs 4 --dtype float32 "
    "--max-num-batched-tokens 32 --kv-cache-memory-bytes 16777216 "
    "--kernel-config.enable_jit_warmup false"
)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_qwen3(tmp_path_factory.mktemp("vllm") / "model")


@pytest.mark.parametrize("launch", LAUNCHES, ids=lambda launch: launch.words[2])
def test_vllm_knows_every_flag_and_variable(launch, model):
    flags = [word.replace("{port}", "8000") for word in launch.words[3:]]
    make_arg_parser(FlexibleArgumentParser()).parse_args([str(model), *flags])
    own = {name for name in launch.variables if not name.startswith("FUSEDLIB_")}
    assert own <= set(envs.environment_variables)


def test_the_first_launch_runs_the_kernels_that_it_names(model, tmp_path):
    launch = LAUNCHES[0]
    variables = {**launch.variables, "FUSEDLIB_BACKEND": "triton", "VLLM_CACHE_ROOT": tmp_path}
    words = [f"{name}={value}" for name, value in variables.items()]
    words += [Path(sys.executable).with_name("vllm"), "serve", model, *launch.words[3:]]
    server = Server("docs", f"{shlex.join(map(str, words))} {ON_A_CPU}", Secrets())
    try:
        server.start()
    finally:
        server.stop()
    assert set(+server.calls) == set(launch.variables["FUSEDLIB_FUSIONS"].split(","))
