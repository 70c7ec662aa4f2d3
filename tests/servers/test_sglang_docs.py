"""The manual's SGLang command is parsed: this environment cannot serve."""

from argparse import ArgumentParser

from sglang.srt.server_args import ServerArgs

from fusedlib.plugins.switches import read_switches
from tests.doc_blocks import launches


def test_sglang_knows_the_flags_and_the_plugin_its_variables(monkeypatch):
    (launch,) = launches("sglang")
    ServerArgs.add_cli_args(parser := ArgumentParser())
    assert parser.parse_args(launch.words[2:]).model_path
    for name, value in launch.variables.items():
        monkeypatch.setenv(name, value)
    assert read_switches().fusions
