"""The vLLM plugin. Every vLLM process calls `register`, whether or not it was asked for."""

import os


def register() -> None:
    # vLLM only logs an error in importing this module, but lets one in this call through.
    from fusedlib.plugins.switches import read_switches

    if os.environ.get("FUSEDLIB_RANDOM_WEIGHTS", "") not in ("", "0"):
        from fusedlib.plugins.vllm.worker import fill_dummy_weights

        fill_dummy_weights()
    if switches := read_switches():
        from fusedlib.plugins.vllm.worker import install

        install(switches)
