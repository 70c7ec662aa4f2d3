import os
import subprocess
import sys

import pytest
import torch._dynamo

from fusedlib import peers
from fusedlib.errors import Unavailable
from fusedlib.peers import loading
from fusedlib.peers.aiter import library


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """An empty folder in place of the one that `make peers` fills."""
    monkeypatch.setattr(loading, "TARGET", tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    return tmp_path


def install(folder, name, source=""):
    (folder / name).mkdir(parents=True)
    (folder / name / "__init__.py").write_text(source)


def load_aiter_from(folder, monkeypatch):
    monkeypatch.delitem(sys.modules, "aiter", raising=False)
    monkeypatch.syspath_prepend(folder)
    return loading.loader("aiter")(library.load.__wrapped__)()


def test_importing_the_package_imports_no_library():
    code = "import sys, fusedlib.peers; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_missing_package_says_how_to_get_it(folder):
    with pytest.raises(Unavailable, match="absent_peer is not installed: run `make peers`"):
        loading.locate("absent_peer")


def test_installed_peers_are_found_unimported_and_after_the_environments_packages(folder):
    install(folder, "some_peer", "raise SystemExit")
    install(folder, "scipy")

    assert loading.locate("some_peer") == folder / "some_peer"
    assert loading.locate("scipy") != folder / "scipy"


def test_pypis_unrelated_aiter_is_recognised_without_being_imported(folder, monkeypatch):
    install(folder, "aiter", "raise SystemExit")
    with pytest.raises(Unavailable, match="unrelated aiter"):
        load_aiter_from(folder, monkeypatch)


def test_an_aiter_that_raises_on_import_becomes_a_reason(folder, monkeypatch):
    install(folder, "aiter", "raise RuntimeError('rocminfo not found')")
    install(folder, "aiter/ops")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.version, "hip", "7.0")
    with pytest.raises(Unavailable, match="aiter failed to load: RuntimeError: rocminfo not found"):
        load_aiter_from(folder, monkeypatch)


def test_importing_aiter_leaves_dynamos_settings_alone(folder, monkeypatch):
    install(folder, "aiter", "import torch; torch._dynamo.config.ignore_logger_methods = (print,)")
    install(folder, "aiter/ops")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.version, "hip", "7.0")

    load_aiter_from(folder, monkeypatch)

    del sys.modules["aiter"]
    assert print not in torch._dynamo.config.ignore_logging_functions


def test_a_failed_load_is_tried_once_and_leaves_the_environment_alone():
    tries = []

    @loading.loader("Peer")
    def load():
        tries.append(1)
        os.environ["SOME_PEERS_CACHE_DIR"] = "elsewhere"
        raise OSError("libpeer.so is missing")

    for _ in range(2):
        with pytest.raises(Unavailable, match=r"libpeer\.so is missing"):
            load()
    assert len(tries) == 1
    assert "SOME_PEERS_CACHE_DIR" not in os.environ


def test_status_has_every_library_and_versions_only_those_that_load(monkeypatch):
    for name in peers.LIBRARIES:
        monkeypatch.setattr(f"fusedlib.peers.{name}.load", lambda: loading.need(False, "absent"))
    monkeypatch.setattr("fusedlib.peers.vllm.load", lambda: "1.2")

    assert peers.status() == dict.fromkeys(peers.LIBRARIES, "absent") | {"vllm": "1.2"}
    assert peers.versions() == {"vllm": "1.2"}
