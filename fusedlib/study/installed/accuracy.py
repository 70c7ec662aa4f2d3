"""Logits and GSM8K through an installed engine's decode steps, which a prompt never reaches."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm
from transformers import AutoModelForCausalLM
from vllm import SamplingParams

from fusedlib.errors import InputError, Unavailable
from fusedlib.evidence.model_records import Answer, Divergence
from fusedlib.study.installed.arms import Arms
from fusedlib.study.models.gsm8k import MAX_NEW_TOKENS, answer_problems, read_problems
from fusedlib.study.models.logits import divergence

LONGEST_PROMPT = 2048
"""For logits and GSM8K alike."""
_BATCHES = (1, 3, 8, 20)
"""Each kernel's paths differ by batch, and those that are no graph's size have padding rows."""


def logit_batches(prompts: int, limit: int) -> list[int]:
    """None is above the limit, where both arms would run the engine's kernels."""
    sizes: list[int] = []
    while left := prompts - sum(sizes):
        sizes.append(min(left, limit, _BATCHES[len(sizes) % len(_BATCHES)]))
    return sizes


def texts(config: Any, batches: list[int], tokens: int, tokenizer: Any = None) -> list[list[int]]:
    """Sequences that end in `tokens` + 1 to decode, after prompts of all lengths in each batch."""
    random = np.random.default_rng(0)
    longest = min(LONGEST_PROMPT, config.max_position_embeddings - tokens - 2)
    if longest < 1:
        raise InputError(f"logit_tokens: {tokens} do not fit the model's context")
    lengths = [
        int(length) + tokens + 1 for size in batches for length in np.linspace(longest, 1, size)
    ]
    if tokenizer is None:
        return [random.integers(config.vocab_size, size=n).tolist() for n in lengths]
    problems = read_problems("train")

    def text(length: int) -> list[int]:
        chosen = (
            problems[index] for index in random.permutation(len(problems))[: length // 30 + 1]
        )
        worked = (f"Question: {p['question']}\nAnswer: {p['answer']}" for p in chosen)
        return tokenizer.encode("\n\n".join(worked))[:length]

    return list(map(text, lengths))


def decode_logits(
    arms: Arms, arm: str, sequences: list[list[int]], batches: list[int], tokens: int
) -> list[Tensor]:
    """For each sequence, the logits after each of the `tokens` before its last."""
    arms.use(arm)
    found: list[Tensor] = []
    for size in tqdm(batches, desc=f"logits, {arm}", unit="batch"):
        if arms.graphs["off"] and arms.descriptor(size) not in arms.graphs["off"]:
            raise Unavailable(f"vLLM has no decode graph for batch {size}, so its arms are one")
        batch = sequences[len(found) : len(found) + size]
        prompts = [sequence[: -tokens - 1] for sequence in batch]
        arms.generate(prompts, 1)  # with these cached, no prefill shares a step with a decode
        found += _teacher_forced(arms, prompts, [sequence[-tokens - 1 :] for sequence in batch])
    return found


def _teacher_forced(arms: Arms, prompts: list[list[int]], replies: list[list[int]]) -> list[Tensor]:
    """Make the sampler pick each reply's tokens, and keep the logits that it would have seen."""
    runner, length = arms.runner, len(replies[0])
    sample, project = runner.sample, runner.model_state.compute_sample_logits
    seen: dict[str, dict[int, Tensor]] = {}

    def forced_sample(hidden: Tensor, batch: Any, *rest: Any) -> Any:
        def forced_logits(rows: Tensor) -> Tensor:
            logits, picks = project(rows), []
            ends = batch.positions[batch.logits_indices].tolist()
            for name, row, end in zip(batch.req_ids, logits, ends, strict=True):
                index = names.index(name)
                place = end + 1 - len(prompts[index])
                seen.setdefault(name, {})[place] = row
                picks.append(replies[index][min(max(place, 0), length - 1)])
            chosen = torch.tensor(picks, device=logits.device)[:, None]
            return torch.zeros_like(logits).scatter_(1, chosen, 1.0)

        with patch.object(runner.model_state, "compute_sample_logits", forced_logits):
            return sample(hidden, batch, *rest)

    with arms.requests(prompts, length) as names, patch.object(runner, "sample", forced_sample):
        arms.finish()
    return [torch.stack([seen[name][place] for place in range(1, length)]) for name in names]


def float32_logits(model: str, sequences: list[list[int]], tokens: int) -> Iterator[Tensor]:
    """The same rows from transformers' own model, before vLLM's back end patches its classes."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    exact = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).to(device)
    for sequence in tqdm(sequences, desc="logits, float32", unit="prompt"):
        with torch.inference_mode():
            ids = torch.tensor([sequence[:-1]], device=device)
            logits = exact(ids, logits_to_keep=tokens, use_cache=False).logits[0]
        yield logits.cpu()


def distance(baseline: Sequence[Tensor], arm: Sequence[Tensor]) -> Divergence:
    rows = [divergence(a.to(b.device), b) for a, b in zip(baseline, arm, strict=True)]
    return Divergence(*map(list, zip(*rows, strict=True)))


def answers(arms: Arms, arm: str, problems: int, limit: int) -> list[Answer]:
    """Problems start in waves: a step that prefills a newcomer would not take the chain."""

    def complete(prompts: Sequence[str], stops: Sequence[str], done: Callable[..., None]) -> None:
        options = SamplingParams(temperature=0, max_tokens=MAX_NEW_TOKENS, stop=list(stops))
        for start in range(0, len(prompts), limit):
            wave = list(prompts[start : start + limit])
            for index, reply in enumerate(arms.llm.generate(wave, options, use_tqdm=False), start):
                done(index, reply.outputs[0].text)

    arms.use(arm)
    arms.forget_prefixes()
    with TemporaryDirectory() as folder:
        resume = Path(folder, "replies.json")
        return answer_problems(complete, problems, resume=resume, label=f"gsm8k, {arm}")
