"""The interpreter hides type errors and ignores targets, so every kernel is also compiled."""

import json
import os
import subprocess
import sys
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from fusedlib.ops.catalog import FUSIONS

KERNELS = set(FUSIONS)
SHARED_KIB = {
    "sm_80": 163, "sm_89": 99, "sm_90": 227, "sm_100": 227,
    "gfx90a": 64, "gfx942": 64, "gfx950": 160, "gfx1100": 64,
}  # fmt: skip
DOCUMENTED_SPILLS = {"gfx1100": {"cached_kernel"}}


@cache
def compiled(target):
    with TemporaryDirectory() as folder:
        env = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": folder}
        command = [sys.executable, Path(__file__).with_name("compile_for.py"), target]
        done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.parametrize("target", SHARED_KIB)
def test_every_kernel_compiles_within_the_targets_limits(target):
    kernels = compiled(target)
    assert {kernel["fusion"] for kernel in kernels} == KERNELS
    for kernel in kernels:
        assert kernel["threads"] <= 1024, kernel
        assert kernel["shared"] <= SHARED_KIB[target] * 1024, kernel
    spilling = {kernel["kernel"] for kernel in kernels if kernel["timed"] and kernel.get("spills")}
    assert spilling == DOCUMENTED_SPILLS.get(target, set())


@pytest.mark.parametrize("target", ["sm_80", "sm_89", "sm_90", "sm_100"])
def test_a_kernel_waits_exactly_when_it_may_start_early(target):
    kernels = compiled(target)
    assert all(kernel["waits"] == kernel["dependent_launch"] for kernel in kernels)
    early = {kernel["fusion"] for kernel in kernels if kernel["waits"]}
    assert early == (KERNELS if target in ("sm_90", "sm_100") else set())


def test_only_a_prefetch_hint_or_a_promised_constant_is_read_before_the_wait():
    for kernel in compiled("sm_90"):
        hint = {"ld.volatile.global.b32"} if "rope" in kernel["fusion"] else set()
        # A caller's promise of constant inputs allows early loads, but never an early write.
        loads = {a for a in kernel["before_wait"] if a.startswith(("ld.", "cp.async"))}
        assert set(kernel["before_wait"]) <= (loads if kernel["constant"] else hint), kernel
    assert any(kernel["before_wait"] for kernel in compiled("sm_90"))  # the scan does see loads


def test_real_shapes_get_wide_loads_and_rotations_and_routing_need_no_barrier():
    for kernel in compiled("sm_90"):
        if kernel["timed"]:
            assert kernel["narrow_loads"] == 0, kernel
            if kernel["fusion"] in ("rope", "qk_norm_rope", "grouped_topk"):
                assert kernel["barriers"] == 0, kernel
