"""Find the highest rate that meets the limits on a request's times.

Every attempt takes many requests, so a bisection would take minutes. Instead, a replay of the
measured service times predicts the rate, and an attempt on fresh arrivals confirms it. Only where
a service time depends on the rate, as for a server or overlapping generations, is it bisected.
"""

import heapq
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import numpy as np

from harness.loads.poisson.serving import Served, arrivals, is_overloaded
from harness.loads.poisson.spec import HALVINGS, LIGHT_LOAD

Attempt = Callable[[float, float], Served]  # takes a rate, and a share of the usual length
Meets = Callable[[Served], bool]
_Made = TypeVar("_Made")  # the requests of an attempt

_REPLAYED = 20_000
_SHORT = 0.3  # of an attempt that confirms nothing
# The rate is multiplied by the next of these before each confirmation. At the predicted rate
# itself the limit is broken half of the time, and even a thousand requests often miss that.
_BACK_OFF = (0.95, 0.95, 0.9, 0.8, 0.6)


def find_capacity(
    attempt: Attempt, pilot: Served, meets: Meets, workers: int, alone: Served | None = None
) -> tuple[float, Served, bool]:
    """Search for capacity. Return the last rate tried, its result, and whether it met the limits.

    `pilot` was served back to back. So was `alone`, by one worker, which asks for a bisection. An
    attempt has new arrivals each time.
    """
    saturation = workers * 1e9 / float(np.mean(pilot.services))
    if not meets(Served(np.median(_without_waits(alone or pilot).rows, axis=0, keepdims=True))):
        rows = (alone or pilot).rows
        rows[:, 0] = rows[:, 1]  # its queue was of our own making
        return saturation, Served(rows), False

    def holds(rate: float, served: Served) -> bool:
        return meets(served) and not is_overloaded(served, rate, workers)

    if alone:
        rate = bisected_rate(attempt, holds, saturation)
    else:  # a runtime is slower after an idle gap, so the prediction is made again from a real load
        rate = predicted(pilot, meets, workers) or LIGHT_LOAD * saturation
        rate = predicted(attempt(rate, _SHORT), meets, workers) or rate
    return confirmed(attempt, holds, rate)


def bisected_rate(
    attempt: Callable[[float, float], _Made],
    holds: Callable[[float, _Made], bool],
    saturation: float,
) -> float:
    """Find roughly the highest rate that holds, in short attempts."""
    least = saturation / 2**HALVINGS
    return (
        _bisected(lambda rate: holds(rate, attempt(rate, _SHORT)), saturation, least, 1.1) or least
    )


def confirmed(
    attempt: Callable[[float, float], _Made], holds: Callable[[float, _Made], bool], rate: float
) -> tuple[float, _Made, bool]:
    """Lower a rate until a full attempt holds. Return the last one, and whether it did."""
    for share in _BACK_OFF:
        rate *= share
        if holds(rate, served := attempt(rate, 1)):
            return rate, served, True
    return rate, served, False


def predicted(seen: Served, meets: Meets, workers: int) -> float:
    """Simulate the highest rate within the limits, or return 0 if no rate meets them."""
    unqueued = _without_waits(seen)
    if not meets(unqueued):
        return 0
    rows = np.resize(unqueued.rows, (_REPLAYED, unqueued.rows.shape[1]))
    at_one, services = np.array(arrivals(1, _REPLAYED, "replay")), rows[:, 2].tolist()

    def holds(rate: float) -> bool:
        rows[:, 0] = rows[:, 2] - np.array(replay((at_one / rate).tolist(), services, workers))
        return meets(Served(rows))

    highest = 0.97 * workers * 1e9 / float(np.mean(seen.services))
    return _bisected(holds, highest, highest / 512, 1.005)


def _bisected(holds: Callable[[float], bool], high: float, least: float, factor: float) -> float:
    """Find the highest rate that holds, to within a `factor`. Return 0 if `least` does not."""
    low = 0.0
    while high > max(least, low * factor):
        rate = (low + high) / 2
        low, high = (rate, high) if holds(rate) else (low, rate)
    return low


def _without_waits(served: Served) -> Served:
    """Let each request be due, and start, at time zero."""
    rows = served.rows.copy()
    rows[:, :2], rows[:, 2] = 0, served.services
    return Served(rows)


def replay(due: Iterable[float], services: Iterable[float], workers: int) -> list[float]:
    """Simulate a first-in, first-out queue, and return its latencies."""
    free, latencies = [0.0] * workers, []
    for arrival, service in zip(due, services, strict=False):
        ended = max(arrival, free[0]) + service
        heapq.heapreplace(free, ended)
        latencies.append(ended - arrival)
    return latencies


def p99(values: Any) -> float:
    return float(np.percentile(values, 99))
