"""Find the highest rate that meets a limit on p99.

Every attempt takes a thousand requests, so a bisection would take minutes. Instead, a replay of
the measured service times predicts the rate, and an attempt on fresh arrivals confirms it.
"""

import heapq
import itertools
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from harness.loads.poisson.serving import Served, arrivals, is_overloaded
from harness.loads.poisson.spec import LIGHT_LOAD

_REPLAYED = 20_000
_SHORT = 0.3  # of an attempt, where only its service times are wanted
# The rate is multiplied by the next of these before each confirmation. At the predicted rate
# itself the limit is broken half of the time, and even a thousand requests often miss that.
_BACK_OFF = (0.95, 0.95, 0.9, 0.8, 0.6)


def find_capacity(
    attempt: Callable[[float, float], Served], pilot: Served, limit_ns: float, workers: int
) -> tuple[float, Served, bool]:
    """Search for capacity. Return the last rate tried, its result, and whether it met the limit.

    `pilot` was served back to back. An attempt takes a rate and a share of the usual length, and
    has new arrivals each time.
    """
    saturation = workers * 1e9 / float(np.mean(pilot.services))
    if np.median(pilot.services) > limit_ns:
        pilot.rows[:, 0] = pilot.rows[:, 1]  # its queue was of our own making
        return saturation, pilot, False
    # A runtime is slower after an idle gap, so the prediction is made again from a real load.
    rate = predicted(pilot.services, limit_ns, workers) or LIGHT_LOAD * saturation
    rate = predicted(attempt(rate, _SHORT).services, limit_ns, workers) or rate
    for share in _BACK_OFF:
        rate *= share
        served = attempt(rate, 1)
        if p99(served.latencies) <= limit_ns and not is_overloaded(served, rate, workers):
            return rate, served, True
    return rate, served, False


def predicted(services: Sequence[int], limit_ns: float, workers: int) -> float | None:
    """Simulate the highest rate within the limit, or return None if no rate meets it."""
    if p99(services) > limit_ns:
        return None
    at_one = np.array(arrivals(1, _REPLAYED, "replay"))
    low, high = 0.0, 0.97 * workers * 1e9 / float(np.mean(services))
    for _ in range(9):
        rate = (low + high) / 2
        latencies = replay(
            (at_one / rate).tolist(), itertools.cycle(np.asarray(services).tolist()), workers
        )
        low, high = (rate, high) if p99(latencies) <= limit_ns else (low, rate)
    return low or None


def replay(due: Iterable[float], services: Iterable[float], workers: int) -> list[float]:
    """Simulate a first-in, first-out queue, and return its latencies."""
    free, latencies = [0.0] * workers, []
    for arrival, service in zip(due, services, strict=False):
        ended = max(arrival, free[0]) + service
        heapq.heapreplace(free, ended)
        latencies.append(ended - arrival)
    return latencies


def p99(values: Sequence[float]) -> float:
    return float(np.percentile(values, 99))
