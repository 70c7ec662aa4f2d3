import contextlib
import json
import os
import random
import threading
import time

import pytest

from fusedlib.errors import InputError
from fusedlib.evidence import files
from fusedlib.evidence.audit import audit
from fusedlib.evidence.published import FOLDER
from fusedlib.evidence.readers import MAX_RESULTS, read
from fusedlib.evidence.readers.result import Unread
from fusedlib.report.audit import AuditDocument

ROUNDS = 600
RUN = {"duration": 4.0, "completed": 8, "output_throughput": 200.0, "mean_ttft_ms": 30.5}
SAMPLE = {"doc_id": 0, "filter": "f", "target": "#### 3", "resps": [["3"]], "exact_match": 1.0}
TOTALS = {
    "results": {"t": {"exact_match,f": 0.5, "exact_match_stderr,f": 0.1}},
    "n-samples": {"t": {"effective": 20}},
    "n-shot": {"t": 5},
    "config": {"model_args": "model=m"},
}
PIECES = [*'|\t\n,;:"{}[]#-=±%.\0\r ', "1e999", "NaN", "-0", "0", "9" * 400, "null", "on", "²"]
PIECES += ["\\ud800", "true", "1e-320", "Mean TTFT", "Value", "\n\n", "  ", "inf", "exact_match"]
VALUES = [None, True, -1, 0, 1e308, 5e-324, 10**400, "x", "\ud800", [], {}, [[]], float("nan")]


def survive(*sources, **options):
    with contextlib.suppress(InputError):
        found = audit(*sources, **options)
        json.dumps(found.to_json(), allow_nan=False)
        return AuditDocument(found).markdown().encode()


def mutated(text, rng):
    for _ in range(rng.randint(1, 3)):
        at, other = rng.randrange(len(text) + 1), rng.randrange(len(text) + 1)
        insert = rng.choice([rng.choice(PIECES), text[other : other + 60], ""])
        text = text[:at] + insert + text[at + rng.choice([0, 0, 1, 4, 40]) :]
    return text + "\n"


def retyped(value, rng):
    if rng.random() < 0.08:
        return rng.choice(VALUES)
    return {k: retyped(v, rng) for k, v in value.items()} if isinstance(value, dict) else value


def test_damaged_text_gives_a_verdict_or_an_input_error():
    rng = random.Random(0)
    seeds = [path.read_text(encoding="utf-8") for path in sorted(FOLDER.glob("*/*.txt"))]
    seeds += ["arm,tp,Mean TTFT,duration\noff,1,2,3\non,1,4,5\n", "run|off|on\n1|2|3\n2|4|5\n"]
    seeds += [json.dumps(record) for record in (RUN, SAMPLE, TOTALS)]
    options = [{}, {}, {"off": "1"}, {"paired": True}, {"metric": "mean_ttft_ms"}]
    outcomes = [
        survive(mutated(rng.choice(seeds), rng), **rng.choice(options)) for _ in range(ROUNDS)
    ]
    assert 0.2 < sum(map(bool, outcomes)) / ROUNDS < 0.9


def test_fields_of_any_type_give_a_verdict_or_an_input_error():
    rng = random.Random(0)
    outcomes = []
    for record in rng.choices([RUN, SAMPLE, TOTALS], k=ROUNDS):
        outcomes.append(survive(*(json.dumps(retyped(record, rng)) + "\n" for _ in range(2))))
    assert 0.2 < sum(map(bool, outcomes)) / ROUNDS < 0.9


@pytest.mark.parametrize("source", ["", "a\0b", "x" * 5000, b"off.json", 3, '{"a":' * 10**5, []])
def test_a_source_that_is_none_is_an_input_error(source):
    with pytest.raises(InputError):
        audit(source)


def test_a_file_over_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "huge.json").open("wb") as file:
        file.truncate(files.MAX_BYTES + 1)
    with pytest.raises(InputError, match="limit of 64 MiB"):
        audit(tmp_path / "huge.json")


def test_a_pipe_is_held_to_the_limit_too(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_BYTES", 10)
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_text, args=[json.dumps(RUN)], daemon=True).start()
    with pytest.raises(InputError, match="larger than the limit"):
        audit(pipe)


def test_a_text_of_exactly_the_most_lines_is_read():
    assert len(read("\n" * 199_999 + json.dumps(RUN) + "\n", Unread())) == 1


@pytest.mark.parametrize(
    ("text", "message"),
    [("\n" * 200_001, "200,000 lines"), ('{"mean_ttft_ms":1}\n' * (MAX_RESULTS + 1), "5,000 res")],
    ids=["lines", "results"],
)
def test_too_many_lines_or_results_are_refused(text, message):
    with pytest.raises(InputError, match=message):
        read(text, Unread())


@pytest.mark.parametrize(
    "make",
    [
        lambda n: "".join(f"Batch {i}\nMetric|off|on\nMean TTFT|1|2\n" for i in range(n // 4)),
        lambda n: "".join(json.dumps({**SAMPLE, "doc_id": i}) + "\n" for i in range(3 * n)),
        lambda n: "arm,Mean TTFT\n" + "".join(f"off,{i + 1}\non,{i + 2}\n" for i in range(n)),
        lambda n: "a|b\nprose\n" * n + "Mean TTFT: 1\n",
        lambda n: "".join(f"{mark * 9 * n}x\n" for mark in ("1", "1,", " ", "(", "#", "-")) * 9,
    ],
    ids=["tables", "samples", "rows", "prose", "long lines"],
)
def test_ten_times_the_input_takes_about_ten_times_as_long(make):
    def seconds(text):
        start = time.process_time()
        survive(text)
        return time.process_time() - start

    small, large = (min(seconds(make(n)) for _ in range(3)) for n in (100, 1000))
    assert large < 30 * small
