"""The maintainers' scripts whose figures the manual quotes."""

import re
import runpy

import pytest

from tests.doc_blocks import ROOT


def tool(name):
    return runpy.run_path(str(ROOT / "tools" / f"{name}.py"))


def test_log_probabilities_count_from_the_first_decode_step_until_the_replies_part():
    found = tool("logprobs")
    same, moved, other = {"a": -1, "b": -2}, {"a": -1.25, "c": -3}, {"b": -1.5, "a": -2}
    gaps, agree = found["differences"]([[same] * 4], [[moved, moved, other, same]])
    assert (sorted(gaps), agree) == (pytest.approx([0.25, 0.5, 1]), [True, False])
    assert "2 steps, same top token 50.0%" in found["sentence"](gaps, agree)
    assert "part before" in found["sentence"](*found["differences"]([[same] * 2], [[other] * 2]))


def test_fp8_activations_alone_move_a_shallow_random_models_logits_a_little(capsys):
    tool("fp8_drift")["main"](layers=4)
    assert 0.001 < float(re.search(r"KL (\S+),", capsys.readouterr().out)[1]) < 0.01
