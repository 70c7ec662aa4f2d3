import sys
from pathlib import Path

import pytest
import torch

from fusedlib.errors import InputError, Unavailable
from fusedlib.study.benchmarks.block import measure_block
from fusedlib.study.checks.worker import Worker
from fusedlib.study.gpu_lock import gpu_turn
from fusedlib.study.serving.servers import compare_servers


def test_on_windows_checks_take_no_lock_and_what_needs_posix_says_so(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    monkeypatch.setitem(sys.modules, "fcntl", None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    with gpu_turn(timed=False), pytest.raises(Unavailable, match="Windows"):
        Worker(None)
    with pytest.raises(Unavailable, match="Windows"):
        compare_servers("serve {port}", "serve {port}")


def test_the_block_refuses_an_unwritable_file_before_it_looks_for_a_gpu():
    with pytest.raises(InputError, match="not a writable folder"):
        measure_block({}, out=Path(__file__, "run.json"))
