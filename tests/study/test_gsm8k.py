import hashlib

import pytest

from fusedlib.errors import InputError
from fusedlib.study.models.gsm8k import PROBLEMS, answer_problems, read_problems

pytest.importorskip("lm_eval")


def replying(texts, asked=None, fail_after=None):
    def complete(prompts, stops, done):
        if asked is not None:
            asked.extend(prompts)
        for count, index in enumerate(reversed(range(len(prompts)))):
            if count == fail_after:
                raise KeyboardInterrupt
            done(index, texts[index])

    return complete


def test_prompts_are_lm_evals_own(tmp_path):
    asked = []
    answer_problems(replying(["", ""], asked), 2, resume=tmp_path / "replies.json")
    assert len(asked[0]) == 3187
    assert hashlib.sha256(asked[0].encode()).hexdigest().startswith("32680f263ba83280")
    train = read_problems("train")
    shots = [asked[1].index(train[row]["question"]) for row in (7462, 6610, 4769, 286, 5501)]
    assert shots == sorted(shots)
    assert len(read_problems("test")) == PROBLEMS


def test_each_reply_is_scored_by_both_filters_and_as_a_number(tmp_path):
    expected = {  # the gold answers are 18, 3, 70000, 540, 20, 64 and 260
        "#### 18\n\nQuestion: and 5 more?": (True, True, True),
        "#### 3.": (True, True, True),
        "It is $70,000.": (False, True, True),
        "#### 540.00": (False, False, True),
        "#### 20\nThen 7 more": (True, False, True),
        "64... done...": (False, False, True),
        "#### $260": (False, True, True),
        "#### 1": (False, False, False),
    }
    answers = answer_problems(replying(list(expected)), 8, resume=tmp_path / "replies.json")
    filters = ("strict-match", "flexible-extract", "numeric")
    assert [tuple(a.correct[name] for name in filters) for a in answers] == list(expected.values())
    assert (answers[0].problem, answers[0].text) == (0, "#### 18\n\n")


def test_an_interrupted_run_asks_only_for_what_is_missing(tmp_path):
    file, asked = tmp_path / "replies.json", []
    with pytest.raises(KeyboardInterrupt):
        answer_problems(replying("abc", fail_after=2), 3, resume=file)
    answers = answer_problems(replying("x", asked), 3, resume=file)
    assert ([answer.text for answer in answers], len(asked)) == (["x", "b", "c"], 1)


def test_a_damaged_resume_file_is_named_and_left_alone(tmp_path):
    file = tmp_path / "replies.json"
    file.write_text("[1")
    with pytest.raises(InputError, match=r"replies\.json"):
        answer_problems(replying("a"), 1, resume=file)
    assert file.read_text() == "[1"


@pytest.mark.parametrize("problems", [0, PROBLEMS + 1])
def test_a_count_outside_the_test_set_is_refused(problems, tmp_path):
    with pytest.raises(InputError, match="problems"):
        answer_problems(replying(""), problems, resume=tmp_path / "replies.json")
