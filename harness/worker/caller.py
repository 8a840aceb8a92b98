"""Send requests to a server from one asynchronous client. A workload's subclass makes each."""

import asyncio
import itertools
import random
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from time import perf_counter_ns
from typing import Any

import aiohttp
import numpy as np

from harness.protocol.failures import CellError, UnavailableError, one_line
from harness.protocol.job import Job
from harness.protocol.load import LONGEST_SECONDS
from harness.protocol.tensors import Array

_HOPELESS_BACKLOG, _HOPELESS_WAIT_NS = 200, 2_000_000_000
_LONGEST_ERROR = 300  # characters of a server's message


class RequestError(Exception):
    def __init__(self, problem: str, status: int | None = None) -> None:
        super().__init__(problem)
        self.status = status


@dataclass
class Call:
    """Holds what is known of one request. Times are clock readings, in nanoseconds."""

    group: int
    started: int
    late_ns: int = 0  # after it was due
    ended: int = 0
    parts: dict[str, int] = field(default_factory=dict)  # as its workload names them
    reported: dict[str, float] = field(default_factory=dict)  # by our own server
    failure: str | None = None


@dataclass
class Calls:
    """Holds the requests of a stretch of time, and what they cost the client."""

    calls: list[Call] = field(default_factory=list)
    cpu_ns: int = 0
    wall_ns: int = 0
    gave_up: bool = False  # it was hopeless, so the last requests were never sent
    requests_per_s: float = 0  # of a closed loop, without those that failed

    @property
    def failed(self) -> list[Call]:
        return [call for call in self.calls if call.failure]

    @property
    def latencies(self) -> Array:
        """A failed request counts as at least as slow as the slowest, so it improves no figure."""
        times = np.array([call.ended - call.started for call in self.calls], np.int64)
        failed = np.array([bool(call.failure) for call in self.calls])
        return np.where(failed, np.maximum(times, times[~failed].max(initial=0)), times)


