"""lm_eval's own GSM8K task on the data in data/gsm8k, with every reply kept."""

import gzip
import hashlib
import json
from collections.abc import Callable, Sequence
from importlib import resources
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from fusedlib.errors import InputError, Unavailable
from fusedlib.evidence.files import read_text, write_text
from fusedlib.evidence.gsm8k_numeric import numeric_match
from fusedlib.evidence.model_records import Answer
from fusedlib.paths import DATA

PROBLEMS = 1319
MAX_NEW_TOKENS = 256
"""lm_eval's default; the task sets none."""

_FEWSHOT_SEED = 1234

Complete = Callable[[Sequence[str], Sequence[str], Callable[[int, str], None]], None]
"""complete(prompts, stops, done) continues each prompt greedily until one of the stop strings,
and calls done(index, text) as each reply ends, in any order."""


def read_problems(split: str) -> list[dict[str, str]]:
    """The "question" and "answer" of each problem in the "test" or "train" split."""
    with gzip.open(DATA / "gsm8k" / f"{split}.jsonl.gz") as lines:
        return [json.loads(line) for line in lines]


def check_problems(problems: int) -> None:
    """Refuse a run that cannot be made, before any model is loaded for it."""
    if not 1 <= problems <= PROBLEMS:
        raise InputError(f"problems must be from 1 to {PROBLEMS}, not {problems}")
    if find_spec("lm_eval") is None:
        raise Unavailable('GSM8K needs lm-eval: in the checkout, run pip install ".[gsm8k]"')


def answer_problems(
    complete: Complete, problems: int, *, resume: Path, label: str = "gsm8k"
) -> list[Answer]:
    """Score the first `problems` problems, 5-shot, as `lm_eval --limit` would.

    Each reply is saved in the file `resume` as it ends, and one that is there is not asked for
    again. The caller must therefore give each model and arm a file of its own.
    """
    check_problems(problems)
    from lm_eval.api.model import LM
    from lm_eval.evaluator import evaluate

    class Replies(LM):
        def generate_until(self, requests: list[Any]) -> list[str]:
            prompts = [request.args[0] for request in requests]
            return _replies(complete, prompts, requests[0].args[1]["until"], resume, label)

        loglikelihood = loglikelihood_rolling = None  # abstract, and never called by this task

    results = evaluate(
        Replies(), {"tasks": {"gsm8k": _task()}, "groups": {}}, limit=problems, bootstrap_iters=0
    )
    answers: dict[int, Answer] = {}
    for sample in results["samples"]["gsm8k"]:  # one for each problem and filter
        problem, text = sample["doc_id"], sample["resps"][0][0]
        numeric = {"numeric": numeric_match(text, sample["target"])}
        answer = answers.setdefault(problem, Answer(problem, text, numeric))
        answer.correct[sample["filter"]] = bool(sample["exact_match"])
    return [answers[problem] for problem in sorted(answers)]


def _task() -> Any:
    import datasets
    import yaml
    from lm_eval.api.task import ConfigurableTask

    class Local(ConfigurableTask):
        def download(self, *_: object, **__: object) -> None:
            # With no fingerprint, datasets pickles the table, which fails beside vLLM's packages.
            table = datasets.table.InMemoryTable.from_pylist
            splits = {
                split: datasets.Dataset(table(read_problems(split)), fingerprint=split)
                for split in ("train", "test")
            }
            self.dataset = datasets.DatasetDict(splits)

    config = yaml.safe_load((resources.files("lm_eval") / "tasks/gsm8k/gsm8k.yaml").read_text())
    task = Local(config=config)
    task.set_fewshot_seed(_FEWSHOT_SEED)
    return task


def _replies(
    complete: Complete, prompts: list[str], stops: list[str], resume: Path, label: str
) -> list[str]:
    keys = [hashlib.sha256(prompt.encode()).hexdigest()[:16] for prompt in prompts]
    saved = _saved(resume)
    missing = [index for index, key in enumerate(keys) if key not in saved]
    resumed = len(keys) - len(missing)
    with tqdm(desc=label, total=len(keys), initial=resumed, unit="problem", mininterval=2) as bar:

        def done(index: int, text: str) -> None:
            for stop in stops:
                text = text.partition(stop)[0]
            saved[keys[missing[index]]] = text
            write_text(resume, json.dumps(saved))
            bar.update()

        if missing:
            complete([prompts[index] for index in missing], stops, done)
    return [saved[key] for key in keys]


def _saved(path: Path) -> dict[str, str]:
    try:
        saved = json.loads(read_text(path)) if path.exists() else {}
    except (json.JSONDecodeError, RecursionError):
        saved = None
    if not isinstance(saved, dict) or not all(isinstance(text, str) for text in saved.values()):
        raise InputError(f"{path}: damaged saved replies; delete the file to answer them again")
    return saved
