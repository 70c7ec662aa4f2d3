"""A streaming client for the /v1/completions endpoint of vLLM, SGLang and the like."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import aiohttp
from yarl import URL

from fusedlib.errors import FusedlibError
from fusedlib.evidence.metrics import Reply
from fusedlib.evidence.workload import MAX_TOKENS, Request
from fusedlib.study.models.gsm8k import MAX_NEW_TOKENS

T = TypeVar("T")

_ANSWERED_TOGETHER = 32
_LARGEST_REPLY = 2**22
_CHUNKS_A_TOKEN = 4
"""A server may send a token's UTF-8 bytes one by one."""
_FAULTS = (aiohttp.ClientError, aiohttp.http.HttpProcessingError, ValueError)
_MISSHAPEN = (LookupError, TypeError, AttributeError, RecursionError)


class RequestFailed(FusedlibError):
    """The server did not answer as the protocol says. `said` quotes it, keys included."""

    def __init__(self, what: str, said: str = "", status: int | None = None) -> None:
        super().__init__(what)
        self.said = said
        self.status = status


@dataclass
class Client:
    url: URL = field(repr=False)
    api_key: str | None = field(repr=False)
    timeout: float
    """The longest wait, in seconds, for a reply or for the next token of a stream."""
    model: str | None = None

    def models(self) -> list[str]:
        async def ask(session: aiohttp.ClientSession) -> list[str]:
            async with self._request(session, "GET", "models") as (response, _):
                return [str(model["id"]) for model in (await _json(response))["data"]]

        return self._all([ask])[0]

    def serve(self, requests: Sequence[Request], limit: int | None, fresh: int) -> list[Reply]:
        """Send each request when it is due. At most `fresh` tokens of one may come from a cache."""
        start = time.perf_counter()
        slots = asyncio.Semaphore(limit or len(requests))

        async def stream(request: Request, session: aiohttp.ClientSession) -> Reply:
            body = {"prompt": list(request.prompt), "max_tokens": request.output_len}
            options = {
                "ignore_eos": True,
                "stream": True,
                "stream_options": {"include_usage": True},
            }
            await asyncio.sleep(start + request.arrival - time.perf_counter())
            async with slots:
                sent, chunks, usage = time.perf_counter() - start, [], None
                call = self._request(session, "POST", "completions", body | options)
                async with call as (response, wait):
                    async for event in _events(response):
                        if event.get("choices"):
                            chunks.append(time.perf_counter() - start)
                            wait.reschedule(asyncio.get_running_loop().time() + self.timeout)
                        if len(chunks) > _CHUNKS_A_TOKEN * (request.output_len + 1):
                            raise RequestFailed("the stream ran on past max_tokens")
                        usage = event.get("usage") or usage
                    return Reply(sent, chunks, *_counts(usage if chunks else None, fresh))

        return self._all([partial(stream, request) for request in requests])

    def complete(
        self, prompts: Sequence[str], stops: Sequence[str], done: Callable[[int, str], None]
    ) -> None:
        """Continue each prompt greedily, and call `done` as each reply ends."""
        slots = asyncio.Semaphore(_ANSWERED_TOGETHER)

        async def ask(index: int, session: aiohttp.ClientSession) -> None:
            body = {"prompt": prompts[index], "max_tokens": MAX_NEW_TOKENS, "stop": list(stops)}
            async with slots, self._request(session, "POST", "completions", body) as (response, _):
                text = "" + (await _json(response))["choices"][0]["text"]
            done(index, text)

        self._all([partial(ask, index) for index in range(len(prompts))])

    @asynccontextmanager
    async def _request(
        self, session: aiohttp.ClientSession, method: str, path: str, body: Any = None
    ) -> AsyncIterator[tuple[aiohttp.ClientResponse, asyncio.Timeout]]:
        root = self.url.path.rstrip("/").removesuffix("/v1")
        url = self.url.with_path(f"{root}/v1/{path}").with_query(self.url.query)
        bearer = self.api_key and not (url.user or url.password)
        headers = {"Authorization": f"Bearer {self.api_key}"} if bearer else {}
        body = body and {"model": self.model, "temperature": 0, **body}
        try:
            call = session.request(method, url, json=body, headers=headers, allow_redirects=False)
            async with asyncio.timeout(self.timeout) as wait, call as response:
                if response.status != 200:
                    said = (await response.content.read(2**16)).decode(errors="replace")
                    raise RequestFailed(f"HTTP {response.status}", said, response.status)
                yield response, wait
        except TimeoutError:
            raise RequestFailed(f"Timeout: no reply or token for {self.timeout:g} s") from None
        except (*_FAULTS, *_MISSHAPEN) as error:
            raise RequestFailed(type(error).__name__, str(error)) from None

    def _all(self, jobs: Sequence[Callable[[aiohttp.ClientSession], Awaitable[T]]]) -> list[T]:
        """Every job's result. The first failure cancels the rest, since the run is then void."""

        async def gather() -> list[T]:
            timeout = aiohttp.ClientTimeout()  # none: each request keeps its own
            connector = aiohttp.TCPConnector(limit=0)
            async with aiohttp.ClientSession(connector=connector, timeout=timeout) as session:
                tasks = [asyncio.ensure_future(job(session)) for job in jobs]
                try:
                    return await asyncio.gather(*tasks)
                finally:
                    for task in tasks:
                        task.cancel()
                    await asyncio.gather(*tasks, return_exceptions=True)

        return _run(gather())


def _run(work: Coroutine[Any, Any, T]) -> T:
    """In a thread of its own, since a notebook's thread already runs an event loop."""
    loop = asyncio.new_event_loop()
    task = loop.create_task(work)
    try:
        with ThreadPoolExecutor(1) as thread:
            try:
                return thread.submit(loop.run_until_complete, task).result()
            finally:
                loop.call_soon_threadsafe(task.cancel)
    finally:
        if not loop.is_running():
            loop.close()


async def _json(response: aiohttp.ClientResponse) -> Any:
    try:
        await response.content.readexactly(_LARGEST_REPLY)
    except asyncio.IncompleteReadError as ended:
        return json.loads(ended.partial)
    raise RequestFailed(f"the reply ran on past {_LARGEST_REPLY >> 20} MiB")


async def _events(response: aiohttp.ClientResponse) -> AsyncIterator[dict[str, Any]]:
    async for line in response.content:
        if line.startswith(b"data:"):
            if line[5:].strip() == b"[DONE]":
                return
            event = json.loads(line[5:])
            if event.get("error"):
                raise RequestFailed("the stream reported an error", str(event["error"]))
            yield event
    raise RequestFailed("the stream ended before [DONE]")


def _counts(usage: Any, fresh: int) -> tuple[int, int]:
    """The server's own token counts: a chunk may hold several tokens, or part of one."""
    if not usage or not usage["completion_tokens"]:
        raise RequestFailed("the stream held no tokens, or no count of them (stream_options)")
    read, written = usage["prompt_tokens"], usage["completion_tokens"]
    if not (0 <= read <= MAX_TOKENS and 1 <= written <= MAX_TOKENS):
        raise RequestFailed(f"its usage is impossible: {read} tokens in and {written} out")
    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
    if cached > fresh:
        raise RequestFailed(f"{cached} prompt tokens came from its cache; turn prefix caching off")
    return int(read), int(written)
