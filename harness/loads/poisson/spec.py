"""Define paced requests, which arrive at random at a `rate`, whether or not a worker is free."""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any, Literal

from harness.protocol.load import (
    LONG_WARMUP_NS,
    SAMPLES_FOR,
    Load,
    Method,
    TrialState,
    Turn,
)

LIGHT_LOAD = 0.3  # of saturation: the rate to try where a replay meets the limit at none
_FOR_P99 = SAMPLES_FOR["p99"]
_MOST_ATTEMPTS = 6
_LONGEST_SECONDS = 120  # for which a trial is extended to reach a percentile
_MOST_REQUESTS = 1_000_000


def request_count(rate: float, duration: float, least: int) -> int:
    enough = min(least, int(rate * _LONGEST_SECONDS))
    return min(max(math.ceil(rate * duration), enough), _MOST_REQUESTS)


@dataclass(frozen=True)
class Poisson(Load):
    rate: float | Literal["max"]
    concurrency: int | None = None
    max_p99: float | None = None  # in milliseconds

    name = "poisson"
    driver = "harness.loads.poisson.driver:PoissonDriver"
    metric = "latency"
    interleaves = False
    under_load = True
    mixes_shapes = has_queue = True
    unused_settings = ()

    @classmethod
    def of(cls, target: Any) -> Load | None:
        kind = CapacitySearch if target.rate == "max" else cls
        return kind(target.rate, target.concurrency, target.max_p99) if target.rate else None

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
        return len(vars(self)), self.name, (self.max_p99 or 0, self.clients, self.rate)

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
    """Implements `rate: max`: each trial finds the highest rate whose p99 is within `max_p99`."""

    metric = "capacity"

    @property
    def _pace(self) -> tuple[str, str]:
        return f"rmax-p99={self.max_p99:g}ms", f"a p99 of {self.max_p99:g} ms"

    def parameters(self, method: Method, screening: bool = False) -> dict[str, Any]:
        """Confirm on enough requests for a p99, whatever `duration` and `percentile` say."""
        return super().parameters(method) | {"least_requests": 1 if screening else _FOR_P99}

    def seconds(self, method: Method) -> float:
        assert self.max_p99
        slowest_attempt = _FOR_P99 * self.max_p99 / 1000 / LIGHT_LOAD
        return _MOST_ATTEMPTS * max(method.duration, slowest_attempt)


LOAD = Poisson
