"""The SGLang plugin. Every SGLang process calls `register`, whether or not it was asked for."""

import os


def register() -> None:
    try:
        from fusedlib.plugins.switches import read_switches

        if os.environ.get("FUSEDLIB_RANDOM_WEIGHTS", "") not in ("", "0"):
            from fusedlib.plugins.sglang.runner import fill_dummy_weights

            fill_dummy_weights()
        if switches := read_switches():
            from fusedlib.plugins.sglang.runner import install

            install(switches)
    except Exception as error:  # SGLang would log it and go on without the plugin
        raise SystemExit(f"fusedlib cannot hook SGLang: {error}") from error