class Caller(ABC):
    """Its job's `settings` name the server, and hold what the requests are made from."""

    requests: list[list[Any]]  # by group; they are sent in turn

    def __init__(self, job: Job) -> None:
        self.job, self.url = job, job.settings["url"]
        self.made = Calls()  # the requests that count
        self.key = ""  # for the server, and for no message
        self._turns = [itertools.count() for _ in job.groups]
        self._runner = asyncio.Runner()

    @abstractmethod
    async def send(self, request: Any, call: Call) -> None:
        """Make a request, and fill in the call's `parts` and `reported`."""

    async def begin(self) -> None:  # noqa: B027
        """Do what comes before the first request."""

    async def judge(self) -> dict[str, Any]:
        """Return the fields of the trial's Check that the server's answers decide."""
        return {}

    def columns(self, made: Calls) -> dict[str, Array]:
        """Return the workload's parts of each request."""
        return {}

    def within_limits(self, made: Calls) -> Array:
        """Mark the requests whose parts meet the load's limits on them."""
        return made.latencies >= 0

    def facts(self) -> dict[str, Any]:
        """Return what else the trial's result tells. Those under `calls` go into that record."""
        return {}

    def run(self, work: Any) -> Any:
        return self._runner.run(work)

    async def connect(self) -> None:
        self._sessions = [self._open(reuses=True)]
        try:
            await self.begin()
        except aiohttp.ClientConnectorError as error:
            reason = f"nothing answers at {self.url}: {error.strerror or one_line(error)}"
            raise UnavailableError(reason, "start the server, and check the `url`") from None
        except (RequestError, aiohttp.ClientError, TimeoutError) as error:
            raise CellError(f"the first request failed: {self._in_words(error)}") from None

    async def close(self) -> None:
        for session in self._sessions:
            await session.close()

    def _open(self, reuses: bool) -> aiohttp.ClientSession:
        limit = (self.job.scenario.get("rate") and self.job.settings.get("most_in_flight")) or 0
        return aiohttp.ClientSession(  # which reads no proxy from the environment
            connector=aiohttp.TCPConnector(limit=limit, force_close=not reuses),
            timeout=aiohttp.ClientTimeout(total=self.job.settings["timeout"]),
            headers={"Content-Type": "application/json"}
            | ({"Authorization": f"Bearer {self.key}"} if self.key else {}),
        )

    async def _sent(self, url: str, body: bytes | None) -> aiohttp.ClientResponse:
        """Stop reusing connections if a server closes them unannounced, as llama-server does."""
        method, session = "GET" if body is None else "POST", self._sessions[-1]
        try:
            return await session.request(method, url, data=body, allow_redirects=False)
        except (aiohttp.ClientOSError, aiohttp.ServerDisconnectedError):
            if session is not self._sessions[0] or not self.job.settings["is_remote"]:
                raise
        self._sessions += [] if self._sessions[1:] else [self._open(reuses=False)]
        return await self._sent(url, body)

    @asynccontextmanager
    async def response(self, url: str, body: bytes | None) -> AsyncIterator[aiohttp.ClientResponse]:
        """Post a body, or get the address. A redirect is an error, since it leads elsewhere."""
        async with await self._sent(url, body) as response:
            if response.status != 200:
                text = (await response.content.read(4096)).decode(errors="replace")
                raise RequestError(f"status {response.status}: {text}", response.status)
            yield response

    async def call(self, group: int, due: int | None = None) -> Call:
        requests = self.requests[group]
        request, now = requests[next(self._turns[group]) % len(requests)], perf_counter_ns()
        call = Call(group, now, 0 if due is None else max(0, now - due))
        try:
            await self.send(request, call)
        except (RequestError, aiohttp.ClientError, TimeoutError) as error:
            call.failure = self._in_words(error)
        call.ended = call.ended or perf_counter_ns()
        return call

    async def cycle(self) -> list[Call]:
        """Make one request of each group, one after another."""
        return [await self.call(group) for group in range(len(self.requests))]

    async def in_turn(self, cycles: int, warmup_ns: int, made: Calls) -> None:
        warm = perf_counter_ns() + warmup_ns
        while perf_counter_ns() < warm:
            await self.cycle()
        async with _timed(made):
            for _ in range(cycles):
                made.calls += await self.cycle()

    async def closed_loop(self, clients: int, warmup_ns: int, ns: int, least: float = 0) -> Calls:
        """Keep requests in flight for `ns`, and until at least `least` have been made."""
        begin, made, finished = perf_counter_ns() + warmup_ns, Calls(), 0
        each, latest = least / clients, begin + LONGEST_SECONDS * 10**9

        async def keep_busy() -> float:
            nonlocal finished
            while (start := perf_counter_ns()) < begin:
                await self.cycle()
            end, own = start, list[Call]()
            while end < begin + ns or not own or (len(own) < each and end < latest):
                own += await self.cycle()
                end = perf_counter_ns()
            made.calls += own
            finished += 1
            while finished < clients:  # or the others' last requests would see an emptier server
                await self.call(0)
            return sum(not call.failure for call in own) / (end - start) * 1e9

        tasks = [asyncio.create_task(keep_busy()) for _ in range(clients)]
        await asyncio.sleep(warmup_ns / 1e9)
        async with _timed(made):
            await asyncio.wait(tasks)
        made.requests_per_s = sum(task.result() for task in tasks)
        return made

    async def paced(self, due: Sequence[int], seed: str, p99_ms: float | None = None) -> Calls:
        """Send each request when it is due, whatever became of the earlier ones.

        Give up once the backlog is hopeless, or too many were late for `p99_ms` to be met.
        """
        draw = random.Random(f"{seed} shapes").choices
        groups = draw(range(len(self.requests)), self.job.scenario["weights"], k=len(due))
        made, tasks, oldest = Calls(), list[asyncio.Task[Call]](), 0
        may_be_late = len(due) // 100 + 1
        async with _timed(made):
            start = perf_counter_ns()
            for offset, group in zip(due, groups, strict=True):
                await asyncio.sleep((start + offset - perf_counter_ns()) / 1e9)
                while oldest < len(tasks) and tasks[oldest].done():
                    call, oldest = tasks[oldest].result(), oldest + 1
                    may_be_late -= bool(p99_ms and call.ended - call.started > p99_ms * 1e6)
                is_long = len(tasks) - oldest > _HOPELESS_BACKLOG
                if may_be_late < 0 or (is_long and offset - due[oldest] > _HOPELESS_WAIT_NS):
                    made.gave_up = True
                    break
                tasks.append(asyncio.create_task(self.call(group, start + offset)))
            made.calls = await asyncio.gather(*tasks)
        return made

    def _in_words(self, error: Exception) -> str:
        if isinstance(error, TimeoutError):
            return f"no whole answer came within {self.job.settings['timeout']:g} s"
        text = " ".join((str(error) or type(error).__name__).split())
        return (text.replace(self.key, "...") if self.key else text)[:_LONGEST_ERROR]


def server_timing(response: aiohttp.ClientResponse) -> dict[str, float]:
    """Read the parts that our own server tells of a request."""
    entries = response.headers.get("Server-Timing", "").split(", ")
    return {
        name: float(value) for name, _, value in (e.partition(";dur=") for e in entries) if value
    }


@asynccontextmanager
async def _timed(made: Calls) -> AsyncIterator[None]:
    cpu, wall = time.process_time_ns(), perf_counter_ns()
    yield
    made.cpu_ns += time.process_time_ns() - cpu
    made.wall_ns += perf_counter_ns() - wall
