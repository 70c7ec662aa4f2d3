"""Prints, as JSON, the token counts at which Triton would compile each op's kernel for an H100.

Triton's own cache key tells kernels apart. Nothing is compiled or run.
"""

import json
from types import SimpleNamespace

import torch
import triton
from compile_for import Offline
from torch.utils._pytree import tree_map_only
from triton.backends.compiler import GPUTarget

from fusedlib.ops import dispatch
from fusedlib.ops.catalog import FUSIONS

# Rules step at powers of two, and Triton specialises on 1 and on multiples of 16.
TOKENS = sorted({1, 20_000} | {2**power + step for power in range(1, 15) for step in (-1, 0, 1)})


def blank(x):
    made = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype)
    return made if x.is_floating_point() and x.numel() > 1 else made.fill_(x.is_floating_point())


def main():
    triton.runtime.driver.set_active(Offline(GPUTarget("cuda", 90, 32)))
    dispatch._require_triton = lambda device: None
    run, keys, report = triton.runtime.JITFunction.run, [], {}

    def key_only(self, *args, warmup, **options):
        if not warmup:  # a warm-up makes the same kernel's form for dependent launch
            run(self, *args, warmup=True, **options)
        return SimpleNamespace(hash="")

    triton.runtime.JITFunction._do_compile = lambda self, key, *_: keys.append(key)
    triton.runtime.JITFunction.run = key_only
    for fusion in FUSIONS.values():
        for case in fusion.cases:
            first_needed = {}
            for tokens in TOKENS:
                if fusion.large and tokens > max(fusion.tokens):
                    break
                inputs = fusion.inputs(case, tokens, device="meta")
                inputs = tree_map_only(torch.Tensor, blank, inputs)
                if "slots" in inputs:
                    inputs["slots"].fill_(-1)
                (fusion.in_place or fusion.op)(**inputs, backend="triton")
                first_needed.setdefault(tuple(keys), tokens)
                keys.clear()
            report.setdefault(fusion.name, {})[case.name] = list(first_needed.values())
    print(json.dumps(report))


if __name__ == "__main__":
    main()
