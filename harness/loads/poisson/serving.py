"""Serve requests as they fall due. A deployment script holds a copy of this code."""

import itertools
import math
import random
import time
from array import array
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from typing import NamedTuple

LONGEST_SECONDS = 120  # that a trial goes on for a percentile's sake
_MOST_REQUESTS = 1_000_000
_HOPELESS_BACKLOG, _HOPELESS_WAIT_NS = 200, 2_000_000_000


class Served(NamedTuple):
    """In nanoseconds, by request, in the order of their arrival."""

    latencies: Sequence[int]  # from when it was due
    services: Sequence[int]  # from when a worker began it
    span: int  # until the last answer
    gave_up: bool


def request_count(rate: float, duration: float, least: int) -> int:
    enough = min(least, int(rate * LONGEST_SECONDS))
    return min(max(math.ceil(rate * duration), enough), _MOST_REQUESTS)


def arrivals(rate: float, count: int, seed: str) -> Sequence[int]:
    """When each request of a Poisson process is due, in nanoseconds from its start."""
    gap = random.Random(seed).expovariate
    return array("q", itertools.accumulate(round(1e9 * gap(rate)) for _ in range(count)))


def serve(
    workers: Sequence[Callable[[int], object]],
    due: Sequence[int],
    pool: Executor,
    clock: Callable[[], int] = time.perf_counter_ns,
    sleep: Callable[[float], object] = time.sleep,
) -> Served:
    """First come, first served: a free worker takes the next request, and sleeps until it is due.

    So there is no sender to compete for the CPU, and no queue to grow.
    """
    latencies, services = (array("q", [-1]) * len(due) for _ in range(2))
    numbers, start = itertools.count(), clock()

    def is_hopeless(number: int, now: int) -> bool:
        if now - due[number] < _HOPELESS_WAIT_NS:
            return False
        later = number + _HOPELESS_BACKLOG
        return (later < len(due) and due[later] < now) or now > 1.5 * due[-1]

    def work(answer: Callable[[int], object]) -> int:
        ended = 0
        while (number := next(numbers)) < len(due):
            while (now := clock() - start) < due[number]:
                sleep((due[number] - now) / 1e9)
            if number and is_hopeless(number, now):
                break
            answer(number)
            ended = clock() - start
            latencies[number], services[number] = ended - due[number], ended - now
        return ended

    span = max(pool.map(work, workers))
    answered = [array("q", (ns for ns in each if ns >= 0)) for each in (latencies, services)]
    return Served(answered[0], answered[1], span, gave_up=len(answered[0]) < len(due))


def is_overloaded(served: Served, rate: float, workers: int) -> bool:
    """At a load of 1 or more the queue grows without end, however short it still was."""
    load = rate * sum(served.services) / len(served.services) / 1e9 / workers
    return served.gave_up or load >= 1
