from dataclasses import replace

import pytest

from fusedlib.evidence.model_records import (
    Answer,
    Divergence,
    Logits,
    Overhead,
    Scores,
    Serving,
    Step,
    Subject,
)

SUBJECT = Subject("model", True, ["rope"], {"rope": 1})
RUN = {"output_throughput": 1.0}
ANSWER = Answer(0, "", {"numeric": True})
DIVERGENCE = Divergence([0.1], [0.2], [1.0])
STEP = Step(SUBJECT, 1, 8, {"off": [2.0], "on": [1.0]})
SERVING = Serving(SUBJECT, "rope", {}, {"off": [RUN], "on": [RUN]})
SCORES = Scores(SUBJECT, [ANSWER], [ANSWER])


@pytest.mark.parametrize(
    ("record", "damage"),
    [
        (STEP, {"us": {"off": [1.0]}}),
        (STEP, {"us": {"off": [1.0], "on": [0.0]}}),
        (STEP, {"fused_us": -1.0}),
        (Overhead(SUBJECT, 1, 8, [1.0], [1.0], {"50": [1.0]}), {"replay_us": []}),
        (DIVERGENCE, {"worst_kl": []}),
        (DIVERGENCE, {"mean_kl": [-1.0]}),
        (DIVERGENCE, {"top1_agreement": [2.0]}),
        (Logits(SUBJECT, 1, DIVERGENCE, DIVERGENCE, ""), {"tokens": 0}),
        (SCORES, {"on": [replace(ANSWER, problem=1)]}),
        (SCORES, {"on": [replace(ANSWER, correct={})]}),
        (SERVING, {"runs": {"off": [RUN], "on": []}}),
        (SERVING, {"runs": {"off": [RUN], "on": [{}]}}),
    ],
)
def test_a_senseless_record_cannot_be_made(record, damage):
    with pytest.raises(ValueError):  # noqa: PT011
        replace(record, **damage)
