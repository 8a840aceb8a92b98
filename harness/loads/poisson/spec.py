"""Define paced requests, which arrive at random at a `rate`, whether or not a worker is free."""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any, Literal

from harness.protocol.load import (
    LONG_WARMUP_NS,
    LONGEST_SECONDS,
    SAMPLES_FOR,
    Load,
    Method,
    TrialState,
    Turn,
    limits_in_a_name,
    limits_of,
)

LIGHT_LOAD = 0.3  # of saturation: the rate to try where a replay meets the limit at none
HALVINGS = 4  # of saturation, at most: requests at a lower rate would take too long to arrive
_MOST_ATTEMPTS = 10 + HALVINGS
_SLOW_REQUEST_MS = 10_000  # for the timeout, where no limit is on the whole request
_NAMES = {"p99": "a p99", "ttft": "a first token", "tpot": "further tokens"}
_MOST_REQUESTS = 1_000_000


def request_count(rate: float, duration: float, least: int) -> int:
    enough = min(least, int(rate * LONGEST_SECONDS))
    return min(max(math.ceil(rate * duration), enough), _MOST_REQUESTS)


def attempt_length(keys: dict[str, Any], rate: float, share: float) -> int:
    """Count the requests of an attempt, given the job's `scenario` and a share of the usual."""
    count = request_count(rate, keys["duration"], keys["least_requests"])
    if keys["rate"] == "max":  # however long that takes
        count = max(count, keys["least_requests"])
    return math.ceil(count * share)


@dataclass(frozen=True)
class Poisson(Load):
    rate: float | Literal["max"]
    concurrency: int | None = None
    max_p99: float | None = None  # in milliseconds, as are the next two
    max_ttft: float | None = None
    max_tpot: float | None = None

    name = "poisson"
    driver = "harness.loads.poisson.driver:PoissonDriver"
    calling = "harness.loads.poisson.calling:take_turn"
    metric = "latency"
    interleaves = False
    under_load = True
    mixes_shapes = has_queue = True
    unused_settings = ()

    @classmethod
    def of(cls, target: Any) -> Load | None:
        if target.rate == "max":  # only then do the limits change which requests are made
            limits = target.max_p99, target.max_ttft, target.max_tpot
            return CapacitySearch(target.rate, target.concurrency, *limits)
        return cls(target.rate, target.concurrency) if target.rate else None

    @property
    def clients(self) -> int:
        return self.concurrency or 1

    @property
    def fixed_rate(self) -> float:
        return 0 if self.rate == "max" else self.rate

    @property
    def suffix(self) -> str:
        return f"{self._pace[0]}-c{self.concurrency}" if self.concurrency else self._pace[0]

    @property
    def qualifier(self) -> str:
        workers = f", concurrency {self.concurrency}" if self.concurrency else ""
        return self._pace[1] + workers

    @property
    def _pace(self) -> tuple[str, str]:
        """Word the rate twice: for a target's name, and for a title."""
        return f"r{self.rate:g}", f"{self.rate:g} requests/s"

    @property
    def order(self) -> tuple[int, str, tuple[Any, ...]]:
        return len(vars(self)), self.name, ([*limits_of(self).items()], self.clients, self.rate)

    def explain(self, method: Method) -> str:
        return (
            "With a rate, requests arrive at random, as a Poisson process that is the same for "
            "every target of a round, and a latency counts from when its request was due."
        )

    def parameters(self, method: Method, screening: bool = False) -> dict[str, Any]:
        least = SAMPLES_FOR[f"p{method.percentile}"] if method.percentile else 1
        return asdict(self) | {"duration": method.duration, "least_requests": least}

    def requests(self, method: Method, rate: float) -> int:
        """Count the requests of one trial at a rate."""
        return request_count(rate, method.duration, self.parameters(method)["least_requests"])

    def turns(self, method: Method, trial: TrialState) -> Iterator[Turn]:
        yield Turn(1, LONG_WARMUP_NS)

    def seconds(self, method: Method) -> float:
        return 1.5 * self.requests(method, self.fixed_rate) / self.fixed_rate


@dataclass(frozen=True)
class CapacitySearch(Poisson):
    """Implements `rate: max`: each trial finds the highest rate that meets the limits."""

    metric = "capacity"

    @property
    def _pace(self) -> tuple[str, str]:
        limits = (f"{_NAMES[name]} of {limit:g} ms" for name, limit in limits_of(self).items())
        return f"rmax-{limits_in_a_name(self)}", " and ".join(limits)

    def parameters(self, method: Method, screening: bool = False) -> dict[str, Any]:
        """Confirm on enough requests for the limits' percentile, whatever `duration` says."""
        percentile = method.percentile or 90  # of the limits on tokens
        least = SAMPLES_FOR[f"p{99 if self.max_p99 else percentile}"]
        search = {"least_requests": 1 if screening else least, "share": percentile / 100}
        return super().parameters(method) | search

    def seconds(self, method: Method) -> float:
        request_seconds = (self.max_p99 or _SLOW_REQUEST_MS) / 1000
        slowest_attempt = self.parameters(method)["least_requests"] * request_seconds / LIGHT_LOAD
        return _MOST_ATTEMPTS * max(method.duration, float(slowest_attempt))


LOAD = Poisson
