import json

import pytest
from markdown_it import MarkdownIt

from fusedlib.errors import InputError
from fusedlib.report.audit import audit, show_published

KEY = "hunter2xyz"


def everything_shown(*sources, **options):
    try:
        found = audit(*sources, **options)
    except InputError as error:
        return str(error)
    return found.html() + found.markdown() + found.text() + json.dumps(found.to_json())


def run(**fields):
    return json.dumps({"output_throughput": 5, **fields}) + "\n"


@pytest.mark.parametrize(
    "text",
    [
        run(server_info={"api_key": KEY, "model_path": "m"}),
        run(note=KEY) + run(note="other"),
        run(model_id=f"https://me:{KEY}@example.invalid/m"),
        run(label=f"try api_key={KEY}"),
        run(duration=KEY),
        run(api_key=KEY)[:-3],
        json.dumps(
            {"results": {"t": {"acc,none": 1}}, "config": {"model_args": f"model=m,token={KEY}"}}
        ),
        f"HF_TOKEN={KEY}\nMean TTFT: 4\n",
        f"Authorization: Bearer {KEY}\nMean TTFT: 4\n",
        f"  --token {KEY}\nMean TTFT: 4\n",
        f"with --hf-token {KEY}\nMean TTFT: 4\n",
        f"client --api-key {KEY}\nMean TTFT: 4\n",
        f"Namespace(header=['x={KEY}'], seed=0)\nMean TTFT: 4\n",
        f"vllm (pretrained=m,x={KEY}), gen_kwargs: (None)\nMean TTFT: 4\n",
        f"arm,api_key,Mean TTFT\noff,{KEY},4\non,{KEY},5\n",
    ],
)
def test_keys_in_others_files_reach_no_output(text):
    assert KEY not in everything_shown(text)


@pytest.mark.parametrize("label", ["<img src=x onerror=f()>", "[a](b) *c*", "=SUM(A1)", "[red]a"])
def test_labels_stay_text(label):
    found = audit(run(label=label), run(label="b", output_throughput=6))
    for page in (found.html(), MarkdownIt("commonmark").render(found.markdown())):
        assert not any(markup in page for markup in ("<img", "<a ", "<em>"))
    assert f"Off: {label}." in found.text()


def test_an_audit_shows_as_a_table_and_keeps_its_verdicts():
    found = audit("Metric,off,on\nMean TPOT (ms),20,22\n")
    assert "+10.00%</td>" in found._repr_mimebundle_()["text/html"]
    assert (found.speed.verdict, found.accuracy) == ("inconclusive", None)


def test_a_study_credits_its_pull_request_and_links_to_its_audit():
    page = show_published("mla_norm_quant").html()
    assert 'href="https://github.com/ROCm/ATOM/pull/528"' in page
    assert 'href="audit.ipynb#mla_norm_quant"' in page


def test_no_user_host_or_folder_is_shared(tmp_path):
    (file := tmp_path / "runs.md").write_text(
        "(venv) alice@gpubox:~/vllm$ ./bench.sh\nLogs of /home/alice/runs/7 on 10.1.2.3\n"
        "Metric|off|on\nMean TTFT|1|2\nOther|3|4\n"
        + run(model_id="/mnt/alice/models/tiny", label="off")
    )
    shown = everything_shown(file)
    assert "runs.md, line 5" in shown
    assert not any(word in shown for word in ("alice", "gpubox", "10.1.2.3", str(tmp_path)))
