"""Serve requests as they fall due. A deployment script holds a copy of this code."""

import itertools
import random
import time
from array import array
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from typing import Any, NamedTuple

import numpy as np

_HOPELESS_BACKLOG, _HOPELESS_WAIT_NS = 200, 2_000_000_000


class Served(NamedTuple):
    # A row for each request that was answered, in the order of their arrival: the nanoseconds at
    # which it was due, started and ended, and then whatever its worker returned.
    rows: Any
    gave_up: bool = False

    @property
    def latencies(self) -> Any:
        return self.rows[:, 2] - self.rows[:, 0]

    @property
    def services(self) -> Any:
        return self.rows[:, 2] - self.rows[:, 1]


def arrivals(rate: float, count: int, seed: str) -> Sequence[int]:
    """Return when each request of a Poisson process is due, in nanoseconds from its start."""
    gap = random.Random(seed).expovariate
    return array("q", itertools.accumulate(round(1e9 * gap(rate)) for _ in range(count)))


def serve(
    workers: Sequence[Callable[[int], Sequence[int]]],
    due: Sequence[int],
    pool: Executor,
    clock: Callable[[], int] = time.perf_counter_ns,
    sleep: Callable[[float], object] = time.sleep,
) -> Served:
    """Serve requests in order: a free worker takes the next one, and sleeps until it is due.

    So there is no sender to compete for the CPU, and no queue to grow.
    """
    numbers, start = itertools.count(), clock()

    def is_hopeless(number: int, now: int) -> bool:
        if now - due[number] < _HOPELESS_WAIT_NS:
            return False
        later = number + _HOPELESS_BACKLOG
        return (later < len(due) and due[later] < now) or now > 1.5 * due[-1]

    def work(answer: Callable[[int], Sequence[int]]) -> Any:
        rows, count = array("q"), 0
        while (number := next(numbers)) < len(due):
            while (now := clock() - start) < due[number]:
                sleep((due[number] - now) / 1e9)
            if number and is_hopeless(number, now):
                break
            parts = answer(number)
            rows.extend((due[number], now, clock() - start, *parts))
            count += 1
        return np.frombuffer(rows, np.int64).reshape(count, -1) if count else None

    rows = np.concatenate([table for table in pool.map(work, workers) if table is not None])
    return Served(rows[rows[:, 0].argsort(kind="stable")], gave_up=len(rows) < len(due))


def is_overloaded(served: Served, rate: float, workers: int) -> bool:
    """Say whether utilisation is 1 or more, at which the queue would grow without end."""
    return served.gave_up or rate * float(served.services.mean()) / 1e9 >= workers
