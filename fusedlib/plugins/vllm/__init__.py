"""The vLLM plugin. Every vLLM process calls `register`, whether or not it was asked for."""


def register() -> None:
    # vLLM only logs an error in importing this module, but lets one in this call through.
    from fusedlib.plugins.switches import read_switches

    if switches := read_switches():
        from fusedlib.plugins.vllm.worker import install

        install(switches)
