"""For tests only: lets vLLM's CUDA wheel serve on a CPU, with Triton's interpreter.

vLLM finds it through the dist-info folder beside this package, when both are on PYTHONPATH.
"""


def name():
    return "cpu_platform.platform.InterpretedPlatform"
