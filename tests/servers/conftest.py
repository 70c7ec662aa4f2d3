"""These tests need an engine's own environment: run `make test-vllm` or `make test-sglang`."""

import os
import sys
import sysconfig
from pathlib import Path

ENGINES = {"vllm", "sglang"}
installed = {name for name in ENGINES if Path(sysconfig.get_path("purelib"), name).is_dir()}
collect_ignore_glob = [f"test_{name}*" for name in ENGINES - installed]

if installed:
    HERE = Path(__file__).parent
    sys.path += [str(HERE), str(HERE / "cpu_platform")]
    # Servers inherit these. With no address of their own, both engines probe a public one.
    os.environ |= {
        "VLLM_HOST_IP": "127.0.0.1",
        "SGLANG_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "PYTHONPATH": str(HERE / "cpu_platform"),
        "CUDA_VISIBLE_DEVICES": "",
        "TRITON_INTERPRET": "1",
        "OMP_NUM_THREADS": "1",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "TORCHINDUCTOR_VEC_ISA_OK": "0",
    }
