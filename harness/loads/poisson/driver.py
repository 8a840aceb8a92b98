"""Drive Poisson arrivals in a worker. The whole trial is one turn."""

import itertools
import math
import random
from array import array
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from time import process_time_ns
from typing import Any

from harness.loads.poisson.capacity import find_capacity, p99
from harness.loads.poisson.serving import Served, arrivals, is_overloaded, serve
from harness.loads.poisson.spec import attempt_length
from harness.protocol.backend import Backend
from harness.protocol.tensors import Inputs
from harness.worker.loop import DUE, ENDED, FIRST_PART, STARTED, Client, Driver

_PILOT_NS, _PILOT_MOST = 1_000_000_000, 5000


class _Threads(ThreadPoolExecutor):
    """Runs all of its threads' work inside the runtime's thread context."""

    def __init__(self, count: int, backend: Backend) -> None:
        super().__init__(count)
        self._backend = backend

    def submit(self, work: Any, /, *arguments: Any, **_: Any) -> Future[Any]:
        def in_context() -> Any:
            with self._backend.thread_context():
                return work(*arguments)

        return super().submit(in_context)


class PoissonDriver(Driver):
    def run(self, amount: int, warmup_ns: int) -> None:
        self._keys = keys = self.job.scenario
        usual = self.first.client.usual_concurrency
        self._loops = self.new_loops(workers := keys["concurrency"] or usual)
        self._attempts = itertools.count()
        with _Threads(workers, self.first.client.backend) as self._pool:
            list(self._pool.map(lambda loop: loop.run(1, warmup_ns), self._loops))
            if keys["rate"] == "max":
                slow_each_other = usual > 1 or keys["max_ttft"] or keys["max_tpot"]
                alone = self._pilot(1) if slow_each_other and workers > 1 else None
                pilot = self._pilot(workers)
                rate, served, met = find_capacity(self._attempt, pilot, self._meets, workers, alone)
            else:
                served = self._attempt(rate := keys["rate"])
                met = not is_overloaded(served, rate, workers)
        count = len(served.rows)
        self.rows, self.checked = array("q", served.rows.tobytes()), self._loops[0]
        if self.checked.groups[1:]:  # the last request may have had any shape
            self.checked.run(1, 0)
        self.facts = {
            "requests_per_s": rate if met and keys["rate"] == "max" else None,
            "pacing": {
                "achieved_rate": count / served.rows[:, ENDED].max() * 1e9,
                "service_ms": served.services.mean() / 1e6,
                "cpu_ms": self._cpu_ns / count / 1e6,
                "overloaded": not met,
                "workers": workers,
            },
        }

    def _meets(self, served: Served) -> bool:
        keys, client, columns = self._keys, self.first.client, served.rows.T
        parts = client.name_parts(columns[STARTED] - columns[DUE], *columns[FIRST_PART:])
        enough = client.within_limits(served.latencies, parts).mean() >= keys["share"]
        return enough and p99(served.latencies) <= (keys["max_p99"] or math.inf) * 1e6

    def _pilot(self, workers: int) -> Served:
        requests = _PILOT_NS * len(self.first.groups) // max(1, self.first.last_cycle_ns())
        return self._serve([0] * min(max(10, 2 * workers, requests), _PILOT_MOST), "pilot", workers)

    def _attempt(self, rate: float, share: float = 1) -> Served:
        seed = f"{self._keys['seed']} {next(self._attempts)}"
        return self._serve(arrivals(rate, attempt_length(self._keys, rate, share), seed), seed)

    def _serve(self, due: Sequence[int], seed: str, count: int | None = None) -> Served:
        """Serve the requests with `count` workers or all, drawing their shapes by the weights."""
        draw = random.Random(f"{seed} shapes").choices
        requests = draw(self.first.groups, self._keys["weights"], k=len(due))
        workers = [partial(_answer, loop.client, requests) for loop in self._loops[:count]]
        before = process_time_ns()
        served = serve(workers, due, self._pool)
        self._cpu_ns = process_time_ns() - before
        return served


def _answer(client: Client, requests: list[Inputs], number: int) -> Sequence[int]:
    return client.request(requests[number])[2:]  # `serve` reads the clock around it by itself
