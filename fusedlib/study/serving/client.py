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
from fusedlib.evidence.workload import Request
from fusedlib.study.models.gsm8k import MAX_NEW_TOKENS

T = TypeVar("T")

_ANSWERED_TOGETHER = 32
_FAULTS = (aiohttp.ClientError, aiohttp.http.HttpProcessingError, TimeoutError, ValueError)
_MISSHAPEN = (LookupError, TypeError, AttributeError)


class RequestFailed(FusedlibError):
    """The server did not answer as the protocol says. The message may quote it, keys included."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


@dataclass
class Client:
    url: URL = field(repr=False)
    api_key: str | None = field(repr=False)
    timeout: float
    """The longest silence, in seconds, that a request waits through."""
    model: str | None = None

    def models(self) -> list[str]:
        async def ask(session: aiohttp.ClientSession) -> list[str]:
            async with self._request(session, "GET", "models") as response:
                return [str(model["id"]) for model in json.loads(await response.read())["data"]]

        return self._all([ask], None)[0]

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
                async with self._request(
                    session, "POST", "completions", body | options
                ) as response:
                    async for event in _events(response):
                        if event.get("choices"):
                            chunks.append(time.perf_counter() - start)
                        usage = event.get("usage") or usage
                    return Reply(sent, chunks, *_counts(usage if chunks else None, fresh))

        return self._all([partial(stream, request) for request in requests], None)

    def complete(
        self, prompts: Sequence[str], stops: Sequence[str], done: Callable[[int, str], None]
    ) -> None:
        """Continue each prompt greedily, and call `done` as each reply ends."""

        async def ask(index: int, session: aiohttp.ClientSession) -> None:
            body = {"prompt": prompts[index], "max_tokens": MAX_NEW_TOKENS, "stop": list(stops)}
            async with self._request(session, "POST", "completions", body) as response:
                text = "" + json.loads(await response.read())["choices"][0]["text"]
            done(index, text)

        self._all([partial(ask, index) for index in range(len(prompts))], _ANSWERED_TOGETHER)

    @asynccontextmanager
    async def _request(
        self, session: aiohttp.ClientSession, method: str, path: str, body: Any = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        root = self.url.path.rstrip("/").removesuffix("/v1")
        url = self.url.with_path(f"{root}/v1/{path}").with_query(self.url.query)
        bearer = self.api_key and not (url.user or url.password)
        headers = {"Authorization": f"Bearer {self.api_key}"} if bearer else {}
        body = body and {"model": self.model, "temperature": 0, **body}
        try:
            async with session.request(
                method, url, json=body, headers=headers, allow_redirects=False
            ) as response:
                if response.status != 200:
                    said = (await response.content.read(2**16)).decode(errors="replace")
                    raise RequestFailed(f"HTTP {response.status}: {said}", response.status)
                yield response
        except (*_FAULTS, *_MISSHAPEN) as error:
            raise RequestFailed(f"{type(error).__name__}: {error}") from None

    def _all(
        self, jobs: Sequence[Callable[[aiohttp.ClientSession], Awaitable[T]]], limit: int | None
    ) -> list[T]:
        """Every job's result. The first failure cancels the rest, since the run is then void."""

        async def gather() -> list[T]:
            timeout = aiohttp.ClientTimeout(sock_connect=self.timeout, sock_read=self.timeout)
            connector = aiohttp.TCPConnector(limit=limit or 0)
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


async def _events(response: aiohttp.ClientResponse) -> AsyncIterator[dict[str, Any]]:
    async for line in response.content:
        if line.startswith(b"data:"):
            if line[5:].strip() == b"[DONE]":
                return
            event = json.loads(line[5:])
            if event.get("error"):
                raise RequestFailed(f"the stream reported {event['error']}")
            yield event
    raise RequestFailed("the stream ended before [DONE]")


def _counts(usage: Any, fresh: int) -> tuple[int, int]:
    """The server's own token counts: a chunk may hold several tokens, or part of one."""
    if not usage or int(usage["completion_tokens"]) < 1:
        raise RequestFailed("the stream held no tokens, or no count of them (stream_options)")
    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
    if cached > fresh:
        raise RequestFailed(f"{cached} prompt tokens came from its cache; turn prefix caching off")
    return int(usage["prompt_tokens"]), int(usage["completion_tokens"])
