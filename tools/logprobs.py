"""Compare the log-probabilities that two running servers give while they decode greedily.

Usage: python tools/logprobs.py OFF_URL ON_URL

The reference is the off server with one request at a time. A reply counts from its second token,
which is the first that a decode step makes, up to the first token where it leaves the reference.
Use a pretrained model: with random weights, even one server's replies can part at once.
"""

import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import fmean
from typing import Any
from urllib.request import Request, urlopen

import typer

from fusedlib.study.models.gsm8k import read_problems

Reply = list[dict[str, float]]
"""The five likeliest tokens at each step."""


def ask(url: str, path: str, body: dict[str, Any] | None = None) -> Any:
    data, kind = body and json.dumps(body).encode(), {"Content-Type": "application/json"}
    with urlopen(Request(f"{url}/v1/{path}", data or None, kind)) as response:
        return json.load(response)


def decode(url: str, prompts: list[str], tokens: int, together: int) -> list[Reply]:
    options = {"model": ask(url, "models")["data"][0]["id"], "max_tokens": tokens}
    options |= {"temperature": 0, "ignore_eos": True, "logprobs": 5}
    with ThreadPoolExecutor(together) as pool:
        replies = pool.map(
            partial(ask, url, "completions"), (options | {"prompt": p} for p in prompts)
        )
    return [reply["choices"][0]["logprobs"]["top_logprobs"] for reply in replies]


def differences(reference: list[Reply], other: list[Reply]) -> tuple[list[float], list[bool]]:
    """The gaps between tokens that both list, and at each step whether the best is the same."""
    gaps, same = [], []
    for replies in zip(reference, other, strict=True):
        for step, (a, b) in enumerate(zip(*replies, strict=True)):
            agree = max(a, key=a.__getitem__) == max(b, key=b.__getitem__)
            if step:
                gaps += [abs(a[token] - b[token]) for token in a.keys() & b.keys()]
                same.append(agree)
            if not agree:
                break
    return gaps, same


def sentence(gaps: list[float], same: list[bool]) -> str:
    if not gaps:
        return "the replies part before a decode step can be compared"
    return (
        f"{len(same)} steps, same top token {fmean(same):.1%}, "
        f"log-probabilities differ by {fmean(gaps):.4f} on average and {max(gaps):.3f} at most"
    )


def main(off: str, on: str, prompts: int = 32, tokens: int = 64) -> None:
    texts = [f"Question: {p['question']}\nAnswer:" for p in read_problems("test")]
    reference = decode(off, texts[:prompts], tokens, 1)
    for name, url, together in ("on", on, 1), ("on", on, 8), ("off, as the control", off, 8):
        gaps, same = differences(reference, decode(url, texts[:prompts], tokens, together))
        print(f"{name}, concurrency {together}: {sentence(gaps, same)}")


if __name__ == "__main__":
    typer.run(main)
