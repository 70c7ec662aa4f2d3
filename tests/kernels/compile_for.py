"""Compiles every kernel for one GPU, without one, and prints what it made as JSON.

A target needs a process of its own: Triton's AMD back end keeps state between targets.
"""

import json
import re
import sys

import torch
import triton
from torch.utils._pytree import tree_map_only
from triton.backends.compiler import GPUTarget

from fusedlib.ops import dispatch
from fusedlib.ops.catalog import FUSIONS

OPTIONS = ("window, sinks, gate", "verify")
"""The variants that reach the rest of decode_attention's code."""


class Offline:
    """Stands in for Triton's driver."""

    def __init__(self, target):
        self.target = target

    def get_current_target(self):
        return self.target

    get_current_device = get_current_target

    def get_current_stream(self, device):
        return 0


def reachable_before_wait(ptx):
    """The lines that some path from the kernel's entry runs without having waited."""
    lines = [line.split("//")[0].strip() for line in ptx[ptx.index(".entry") :].splitlines()]
    seen, pending = set(), [0]
    while pending:
        at = pending.pop()
        if at in seen or "griddepcontrol.wait" in lines[at] or lines[at] == "ret;":
            continue
        seen.add(at)
        if jump := re.search(r"\bbra(?:\.uni)?\s+(\S+);", lines[at]):
            pending.append(lines.index(f"{jump[1]}:"))
        if not jump or lines[at].startswith("@"):
            pending.append(at + 1)
    return "\n".join(lines[at] for at in seen)


def describe(kernel):
    found = {"threads": kernel.metadata.num_warps * kernel.metadata.target.warp_size}
    found |= {"shared": kernel.metadata.shared, "kernel": kernel.name}
    if "ptx" not in kernel.asm:
        spills = re.search(r"\.vgpr_spill_count:\s*(\d+)", kernel.asm["amdgcn"])
        return found | {"spills": int(spills[1])}
    ptx = kernel.asm["ptx"]
    waits = "griddepcontrol.wait" in ptx
    before = reachable_before_wait(ptx) if waits else ""
    accesses = r"\b(?:ld|st|atom|red|cp\.async)\.(?!param|shared)[\w.]*global[\w.]*"
    return found | {
        "waits": waits,
        "dependent_launch": kernel.metadata.launch_pdl,
        "before_wait": sorted(set(re.findall(accesses, before))),
        "narrow_loads": len(re.findall(r"ld\.(?:volatile\.)?global\.b(?:8|16)\b", ptx)),
        "barriers": ptx.count("bar.sync"),
    }


def on_cpu(x):
    blank = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype)
    if x.is_floating_point():
        return blank.fill_(1) if x.dim() <= 1 else blank  # a cache scale must be positive
    return blank.copy_(torch.arange(len(x))) if x.dim() == 1 else blank.zero_()


def jobs_of(fusion, name, thorough):
    """Pairs of a case and a token count."""
    most = (fusion.cases[0], max(fusion.tokens or [4100]))
    if "constant" not in fusion.cases[0].params:
        jobs = [(case, 2) for case in fusion.cases[: None if thorough else 3]]
        return [*jobs, *((case, 64) for case in fusion.variants), most]
    # The chain's kernels take seconds each to compile, so each target gets only what it needs.
    jobs = [(fusion.cases[0], 1), most]
    jobs += [(case, 4) for case in fusion.variants if "fnuz" in case.label and name == "gfx942"]
    if name in ("sm_90", "gfx942"):
        jobs += [(case, 1) for case in fusion.cases if "mxfp4" in case.label]
    if thorough:
        safe = [case for case in fusion.variants if not case.params.get("constant")]
        jobs += [(case, 1) for case in fusion.variants if case.label in OPTIONS]
        jobs += [(fusion.cases[1], 4), (fusion.cases[2], 1), (safe[0], 1)]
    return jobs


def main(name, thorough):
    wave = 32 if name.startswith(("sm_", "gfx11")) else 64
    target = GPUTarget("cuda", int(name[3:]), wave) if "_" in name else GPUTarget("hip", name, wave)
    triton.runtime.driver.set_active(Offline(target))
    dispatch._require_triton = lambda device: None
    run, made, report = triton.runtime.JITFunction.run, [], []

    def compile_only(self, *args, warmup, **options):
        made.append(run(self, *args, warmup=True, **options))
        return made[-1]

    triton.runtime.JITFunction.run = compile_only
    for fusion in FUSIONS.values():
        for case, tokens in jobs_of(fusion, name, thorough):
            timed = case in fusion.cases
            op = fusion.in_place if timed and fusion.in_place else fusion.op
            # Only shapes matter, and filling real weights with random numbers takes minutes.
            blank = tree_map_only(torch.Tensor, on_cpu, fusion.inputs(case, tokens, device="meta"))
            op(**blank, backend="triton")
            where = {"fusion": fusion.name, "case": case.name, "timed": timed}
            where["constant"] = blank.get("constant", False)
            report += [where | describe(kernel) for kernel in made]
            made.clear()
    print(json.dumps(report))


if __name__ == "__main__":
    main(sys.argv[1], thorough=sys.argv[1] == "sm_90")
