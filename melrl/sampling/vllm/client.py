"""Many HTTP calls at once, with bounded retries, from code that is not async."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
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
    engine: int | None = None  # the data-parallel engine to ask, in place of the least busy


Send = Callable[[Call], Awaitable[Any]]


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
        return self.serve([partial(_send, call) for call in calls], tick, retries)

    def serve(
        self, jobs: Sequence[Callable[[Send], Awaitable[Any]]], tick: Tick, retries: Sequence[float] = RETRY_SECONDS
    ) -> list[Any]:
        """`run`, for jobs that each make any number of calls, and wait for none of the others."""
        slots, unanswered = asyncio.Semaphore(self.concurrency), dict[object, str]()
        done, heard_at = 0, time.monotonic()

        async def send(session: aiohttp.ClientSession, call: Call) -> Any:
            nonlocal heard_at
            async with slots:
                heard_at = heard_at if unanswered else time.monotonic()  # a job's own waits are not the server's
                unanswered[key := object()] = call.url
                result = await _with_retries(session, call, retries)
                heard_at = time.monotonic()
                del unanswered[key]
                return result

        async def do(job: Callable[[Send], Awaitable[Any]], session: aiohttp.ClientSession) -> Any:
            nonlocal done
            result = await job(partial(send, session))
            done += 1
            return result

        async def do_all() -> list[Any]:
            async with self._session() as session:
                return await in_parallel([partial(do, job, session) for job in jobs], len(jobs))

        def watch() -> None:
            tick(done / max(1, len(jobs)))
            if (urls := list(unanswered.values())) and time.monotonic() - heard_at > self.timeout:
                advice = "If vLLM is only slow, raise model.sampler.timeout."
                raise SamplerError(f"{urls[0]} gave no answer for {self.timeout:g} s. {advice}")

        return wait_for(do_all(), watch)

    def _session(self) -> aiohttp.ClientSession:
        headers = {"Authorization": f"Bearer {self.key}"} if self.key else {}
        # With no limit on connections or time, since `run` sets both.
        connector = aiohttp.UnixConnector(self.socket, limit=0) if self.socket else aiohttp.TCPConnector(limit=0)
        return aiohttp.ClientSession(headers=headers, connector=connector, timeout=aiohttp.ClientTimeout())


def _send(call: Call, send: Send) -> Awaitable[Any]:
    return send(call)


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
    headers = {} if call.engine is None else {"X-data-parallel-rank": str(call.engine)}
    async with session.request(method, call.url, json=body, headers=headers, allow_redirects=False) as response:
        answer = await response.read()
    if response.status == 200:
        return call.read and call.read(msgspec.json.decode(answer, type=call.shape))
    said = f"status {response.status}: {answer[:600].decode(errors='replace')}"
    if response.status >= 500 or response.status in (408, 429):
        raise ValueError(said)
    refusal = Refused(f"{call.url} answered with {said}")
    refusal.status = response.status
    raise refusal
