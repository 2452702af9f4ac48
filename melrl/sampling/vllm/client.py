"""Many HTTP calls at once, with bounded retries, from code that is not async."""

import asyncio
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import aiohttp
import msgspec

from melrl.awaiting import in_parallel, wait_for
from melrl.sampling.base import SamplerError, Tick

RETRY_SECONDS = (0.5, 2.0)  # the waits before the second and the third attempt


class Call(NamedTuple):
    """A POST of `body()`, or a GET. `read` turns the answer's JSON into the result, and raises if it is not whole."""

    url: str
    body: Callable[[], Any] | None = None
    read: Callable[[Any], Any] | None = None
    shape: Any = Any  # the type to decode the JSON into


class Refused(SamplerError):
    """The server answered that the request is wrong, so a retry would not help."""

    status = 0


@dataclass(frozen=True)
class Client:
    key: str | None
    concurrency: int
    timeout: float  # seconds in which none of the calls in hand was answered
    socket: str | None = None  # a Unix socket that every call goes to, whatever its URL's host

    def run(self, calls: Sequence[Call], tick: Tick, retries: Sequence[float] = RETRY_SECONDS) -> list[Any]:
        """The results, in order. If a call fails or `tick` raises, the connections close and vLLM drops their work."""
        waiting, answered_at = dict(enumerate(calls)), [time.monotonic()]

        async def answer(index: int, session: aiohttp.ClientSession) -> Any:
            result = await _with_retries(session, calls[index], retries)
            del waiting[index]
            answered_at[0] = time.monotonic()
            return result

        async def answer_all() -> list[Any]:
            async with self._session() as session:
                return await in_parallel([partial(answer, index, session) for index in waiting], self.concurrency)

        def watch() -> None:
            tick(1 - len(waiting) / max(1, len(calls)))
            if time.monotonic() - answered_at[0] > self.timeout and (unanswered := list(waiting.values())):
                advice = "If vLLM is only slow, raise model.sampler.timeout."
                raise SamplerError(f"{unanswered[0].url} gave no answer for {self.timeout:g} s. {advice}")

        return wait_for(answer_all(), watch)

    def _session(self) -> aiohttp.ClientSession:
        headers = {"Authorization": f"Bearer {self.key}"} if self.key else {}
        # With no limit on connections or time, since `run` sets both.
        connector = aiohttp.UnixConnector(self.socket, limit=0) if self.socket else aiohttp.TCPConnector(limit=0)
        return aiohttp.ClientSession(headers=headers, connector=connector, timeout=aiohttp.ClientTimeout())


async def _with_retries(session: aiohttp.ClientSession, call: Call, retries: Sequence[float]) -> Any:
    """A request carries its seed, so trying it again changes no result."""
    for wait in (0, *retries):
        await asyncio.sleep(wait)
        try:
            return await _once(session, call)
        except (aiohttp.ClientError, OSError, msgspec.DecodeError, ValueError, LookupError, TypeError) as error:
            cause = f"{type(error).__name__}: {error}"
    raise SamplerError(f"{call.url} failed, in {1 + len(retries)} attempts. {cause}")


async def _once(session: aiohttp.ClientSession, call: Call) -> Any:
    method, body = ("GET", None) if call.body is None else ("POST", call.body())
    async with session.request(method, call.url, json=body, allow_redirects=False) as response:
        answer = await response.read()
    if response.status == 200:
        return call.read and call.read(msgspec.json.decode(answer, type=call.shape))
    said = f"status {response.status}: {answer[:600].decode(errors='replace')}"
    if response.status >= 500 or response.status in (408, 429):
        raise ValueError(said)
    refusal = Refused(f"{call.url} answered with {said}")
    refusal.status = response.status
    raise refusal
