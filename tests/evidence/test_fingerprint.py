"""Each edit turns exactly the runs stale whose code it changes."""

import shutil

import pytest

from fusedlib.evidence.fingerprint import built_in_hash
from fusedlib.paths import PACKAGE

OPS = {"rope", "qk_norm_rope", "rms_norm_quant", "fp8_linear", "experts"}
NAMES = {*OPS, "rope/reference", "decode_layer", "engine", "vllm"}
ROPE = "ops/rope/kernel.py"


@pytest.fixture
def package(tmp_path):
    return shutil.copytree(PACKAGE, tmp_path / "fusedlib", ignore=lambda *_: ["__pycache__"])


def edit(file, old, new):
    source = file.read_text()
    assert old in source
    file.write_text(source.replace(old, new))


def stale(package, names=NAMES):
    assert all(map(built_in_hash, names))
    return {name for name in names if built_in_hash(name, package) != built_in_hash(name)}


@pytest.mark.parametrize(
    ("file", "old", "new", "changed", "unchanged"),
    [
        ("kernels/target.py", "tl.where(condition, a, b)", "tl.where(condition, b, a)", {"rope"},
         {"rms_norm_quant", "rope/reference"}),
        ("ops/fp8_linear/__init__.py", "KERNEL_TOKENS = ", "KERNEL_TOKENS = 2 * ", {"fp8_linear"},
         {"rope", "decode_layer"}),
        (ROPE, "P: tl.constexpr", "P: tl.tensor", {"rope"}, {"qk_norm_rope", "engine"}),
        ("ops/rope/reference.py", "+ offsets", "- offsets", {"rope/reference"}, {"rope"}),
        ("ops/dispatch.py", 'return "triton"', 'return "aiter"', {"rope", "decode_layer"}, set()),
        ("kernels/launch.py", "early=True", "early=False", {"rope", "decode_layer"}, {"vllm"}),
        ("ops/experts/kernel.py", "wait(P)", "pass", {"experts", "decode_layer"}, {"engine"}),
        ("layers/blocks.py", "gated=True", "gated=False", {"decode_layer"}, {"rope", "engine"}),
        ("plugins/vllm/hooks.py", "if mutate", "if not mutate", {"vllm"}, {"engine", "rope"}),
    ],
)  # fmt: skip
def test_an_edit_stales_the_code_that_reaches_it(package, file, old, new, changed, unchanged):
    edit(package / file, old, new)
    assert stale(package, changed | unchanged) == changed


def test_words_for_readers_and_what_no_op_runs_change_nothing(package):
    edit(package / ROPE, "In place, channels", "In place,\n\n    channels")
    edit(package / ROPE, "    wait(P)", "    wait(P)  # a comment")
    edit(package / ROPE, "style: str", "style: object")
    edit(package / ROPE, "\nplan = ", "\nUNUSED = 1\nplan = ")
    edit(package / "arguments.py", "must be a tensor", "is no tensor")
    edit(package / "ops/__init__.py", "OPS = {", 'OPS = {"new": ["new"],')
    (package / "ops/rope/cases.py").write_text("FUSION = None")
    assert stale(package) == set()


def test_a_move_changes_nothing(package):
    (package / "kernels/rotary_blocks.py").rename(package / "ops/rope/turning.py")
    for file in package.glob("*/**/*.py"):
        file.write_text(file.read_text().replace("kernels.rotary_blocks", "ops.rope.turning"))
    edit(package / ROPE, "\nplan = cache(rotary_plan)", "\nfrom fusedlib.ops.rope.rule import plan")
    rule = "from fusedlib.ops.rope import turning\nplan = cache(turning.rotary_plan)"
    (package / "ops/rope/rule.py").write_text(f"from functools import cache\n{rule}")
    assert stale(package, {"rope", "qk_norm_rope"}) == set()


def test_a_statement_that_changes_branch_counts(package):
    edit(package / ROPE, "        k_out = None if", "    else:\n        k_out = None if")
    assert stale(package, {"rope"}) == {"rope"}


def test_a_kernel_that_is_gone_has_no_fingerprint(package):
    (package / ROPE).unlink()
    assert built_in_hash("rope", package) is None


def test_without_the_ops_everything_that_ran_them_is_stale(package):
    shutil.rmtree(package / "ops")
    assert stale(package) == NAMES
