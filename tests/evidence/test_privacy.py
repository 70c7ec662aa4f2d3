import pytest

from fusedlib.evidence.kernel_records import Check
from fusedlib.evidence.privacy import anonymous
from fusedlib.report.document import Code, Heading
from fusedlib.report.render import Document
from tests.synthetic_runs import run


@pytest.mark.parametrize(
    ("text", "shared"),
    [
        ("--kernel /home/al/src/k.py:rope --out=/tmp/al/", "--kernel .../k.py:rope --out=.../al"),
        ("run=['/Users/al', PosixPath('/srv/x/r.json')]", "run=['~', PosixPath('.../r.json')]"),
        (r'File "C:\Users\al\k.py", file:///home/al/m', 'File ".../k.py", .../m'),
        ("al@gpu-07:~/vllm$ vllm bench", "... vllm bench"),
        ("[al@gpu7.corp vllm]# ls; ssh root@10.0.0.7", "[... ls; ssh ..."),
        ("pass@10, 5 tok/s/GPU, Qwen/Qwen3-8B, /v1/completions, https://a.org/b/c, 6 /2/3", None),
    ],
)
def test_paths_users_and_hosts_are_dropped_and_nothing_else(text, shared):
    assert anonymous(text) == (shared or text)


def test_neither_a_run_file_nor_a_document_holds_an_absolute_path(tmp_path):
    failed = Check("triton", "Model", "plain", 1, "failed", 9, "at /home/al/k.py:3")
    run(checks=[failed]).save(tmp_path / "run.json")
    document = Document([Heading("al@gpu7:/home/al$ go"), Code("run = '/home/al/r.json'")])
    written = (tmp_path / "run.json").read_text() + document.markdown() + document.html()
    assert [word for word in ("home", "gpu7", "al@") if word in written] == []
    assert ".../k.py:3" in written
