"""The metrics of `vllm bench serve`, under its definitions, as its JSON and as its text block."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from fusedlib.errors import FusedlibError
from fusedlib.evidence.model_records import Serving

PERCENTILES = (90, 99)

_TOTALS = {
    "completed": "Successful requests",
    "failed": "Failed requests",
    "max_concurrency": "Maximum request concurrency",
    "request_rate": "Request rate configured (RPS)",
    "duration": "Benchmark duration (s)",
    "total_input_tokens": "Total input tokens",
    "total_output_tokens": "Total generated tokens",
    "request_throughput": "Request throughput (req/s)",
    "request_goodput": "Request goodput (req/s)",
    "output_throughput": "Output token throughput (tok/s)",
    "max_output_tokens_per_s": "Peak output token throughput (tok/s)",
    "max_concurrent_requests": "Peak concurrent requests",
    "total_token_throughput": "Total token throughput (tok/s)",
}
_COUNTS = ("completed", "failed", "max_concurrency", "total_input_tokens", "total_output_tokens")
_SECTIONS = {
    "ttft": "Time to First Token",
    "tpot": "Time per Output Token (excl. 1st token)",
    "itl": "Inter-token Latency",
    "e2el": "End-to-end Latency",
}


@dataclass(frozen=True)
class Reply:
    """How one request was served. Times are seconds after the start of the run."""

    sent: float
    """When it was sent, which is after any wait for a concurrency slot."""
    chunks: Sequence[float]
    """When each piece of the stream came; none for a failed request. A piece is not a token."""
    input_tokens: int
    output_tokens: int


def serving_metrics(
    replies: Sequence[Reply], goodput: Mapping[str, float] | None = None
) -> dict[str, float]:
    """One run's figures, under vLLM's JSON keys. `goodput` holds limits in milliseconds."""
    served = [reply for reply in replies if reply.chunks]
    if not served:
        raise FusedlibError(f"all {len(replies)} requests failed, so there is nothing to measure")
    duration = max(reply.chunks[-1] for reply in served)
    read = sum(reply.input_tokens for reply in served)
    written = sum(reply.output_tokens for reply in served)
    each = [_latencies(reply) for reply in served]
    metrics = {
        "duration": duration,
        "completed": len(served),
        "failed": len(replies) - len(served),
        "total_input_tokens": read,
        "total_output_tokens": written,
        "request_throughput": len(served) / duration,
        "output_throughput": written / duration,
        "total_token_throughput": (read + written) / duration,
        **_peaks(served),
    }
    if goodput:
        good = sum(all(ms.get(name, 0) <= goodput[name] for name in goodput) for ms in each)
        metrics["request_goodput"] = good / duration
    samples = {name: [ms[name] for ms in each if name in ms] for name in _SECTIONS}
    samples["itl"] = [1000 * (b - a) for reply in served for a, b in pairwise(reply.chunks)]
    for name, values in samples.items():
        ms = np.array(values or [0])
        summary = {"mean": ms.mean(), "median": np.median(ms), "std": ms.std()}
        summary |= {f"p{p}": np.percentile(ms, p) for p in PERCENTILES}
        metrics |= {f"{kind}_{name}_ms": float(value) for kind, value in summary.items()}
    return metrics


def vllm_results(serving: Serving, arm: str) -> list[dict[str, Any]]:
    """One arm's rounds, each as the object that `vllm bench serve --save-result` writes."""
    head = {"backend": "fusedlib", "label": arm, "model_id": serving.subject.model}
    return [
        {**head, **serving.settings, "request_goodput": None, **run}
        for run in serving.runs.get(arm, [])
    ]


def text_block(result: Mapping[str, Any]) -> str:
    """One run as `vllm bench serve` prints it."""
    return "\n".join([f"{' Serving Benchmark Result ':=^50}", *_rows(result), "=" * 50])


def _rows(result: Mapping[str, Any]) -> Iterator[str]:
    def row(label: str, key: str) -> Iterator[str]:
        if isinstance(value := result.get(key), int | float):
            yield f"{label + ':':<40} {value:<10.{0 if key in _COUNTS else 2}f}"

    for key, label in _TOTALS.items():
        yield from row(label, key)
    for name, title in _SECTIONS.items():
        yield f"{title:-^50}"
        for kind in ("mean", "median", *(f"p{p}" for p in PERCENTILES)):
            yield from row(f"{kind.title()} {name.upper()} (ms)", f"{kind}_{name}_ms")


def _latencies(reply: Reply) -> dict[str, float]:
    """One request's milliseconds. A single token has no time per output token."""
    first, last = (1000 * (reply.chunks[end] - reply.sent) for end in (0, -1))
    if reply.output_tokens < 2:
        return {"ttft": first, "e2el": last}
    return {"ttft": first, "e2el": last, "tpot": (last - first) / (reply.output_tokens - 1)}


def _peaks(served: Sequence[Reply]) -> dict[str, float]:
    """The fullest whole second, counted from the first send, and the most requests at once."""
    start = min(reply.sent for reply in served)
    tokens: dict[int, float] = {}
    for reply in served:
        for second, chunks in Counter(int(time - start) for time in reply.chunks).items():
            weight = reply.output_tokens / len(reply.chunks)
            tokens[second] = tokens.get(second, 0) + chunks * weight
    events = sorted(event for r in served for event in ((r.sent, 1), (r.chunks[-1], -1)))
    return {
        "max_output_tokens_per_s": max(tokens.values()),
        "max_concurrent_requests": max(1, *accumulate(change for _, change in events)),
    }
